"""What importing costs."""

import subprocess
import sys

import pytest

from tests.support import ROOT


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
