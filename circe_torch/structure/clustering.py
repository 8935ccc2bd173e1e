"""Group the rows of a table by the dependence structure that they come from."""

from numbers import Integral

import numpy as np
from sklearn.cluster import KMeans

from circe_torch.inputs import Data
from circe_torch.structure.kernel import DependenceFeatures, Form, dependence_kernel, require_form

RESTARTS = 10
MAX_PASSES = 300


def cluster(
    table: Data, n_clusters: int, *, alpha: float = 0.05, form: Form = "features", seed: int = 0
) -> np.ndarray:
    """Label the rows of an (n, m) table by kernel k-means with the `DependenceKernel`.

    The best of ten starts is kept. With the default form this is k-means on the
    `DependenceFeatures`, which needs no n×n matrix.

    Example:
        >>> table = np.random.default_rng(0).normal(size=(200, 4))
        >>> table[:100, 1], table[100:, 3] = table[:100, 0], table[100:, 2]
        >>> cluster(table, n_clusters=2).shape
        (200,)
    """
    require_form(form)
    if form == "code":
        return kernel_k_means(dependence_kernel(table, alpha=alpha, form=form), n_clusters, seed)
    features = DependenceFeatures(alpha).fit_transform(table)
    _require_clusters(n_clusters, len(features))
    k_means = KMeans(n_clusters, n_init=RESTARTS, random_state=seed, copy_x=False)
    return k_means.fit_predict(features).astype(np.intp)


def kernel_k_means(kernel: np.ndarray, n_clusters: int, seed: int = 0) -> np.ndarray:
    """Lloyd's algorithm on an (n, n) kernel matrix: the labels of the best of ten starts."""
    _require_clusters(n_clusters, len(kernel))
    generator = np.random.default_rng(seed)
    starts = (generator.choice(len(kernel), n_clusters, replace=False) for _ in range(RESTARTS))
    return min((_lloyd(kernel, start) for start in starts), key=lambda run: run[1])[0]


def _lloyd(kernel: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, float]:
    """The labels reached from the given rows as centres, and their sum of squared distances."""
    rows, clusters = np.arange(len(kernel)), np.arange(len(start))
    members, labels = rows[:, None] == start, np.full(len(kernel), -1)
    for _ in range(MAX_PASSES):
        weights = members / members.sum(0)
        means = kernel @ weights
        distances = kernel.diagonal()[:, None] - 2 * means + np.sum(weights * means, axis=0)
        previous, labels = labels, distances.argmin(1)
        for empty in np.setdiff1d(clusters, labels):
            can_leave = np.bincount(labels)[labels] > 1
            labels[np.where(can_leave, distances[rows, labels], -np.inf).argmax()] = empty
        if np.array_equal(labels, previous):
            break
        members = labels[:, None] == clusters
    return labels, float(distances[rows, labels].sum())


def _require_clusters(n_clusters: int, rows: int) -> None:
    if not isinstance(n_clusters, Integral) or not 1 <= n_clusters <= rows:
        raise ValueError(f"n_clusters must be a whole number from 1 to {rows}, got {n_clusters!r}")
