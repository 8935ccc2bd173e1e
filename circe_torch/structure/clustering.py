"""Group the rows of a table by the dependence structure that they come from."""

from numbers import Integral
from typing import Literal

import numpy as np
import torch
from sklearn.cluster import KMeans

from circe_torch.checks import check_seed
from circe_torch.inputs import Data, Encoder, Variable, read_aligned, standardise, varying_columns
from circe_torch.structure.kernel import DependenceFeatures, Form, dependence_kernel
from circe_torch.structure.mixture import mixture_labels

RESTARTS, MAX_PASSES = 10, 300
"""Of k-means: the usual settings, so that the kernel forms compare fairly with it."""

MIXTURE_COLUMNS = 64
"""The search for graphs is cubic in the columns, and the kernel only quadratic."""

MAX_INDICATORS = 8
"""For a column of labels, so that it does not outweigh the numbers."""


def cluster(
    table: Data,
    n_clusters: int,
    *,
    alpha: float | None = None,
    form: Literal["mixture"] | Form | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Label the rows of an (n, m) table by the mechanism that they come from.

    Args:
        table: Numbers count as quantities; text, categories and `as_labels` as labels.
        n_clusters: The number of mechanisms.
        alpha: The level behind the `DependenceKernel`, 0.05 unless set.
        form: ``"mixture"`` fits a sparse causal model to each cluster, xⱼ = fⱼ(parents) + noise,
            by EM. ``"features"`` and ``"code"`` are kernel k-means with that form of the
            `DependenceKernel`. The default is the mixture, or ``"features"`` if ``alpha`` is set
            or there are more than 64 columns.
        seed: Fixes the starts.

    Example:
        >>> table = np.random.default_rng(0).normal(size=(200, 4))
        >>> table[:100, 1], table[100:, 3] = table[:100, 0], table[100:, 2]
        >>> labels = cluster(table, n_clusters=2)
        >>> bool(abs(labels[:100].mean() - labels[100:].mean()) > 0.9)
        True
    """
    check_seed(seed)
    if form not in (None, "mixture", "features", "code"):
        raise ValueError(f'form must be "mixture", "features" or "code", got {form!r}')
    if form == "mixture" and alpha is not None:
        raise ValueError('alpha belongs to the kernel, and form="mixture" has none')
    if form == "mixture" or (form is None and alpha is None):
        columns = _standardised(table)
        if form == "mixture" or columns.shape[1] <= MIXTURE_COLUMNS:
            _require_clusters(n_clusters, len(columns))
            if n_clusters == 1:
                return np.zeros(len(columns), dtype=np.intp)
            return mixture_labels(columns, n_clusters, seed)
    alpha = 0.05 if alpha is None else alpha
    if form == "code":
        return kernel_k_means(dependence_kernel(table, alpha=alpha, form=form), n_clusters, seed)
    features = DependenceFeatures(alpha).fit_transform(table)
    _require_clusters(n_clusters, len(features))
    k_means = KMeans(n_clusters, n_init=RESTARTS, random_state=seed, copy_x=False)
    return k_means.fit_predict(features).astype(np.intp)


def _standardised(table: Data) -> np.ndarray:
    (read,) = read_aligned(2, table=table)
    variable = Variable(read.values, read.schema.declared_only())
    if varying_columns(variable.values).sum() < 2:
        raise ValueError("dependence needs a table with at least 2 columns that vary")
    encoder = Encoder.fit(variable, max_indicators=MAX_INDICATORS, drop_binary=True)
    numbers, labels = encoder.numbers(variable.values), encoder.indicators(variable.values)
    labels = standardise(labels[:, varying_columns(labels)])
    return torch.cat([numbers, labels], 1).cpu().numpy()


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
