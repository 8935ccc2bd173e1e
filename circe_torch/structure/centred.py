"""The doubly centred distances Z of a table, and the products of them that the kernels need."""

from collections.abc import Iterator

import numpy as np

from circe_torch.inputs import Data, read_aligned
from circe_torch.sampling import chunks
from circe_torch.structure.columns import Column, LabelColumn, NumberColumn
from circe_torch.structure.dominance import distance_product_sums
from circe_torch.structure.totals import distance_product_totals

MAX_ENTRIES = 2**29
"""The largest result, 4 GB of float64."""

BLOCK_ENTRIES = 2**16
"""Of an n×n result, to fill at once: few enough for the cache."""

DENSE_ROWS = 300
"""Up to this many rows, visiting every pair of them beats sorting."""


def require_size(entries: int, what: str, advice: str) -> None:
    """Refuse a result that would not fit in memory."""
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"{what} would take {entries * 8 / 2**30:.0f} GB, over the limit of "
            f"{MAX_ENTRIES * 8 // 2**30} GB: {advice}"
        )


class CentredDistances:
    """Zʲᵢₖ = Dʲᵢₖ − (mean of row i) − (mean of column k) + 1, held implicitly.

    k runs over the training rows and j over the columns that vary. Row i may be a new one: its
    mean is then its mean distance to the training rows.

    Attributes:
        varying: The positions in the table of the columns that are not constant.
        rows: The training rows, one array for each of those columns.
    """

    def __init__(self, table: Data, name: str = "table") -> None:
        # A few recurring numbers still have an order, so only declared labels count as labels.
        (variable,) = read_aligned(2, **{name: table})
        self.schema = variable.schema.declared_only()
        labels, values = self.schema.labels, variable.values.cpu().numpy()
        if variable.schema.fractional:  # these were rounded to float32, as labels
            values = self.schema.encode(table).cpu().numpy()
        self.size = len(values)
        self.varying = np.flatnonzero((values != values[0]).any(0))
        self.columns: list[Column] = [
            (LabelColumn if j in labels else NumberColumn)(values[:, j]) for j in self.varying
        ]
        self.rows = [column.rows for column in self.columns]
        self.offsets = self.row_means(self.rows) - 1

    def prepare(self, table: Data) -> list[np.ndarray]:
        """Read new rows."""
        values = self.schema.read(table).values.cpu().numpy()
        return [c.prepare(values[:, j]) for c, j in zip(self.columns, self.varying, strict=True)]

    def row_means(self, rows: list[np.ndarray]) -> np.ndarray:
        """The mean over k of Dʲᵢₖ, with shape (columns, rows)."""
        uniform = np.full(self.size, 1 / self.size)
        pairs = zip(self.columns, rows, strict=True)
        return np.array([column.weighted_sums(own, uniform) for column, own in pairs])

    def products(self, rows: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield Σₖ Zʲᵢₖ Zˡᵢₖ for each column j in turn, with shape (columns l ≥ j, rows i)."""
        means, offsets = self.row_means(rows), self.offsets
        for j, column in enumerate(self.columns):
            sums = self._distance_products(j, rows)
            sums -= column.weighted_sums(rows[j], offsets[j:])
            for total, other, own in zip(sums, self.columns[j:], rows[j:], strict=True):
                total -= other.weighted_sums(own, offsets[j])
            yield sums + (offsets[j:] @ offsets[j])[:, None] - self.size * means[j] * means[j:]

    def mean_products(self) -> np.ndarray:
        """The (m, m) means of `products` over the training rows, in a fraction of its time."""
        totals = self._dense_totals() if self.size <= DENSE_ROWS else self._sorted_totals()
        return totals / self.size - 2 * self.offsets @ self.offsets.T - self.size

    def _dense_totals(self) -> np.ndarray:
        """Σᵢₖ Dʲᵢₖ Dˡᵢₖ, from the distances themselves."""
        totals = np.zeros((len(self.columns),) * 2)
        for block in chunks(self.size, self.size * len(self.columns), least=1):
            distances = np.array([c.distances(c.rows[block]).ravel() for c in self.columns])
            totals += distances @ distances.T
        return totals

    def _sorted_totals(self) -> np.ndarray:
        """The same, by sorting."""
        totals = np.diag([column.square_sums(column.rows).sum() for column in self.columns])
        numbers = {j: c for j, c in enumerate(self.columns) if isinstance(c, NumberColumn)}
        ranks = np.array([column.ranks for column in numbers.values()])
        ordered = np.array([column.ordered for column in numbers.values()])
        for done, (j, column) in enumerate(list(numbers.items())[:-1], start=1):
            later = list(numbers)[done:]
            totals[j, later] = totals[later, j] = distance_product_totals(
                column.ordered, column.order, ranks[done:], ordered[done:]
            )
        for j, labels in enumerate(self.columns):
            for k, other in enumerate(self.columns):
                if isinstance(labels, LabelColumn) and (k in numbers or k > j):
                    sums = labels.product_sums(labels.rows, other, other.rows)
                    totals[j, k] = totals[k, j] = sums.sum()
        return totals

    def _distance_products(self, j: int, rows: list[np.ndarray]) -> np.ndarray:
        column = self.columns[j]
        sums = np.empty((len(rows) - j, len(rows[j])))
        sums[0] = column.square_sums(rows[j])
        numbers = []
        for place, other in enumerate(self.columns[j + 1 :], start=1):
            if isinstance(column, LabelColumn):
                sums[place] = column.product_sums(rows[j], other, rows[j + place])
            elif isinstance(other, LabelColumn):
                sums[place] = other.product_sums(rows[j + place], column, rows[j])
            else:
                numbers.append(place)
        if numbers:
            # New rows join the training rows with no weight, so that one sort serves both.
            parts = [rows] if rows is self.rows else [self.rows, rows]
            joined = np.hstack([[part[j + place] for place in (0, *numbers)] for part in parts])
            weights = 1.0 * (np.arange(joined.shape[1]) < self.size)
            sums[numbers] = distance_product_sums(joined[0], joined[1:], weights)[
                :, -len(rows[j]) :
            ]
        return sums

    def summed(self, rows: list[np.ndarray]) -> np.ndarray:
        """S = Σⱼ Zʲ, with shape (rows, training rows)."""
        total = -self.row_means(rows).sum(0)[:, None] - self.offsets.sum(0)
        for block in self._blocks(len(total)):
            for column, own in zip(self.columns, rows, strict=True):
                total[block] += column.distances(own[block])
        return total

    def overlaps(self, rows: list[np.ndarray]) -> np.ndarray:
        """G = Σⱼ Σₖ Zʲᵢₖ Zʲ_bk for each row i and training row b."""
        total = -self.size * self.row_means(rows).T @ (self.offsets + 1)
        total -= self._offset_sums(rows)[:, None]
        total -= self._offset_sums(self.rows) - np.sum(self.offsets**2)
        terms = [
            (column, column.overlap_terms(own), column.overlap_terms(column.rows))
            for column, own in zip(self.columns, rows, strict=True)
        ]
        for block in self._blocks(len(total)):
            for column, left, right in terms:
                total[block] += column.overlaps(left[block], right)
        return total

    def square_norms(self, rows: list[np.ndarray]) -> np.ndarray:
        """Σⱼ Σₖ (Zʲᵢₖ)² for each row i."""
        squares = sum(c.square_sums(own) for c, own in zip(self.columns, rows, strict=True))
        centring = np.sum(self.offsets**2) - self.size * np.sum(self.row_means(rows) ** 2, axis=0)
        return squares - 2 * self._offset_sums(rows) + centring

    def _offset_sums(self, rows: list[np.ndarray]) -> np.ndarray:
        triples = zip(self.columns, rows, self.offsets, strict=True)
        return np.sum([c.weighted_sums(own, offsets) for c, own, offsets in triples], axis=0)

    def _blocks(self, rows: int) -> Iterator[slice]:
        step = max(16, BLOCK_ENTRIES // self.size)
        return (slice(start, start + step) for start in range(0, rows, step))
