"""Recover which of six causal models each row came from (after Markham et al., 2022)."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from circe_torch.structure import cluster
from circe_torch.structure.clustering import RESTARTS, kernel_k_means

from .charts import bars, panels, with_legend
from .trials import Findings, data_seeds

CLUSTERS, ROWS, COLUMNS = 6, 60, 10
EDGE_CHANCE = 0.2
BENT_EDGES = 3


def run(seed: int, trials: int) -> Findings:
    """The mean adjusted Rand index of each method, which is told the number of clusters."""
    generators = {"linear": _linear, "nonlinear": _nonlinear, "zero-mean": _zero_mean}
    methods: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "cluster": partial(cluster, n_clusters=CLUSTERS, seed=seed),
        'cluster, form="features"': partial(
            cluster, n_clusters=CLUSTERS, form="features", seed=seed
        ),
        'cluster, form="code"': partial(cluster, n_clusters=CLUSTERS, form="code", seed=seed),
        "RBF kernel": lambda table: kernel_k_means(_rbf(table), CLUSTERS, seed),
        "k-means": KMeans(CLUSTERS, n_init=RESTARTS, random_state=seed).fit_predict,
        "Gaussian mixture": GaussianMixture(
            CLUSTERS, n_init=RESTARTS, random_state=seed
        ).fit_predict,
    }
    table, truth = [], np.arange(CLUSTERS).repeat(ROWS)
    for data, generate in generators.items():
        tables = [generate(np.random.default_rng(own)) for own in data_seeds(seed, trials)]
        for name, method in methods.items():
            scores = np.array([adjusted_rand_score(truth, method(own)) for own in tables])
            table.append(
                {"data": data, "method": name, "adjusted_Rand_index": float(scores.mean())}
                | {"standard_error": float(scores.std() / trials**0.5), "runs": trials}
            )
    figure, (axes,) = panels("Clustering by causal model", width=6.2)
    bars(axes, table, "data", "adjusted_Rand_index", by="method")
    return table, {"clustering": with_legend(figure)}


def _rbf(table: np.ndarray) -> np.ndarray:
    squares = pdist(table, "sqeuclidean")
    return np.exp(-squareform(squares) / (2 * np.median(squares)))


def _weights(rng: Generator) -> np.ndarray:
    """A random DAG: entry (j, l) is the weight of j in l."""
    shape, order = (COLUMNS, COLUMNS), rng.permutation(COLUMNS)
    present = np.triu(rng.random(shape) < EDGE_CHANCE, 1)
    return (present * rng.choice([-1, 1], shape) * rng.uniform(0.25, 2, shape))[order][:, order]


def _propagate(weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return np.linalg.solve(np.eye(COLUMNS) - weights.T, noise.T).T


def _linear(rng: Generator, mean: float = 4, spread: float = 2) -> np.ndarray:
    clusters = []
    for _ in range(CLUSTERS):
        means, spreads = rng.uniform(-mean, mean, COLUMNS), rng.uniform(0.5, spread, COLUMNS)
        clusters.append(_propagate(_weights(rng), rng.normal(means, spreads, (ROWS, COLUMNS))))
    return np.vstack(clusters)


def _zero_mean(rng: Generator) -> np.ndarray:
    return _linear(rng, mean=0, spread=100)


def _nonlinear(rng: Generator) -> np.ndarray:
    """Pairs of clusters that differ by a few edges, along which dependence has no correlation."""
    clusters = []
    for _ in range(CLUSTERS // 2):
        weights = _weights(rng)
        means, spreads = rng.uniform(-4, 4, COLUMNS), rng.uniform(0.5, 2, COLUMNS)
        into_leaves = np.argwhere((weights != 0) & ~weights.any(1))
        parents, leaves = rng.permutation(into_leaves)[:BENT_EDGES].T
        weights[parents, leaves], means[leaves], spreads[leaves] = 0, 0, 0.5
        for bent in False, True:
            half = rng.normal(size=(ROWS // 2, COLUMNS))
            rows = _propagate(weights, means + spreads * np.vstack([half, -half]))
            if bent:
                squares = np.square(rows - rows.mean(0))[:, parents]
                np.add.at(rows.T, leaves, np.sqrt(squares.max(0) - squares).T)
            clusters.append(rows)
    return np.vstack(clusters)
