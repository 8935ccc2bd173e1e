"""Distance covariances between columns, and the graphs of dependence that they give."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from circe_torch.checks import check_alpha
from circe_torch.inputs import Data
from circe_torch.structure.centred import CentredDistances


def distance_covariance(table: Data) -> np.ndarray:
    """The (m, m) squared distance covariances between the columns of an (n, m) table.

    Vⱼₗ = Σᵢₖ Aʲᵢₖ Aˡᵢₖ / n², where Aʲ is column j's doubly centred distance matrix (Székely, Rizzo
    and Bakirov, 2007). Two different labels are 1 apart. The time is O(m² n log² n).

    Example:
        >>> distance_covariance([[0, 0], [0, 2], [1, 2], [1, 2]]).round(4)
        array([[0.25  , 0.125 ],
               [0.125 , 0.5625]])
    """
    distances = CentredDistances(table)
    scales = np.zeros(distances.schema.width)
    scales[distances.varying] = [column.mean_distance for column in distances.columns]
    return _statistics(distances) * np.outer(scales, scales) / distances.size


def dependence_graph(table: Data, alpha: float = 0.05) -> np.ndarray:
    """The (m, m) booleans that say which columns of an (n, m) table depend on each other.

    Columns j and l are joined when n·Vⱼₗ / (dⱼ dₗ) exceeds the 1 − α quantile of χ²₁, d being a
    column's mean distance. This tests each pair on its own, conservatively except for rare labels
    in few rows. The diagonal is true.

    Example:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 300))
        >>> dependence_graph(np.column_stack([x, x**2, y])).astype(int)
        array([[1, 1, 0],
               [1, 1, 0],
               [0, 0, 1]])
    """
    threshold = critical_value(alpha)
    graph = _statistics(CentredDistances(table)) > threshold
    np.fill_diagonal(graph, True)
    return graph


def hamming_product(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """The graph with an edge wherever two graphs agree, on an edge or on its absence.

    Example:
        >>> hamming_product([[1, 0], [0, 1]], [[1, 0], [0, 1]]).all().item()
        True
    """
    first, second = _as_graph(first, "first"), _as_graph(second, "second")
    if first.shape != second.shape:
        raise ValueError(f"first has {len(first)} nodes, but second has {len(second)}")
    return first == second


def sign_matrix(graph: ArrayLike) -> np.ndarray:
    """+1 on a graph's edges and diagonal, −1 elsewhere.

    This is an isomorphism: it turns `hamming_product` into the entrywise product.

    Example:
        >>> sign_matrix([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
        array([[ 1,  1, -1],
               [ 1,  1, -1],
               [-1, -1,  1]])
    """
    return np.where(_as_graph(graph, "graph"), 1, -1)


def critical_value(alpha: float) -> float:
    """The 1 − α quantile of χ²₁."""
    check_alpha(alpha)
    return NormalDist().inv_cdf(alpha / 2) ** 2


def _statistics(distances: CentredDistances) -> np.ndarray:
    statistics, varying = np.zeros((distances.schema.width,) * 2), distances.varying
    if len(varying):  # rounding can leave an exact zero slightly negative
        statistics[np.ix_(varying, varying)] = distances.mean_products().clip(min=0)
    return statistics


def _as_graph(graph: ArrayLike, name: str) -> np.ndarray:
    matrix = np.asarray(graph)
    if (
        matrix.ndim != 2
        or not np.array_equal(matrix, matrix.T)
        or not np.isin(matrix, (0, 1)).all()
    ):
        raise ValueError(f"{name} must be a symmetric square matrix of booleans, or of 0 and 1")
    return matrix.astype(bool) | np.eye(len(matrix), dtype=bool)
