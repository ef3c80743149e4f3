import re
import shlex
import socket

import pytest
import typer.main

from dar.cli import app, main
from dar.demo import run
from dar.generation.model import LoadedModel
from dar.images import open_picture
from dar.records import read_record
from dar.suites import open_suite
from dar.trace import TRACE_SUFFIX, Trace


@pytest.fixture
def demo(tmp_path, monkeypatch, capsys):
    """Runs a short `dar demo` in an empty folder, offline, and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_CASES", 3)
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("The demo used the network."))

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["demo", *arguments])
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_it_generates_traces_checks_and_reports_a_project(demo, tmp_path):
    status, printed = demo()
    assert status == 0
    suite = open_suite(tmp_path / "dar-demo")
    project, (cases, problems) = suite.project, suite.read_cases()
    assert (len(cases), problems) == (3, [])
    for case in cases:
        off, on = (project.generation_path(name, case) for name in ("dar-off", "dar-on"))
        assert read_record(off)["seed"] == read_record(on)["seed"]
        assert read_record(off)["calls_rebalanced"] == 0 < read_record(on)["calls_rebalanced"]
        assert open_picture(off) != open_picture(on)
        references = [open_picture(path) for path in case.references]
        assert len(Trace.load(on.with_suffix(TRACE_SUFFIX)).overlays(references)) == 2

    page = (project.root / "report.html").read_text(encoding="utf-8")
    correct = [int(count) for count in re.findall(r"dar-o\w+: (\d) of 3 pictures correct", printed)]
    assert len(correct) == 2
    assert (page.count('"Correct: '), page.count('"Wrong: ')) == (sum(correct), 6 - sum(correct))
    assert "shows the mechanism" in page and "shows the mechanism" in printed

    suggested = [shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("  dar ")]
    assert {words[0] for words in suggested} == {"generate", "evaluate", "compare"}
    for name, *arguments in suggested:  # Parsing raises on an option that the command does not have.
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_it_runs_twice_and_keeps_out_of_the_project_that_the_environment_names(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_CASES", 1)
    for variable in ("PROJECT_ROOT", "GLOBAL_CONFIG", "GENERATIONS_DIR", "EVAL_BASE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "mine"))
    assert [demo("--out", "my demo")[0] for _ in range(2)] == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["my demo"]


def test_a_folder_with_other_files_is_bad_input(demo, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    status, printed = demo("--out", ".")
    assert (status, (tmp_path / "report.html").read_text()) == (2, "mine")
    assert "holds report.html" in printed


def test_a_picture_that_fails_stops_it_with_the_reason(demo, monkeypatch):
    def generate(*arguments):
        raise MemoryError

    monkeypatch.setattr(LoadedModel, "generate", generate)
    status, printed = demo()
    assert status == 2
    assert "out of memory" in printed
