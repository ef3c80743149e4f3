"""The optimisation loop that both stages share."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARMUP_STEPS = 50
_REPORT_EVERY = 100


def minimise(name: str, loss: Callable[[], Tensor], optimizers: Sequence[torch.optim.Optimizer], steps: int) -> None:
    """The learning rate warms up, holds, and falls to zero over the second half."""

    def rate(step: int) -> float:
        return min((step + 1) / _WARMUP_STEPS, 1.0, 2 * (1 - step / steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    weights = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    started, total = time.process_time(), 0.0
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        total += value.item()
        if step % _REPORT_EVERY == 0:
            spent = time.process_time() - started
            print(f"{name} {step}/{steps}: loss {total / _REPORT_EVERY:.5f} after {spent:.0f} CPU seconds", flush=True)
            total = 0.0
