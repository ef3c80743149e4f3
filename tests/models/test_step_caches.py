"""What the recorded pictures cannot show."""

import pytest
import torch

from dar.layout import Step
from dar.models.samplers import DPMSolver, Euler
from dar.models.step_caches import TaylorSeer, TeaCache


@pytest.mark.parametrize(("order", "calls", "computed"), [(4, 50, 20), (4, 28, 12), (6, 49, 19)])
def test_taylorseer_forecasts_a_line_exactly_and_keeps_one_tensor_an_order(order, calls, computed):
    cache, count = TaylorSeer(order), 0
    for call in range(calls):
        line = torch.tensor(3.0 * call + 1)
        count += not cache.skips
        assert (cache.forecast() if cache.skips else cache.record(line)) == line
    assert (count, len(cache._differences)) == (computed, order + 1)


@pytest.mark.parametrize(("probe", "skips"), [(1.03, True), (1.04, False), (3.0, False), (torch.nan, False)])
def test_teacache_skips_small_changes_only(probe, skips):
    cache, target = TeaCache(0.05), torch.zeros(1)
    cache.observe(torch.ones(1), target, Step(0, 9, 0.0))
    cache.record(target)
    cache.observe(torch.tensor([probe]), target, Step(1, 9, 0.1))
    assert cache.skips == skips


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 16])
def test_dpm_solver_is_euler_up_to_three_steps_and_then_more_exact(steps):
    """On a flow from unit noise to a Gaussian of deviation 1/2, which halves its start."""
    times, errors = [step / steps for step in range(steps + 1)], []
    for sampler in (Euler(times), DPMSolver(times)):
        latents = torch.ones(1)
        for index, t in enumerate(times[:-1]):
            latents = sampler.step(index, latents, latents * (t / 4 - (1 - t)) / (t**2 / 4 + (1 - t) ** 2))
        errors.append(abs(float(latents) - 0.5))
    assert errors[1] == errors[0] if steps <= 3 else errors[1] < errors[0]
