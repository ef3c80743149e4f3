"""From verdicts to scores. The arithmetic runs in the official order, so that every rounding falls the same way."""

from collections.abc import Collection, Mapping

from dar.micon.rubric import RUBRICS

_HARD_CAP = 0.4


def dimension_scores(task: str, passes: Mapping[str, float]) -> dict[str, float]:
    """The share of each dimension's checkpoints that passed, capped where its hard checkpoint failed."""
    scores = {}
    for letter, checkpoints in RUBRICS[task].dimensions.items():
        share = mean([passes[checkpoint.id] for checkpoint in checkpoints])
        capped = any(checkpoint.hard_id and not passes[checkpoint.id] for checkpoint in checkpoints)
        scores[letter] = min(share, _HARD_CAP) if capped else share
    return scores


def overall_score(dimensions: Mapping[str, float], candidate_score: float | None = None) -> float:
    """0 to 100. A story's candidate score, 0 to 10, makes up 60 of those points."""
    share = mean(dimensions.values())
    if candidate_score is None:
        return round(share * 100, 2)
    return round(share * 40 + candidate_score / 10 * 60, 2)


def mean(values: Collection[float]) -> float:
    return sum(values) / len(values)
