"""Regress each column on a few terms of other columns, along the edges of an acyclic graph."""

from typing import NamedTuple

import numpy as np

MAX_TERMS = 8
"""For each column. A sparse graph needs far fewer rows than a full covariance matrix."""

_COLLINEAR = 1e-6  # a term with less than this share of its variance left adds only rounding error


class Graphs(NamedTuple):
    """The regressions of m columns on p terms, in each of b data sets.

    Attributes:
        to_residuals: (b, p, m) maps centred terms to each column's residual.
        variances: (b, m) of the residuals.
        costs: (b,) the penalty of the chosen terms, in nats.
    """

    to_residuals: np.ndarray
    variances: np.ndarray
    costs: np.ndarray


def grow_graphs(covariances: np.ndarray, rows: np.ndarray, floors: np.ndarray) -> Graphs:
    """Add the term that helps most and closes no cycle, for as long as one pays for itself.

    A term with partial correlation r gains −(n/2) log(1 − r²) nats and costs log(nm)/2: the BIC,
    extended for the choice among m columns.

    Args:
        covariances: (b, p, p) of the terms. Term t is a function of column t mod m, and the first
            m terms are the columns themselves.
        rows: (b,) each data set's number of rows, n.
        floors: (m,) variance that is added to each column's, and that nothing explains.
    """
    count, p, m = len(covariances), covariances.shape[1], len(floors)
    variances = np.einsum("bii->bi", covariances)
    price = np.log(np.maximum(rows, 2) * m) / 2
    # For each column: its chosen terms, made orthonormal; and once they are regressed out, every
    # term's variance and covariance with the column.
    basis, used = np.zeros((count, m, MAX_TERMS, p)), np.zeros((count, m), dtype=int)
    left, cross = np.repeat(variances[:, None], m, 1), covariances[:, :m].copy()
    reaches = np.repeat(np.eye(m, dtype=bool)[None], count, 0)

    def gains_of(b: np.ndarray, j: np.ndarray) -> np.ndarray:
        """What each term would gain for column j of data set b, by kind of term and by source."""
        usable = left[b, j] > _COLLINEAR * variances[b] + 1e-12
        scale = np.where(usable, left[b, j], np.inf) * (left[b, j, j] + floors[j])[:, None]
        freedom = (rows[b] - 3 - used[b, j]).clip(min=0) * (used[b, j] < MAX_TERMS)
        gains = np.log1p(-(cross[b, j] ** 2 / scale).clip(0, 1 - 1e-12)) * freedom[:, None] / -2
        return gains.reshape(len(b), p // m, m)

    by_term = gains_of(*np.divmod(np.arange(count * m), m)).reshape(count, m, -1, m)
    by_edge, b = by_term.max(2), np.arange(count)
    while len(b):
        open_edges = np.where(reaches[b], 0, by_edge[b]).reshape(len(b), -1)
        pays = open_edges.max(1) > price[b]
        b, (j, source) = b[pays], np.divmod(open_edges.argmax(1)[pays], m)
        term = by_term[b, j, :, source].argmax(1) * m + source
        overlaps = np.einsum("btp,bp->bt", basis[b, j], covariances[b, term])
        new = (np.arange(p) == term[:, None]) - np.einsum("bt,btp->bp", overlaps, basis[b, j])
        new /= np.sqrt(left[b, j, term])[:, None]
        along = np.einsum("bpq,bq->bp", covariances[b], new)
        basis[b, j, used[b, j]] = new
        used[b, j] += 1
        left[b, j] -= along**2
        cross[b, j] -= along * along[np.arange(len(b)), j, None]
        reaches[b] |= reaches[b, :, source, None] & reaches[b, None, j]
        by_term[b, j] = gains = gains_of(b, j)
        by_edge[b, j] = gains.max(1)
    slopes = np.einsum("bmtp,bmp->bmt", basis, covariances[:, :m])
    to_residuals = np.eye(p, m) - np.einsum("bmt,bmtp->bpm", slopes, basis)
    unexplained = np.einsum("bjj->bj", left[:, :, :m]).clip(min=0)
    return Graphs(to_residuals, unexplained + floors, price * used.sum(1))
