"""The sum over all pairs of rows of the product of their distances in two columns."""

import numpy as np

from circe_torch.structure.dominance import BATCH_ENTRIES

SMALLEST_GROUP = 8
"""Within groups of this many rows, or up to twice as many, visiting each pair beats sorting."""


def distance_product_totals(
    x: np.ndarray, order: np.ndarray, ranks: np.ndarray, ordered: np.ndarray
) -> np.ndarray:
    """Return Σᵢₖ |xᵢ − xₖ| |yᵢ − yₖ| for each of m columns y, in O(n log² n) time each.

    The sum is 2 Σᵢ xᵢ Σₖ sign(xᵢ − xₖ) |yᵢ − yₖ|. Halve the rows by x again and again. Every k lies
    in the sibling of just one of i's groups g, on one side sᵢ = ±1 of it. With
    Aᵢ(g) = Σ_{k in g} |yᵢ − yₖ|, which a sort and a running sum give, the inner sum is therefore
    Σ_g sᵢ(g) (Aᵢ(parent of g) − Aᵢ(g)).

    Args:
        x: (n,) the first column, sorted.
        order: (n,) the rows in that order.
        ranks: (m, n) each row's rank in each y, from 0.
        ordered: (m, n) each y, sorted.
    """
    halvings = max((len(x) // SMALLEST_GROUP).bit_length() - 1, 0)
    smallest = -(-len(x) // 2**halvings)
    size = smallest << halvings
    # Rows of zeros before the first fill the groups, and their share is taken off at the end.
    padding, x = size - len(x), np.pad(x - x[0], (size - len(x), 0))
    ordered = np.pad(ordered - ordered[:, :1], ((0, 0), (padding, 0)))
    ranks = np.hstack([np.tile(np.arange(padding), (len(ranks), 1)), ranks[:, order] + padding])
    step = max(1, BATCH_ENTRIES // size)
    batches = (slice(start, start + step) for start in range(0, len(ranks), step))
    return np.concatenate([_totals(x, ranks[j], ordered[j], smallest, padding) for j in batches])


def _totals(
    x: np.ndarray, ranks: np.ndarray, ordered: np.ndarray, smallest: int, padding: int
) -> np.ndarray:
    columns, size = ranks.shape
    places, bits = np.arange(size), (size - 1).bit_length()
    ranks = ranks + size * np.arange(columns)[:, None]
    y = ordered.take(ranks)
    totals = -padding * (y @ x)

    def sides(group: int) -> np.ndarray:
        return (
            np.tile(np.repeat([-1.0, 1.0], group), size // (2 * group)) if group < size else 0 * x
        )

    side, group = sides(smallest), smallest
    xs, ys = x.reshape(-1, group).T, y.reshape(columns, -1, group).swapaxes(1, 2).copy()
    own = (side * x).reshape(-1, group).T
    for lag in range(1, group):
        weights = xs[lag:] - xs[:-lag] - own[lag:] - own[:-lag]
        totals += np.abs(ys[:, lag:] - ys[:, :-lag]).reshape(columns, -1) @ weights.ravel()

    # A key holds a row's rank in y above its place in x, so that one sort of integers moves both.
    keys = (ranks << bits | places).astype(np.min_scalar_type(columns * size << bits))
    while group < size:
        group *= 2
        side, weights = (parent := sides(group)), (side - parent) * x
        keys = keys.reshape(columns, -1, group)
        keys.sort()
        y = ordered.take(keys >> bits)
        running = y.cumsum(2)
        y *= 2 * places[:group] + 2 - group
        y += running[:, :, -1:]
        y -= 2 * running
        totals += np.einsum("jgi,jgi->j", y, weights.take(keys & (2**bits - 1)))
    return 2 * totals
