"""What every host's patch shares: the state of a forward pass, and the way from a layer to the rule.

A patch reads the host once for each forward pass (`begin`). Layers then find that pass through their thread, so they
hold no state that changes, and compiled layers never recompile for a new step or layout.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from dar.config import Config, acts_at, acts_in, limits_time
from dar.errors import InputError, NotAppliedError
from dar.kernels import backend_of, choose_kernel
from dar.kernels.common import Weighing, stage, weighted
from dar.layout import Layout, Step
from dar.patches.recorder import recorder_of
from dar.patches.steps import IntervalWatch, scheduler_step
from dar.rule import (
    OPERATOR_OPTIONS,
    check_tensors,
    empty_weights,
    layout_per_row,
    needs_operator,
    weigh_rows,
    weight_per_key,
)

PATCH_ATTRIBUTE = "_dar_patch"

_thread = threading.local()
_counting = threading.Lock()


class Patch(ABC):
    """DAR on one model. It holds plain data only, so a deep copy of the model gets a patch of its own."""

    def __init__(self, model: torch.nn.Module, config: Config, layer_count: int) -> None:
        """Checks that the patch can work, and changes nothing: an earlier patch may still be in place."""
        self.model, self.config, self.calls = model, config, 0
        self.sites: dict[int, Site] = {}
        self.follow_layers(layer_count)
        # Layers that a pass has reached. A step cache skips layers, but none before it has computed them once.
        self.proven: set[int] = set()
        self.backend: str | None = None  # The one that ran last.
        self.watch = IntervalWatch(config.interval)

    def follow_layers(self, count: int) -> None:
        """Makes a site for each chosen layer of the `count` that the model has now."""
        config = self.config
        if config.layers is not None and config.layers[-1] >= count:
            raise InputError(f"layers names {config.layers[-1]}, but this model's run from 0 to {count - 1}.")
        self.sites = {n: self.sites.get(n) or Site(n, config) for n in range(count) if acts_in(config, n)}

    @classmethod
    @abstractmethod
    def recognise(cls, target: Any) -> torch.nn.Module | None:
        """The module to patch, if `target` is this host's model or holds it."""

    def check_owner(self, target: Any) -> None:  # noqa: B027
        """Raises if `target`, the object given to `dar.apply`, would keep DAR from working."""

    @abstractmethod
    def install(self) -> None: ...

    @abstractmethod
    def uninstall(self) -> None:
        """Leaves the model as it was found."""

    def begin(
        self,
        layouts: Layout | Sequence[Layout],
        time: Tensor | float | None,
        keys: int | None = None,
        step: Step | None = None,
    ) -> "Forward":
        """Opens a denoising pass on this thread, whether or not it has references.

        Args:
            layouts: One for all batch rows, or one for each.
            time: Flow time from 0 (noise) to 1, for all rows or each. Read only if an interval or a trace needs it.
            keys: How many keys each attention call must have, if known.
            step: Where the sampler is, if the host says so. Its exact time replaces `time`.
        """
        outer = getattr(_thread, "forward", None)
        # A pass of this same model can only be left over from an interrupt.
        outer = outer.outer if outer and outer.patch is self else outer
        _thread.forward = Forward(self, layouts, step.time if step else time, keys, step, outer)
        return _thread.forward

    def end(self, completed: bool = True) -> None:
        """Closes the pass. If it `completed`, raises when a layer that should have acted never ran DAR."""
        forward = getattr(_thread, "forward", None)
        if forward is None or forward.patch is not self:
            return
        _thread.forward = forward.outer
        if completed and (missed := [n for n in self.sites if n not in self.proven and forward.should_act(n)]):
            raise NotAppliedError(
                f"This forward pass has references, but the attention of layers {missed} never reached DAR. "
                "Something replaced or skipped it: restore the stock attention, or leave those layers out with layers=."
            )


class Site:
    """One attention layer in which DAR acts."""

    def __init__(self, layer: int, config: Config) -> None:
        self.layer, self.config = layer, config
        # Compiled code would be specialised on an int, and so compiled again for each layer.
        self._layer_tensor = torch.tensor(layer, device="cpu")

    def rebalance(self, query: Tensor, key: Tensor, scale: float | None = None, *, inplace: bool = False) -> Tensor:
        """The keys to attend with; all tensors are (batch, tokens, heads, dim).

        `inplace` says that nothing else reads `key`, so it may be written to. Use the result either way.
        """
        if needs_operator(key):
            return weighted(key, _site_weights(query.detach(), key.detach(), self._layer_tensor, scale))
        forward = _current_forward()
        layouts = forward.reach(self.layer, query, key)
        if layouts:
            key = key if inplace else key.clone()
            forward.weigh(self.layer, query, key, layouts, scale, scale_keys=True)
        return key


