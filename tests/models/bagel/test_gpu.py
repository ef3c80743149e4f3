import pytest
import torch

import dar
from benchmarks.bagel_workloads import step_workloads
from dar.models.adapters import adapter_for
from tests.models.bagel.golden import CHECKPOINT, TWO_REFS, Case, relative_error

pytestmark = pytest.mark.gpu


def assert_close_with_dar(pipe):
    with dar.apply(pipe):
        assert relative_error(TWO_REFS.latents(pipe), TWO_REFS.tensors("per_reference")["final_latents"]) < 0.05
        assert Case("think").run(pipe, do_sample=True).images[0].size == (80, 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("offload", [None, "model", "group"])
def test_built_in(load, dtype, offload):
    assert_close_with_dar(load("cuda", dtype, offload=offload))


def test_built_in_compiled(load):
    pipe = load("cuda", torch.bfloat16)
    pipe.compile_blocks(fullgraph=True)
    assert_close_with_dar(pipe)


@pytest.mark.upstream
def test_upstream(checkout):
    pytest.importorskip("flash_attn")
    assert_close_with_dar(adapter_for(CHECKPOINT, device="cuda", dtype="bfloat16", upstream=checkout).load())


def test_step_does_not_wait_for_the_gpu():
    options = {"reduced": True, "layers": 2, "upstream": None, "model": None, "compile": False}
    (step,) = step_workloads(256, 2, device="cuda", dtype=torch.bfloat16, **options).values()
    with dar.apply(step.model):
        step.run()  # The kernels check themselves on first use.
        torch.cuda.set_sync_debug_mode("error")
        try:
            velocity = step.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert velocity.isfinite().all()
