"""Scoring a run folder that the official evaluator wrote, from its saved judgments alone."""

import json
import math
from pathlib import Path
from typing import Any

from dar.errors import InputError
from dar.files import read_json, read_text
from dar.micon.answers import UnreadableError
from dar.micon.cases import STORY
from dar.micon.project import visible_entries
from dar.micon.results import CaseResult
from dar.micon.rubric import RUBRICS
from dar.micon.scoring import dimension_scores, overall_score
from dar.micon.text import excerpt
from dar.micon.verdicts import CandidateVerdict, read_candidate_verdict, read_verdict

# The reasoning that it stores, with no error, beside a made-up score of 5 when it has no judge to ask.
_NO_JUDGE = "No MLLM client"


def read_official_task(folder: Path, name: str, task: str) -> list[CaseResult]:
    results = []
    for case_folder in visible_entries(folder / "judgments" / task):
        key = task, case_folder.name
        judgment, error_file = case_folder / f"{name}.json", case_folder / f"{name}_error.txt"
        details = case_folder / f"{name}_candidate_eval_details.json" if task == STORY else None
        if not judgment.exists() and not error_file.exists():
            continue
        try:
            if not judgment.exists():
                raise InputError(f"The judge gave no verdict: {excerpt(read_text(error_file))}")
            result = CaseResult.scored(key, read_verdict(task, read_text(judgment)), _candidate(details))
        except UnreadableError as error:
            result = CaseResult.failed(key, f"The saved judgment is unreadable: {error}.")
        except InputError as error:
            result = CaseResult.failed(key, str(error))
        result.official_overall = _official_overall(task, judgment, details)
        results.append(result)
    return results


def _candidate(details: Path | None) -> CandidateVerdict | None:
    if details is None:
        return None
    if not details.exists():
        raise InputError(f"{details} is missing, and with it 60 % of the story's score.")
    saved = _saved_candidate(details)
    reasoning = str(saved.get("reasoning"))
    if problem := saved.get("error") or saved.get("parse_error") or (reasoning.startswith(_NO_JUDGE) and reasoning):
        raise InputError(f"The candidate request failed: {excerpt(str(problem))}")
    return read_candidate_verdict(json.dumps(saved))


def _saved_candidate(details: Path) -> dict[str, Any]:
    data = read_json(details)
    if not isinstance(data, dict) or not isinstance(data.get("evaluation_result"), dict):
        raise InputError(f"{details}: `evaluation_result` is missing.")
    return data["evaluation_result"]


def _official_overall(task: str, judgment_file: Path, details: Path | None) -> float | None:
    """The official evaluator's lenient reading, which explains its figure. None where it leaves the case out."""
    try:
        judgment = read_json(judgment_file)
        found = judgment.get("checkpoint_results", judgment.get("checkpoints")) or {
            key: value for key, value in judgment.items() if "_check_" in key
        }
        if found:
            values = {checkpoint.id: found.get(checkpoint.id, 0) for checkpoint in RUBRICS[task].checkpoints}
            passes = {id_: value["pass"] if isinstance(value, dict) else value for id_, value in values.items()}
            candidate_score = _saved_candidate(details)["score"] if details and details.exists() else None
            overall = overall_score(dimension_scores(task, passes), candidate_score)
        else:
            overall = float(judgment.get("overall", 0))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return None
    return overall if math.isfinite(overall) else None