class Forward:
    """One denoising pass of one guidance branch."""

    def __init__(
        self,
        patch: Patch,
        layouts: Layout | Sequence[Layout],
        time: Tensor | float | None,
        keys: int | None,
        step: Step | None,
        outer: "Forward | None",
    ) -> None:
        self.patch, self.layouts, self.keys, self.outer = patch, layouts, keys, outer
        self._rows = [layouts] if isinstance(layouts, Layout) else layouts
        self._times: list[float | None] = [None]
        recorder, timed = recorder_of(patch.model), any(limits_time(site.config) for site in patch.sites.values())
        index, count = (step.index, step.count) if step else scheduler_step() if recorder or timed else (None, 0)
        if time is not None and timed:
            self._times = time.flatten().tolist() if isinstance(time, Tensor) else [time]
            if any(row.references for row in self._rows):
                patch.watch.note(self._times[0], any(map(self.should_act, patch.sites)), index == count - 1)  # type: ignore[arg-type]
        self._record = recorder.open_pass(time, index) if recorder else None

    def resume(self) -> None:
        """For a host that takes several guidance branches through its layers side by side."""
        _thread.forward = self

    def should_act(self, layer: int) -> bool:
        rows = [self.layouts] * len(self._times) if isinstance(self.layouts, Layout) else self.layouts
        return bool(self._acting(layer, rows))

    def reach(self, layer: int, query: Tensor, key: Tensor) -> Sequence[Layout]:
        """The layout of each row in this layer, or none if there is nothing to do."""
        self.patch.proven.add(layer)
        if not any(row.references for row in self._rows):
            return ()
        check_tensors(query, key)
        if self.keys not in (None, key.shape[1]):
            raise NotAppliedError(
                f"Layer {layer} attends to {key.shape[1]} keys, but the model's inputs make {self.keys}, so DAR cannot "
                "tell which are the references. Turn off whatever adds, merges or shards tokens."
            )
        return self._acting(layer, layout_per_row(self.layouts, len(key)))

    def _acting(self, layer: int, rows: Sequence[Layout]) -> Sequence[Layout]:
        config = self.patch.sites[layer].config
        if limits_time(config):
            times = self._times if len(self._times) == len(rows) else self._times[:1] * len(rows)
            rows = [row if acts_at(config, time) else Layout(row.target) for row, time in zip(rows, times, strict=True)]
        return rows if any(row.references for row in rows) else ()

    def weigh(
        self, layer: int, query: Tensor, key: Tensor, layouts: Sequence[Layout], scale: float | None, scale_keys: bool
    ) -> dict[int, Weighing]:
        config = self.patch.sites[layer].config
        with stage("rebalance"):
            weighings = weigh_rows(query, key, layouts, config, scale, scale_keys=scale_keys)
        with _counting:
            self.patch.calls += 1
        self.patch.backend = backend_of(choose_kernel(config.backend, query, key))
        if self._record is not None:
            scaled = key if scale_keys else weighted(key, weight_per_key(key, layouts, weighings))
            after = weigh_rows(query, scaled, layouts, config, scale, scale_keys=False)
            for row, before in weighings.items():
                summed = min(config.queries, layouts[row].target.tokens) * query.shape[2]
                self._record(layer, row, layouts[row], before, after[row].scores, summed)
        return weighings


def _current_forward() -> Forward:
    forward = getattr(_thread, "forward", None)
    if forward is None:
        raise NotAppliedError(
            "A patched layer ran outside its model's forward pass, so DAR does not know where the references are. "
            "Call model(...), not model.forward(...) or a single block."
        )
    return forward


@torch.library.custom_op("dar::site_weights", mutates_args=(), **OPERATOR_OPTIONS)  # type: ignore[call-overload]
def _site_weights(query: Tensor, key: Tensor, layer: Tensor, scale: Optional[float]) -> Tensor:  # noqa: UP045
    forward, index = _current_forward(), int(layer)
    layouts = forward.reach(index, query, key)
    weighings = forward.weigh(index, query, key, layouts, scale, scale_keys=False) if layouts else {}
    return weight_per_key(key, layouts, weighings)


_site_weights.register_fake(lambda query, key, layer, scale: empty_weights(key))
