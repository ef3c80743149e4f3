"""The docs' examples, links and names, and what importing costs."""

import re
import subprocess
import sys

import pytest

import dar
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = re.findall(r"```python\n(import torch, dar\n.*?)```", (ROOT / "docs/hosts.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("index", [0, 1], ids=["register_host", "processor"])
def test_the_examples_for_your_own_model_run(index):
    assert "\nassert " in EXAMPLES[index]
    exec(EXAMPLES[index], {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#, ]*)#?([^), ]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor


def test_the_reference_lists_exactly_the_public_names():
    listed = re.findall(r"^\| `dar\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(dar.__all__) and all(hasattr(dar, name) for name in listed)


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import dar.cli; dar.Config(); dar.cli.app(['--help'], standalone_mode=False)", "torch numpy openai PIL"),
        (
            "import torch, dar, benchmarks.kernel; x = torch.ones(1, 2, 1, 4); "
            "dar.rebalance(x, x, dar.Layout((0, 1), [(1, 2)]))",
            "diffusers transformers PIL pydantic",
        ),
    ],
    ids=["help", "rule"],
)
def test_heavy_packages_load_only_when_used(code, unwanted):
    check = f"{code}; import sys; print(sorted(set({unwanted.split()}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).splitlines()[-1] == "[]"
