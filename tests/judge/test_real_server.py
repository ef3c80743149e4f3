"""A real OpenAI-compatible server at DAR_JUDGE_URL, serving DAR_JUDGE_MODEL (default: the first that it lists)."""

import json
import os

import pytest

from tests.bench import OBJECT, edit

URL = os.environ.get("DAR_JUDGE_URL")
pytestmark = [pytest.mark.server, pytest.mark.skipif(not URL, reason="DAR_JUDGE_URL is not set")]


def test_a_real_reply_is_saved_and_becomes_a_score_or_a_listed_failure(bench):
    """A small model cannot fill in the checkpoints, so this asks only what holds for any model."""
    import openai

    with openai.OpenAI(base_url=URL, api_key="dummy") as client:
        model = os.environ.get("DAR_JUDGE_MODEL") or client.models.list().data[0].id
    edit(bench.judge_file, "http://127.0.0.1:0/v1", URL)
    edit(bench.judge_file, "model: sample-judge\n", f"model: {model}\n")
    bench.set_defaults(retries=0, timeout_s=600, max_tokens=400)
    bench.picture.with_name("case_0002.png").unlink()
    finished = bench.evaluate(task=OBJECT)

    case = bench.summary()["cases"][0]
    saved = json.loads((bench.run_folder().parent / case["requests"]["checkpoints"]["replies"]).read_text())
    (attempt,) = saved["attempts"]
    print(attempt, finished.err)
    assert attempt["error"] is None
    assert attempt["reply"].strip()
    if case["status"] == "scored":
        assert (finished.status, len(bench.rows())) == (0, 1)
    else:
        assert (finished.status, case["overall"], bench.rows()) == (1, None, [])
        assert "is unreadable" in finished.err
