"""What an upstream cache holds. It is kept on the cache object, so that it lives through deep copies of a context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from dar.layout import Layout, Span

_ATTRIBUTE = "_dar_samples"


@dataclass(frozen=True)
class Sample:
    """One sample of a packed batch. Rows count from its own first one."""

    length: int = 0
    references: tuple[Span, ...] = ()
    ends_with_latents: bool = False

    def with_text(self, rows: int) -> "Sample":
        return Sample(self.length + rows, self.references)

    def with_picture(self, rows: int, grid: tuple[int, int] | None, latents: bool) -> "Sample":
        """ViT tokens that come straight after VAE tokens show the same picture. `rows` counts the two markers."""
        pictures = len({span.image for span in self.references})
        image = pictures - 1 if self.ends_with_latents and not latents else pictures
        span = Span(self.length + 1, self.length + rows - 1, image, grid)
        return Sample(self.length + rows, (*self.references, span), latents)


def samples_in(cache: Any, lengths: Sequence[int]) -> Sequence[Sample] | None:
    """None if any of the cache's rows were added while no patch was watching."""
    if not any(lengths):
        return [Sample()] * len(lengths)
    samples = getattr(cache, _ATTRIBUTE, ())
    return samples if [sample.length for sample in samples] == list(lengths) else None


def note_samples(cache: Any, samples: Sequence[Sample]) -> None:
    setattr(cache, _ATTRIBUTE, tuple(samples))


def packed_layouts(samples: Sequence[Sample], queries: Sequence[int]) -> list[Layout]:
    """Samples follow one another, and each one's keys are its cache and then its own block."""
    first_queries = accumulate(queries, initial=0)
    first_keys = accumulate((sample.length + rows for sample, rows in zip(samples, queries, strict=True)), initial=0)
    return [
        Layout(
            (query + 1, query + rows - 1),
            [replace(span, start=key + span.start, stop=key + span.stop) for span in sample.references],
        )
        for sample, rows, query, key in zip(samples, queries, first_queries, first_keys, strict=False)
    ]


def grids_from(places: Sequence[int], counts: Sequence[int], side: int) -> list[tuple[int, int] | None]:
    """Each picture's grid, from the rows that its tokens take in a position table with `side` columns."""
    if len(places) != sum(counts):
        return [None] * len(counts)
    grids: list[tuple[int, int] | None] = []
    for start, count in zip(accumulate(counts, initial=0), counts, strict=False):
        rows = len({place // side for place in places[start : start + count]})
        grids.append((rows, count // rows) if count % rows == 0 else None)
    return grids
