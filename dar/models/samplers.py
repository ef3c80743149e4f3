"""How a step's velocity moves the latents. A sampler serves one picture, and sums in float32."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor


class Euler:
    def __init__(self, times: Sequence[Any]) -> None:
        self._strides = [end - start for start, end in pairwise(times)]

    def step(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        return latents.float() + self._strides[index] * velocity.float()


class DPMSolver(Euler):
    """DPM-Solver++ (arXiv 2211.01095) of the second order, in its multistep midpoint form.

    For a flow whose `times` run from 0 (noise) to 1, that is Euler's step plus a share of the change in the estimate
    of the clean picture.
    """

    def __init__(self, times: Sequence[float]) -> None:
        super().__init__(times)
        self._times = times
        # The log signal-to-noise ratio is infinite at both ends, so steps 0, 1 and the last get no correction.
        log_snr = {index: math.log(times[index] / (1 - times[index])) for index in range(1, len(times) - 1)}
        self._shares = {
            i: self._strides[i] / (1 - times[i]) * (log_snr[i + 1] - log_snr[i]) / (log_snr[i] - log_snr[i - 1]) / 2
            for i in range(2, len(times) - 2)
        }
        self._estimate: Any = None

    def step(self, index: int, latents: Tensor, velocity: Tensor) -> Tensor:
        previous, self._estimate = self._estimate, latents.float() + (1 - self._times[index]) * velocity.float()
        moved = super().step(index, latents, velocity)
        return moved + self._shares[index] * (self._estimate - previous) if index in self._shares else moved
