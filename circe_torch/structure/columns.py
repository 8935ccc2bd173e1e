"""Sums over the distances within one column, none of which needs the n×n matrix.

A column holds the training rows k. Its methods take `rows` i, which may be those rows or new ones.
D is the distance divided by its mean over all pairs of training rows.
"""

import numpy as np


class NumberColumn:
    """A column of quantities, with distance |xᵢ − xₖ|."""

    def __init__(self, values: np.ndarray) -> None:
        n = len(values)
        self.order = np.argsort(values)
        self.centre = float(values[self.order[n // 2]])
        ordered = values[self.order] - self.centre
        self.mean_distance = float((2 * np.arange(n) + 1 - n) / n**2 @ ordered * 2)
        self.ordered = ordered / self.mean_distance
        self.rows = self.prepare(values)
        self.ranks = np.empty_like(self.order)
        self.ranks[self.order] = np.arange(n)

    def prepare(self, values: np.ndarray) -> np.ndarray:
        """Put raw values in the form that the other methods take."""
        return (values - self.centre) / self.mean_distance

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """Dᵢₖ."""
        gaps = rows[:, None] - self.rows
        return np.abs(gaps, out=gaps)

    def weighted_sums(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σₖ wₖ Dᵢₖ for each w in the last axis of ``weights``."""
        weights = weights[..., self.order]
        running = _running_sums(np.stack([weights, weights * self.ordered]))
        signed = 2 * running[..., self._below(rows)] - running[..., -1:]
        return rows * signed[0] - signed[1]

    def sums_within(self, rows: np.ndarray, own: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Σ Dᵢₖ over the training rows k whose class, in ``classes``, is row i's ``own``."""
        stride = len(classes) + 1
        keys = np.sort(classes * stride + self.ranks)
        running = _running_sums(self.ordered[keys % stride])
        ends = own * stride, own * stride + self._below(rows), (own + 1) * stride
        first, middle, last = np.searchsorted(keys, ends)
        below, above = running[middle] - running[first], running[last] - running[middle]
        return rows * (2 * middle - first - last) - below + above

    def square_sums(self, rows: np.ndarray) -> np.ndarray:
        """Σₖ Dᵢₖ²."""
        return len(self.rows) * ((rows - self.rows.mean()) ** 2 + self.rows.var())

    def overlap_terms(self, rows: np.ndarray) -> np.ndarray:
        """What `overlaps` needs to know of each row."""
        running = _running_sums(self.ordered ** np.arange(3)[:, None])
        count, total, squares = running[:, self._below(rows)]
        slope, offset = rows * count - total, squares - rows * total
        return np.column_stack([rows, np.ones(len(rows)), slope, offset])

    def overlaps(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Σₖ Dₐₖ D_bk for all a and b, from their `overlap_terms`.

        (xₐ − xₖ)(x_b − xₖ) is negative just where xₖ lies between the two, and its sum over that
        stretch is a difference of running sums.
        """
        sums = left @ (right[:, [2, 3, 0, 1]] * [2, 2, -2, -2]).T
        np.abs(sums, out=sums)
        n, total, squares = len(self.rows), self.rows.sum(), self.rows @ self.rows
        sums += left[:, :2] @ [[n, -total], [-total, squares]] @ right[:, :2].T
        return sums

    def _below(self, rows: np.ndarray) -> np.ndarray:
        """How many training rows lie below each row. Ties may count or not, as they add zero."""
        return self.ranks if rows is self.rows else np.searchsorted(self.ordered, rows)


class LabelColumn:
    """A column of labels, with distance 1 between different labels."""

    def __init__(self, values: np.ndarray) -> None:
        self.labels, self.rows, counts = np.unique(values, return_inverse=True, return_counts=True)
        self.counts = np.append(counts, 0)  # the last class holds the labels not seen here
        self.mean_distance = float(1 - np.sum((counts / len(values)) ** 2))

    def prepare(self, values: np.ndarray) -> np.ndarray:
        seen = np.isin(values, self.labels)
        return np.where(seen, np.searchsorted(self.labels, values), len(self.labels))

    def distances(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, None] != self.rows) / self.mean_distance

    def weighted_sums(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        by_class = np.zeros((len(self.counts), *weights.shape[:-1]))
        np.add.at(by_class, self.rows, weights.T)
        return (by_class.sum(0) - by_class[rows]).T / self.mean_distance

    def sums_within(self, rows: np.ndarray, own: np.ndarray, classes: np.ndarray) -> np.ndarray:
        stride = len(self.counts)
        keys, key = np.sort(classes * stride + self.rows), own * stride + rows
        first, last, start, stop = np.searchsorted(
            keys, [key - rows, key - rows + stride, key, key + 1]
        )
        return (last - first - (stop - start)) / self.mean_distance

    def square_sums(self, rows: np.ndarray) -> np.ndarray:
        return (len(self.rows) - self.counts[rows]) / self.mean_distance**2

    def overlap_terms(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def overlaps(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        excluded = self.counts[left][:, None] + (left[:, None] != right) * self.counts[right]
        return (len(self.rows) - excluded) / self.mean_distance**2

    def product_sums(self, rows: np.ndarray, other: "Column", other_rows: np.ndarray) -> np.ndarray:
        """Σₖ Dᵢₖ D′ᵢₖ, where D′ is the distance in ``other``."""
        everywhere = other.weighted_sums(other_rows, np.ones(len(self.rows)))
        return (everywhere - other.sums_within(other_rows, rows, self.rows)) / self.mean_distance


Column = NumberColumn | LabelColumn


def _running_sums(values: np.ndarray) -> np.ndarray:
    """Sums of the first 0, 1, ..., n entries of the last axis."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=sums[..., 1:])
    return sums
