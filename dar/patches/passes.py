"""The state of one denoising pass, and the way from an attention layer to the rule.

A patch reads its host once for each pass. Layers then find that pass through their thread, so they hold no state that
changes, and compiled layers never recompile for a new step or layout.
"""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Optional

import torch
from torch import Tensor

from dar.config import Config, acts_at, limits_time
from dar.errors import NotAppliedError
from dar.kernels import backend_of, choose_kernel
from dar.kernels.common import stage, weighted
from dar.layout import Layout, Pass
from dar.patches.recorder import recorder_of
from dar.patches.steps import scheduler_step
from dar.rule import OPERATOR_OPTIONS, check_tensors, layout_per_row, needs_operator, ones_per_key, per_key, weigh_rows

if TYPE_CHECKING:
    from dar.patches.base import Patch


class _Running(threading.local):
    def __init__(self) -> None:
        self.state: PassState | None = None
        self.biased = False  # All that compiled layers know of the pass.


running = _Running()
_counting = threading.Lock()


class PatchedLayer:
    """One attention layer in which DAR acts."""

    def __init__(self, index: int, config: Config) -> None:
        self.index, self.config = index, config
        # Compiled code would be specialised on an int, and so compiled again for each layer.
        self._index_tensor = torch.tensor(index, device="cpu")

    def rebalance(
        self, query: Tensor, key: Tensor, scale: float | None, *, inplace: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The keys to attend with, and what to add to each one's logit, if anything: (batch, keys).

        Tensors are (batch, tokens, heads, dim). `inplace` says that nothing else reads `key`, so it may be written to.
        """
        if needs_operator(key):
            weights, bias = _weights_and_bias(query.detach(), key.detach(), self._index_tensor, scale)
            return weighted(key, weights), bias if running.biased else None
        state = current_pass()
        if not (layouts := state.enter(self.index, query, key)):
            return key, None
        key = key if inplace else key.clone()
        return key, state.weigh(self.index, query, key, layouts, scale, scale_keys=True)[1]


class PassState:
    """One denoising pass of one guidance branch."""

    def __init__(self, patch: "Patch", described: Pass, outer: "PassState | None") -> None:
        self.patch, self.layouts, self.keys, self.outer = patch, described.layouts, described.keys, outer
        self.branches = [self]  # The passes that go through the layers side by side with this one.
        self.acted = False
        self._rows = [self.layouts] if isinstance(self.layouts, Layout) else self.layouts
        self._has_references = any(row.references for row in self._rows)
        self._times: list[float | None] = [None]
        step, time = described.step, described.step.time if described.step else described.time
        recorder, timed = recorder_of(patch.model), any(limits_time(one.config) for one in patch.layers.values())
        index, count = (step.index, step.count) if step else scheduler_step() if recorder or timed else (None, 0)
        self._last_step = index == count - 1
        if time is not None and timed:
            self._times = time.flatten().tolist() if isinstance(time, Tensor) else [time]
        self._record = recorder.open_pass(time, index, described.branch) if recorder else None
        self.biased = patch.key_bias is not None

    def finish(self) -> None:
        """Raises if a layer that should have acted has never reached DAR."""
        if missed := [n for n in self.patch.layers if n not in self.patch.reached and self._should_act(n)]:
            raise NotAppliedError(
                f"This forward pass has references, but the attention of layers {missed} never reached DAR. "
                "Something replaced or skipped it: restore the stock attention, or leave those layers out with layers=."
            )
        if self._has_references and self._times[0] is not None:
            self.patch.watch.note(self._times[0], self.acted, self._last_step)

    def _should_act(self, layer: int) -> bool:
        rows = [self.layouts] * len(self._times) if isinstance(self.layouts, Layout) else self.layouts
        return bool(self._acting(layer, rows))

    def _acting(self, layer: int, rows: Sequence[Layout]) -> Sequence[Layout]:
        config = self.patch.layers[layer].config
        if limits_time(config):
            times = self._times if len(self._times) == len(rows) else self._times[:1] * len(rows)
            rows = [row if acts_at(config, time) else Layout(row.target) for row, time in zip(rows, times, strict=True)]
        return rows if any(row.references for row in rows) else ()

    def enter(self, layer: int, query: Tensor, key: Tensor) -> Sequence[Layout]:
        """The layout of each row in this layer, or none if there is nothing to do."""
        self.patch.reached.add(layer)
        if not self._has_references:
            return ()
        check_tensors(query, key)
        if self.keys not in (None, key.shape[1]):
            raise NotAppliedError(
                f"Layer {layer} attends to {key.shape[1]} keys, but the model's inputs make {self.keys}, so DAR cannot "
                "tell which are the references. Turn off whatever adds, merges or shards tokens."
            )
        rows = self._acting(layer, layout_per_row(self.layouts, len(key)))
        if self.patch.queries_are_last_keys and (skipped := key.shape[1] - query.shape[1]):
            rows = [Layout(row.target.shifted(-skipped), row.references) for row in rows]
        return rows

    def weigh(
        self, layer: int, query: Tensor, key: Tensor, layouts: Sequence[Layout], scale: float | None, scale_keys: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """What is left to apply, each (batch, keys): the keys' weights, unless `scale_keys`, and their bias."""
        config = self.patch.layers[layer].config
        with stage("rebalance"):
            weighings = weigh_rows(query, key, layouts, config, scale, scale_keys=scale_keys)
            weights = None if scale_keys else per_key(key, layouts, weighings)
            bias = self.patch.key_bias(layouts, key) if self.patch.key_bias else None
        with _counting:
            self.patch.calls += 1
        self.acted, self.patch.backend = True, backend_of(choose_kernel(config.backend, query, key))
        if self._record is not None:
            scaled = key if weights is None else weighted(key, weights)
            after = weigh_rows(query, scaled, layouts, config, scale, scale_keys=False)
            for row, before in weighings.items():
                summed = min(config.queries, layouts[row].target.tokens) * query.shape[2]
                self._record(layer, row, layouts[row], before, after[row].scores, summed)
        return weights, bias


def activate(state: PassState | None) -> None:
    running.state, running.biased = state, state is not None and state.biased


def current_pass() -> PassState:
    if running.state is None:
        raise NotAppliedError(
            "A patched layer ran outside its model's forward pass, so DAR does not know where the references are. "
            "Call model(...), not model.forward(...) or a single block."
        )
    return running.state


@torch.library.custom_op("dar::weights_and_bias", mutates_args=(), **OPERATOR_OPTIONS)  # type: ignore[call-overload]
def _weights_and_bias(query: Tensor, key: Tensor, layer: Tensor, scale: Optional[float]) -> tuple[Tensor, Tensor]:  # noqa: UP045
    state, index = current_pass(), int(layer)
    layouts = state.enter(index, query, key)
    weights, bias = state.weigh(index, query, key, layouts, scale, scale_keys=False) if layouts else (None, None)
    weights = ones_per_key(key) if weights is None else weights
    # A copy, since compiled code may reuse an operator's result as scratch space.
    return weights, torch.zeros_like(weights) if bias is None else bias.to(weights, copy=True)


_weights_and_bias.register_fake(lambda query, key, layer, scale: (ones_per_key(key), ones_per_key(key)))
