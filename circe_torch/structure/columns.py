"""Sums over the distances within one column, none of which needs the n×n matrix.

A column holds the training rows k. Its methods take `rows` i, which may be those rows or new ones.
D is the distance divided by its mean over all pairs of training rows.
"""

import numpy as np


class NumberColumn:
    """A column of quantities, with distance |xᵢ − xₖ|."""

    def __init__(self, values: np.ndarray) -> None:
        n = len(values)
        self.centre = float(np.median(values))
        self.order = np.argsort(values)
        ordered = values[self.order] - self.centre
        self.mean_distance = float((2 * np.arange(n) + 1 - n) / n**2 @ ordered * 2)
        self.ordered = ordered / self.mean_distance
        self.rows = self.prepare(values)

    def prepare(self, values: np.ndarray) -> np.ndarray:
        """Put raw values in the form that the other methods take."""
        return (values - self.centre) / self.mean_distance

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """Dᵢₖ."""
        return np.abs(rows[:, None] - self.rows)

    def weighted_sums(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σₖ wₖ Dᵢₖ for each w in the last axis of ``weights``."""
        weights = weights[..., self.order]
        running = _running_sums(np.stack([weights, weights * self.ordered]))
        signed = 2 * running[..., np.searchsorted(self.ordered, rows)] - running[..., -1:]
        return rows * signed[0] - signed[1]

    def square_sums(self, rows: np.ndarray) -> np.ndarray:
        """Σₖ Dᵢₖ²."""
        return len(self.rows) * ((rows - self.rows.mean()) ** 2 + self.rows.var())

    def overlap_terms(self, rows: np.ndarray) -> np.ndarray:
        """What `overlaps` needs to know of each row."""
        running = _running_sums(self.ordered ** np.arange(3)[:, None])
        count, total, squares = running[:, np.searchsorted(self.ordered, rows)]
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

    def square_sums(self, rows: np.ndarray) -> np.ndarray:
        return (len(self.rows) - self.counts[rows]) / self.mean_distance**2

    def overlap_terms(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def overlaps(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        excluded = self.counts[left][:, None] + (left[:, None] != right) * self.counts[right]
        return (len(self.rows) - excluded) / self.mean_distance**2

    def product_sums(self, rows: np.ndarray, other: "Column", other_rows: np.ndarray) -> np.ndarray:
        """Σₖ Dᵢₖ D′ᵢₖ, where D′ is the distance in ``other``."""
        sums = np.empty(len(rows))
        for label in np.unique(rows):
            members = rows == label
            sums[members] = other.weighted_sums(other_rows[members], 1.0 * (self.rows != label))
        return sums / self.mean_distance


Column = NumberColumn | LabelColumn


def _running_sums(values: np.ndarray) -> np.ndarray:
    """Sums of the first 0, 1, ..., n entries of the last axis."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=sums[..., 1:])
    return sums
