"""Sums of products of distances in two columns, in O(n log n) time."""

import numpy as np

# Columns are taken in batches of about this many entries, which keeps the work in cache.
BATCH_ENTRIES = 2**15


def distance_product_sums(x: np.ndarray, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Σₖ wₖ |xᵢ − xₖ| |yᵢ − yₖ| for every row i and every column y.

    With |d| = d·(2·[d > 0] − 1), the sum splits into sums of (xᵢ − xₖ)(yᵢ − yₖ) over the rows
    below i in x, in y and in both. Tied rows add zero, so ties may be broken in any way.

    Args:
        x: One column, shape (n,).
        others: The columns y, one per row of this array, shape (columns, n).
        weights: w, shape (n,).
    """
    by_x = np.argsort(x)
    sums = np.empty(others.shape)
    step = max(1, BATCH_ENTRIES // len(x))
    for start in range(0, len(others), step):
        batch = slice(start, start + step)
        sums[batch, by_x] = _sums_in_x_order(x[by_x], others[batch][:, by_x], weights[by_x])
    return sums


def _sums_in_x_order(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    columns, n = y.shape
    x, one = np.broadcast_to(x, y.shape), np.ones(y.shape)
    # wₖ(xᵢ − xₖ)(yᵢ − yₖ) is the dot product of query i with term k.
    terms = np.stack([one, x, y, x * y], axis=-1) * weights[:, None]
    queries = np.stack([x * y, -y, -x, one], axis=-1)
    below_in_x = terms.cumsum(axis=1)
    sums = _dot(queries, below_in_x[:, -1:] - 2 * below_in_x)

    by_y = np.argsort(y, axis=1) + n * np.arange(columns)[:, None]
    terms, queries = _rows(terms, by_y), _rows(queries, by_y)
    ranks = np.empty((columns, n), dtype=np.intp)
    ranks.ravel()[by_y] = np.arange(n)
    below_in_both = _dominated_sums(ranks, terms, queries)
    sums.ravel()[by_y] += 4 * below_in_both - 2 * _dot(queries, terms.cumsum(axis=1))
    return sums


def _dominated_sums(ranks: np.ndarray, terms: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Sum queryᵢ · termₖ over the k that come earlier in `ranks` and have a lower rank.

    This is a radix sort from the top bit down. Two ranks first differ at exactly one bit; until
    then they share a group, in their original order, and there the higher one collects the lower.
    `terms`, `queries` and the result are indexed by rank.
    """
    columns, n = ranks.shape
    column = np.arange(columns)[:, None]
    entries = ranks + n * column
    sums = np.zeros(columns * n)
    for bit in reversed(range((n - 1).bit_length())):
        is_high = ((entries - n * column) & (1 << bit)) != 0
        places = np.flatnonzero(is_high).reshape(columns, -1)
        highs = entries.take(places)
        lows = entries.take(np.flatnonzero(~is_high)).reshape(columns, -1)

        width = lows.shape[1] + 1
        running = np.zeros((columns, width, terms.shape[-1]))
        np.cumsum(_rows(terms, lows), axis=1, out=running[:, 1:])
        nth_high = np.arange(highs.shape[1])
        lows_before = places - nth_high + (width - n) * column
        lows_before_group = (nth_high >> bit << bit) + width * column
        collected = _rows(running, lows_before) - _rows(running, lows_before_group)
        sums[highs] += _dot(_rows(queries, highs), collected)

        goes_high = (np.arange(n) & (1 << bit)) != 0
        entries[:, ~goes_high], entries[:, goes_high] = lows, highs
    return sums.reshape(columns, n)


def _rows(array: np.ndarray, index: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1]).take(index, axis=0)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)
