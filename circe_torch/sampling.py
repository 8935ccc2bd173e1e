"""Reproducible choices of rows, which leave the global random state alone."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_ENTRIES = 2**20
"""Matrix entries to work on at once: enough for BLAS, few enough for the cache."""


def seeded(seed: int) -> torch.Generator:
    """A CPU generator, so that a seed means the same on every device."""
    return torch.Generator().manual_seed(int(seed))


def fixed_normals(rows: int, columns: int, like: Tensor) -> Tensor:
    """Standard normal draws that are the same at every call."""
    return torch.randn(rows, columns, generator=seeded(0), dtype=torch.float32).to(like)


def spread_rows(rows: int, count: int) -> Tensor:
    """At most ``count`` row numbers: one at random from each of as many equal stretches."""
    if rows <= count:
        return torch.arange(rows)
    edges = torch.arange(count + 1) * rows // count
    return (
        edges[:-1]
        + (torch.rand(count, generator=seeded(0), dtype=torch.float64) * edges.diff()).long()
    )


def subsample(values: Tensor, count: int) -> Tensor:
    """At most ``count`` rows from all over ``values``, even if these are sorted."""
    return values if len(values) <= count else values[spread_rows(len(values), count)]


def chunks(rows: int, width: int, least: int = 256) -> Iterator[slice]:
    """Slices that cover ``rows`` rows of ``width`` entries in pieces of bounded size.

    A piece has at least ``least`` rows, since BLAS is slow on fewer.
    """
    step = max(least, CHUNK_ENTRIES // max(width, 1))
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))
