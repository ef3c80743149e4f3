import pytest

from dar.micon import asking
from tests.micon.bench import Bench, edit
from tests.micon.server import ScriptedJudge


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("PROJECT_ROOT", "GLOBAL_CONFIG", "JUDGE_CONFIG", "GENERATIONS_DIR", "EVAL_BASE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("SECOND_JUDGE_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def bench(tmp_path, capsys):
    return Bench(tmp_path / "my project", capsys)


@pytest.fixture
def judge(bench, monkeypatch):
    """A scripted server that both judges of `bench` point at. Retries do not wait."""
    monkeypatch.setattr(asking, "FIRST_BACKOFF", 0.001)
    with ScriptedJudge() as server:
        edit(bench.judge_file, "http://127.0.0.1:0/v1", server.url)
        yield server
