"""Run folders that the official evaluator wrote."""

import json

import pytest

from dar.suites.micon.rubric import RUBRICS
from tests.bench import OBJECT, STORY, snapshot


def passes(task, **changes):
    return {checkpoint.id: {"pass": 1} for checkpoint in RUBRICS[task].questions} | changes


@pytest.fixture
def official(bench):
    """Writes a file into an official results folder, whose path is `official.folder`."""

    def write(task, number, content, suffix=".json"):
        path = write.folder / f"judgments/{task}/case_{number:04}/demo{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))

    write.folder = bench.root / "outputs/eval_res/demo/demo_20200101_000000"
    write(OBJECT, 1, passes(OBJECT, A_check_1={"pass": 0}))
    write(STORY, 1, {"checkpoint_results": passes(STORY), "rationale_short": "Good."})
    write(STORY, 1, {"evaluation_result": {"score": 7.0, "error": None}}, "_candidate_eval_details.json")
    return write


def test_it_is_scored_without_a_judge_and_left_as_it_is(bench, official):
    bench.judge_file.unlink()
    files = snapshot(official.folder)
    finished = bench.dar("evaluate", "demo", "--from-run", official.folder.name)
    assert (finished.status, [row["overall"] for row in bench.rows()]) == (0, ["88.0", "82.0"])
    assert "2 of 12 cases scored, 10 missing" in finished.out
    assert snapshot(official.folder) == files


@pytest.mark.parametrize(
    ("task", "content", "candidate", "official_overall"),
    [
        (OBJECT, {"checkpoint_results": {"A_check_1": {"pass": 1}}}, None, 6.67),
        (OBJECT, {"overall": 99}, None, 99),
        (OBJECT, passes(OBJECT, B_check_2={"pass": None}), None, None),
        (OBJECT, [1, 0], None, None),
        (STORY, passes(STORY), None, 100),
        (STORY, passes(STORY), {"score": 0.0, "error": "HTTP 500"}, 40),
        (STORY, passes(STORY), {"score": 0.0, "parse_error": "Expecting value"}, 40),
    ],
)
def test_what_it_scored_without_a_verdict_fails_and_its_own_figure_is_shown(
    bench, official, task, content, candidate, official_overall
):
    official(task, 2, content)
    if candidate:
        official(task, 2, {"evaluation_result": candidate}, "_candidate_eval_details.json")
    finished = bench.dar("evaluate", "demo", "--from-run", official.folder)
    (failed,) = [case for case in bench.summary()["cases"] if case["status"] == "failed"]
    assert (finished.status, failed["official_overall"], bench.summary()["total"]["mean"]) == (1, official_overall, 85)
    scores = [88, 82, *[official_overall] * (official_overall is not None)]
    assert f"{sum(scores) / len(scores):.2f} over {len(scores)} cases" in finished.out


def test_its_error_files_are_failed_cases(bench, official):
    official(OBJECT, 2, "Error: 429", "_error.txt")
    finished = bench.dar("evaluate", "demo", "--from-run", official.folder, "--task", OBJECT)
    assert (finished.status, bench.statuses()) == (1, ["scored", "failed"])
    assert "Error: 429" in finished.err


def test_it_can_be_compared_as_it_is(bench, judge, official):
    bench.copy_generations("ours")
    bench.evaluate(name="ours")
    finished = bench.dar("compare", "demo", "ours", "--format", "csv")
    assert "average,1,88.0000,100.0000,12.0000,," in finished.out
    assert "records neither judge nor prompt" in finished.err


def test_the_folder_of_another_name_is_refused(bench, official):
    finished = bench.dar("evaluate", "other", "--from-run", official.folder)
    assert finished.status == 2
    assert "is not a results folder of other" in finished.err
