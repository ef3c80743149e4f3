"""Judging the pictures of one generator, many cases at a time."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dar.errors import InputError
from dar.micon.asking import Asker, NoVerdictError
from dar.micon.cases import STORY, Case
from dar.micon.judges import Judge
from dar.micon.project import Project
from dar.micon.prompts import Prompts
from dar.micon.replies import ReplyLog, last_asked
from dar.micon.requests import Kind, Request
from dar.micon.results import CaseResult, JudgedPicture, Provenance
from dar.micon.run_folders import exclusive, write_run
from dar.micon.stories import read_stories, story_frames
from dar.micon.verdicts import read_candidate_verdict, read_verdict


@dataclass(frozen=True)
class Outcome:
    results: list[CaseResult]
    folder: Path
    sent: int
    reused: int
    stops: list[str]  # Why a judge was asked no more.


class Evaluation:
    """Making one checks every prompt and template, so that bad input stops the run before any request."""

    def __init__(self, project: Project, name: str, cases: list[Case], judges: dict[str, Judge]) -> None:
        self._project, self._name, self._judges = project, name, judges
        self._results_folder = project.results_folder(name)
        self._pictures = {case.key: path for case in cases if (path := project.find_generation(name, case))}
        self._missing = [CaseResult.missing(case.key) for case in cases if case.key not in self._pictures]
        self.cases = [case for case in cases if case.key in self._pictures]
        if not self.cases:
            raise InputError(
                f"No pictures to judge: {project.generation_path(name, cases[0])} and the like are missing. "
                f"Folders in {project.generations_root}: {', '.join(project.generation_names()) or 'none'}."
            )
        self._stories = read_stories(project, self.cases)
        self._prompts = Prompts(project)
        sources = Counter(self._requests(case)[0].prompt.source for case in self.cases)
        self.warnings = sorted(self._prompts.warnings)
        if others := len(self.cases) - sources["prebuilt"]:
            self.warnings.append(
                f"{others} of {len(self.cases)} cases have no prebuilt prompt in {project.prompts_root / 'judge'}. "
                "Their scores are comparable with each other, but not with the paper's (see docs/micon-bench.md)."
            )

    def run(self, concurrency: int, *, fresh: bool = False, progress: Callable[[int, int], None]) -> Outcome:
        """`progress(finished, total)` is called at the start and after each case."""
        with exclusive(self._results_folder):
            most_images = max(len(case.references) for case in self.cases) + 1
            askers = {judge: Asker(judge, most_images, fresh) for judge in set(self._judges.values())}
            results = asyncio.run(self._judge_all(askers, concurrency, progress)) + self._missing
            return Outcome(
                results=results,
                folder=write_run(self._project, self._name, results, self._story_inputs()),
                sent=sum(asker.sent for asker in askers.values()),
                reused=sum(asker.reused for asker in askers.values()),
                stops=[asker.stopped_because for asker in askers.values() if asker.stopped_because],
            )

    async def _judge_all(
        self, askers: dict[Judge, Asker], concurrency: int, progress: Callable[[int, int], None]
    ) -> list[CaseResult]:
        results: list[CaseResult] = []
        progress(0, len(self.cases))

        async def work(queue: Iterator[Case]) -> None:
            for case in queue:
                results.append(await self._judge(case, askers[self._judges[case.task]]))
                progress(len(results), len(self.cases))

        # Cases that a server refused come last in a rerun, or they could stop it before the rest every time.
        # Among new ones, stories go first: they take two requests, and would hold up the end.
        queue = iter(sorted(self.cases, key=lambda case: (last_asked(self._results_folder, case), case.task != STORY)))
        workers = [asyncio.create_task(work(queue)) for _ in range(min(concurrency, len(self.cases)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            await asyncio.gather(*(asker.close() for asker in askers.values()))
        return results

    async def _judge(self, case: Case, asker: Asker) -> CaseResult:
        try:
            picture, logs = await asyncio.to_thread(self._open_logs, case)
        except InputError as error:
            return CaseResult.failed(case.key, str(error))
        readers: dict[Kind, Any] = {
            "checkpoints": partial(read_verdict, case.task),
            "candidates": read_candidate_verdict,
        }
        try:
            verdicts = {request.kind: await asker.ask(request, log, readers[request.kind]) for request, log in logs}
            result = CaseResult.scored(case.key, verdicts["checkpoints"], verdicts.get("candidates"))
        except NoVerdictError as error:
            result = CaseResult.failed(case.key, str(error))
        result.picture = picture
        result.requests = {
            request.kind: Provenance(
                judge=request.judge.identity,
                prompt_source=request.prompt.source,
                prompt_sha256=request.prompt_digest,
                replies=log.path.relative_to(self._results_folder).as_posix(),
            )
            for request, log in logs
            if log.path.exists()
        }
        return result

    def _open_logs(self, case: Case) -> tuple[JudgedPicture, list[tuple[Request, ReplyLog]]]:
        requests = self._requests(case)
        logs = [(request, ReplyLog(self._results_folder, request)) for request in requests]
        stat = self._pictures[case.key].stat()
        digest = requests[0].picture_digests[-1]
        return JudgedPicture(sha256=digest, size=stat.st_size, modified_ns=stat.st_mtime_ns), logs

    def _requests(self, case: Case) -> list[Request]:
        judge, picture = self._judges[case.task], self._pictures[case.key]
        prompt = self._prompts.for_checkpoints(case)
        requests = [Request("checkpoints", case, judge, prompt, [*case.references.values(), picture])]
        if case.task == STORY:
            prompt = self._prompts.for_candidates(case, self._stories[case.id])
            requests.append(Request("candidates", case, judge, prompt, [*story_frames(case), picture]))
        return requests

    def _story_inputs(self) -> dict[str, dict[str, Any]]:
        return {
            case.id: {
                "generated_image": str(self._pictures[case.key]),
                "reference_images": [str(path) for path in story_frames(case)],
                **self._stories[case.id].model_dump(),
            }
            for case in self.cases
            if case.task == STORY
        }
