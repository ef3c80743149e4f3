"""`dar report`: the file, and the page in a real browser."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from dar.evaluation.results import CaseResult
from dar.report import write_report
from dar.suites.micon.rubric import RUBRICS, TASKS
from dar.trace import RECORD, TRACE_SUFFIX, ReferenceMap, Trace
from tests.bench import OBJECT, STORY, edit, scored

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = "</script><!--<img src=x onerror=\"document.title='changed'\">&amp; {{ 1 }}"
OTHER = "<b>$dar$ &amp;"


def add_trace(picture, references=2):
    maps = [ReferenceMap(0, image, np.eye(4, dtype="f"), np.ones((4, 4), "f")) for image in range(references)]
    Trace(lambda: (np.zeros(1, RECORD), maps)).save(picture.with_suffix(TRACE_SUFFIX))


def details(page):
    return [
        json.loads(text)
        for text in re.findall(r'<script type="application/json">(.*?)</script>', page.read_text("utf-8"))
    ]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pages/report.html"


@pytest.fixture
def judged(bench):
    """Against `demo`, the other run gains in the second case, loses in the first story, and fails in the second."""
    bench.copy_generations(OTHER)
    bench.store("demo", [scored(OBJECT, 1), scored(OBJECT, 2, ["A_check_1"]), scored(STORY, 1), scored(STORY, 2)])
    failed = CaseResult.failed((STORY, "case_0002"), MARKUP)
    bench.store(
        OTHER, [scored(OBJECT, 1, rationale=MARKUP), scored(OBJECT, 2), scored(STORY, 1, ["G_check_1"]), failed]
    )


def test_it_works_before_judging_and_without_traces(bench, out):
    assert bench.dar("report", "demo", "--out", out).status == 0
    assert "Not judged" in out.read_text("utf-8")
    assert [card["runs"][0]["picture"]["src"][:16] for card in details(out)] == ["data:image/webp;"] * 12


def test_broken_files_are_named_and_the_rest_is_shown(bench, out):
    bench.reference.unlink()
    bench.picture.write_bytes(b"")
    add_trace(bench.picture.with_name("case_0002.png"), references=1)
    (bench.root / f"data/{STORY}/cases/case_0002.yaml").write_text("refs: [")
    write_report(bench.suite, ["demo"], out)
    first, second, *rest = details(out)
    assert first["references"][0]["error"] == "case_0001_RA.png: no such file."
    assert first["runs"][0]["picture"] == {"error": "case_0001.png: the file is empty."}
    assert "No heat maps" in second["runs"][0]["notes"][0]
    assert len(rest) == 9
    assert "case_0002.yaml: not valid YAML" in out.read_text("utf-8")


def test_a_picture_that_changed_since_its_verdict_is_marked(bench, judge, out):
    bench.evaluate()
    Image.new("RGB", (700, 350)).save(bench.picture)
    write_report(bench.suite, ["demo"], out)
    changed, unchanged = (card["runs"][0] for card in details(out)[:2])
    assert (len(changed["notes"]), unchanged["notes"]) == (1, [])
    assert changed["picture"]["file"] == f"../my%20project/outputs/generations/demo/{OBJECT}/case_0001.png"


def test_runs_that_share_no_score_still_get_their_gallery(bench, out):
    bench.store("demo", [scored(OBJECT, 1)])
    bench.store("other", [scored(OBJECT, 2)])
    write_report(bench.suite, ["demo", "other"], out)
    assert "No case has a score in every run" in out.read_text("utf-8")
    assert details(out)[1]["runs"][1]["result"]["dimensions"]["A"] == 1


def test_an_unknown_name_or_a_file_that_is_no_page_is_refused(bench, out):
    assert "no run named 'dem'" in bench.dar("report", "dem", "--out", out).err
    before = bench.case_file.read_bytes()
    assert bench.dar("report", "demo", "--out", bench.case_file).status == 2
    assert (bench.case_file.read_bytes(), out.exists()) == (before, False)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a page offline, and fails if it raises an error or asks for another file."""
    context, faults = browser.new_context(offline=True), []

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or faults.append(request))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []


def shown(page):
    return page.eval_on_selector_all(".card h3", "all => all.map(each => each.textContent.replace('case_000', ' '))")


@pytest.mark.browser
def test_the_page_shows_scores_pictures_heat_and_verdicts_with_text_as_text(bench, judged, out, visit):
    edit(bench.case_file, "generation_prompt:", f"generation_prompt: {json.dumps(MARKUP)}\nold:")
    add_trace(bench.generations / OTHER / OBJECT / "case_0001.png")
    write_report(bench.suite, ["demo", OTHER], out, note=MARKUP, checks={"demo": {(OBJECT, "case_0001"): MARKUP}})
    page = visit(out)
    assert page.title() == f"MICON-Bench: demo, {OTHER}"
    assert page.locator(".difference td").first.text_content() == "+6.00[+0.00, +12.00]"
    assert {"Object", "Story", "Average"} <= set(page.locator(".chart text").all_text_contents())
    card = page.locator(".card").first
    texts = [page.locator(".note"), card.locator(".prompt"), card.locator(".check"), card.locator(".verdicts .remark")]
    assert [each.last.text_content() for each in [*texts, page.locator(".problem")]] == [MARKUP] * 5
    assert [card.locator(f"{part} img").count() for part in (".references", ".picture", ".heat")] == [2, 2, 2]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.width >= 100)")
    verdicts = page.locator(".card").nth(1).locator("details").first
    verdicts.locator("summary").click()
    first, *others = (each.text for each in RUBRICS[OBJECT].questions)
    assert verdicts.locator(".checkpoint").all_text_contents() == [
        f"✗{first} (hard)",
        *(f"✓{question}" + " (hard)" * (index == 2) for index, question in enumerate(others)),
    ]
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.browser
def test_the_gallery_filters_sorts_and_pages(bench, judged, out, visit):
    bench.add_cases(13, TASKS[1])
    write_report(bench.suite, ["demo", OTHER], out)
    page = visit(out)
    assert len(shown(page)) == 20
    page.get_by_text("Next").first.click()
    assert (page.locator(".count").first.text_content(), shown(page)[-1]) == ("21 to 25 of 25", "Story 2")
    page.select_option("#order", "gain")
    assert shown(page)[:3] == ["Object 2", "Object 1", "Story 1"]
    page.select_option("#order", "loss")
    assert shown(page)[:3] == ["Story 1", "Object 1", "Object 2"]
    for fault, cases in [("hard", ["Object 2"]), ("judging", ["Story 2"]), ("any", ["Story 1", "Object 2"])]:
        page.select_option("#fault", fault)
        assert shown(page) == cases
    page.select_option("#run", OTHER)
    assert shown(page) == ["Story 1"]
    page.select_option("#fault", "")
    page.select_option("#task", STORY)
    assert shown(page) == ["Story 1", "Story 2"]
    page.fill("#search", "ORANGE")
    assert shown(page) == ["Story 2"]
