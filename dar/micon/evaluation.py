"""Judging the pictures of some runs, many cases at a time."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dar.errors import InputError
from dar.images import open_picture
from dar.micon.asking import Asker, NoVerdictError
from dar.micon.cases import STORY, Case
from dar.micon.judges import Judge
from dar.micon.project import Project
from dar.micon.prompts import Prompts
from dar.micon.replies import ReplyLog, Rounds, last_asked
from dar.micon.requests import Kind, Request
from dar.micon.results import CaseResult, JudgedPicture, Provenance
from dar.micon.run_folders import exclusive, write_run
from dar.micon.stories import read_stories, story_frames, story_problems
from dar.micon.verdicts import read_candidate_verdict, read_verdict


@dataclass(frozen=True)
class Outcome:
    results: list[CaseResult]
    folder: Path
    sent: int
    reused: int
    stops: list[str]  # Why a judge was asked no more.
    readable: int = 0  # New replies with a verdict.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Probe:
    """The one request of a dry run."""

    judge: Judge
    case: Case
    pictures: int
    seconds: float
    problem: str | None
    warnings: list[str]


class Evaluation:
    """Making one checks every prompt and template, so that bad input stops the run before any request."""

    def __init__(
        self,
        project: Project,
        names: Sequence[str] | None,
        cases: list[Case],
        judges: dict[str, Judge],
        *,
        skip_invalid: bool = False,
    ) -> None:
        """Only the cases that one of the runs `names` has a picture of are checked; with None, all are."""
        self._project, self._judges, self._names = project, judges, names or []
        used = [case for case in cases if names is None or any(project.find_generation(name, case) for name in names)]
        self.skipped = story_problems(project, used) if skip_invalid else {}
        self._stories = read_stories(project, [case for case in used if case.key not in self.skipped])
        self._prompts = Prompts(project)
        self.cases = [case for case in cases if case.key not in self.skipped]
        sources = [self._requests(case, Path())[0].prompt.source for case in used if case.key not in self.skipped]
        self.warnings = sorted(self._prompts.warnings)
        if others := len(sources) - sources.count("prebuilt"):
            self.warnings.append(
                f"{others} of {len(sources)} cases have no prebuilt prompt in {project.prompts_root / 'judge'}. "
                "Their scores are comparable with each other, but not with the paper's (see docs/micon-bench.md)."
            )

    def start_afresh(self, step: int = 1) -> None:
        """From now on, the saved replies of every run no longer count, even if this one is stopped. -1 undoes it."""
        for folder in filter(Path.exists, map(self._project.results_folder, self._names)):
            with exclusive(folder):
                rounds = Rounds.read(folder)
                for task, judge in self._judges.items():
                    rounds.advance(judge.identity.name, task, step)
                rounds.write(folder)

    def probe(self, name: str | None) -> Iterator[Probe]:
        """Asks each judge once, about its case with the most and largest references. Nothing is saved."""
        for judge in dict.fromkeys(self._judges[case.task] for case in self.cases):
            case = max((case for case in self.cases if self._judges[case.task] == judge), key=_size)
            yield asyncio.run(self._probe(judge, case, self._project.find_generation(name, case) if name else None))

    async def _probe(self, judge: Judge, case: Case, picture: Path | None) -> Probe:
        pictures, problem, start = len(case.references) + 1, None, time.monotonic()
        asker = Asker(replace(judge, retries=0), pictures)
        try:
            with tempfile.TemporaryDirectory() as folder:
                if picture is None:  # A stand-in of the usual size costs the judge as many tokens.
                    picture = Path(folder, "stand-in.png")
                    open_picture(next(iter(case.references.values()))).resize((1024, 1024)).save(picture)
                await asker.ask(self._requests(case, picture)[0], None, partial(read_verdict, case.task))
        except NoVerdictError as error:
            problem = str(error)
        finally:
            await asker.close()
        return Probe(judge, case, pictures, time.monotonic() - start, problem, asker.warnings)

    def run(self, name: str, concurrency: int, progress: Callable[[int, int], None]) -> Outcome:
        """`progress(finished, total)` is called at the start and after each case."""
        project = self._project
        self._results_folder = project.results_folder(name)
        self._pictures = {case.key: path for case in self.cases if (path := project.find_generation(name, case))}
        cases = [case for case in self.cases if case.key in self._pictures]
        if not cases:
            raise InputError(
                f"No pictures to judge: {project.generation_path(name, self.cases[0])} and the like are missing. "
                f"Folders in {project.generations_root}: {', '.join(project.generation_names()) or 'none'}."
            )
        with exclusive(self._results_folder):
            self._rounds = Rounds.read(self._results_folder)
            most_images = max(len(case.references) for case in cases) + 1
            askers = {judge: Asker(judge, most_images) for judge in set(self._judges.values())}
            results = asyncio.run(self._judge_all(cases, askers, concurrency, progress))
            results += [CaseResult.missing(case.key) for case in self.cases if case.key not in self._pictures]
            results += [CaseResult.missing(key) for key in self.skipped]
            return Outcome(
                results=results,
                folder=write_run(project, name, results, self._story_inputs(cases)),
                sent=sum(asker.sent for asker in askers.values()),
                reused=sum(asker.reused for asker in askers.values()),
                stops=[asker.stopped_because for asker in askers.values() if asker.stopped_because],
                readable=sum(asker.readable for asker in askers.values()),
                warnings=[warning for asker in askers.values() for warning in asker.warnings],
            )

    async def _judge_all(
        self, cases: list[Case], askers: dict[Judge, Asker], concurrency: int, progress: Callable[[int, int], None]
    ) -> list[CaseResult]:
        results: list[CaseResult] = []
        progress(0, len(cases))

        async def work(queue: Iterator[Case]) -> None:
            for case in queue:
                results.append(await self._judge(case, askers[self._judges[case.task]]))
                progress(len(results), len(cases))

        # Cases that a server refused come last in a rerun, or they could stop it before the rest every time.
        # Among new ones, stories go first: they take two requests, and would hold up the end.
        queue = iter(sorted(cases, key=lambda case: (last_asked(self._results_folder, case), case.task != STORY)))
        workers = [asyncio.create_task(work(queue)) for _ in range(min(concurrency, len(cases)))]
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
                judge=request.judge.identity.with_fields(log.last_reply.changed_fields if log.last_reply else {}),
                prompt_source=request.prompt.source,
                prompt_sha256=request.prompt_digest,
                replies=log.path.relative_to(self._results_folder).as_posix(),
            )
            for request, log in logs
            if log.path.exists()
        }
        return result

    def _open_logs(self, case: Case) -> tuple[JudgedPicture, list[tuple[Request, ReplyLog]]]:
        requests = self._requests(case, self._pictures[case.key])
        round_ = self._rounds.current(self._judges[case.task].identity.name, case.task)
        logs = [(request, ReplyLog(self._results_folder, request, round_)) for request in requests]
        stat = self._pictures[case.key].stat()
        digest = requests[0].picture_digests[-1]
        return JudgedPicture(sha256=digest, size=stat.st_size, modified_ns=stat.st_mtime_ns), logs

    def _requests(self, case: Case, picture: Path) -> list[Request]:
        judge = self._judges[case.task]
        prompt = self._prompts.for_checkpoints(case)
        requests = [Request("checkpoints", case, judge, prompt, [*case.references.values(), picture])]
        if case.task == STORY:
            prompt = self._prompts.for_candidates(case, self._stories[case.id])
            requests.append(Request("candidates", case, judge, prompt, [*story_frames(case), picture]))
        return requests

    def _story_inputs(self, cases: list[Case]) -> dict[str, dict[str, Any]]:
        return {
            case.id: {
                "generated_image": str(self._pictures[case.key]),
                "reference_images": [str(path) for path in story_frames(case)],
                **self._stories[case.id].model_dump(),
            }
            for case in cases
            if case.task == STORY
        }


def _size(case: Case) -> tuple[bool, int, int]:
    """A case that lacks a reference cannot be sent, and so comes last."""
    sizes = [path.stat().st_size for path in case.references.values() if path.is_file()]
    return len(sizes) == len(case.references), len(sizes), sum(sizes)
