"""The files of a run folder, laid out as the official evaluator's are, so that its tools and its users' read them."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from dar.micon.results import CaseResult, Summary, Totals, judges_of, prompts_of
from dar.micon.rubric import DIMENSIONS, RUBRICS
from dar.micon.scoring import mean
from dar.micon.text import for_spreadsheet, printable
from dar.micon.verdicts import Verdict

_COLUMNS = [
    *("task_type", "case_id", "overall"),
    *(f"score_{letter}" for letter in DIMENSIONS),
    *("traditional_mllm_score", "candidate_score", "candidate_reasoning", "matches_positive", "matches_negative"),
    *("rationale", "flags"),
]


def official_files(summary: Summary, story_inputs: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each file's path in the run folder, and its text."""
    for result in summary.cases:
        stem = f"judgments/{result.task}/{result.id}/{summary.name}"
        if result.error is not None:
            yield f"{stem}_error.txt", printable(f"{result.error}\n")
        if result.verdict:
            yield f"{stem}.json", json.dumps(_judgment(result.task, result.verdict), indent=2, ensure_ascii=False)
        if result.candidate:
            details = {
                "case_id": result.id,
                "task_type": result.task,
                "model_name": summary.name,
                **story_inputs.get(result.id, {}),
                "evaluation_result": {**result.candidate.model_dump(), "error": None, "parse_error": None},
                "timestamp": summary.created,
            }
            yield f"{stem}_candidate_eval_details.json", json.dumps(details, indent=2, ensure_ascii=False)
    yield f"reports/{summary.name}_summary.csv", _csv(summary.cases)
    yield f"reports/{summary.name}_report.txt", printable(_text_report(summary))


def _judgment(task: str, verdict: Verdict) -> dict[str, Any]:
    return {
        "checkpoint_results": {
            checkpoint.id: {"pass": int(verdict.passes[checkpoint.id])}
            | ({"hard_id": checkpoint.hard_id} if checkpoint.hard_id else {})
            for checkpoint in RUBRICS[task].checkpoints
        },
        "hard_constraint_results": {name: int(met) for name, met in verdict.hard_constraints.items()},
        "rationale_short": verdict.rationale,
        "flags": verdict.flags,
    }


def _csv(results: list[CaseResult]) -> str:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(_COLUMNS)
    for result in results:
        if result.verdict is None:
            continue
        story: list[object] = [""] * 5
        if candidate := result.candidate:
            share = round(mean(result.dimensions.values()), 2)
            story = [
                share,
                candidate.score,
                candidate.reasoning,
                candidate.matches_positive,
                candidate.matches_negative,
            ]
        dimensions = [result.dimensions.get(letter, 0.0) for letter in DIMENSIONS]
        row = [
            *result.key,
            result.overall,
            *dimensions,
            *story,
            result.verdict.rationale,
            ";".join(result.verdict.flags),
        ]
        writer.writerow(for_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row)
    return table.getvalue()


def _text_report(summary: Summary) -> str:
    rule = "=" * 80
    lines = [rule, "MICON-Bench Evaluation Report", f"Model: {summary.name}", rule, ""]
    lines += [
        "Overall Statistics:",
        f"  Total Cases Evaluated: {summary.total.scored}",
        f"  Average Overall Score: {_out_of_100(summary.total)}",
        f"  Coverage: {summary.total.coverage()}",
        f"  Judge: {'; '.join(judges_of(summary.cases)) or 'not recorded'}",
        f"  Prompts: {'; '.join(prompts_of(summary.cases)) or 'not recorded'}",
        "",
        "Performance by Task Type:",
        "-" * 80,
    ]
    for task, totals in sorted(summary.tasks.items()):
        lines += ["", f"{task}:", f"  Cases: {totals.scored}", f"  Avg Overall: {_out_of_100(totals)}"]
        lines.append(f"  Coverage: {totals.coverage()}")
        if totals.scored:
            lines += [f"  Range: [{totals.lowest:.2f}, {totals.highest:.2f}]", "  Dimension Scores:"]
            lines += [f"    {key} ({DIMENSIONS[key]}): {score:.2f}/1" for key, score in totals.dimensions.items()]
    if summary.total.failed:
        lines += ["", "Failed Cases:"]
        lines += [f"  {result.task}/{result.id}: {result.error}" for result in summary.cases if result.error]
    return "\n".join([*lines, "", rule, ""])


def _out_of_100(totals: Totals) -> str:
    return "none" if totals.mean is None else f"{totals.mean:.2f}/100"
