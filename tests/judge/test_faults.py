"""A judge that refuses, stalls or rambles never yields a score."""

import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from dar.judge import client
from tests.bench import STORY, edit, snapshot
from tests.judge.server import Raw, ScriptedJudge, completion, refusal, verdict

KEY = "sk-test-0123456789abcdef"


def is_first_case(request):
    return "red disc" in request.text


@pytest.mark.parametrize(
    ("answer", "tries", "cause"),
    [
        (refusal(400, "Too long."), 1, "Too long."),
        (refusal(403, "Filtered."), 1, "HTTP 403"),
        (refusal(429), 3, "Lower --concurrency"),
        (refusal(500, "Out of memory."), 3, "Out of memory."),
        (Raw(502, b"<h1>Bad \x1b[2Jgateway</h1>"), 3, "Bad \\x1b[2Jgateway"),
        (Raw(200, b"<html>Sign in</html>"), 3, "did not answer with a chat completion"),
        (Raw(200, b'{"choices": []}'), 3, "did not answer with a chat completion"),
        (Raw(200, b'{"choices": [', missing_bytes=99), 3, "The connection to"),
        (completion("x" * 1_000_000), 1, "limit of 1 MB"),
        (completion('{"checkpoint_results": {"A_check_1": {"pa', "length"), 3, "raise the judge's `max_tokens`"),
        ('{"checkpoint_results": {"A_check_1": 1}}', 3, "no verdict for A_check_2"),
        ('{"overall": 99}', 3, "no checkpoint verdicts"),
        ("I can't look at pictures of people.", 3, "pictures of people"),
        (None, 3, "it is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lasting_fault_fails_its_case_after_bounded_tries(bench, judge, answer, tries, cause):
    judge.script = lambda request: answer if is_first_case(request) else verdict(request)
    finished = bench.evaluate()
    assert (finished.status, bench.statuses(), len(judge.requests)) == (1, ["failed", "scored"], tries + 1)
    assert [row["case_id"] for row in bench.rows()] == ["case_0002"]
    (error_file,) = bench.run_folder().glob("judgments/*/case_0001/*")
    assert error_file.name == "demo_error.txt"
    assert all(cause in text for text in (finished.err, bench.text_report(), error_file.read_text("utf-8")))
    for text in (finished.out, bench.text_report()):
        assert "100.00" in text
        assert "1 of 2 cases scored, 1 failed (with those as 0 the mean is 50.00)" in text


def test_passing_faults_are_retried_with_growing_pauses(bench, judge, monkeypatch):
    monkeypatch.setattr(client, "FIRST_BACKOFF", 0.1)
    bench.set_defaults(retries=3)
    faults = [refusal(500), refusal(429), "Hmm."]
    judge.script = lambda request: faults.pop(0) if faults else verdict(request)
    assert bench.evaluate().status == 0
    pauses = [later.time - earlier.time for earlier, later in pairwise(judge.requests)]
    assert (len(judge.requests), pauses[0] >= 0.075, pauses[1] >= 0.15) == (5, True, True)


@pytest.mark.parametrize("header", [lambda: "0.4", lambda: formatdate(time.time() + 1.5, usegmt=True)])
def test_retry_after_is_honoured(bench, judge, header):
    judge.script = lambda request: verdict(request) if judge.requests[1:] else refusal(429, Retry_After=header())
    assert bench.evaluate().status == 0
    assert judge.requests[1].time - judge.requests[0].time >= 0.4


@pytest.mark.parametrize("how", ["flag", "config", "trickle"])
def test_the_timeout_bounds_the_whole_reply(bench, judge, how):
    def script(request):
        if how == "trickle":
            return Raw(200, completion(verdict(request)).body, drip=0.05)
        judge.closing.wait(30)
        return verdict(request)

    judge.script = script
    bench.set_defaults(retries=0, concurrency=2, timeout_s=60 if how == "flag" else 0.3)
    finished = bench.evaluate(*["--timeout", 0.3] * (how == "flag"))
    assert (finished.status, bench.statuses()) == (1, ["failed"] * 2)
    assert "No reply within 0.3 s" in finished.err


@pytest.mark.parametrize(
    ("answer", "requests", "advice"),
    [
        (refusal(400, "At most 1 image(s) may be provided in one prompt."), 1, "up to 4 images (the references plus"),
        (refusal(401, "Who are you?"), 1, "api_key_env"),
        (refusal(404, "No such model."), 1, "Check the judge's `model`"),
        (refusal(429, "Quota used.", Retry_After="86400"), 1, "pause of 86400 s"),
        (refusal(400, "Bad."), 8, "8 requests in a row failed"),
        (refusal(500, "Broken."), 24, "8 requests in a row failed"),
    ],
)
def test_a_server_that_refuses_everything_stops_the_run(bench, judge, answer, requests, advice):
    judge.script = lambda request: answer
    bench.copy_generations("other")
    finished = bench.dar("evaluate", "--all")
    assert (finished.status, len(judge.requests), bench.statuses()) == (1, requests, ["failed"] * 12)
    (stop,) = [line for line in finished.err.splitlines() if line.startswith("Stopped early")]
    assert advice in stop
    assert answer.body.decode().split('"')[-2] in stop
    assert "Average Overall Score: none" in bench.text_report()


def test_a_server_that_is_down_is_named(bench, judge):
    with ScriptedJudge() as stopped:
        edit(bench.judge_file, judge.url, stopped.url)
    finished = bench.evaluate(task="all")
    assert finished.status == 1
    assert f"The connection to {stopped.url} failed" in finished.err.partition("Stopped early")[2]


def test_refused_cases_do_not_block_the_rest_for_ever(bench, judge):
    bench.add_cases(10)
    judge.script = lambda request: verdict(request) if "#12:" in request.text else refusal(400)
    bench.evaluate()
    assert bench.statuses() == ["failed"] * 12
    bench.evaluate()
    assert bench.statuses() == ["failed"] * 11 + ["scored"]


@pytest.mark.parametrize("answer", [refusal(500), "Lovely.", '{"score": 85}'])
def test_a_story_without_its_candidate_score_has_no_score(bench, judge, answer):
    judge.script = lambda request: answer if request.is_candidate else verdict(request)
    assert (bench.evaluate(task=STORY).status, bench.rows(), len(judge.requests)) == (1, [], 8)
    judge.script = verdict
    assert bench.evaluate(task=STORY).status == 0
    assert [request.is_candidate for request in judge.requests[8:]] == [True, True]


@pytest.mark.parametrize(
    "echo",
    [
        lambda request: refusal(401, f"{'x' * 280} {request.authorization}"),
        lambda request: Raw(200, request.authorization.encode()),
        lambda request: verdict(request, rationale_short=request.authorization),
    ],
)
def test_a_key_that_the_server_echoes_reaches_no_file_and_no_log(bench, judge, monkeypatch, caplog, echo):
    monkeypatch.setenv("SECOND_JUDGE_KEY", f"{KEY}\r\n")
    caplog.set_level("DEBUG")
    judge.script = echo
    finished = bench.evaluate("--judge", "second-judge")
    assert judge.requests[0].authorization == f"Bearer {KEY}"
    written = b"".join(snapshot(bench.root / "outputs/eval_res").values()).decode()
    assert "[key]" in written
    assert KEY[:8] not in written + finished.out + finished.err + caplog.text


def test_an_unset_key_is_named_unless_the_name_may_be_a_key(bench, judge):
    assert "SECOND_JUDGE_KEY is not set" in bench.evaluate("--judge", "second-judge").err
    edit(bench.judge_file, "SECOND_JUDGE_KEY", KEY)
    finished = bench.evaluate("--judge", "second-judge")
    assert "must be the name of an environment variable" in finished.err
    assert KEY not in finished.err
