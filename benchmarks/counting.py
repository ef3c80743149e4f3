"""FLOPs, memory traffic, live memory and host syncs of a run. On meta tensors this needs no hardware."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry


@dataclass
class Counts:
    operators: int = 0
    flops: int = 0  # Of matmuls and attention.
    traffic: int = 0  # Bytes that operators read and write, with no credit for caches.
    peak: int = 0  # Bytes alive at once, beyond those there before.
    syncs: int = 0


def count(run: Callable[[], Any]) -> Counts:
    counts = Counts()
    with _Operators(counts) as operators, _Functions(counts, operators):
        run()
    return counts


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Operators(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.alive = counts, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.counts.flops += formula(*args, **(kwargs or {}), out_val=output)
        elif func.__name__.startswith("_linear_pointwise"):
            self.counts.flops += 2 * output.numel() * args[0].shape[-1]
        self.counts.syncs += bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        ) and (func is not torch.ops.aten.index.Tensor or any(index.dtype == torch.bool for index in _tensors(args[1])))
        inputs = _tensors((args, kwargs))
        given = {tensor.untyped_storage()._cdata for tensor in inputs}
        fresh = [tensor for tensor in _tensors(output) if tensor.untyped_storage()._cdata not in given]
        for tensor in fresh:
            self._change(size := tensor.untyped_storage().nbytes())
            weakref.finalize(tensor.untyped_storage(), self._change, -size)
        if (fresh or func._schema.is_mutable) and "empty" not in func.__name__:
            # A gather or scatter touches only the rows that it moves.
            partial = func.__name__.startswith(("index", "gather", "embedding"))
            self.note([*inputs[1:], *(fresh or inputs[-1:])] if partial else [*inputs, *_tensors(output)])
        return output

    def note(self, touched: list[Tensor]) -> None:
        self.counts.operators += 1
        self.counts.traffic += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in touched)

    def _change(self, size: int) -> None:
        self.alive += size
        self.counts.peak = max(self.counts.peak, self.alive)


class _Functions(TorchFunctionMode):
    """Counts attention and RMS norm as the single kernels that they are on a GPU. They return no real values."""

    def __init__(self, counts: Counts, operators: _Operators) -> None:
        super().__init__()
        self.counts, self.operators = counts, operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.scaled_dot_product_attention, F.rms_norm):
            inputs = _tensors((args, kwargs))
            if func is not F.rms_norm:
                self.counts.flops += 4 * inputs[0].numel() * inputs[1].shape[-2]
            output = torch.empty_like(inputs[0])
            self.operators.note([*inputs, output])
            return output
        self.counts.syncs += func in (Tensor.tolist, Tensor.cpu)
        return func(*args, **(kwargs or {}))
