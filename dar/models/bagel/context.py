"""What the model has read so far: its keys and values, and where the pictures are among them."""

from dataclasses import dataclass, field

from torch import Tensor

from dar.layout import Span

# Think mode appends one row at a time, and should not copy the cache for each.
_SPARE_ROWS = 512


class Cache:
    """Each layer's keys and values as one (2, rows, kv heads, dim) tensor on that layer's device."""

    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}

    def read(self, layer: int, rows: int) -> Tensor:
        return self._layers[layer][:, :rows]

    def extend(self, layer: int, kept: int, rows: int, like: Tensor) -> Tensor:
        """A view of the first `kept` rows, followed by `rows` more for the caller to fill."""
        stored = self._layers.get(layer)
        if stored is None or stored.shape[1] < kept + rows:
            grown = like.new_empty(2, kept + rows + _SPARE_ROWS, *like.shape[-2:])
            if kept:
                grown[:, :kept] = self.read(layer, kept)
            self._layers[layer] = grown
        return self.read(layer, kept + rows)


@dataclass(frozen=True)
class Context:
    """The first `length` rows of a cache.

    Reading more gives a longer context on the same cache, so an earlier one is a view that costs nothing. Reading
    from an earlier one again overwrites the rows after it.

    Attributes:
        position: The rotary position of whatever comes next.
        references: The rows of each picture's VAE and ViT tokens, without their markers.
    """

    cache: Cache = field(default_factory=Cache)
    length: int = 0
    position: int = 0
    references: tuple[Span, ...] = ()
