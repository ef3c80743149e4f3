import gc
import os
import sys

import hypothesis
import pytest
import torch

os.environ.setdefault("HF_HUB_OFFLINE", "1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Neither the user's project nor an earlier test's compiled code reaches a test."""
    for name in ("PROJECT_ROOT", "GLOBAL_CONFIG", "JUDGE_CONFIG", "GENERATIONS_DIR", "EVAL_BASE_DIR"):
        monkeypatch.delenv(name, raising=False)
    yield
    if "torch._dynamo" in sys.modules and torch._dynamo.utils.counters:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


@pytest.fixture
def no_stray_patches(request):
    """A model that an earlier test dropped while patched leaves its idle shims until the next removal."""
    from dar.patches import shim  # It imports Triton, which must see TRITON_INTERPRET first.

    gc.collect()
    shim.release(request)
