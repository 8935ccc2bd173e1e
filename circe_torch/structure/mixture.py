"""A mixture of sparse additive-noise models, one for each mechanism, fitted by EM.

In cluster k each column is a sum of a few smooth terms of its parents in an acyclic graph, plus
noise: xⱼ = fₖⱼ(parents) + σₖⱼεⱼ. A row's likelihood there is Πⱼ p(εⱼ)/σₖⱼ. Many starts are fitted
side by side: ``shares`` is each row's posterior, of shape (starts, clusters, rows).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn.cluster import KMeans

from circe_torch.structure.sparse_graphs import grow_graphs

PRIOR_ROWS, PRIOR_NOISE = 2.0, 0.1
"""As if each cluster had two more rows with a tenth of its variance as noise: few rows would
otherwise fit exactly."""

TAIL = 8.0
"""The degrees of freedom of the noise's t distribution, so that outliers claim no cluster."""

SEARCH_ROWS = 250
"""For each cluster, in the search. All rows then refine the winner."""

STARTS, ROUNDS, ITERATIONS = 8, 8, 12
"""The search's budget: fits side by side, rounds of merging and splitting, EM steps in each."""


class Mechanisms(NamedTuple):
    """Fitted models of m columns, from p terms.

    Attributes:
        weights: (starts, clusters, m, p) and ``offsets``, (starts, clusters, m, 1): a row's
            standardised noise is ε = weights · terms − offsets.
        rounding: (starts, clusters, m, 1) what rounding a discrete column adds to ε².
        log_priors: (starts, clusters, 1) the log of each cluster's share, less Σⱼ log σⱼ.
        costs: (starts,) the penalty of the graphs' terms, in nats.
    """

    weights: np.ndarray
    offsets: np.ndarray
    rounding: np.ndarray
    log_priors: np.ndarray
    costs: np.ndarray


def mixture_labels(columns: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """The likeliest cluster of each of (n, m) standardised rows.

    EM starts from k-means and from random labels. Each round then merges two clusters of the best
    fits and splits another, which frees them from most local optima.
    """
    generator, terms, floors = np.random.default_rng(seed), _terms(columns), _rounding(columns)
    sample = generator.permutation(len(columns))[: SEARCH_ROWS * max(clusters, 8)]
    starts = [
        KMeans(clusters, n_init=1, random_state=own).fit_predict(columns[sample])
        for own in generator.integers(2**31, size=STARTS // 2)
    ]
    starts += list(generator.integers(clusters, size=(STARTS // 2, len(sample))))
    shares = np.eye(clusters)[starts].swapaxes(1, 2)
    shares, scores = _iterate(terms[sample], floors, shares, 2 * ITERATIONS)
    for _ in range(ROUNDS):
        best = np.argsort(-scores)[:2]
        moved = np.array([_merge_and_split(shares[best[i % 2]], generator) for i in range(STARTS)])
        moved, new_scores = _iterate(terms[sample], floors, moved, ITERATIONS)
        shares, scores = np.concatenate([shares[best], moved]), np.r_[scores[best], new_scores]
    winner = _maximise(terms[sample], floors, shares[None, scores.argmax()])
    return _iterate(terms, floors, _expect(terms, winner)[0], 3)[0][0].argmax(0)


def _terms(x: np.ndarray) -> np.ndarray:
    """A line, a parabola, a step and a bump in each column: (n, 4m)."""
    return np.hstack([x, x**2, np.tanh(2 * x), np.exp(-(x**2))])


def _rounding(columns: np.ndarray) -> np.ndarray:
    """The variance δ²/12 of rounding each column to its grid of spacing δ.

    Without it a cluster could hold one value of a discrete column, at infinite likelihood.
    """
    return np.array([np.median(np.diff(np.unique(column))) ** 2 / 12 for column in columns.T])


def _iterate(
    terms: np.ndarray, floors: np.ndarray, shares: np.ndarray, iterations: int
) -> tuple[np.ndarray, np.ndarray]:
    for _ in range(iterations):
        shares, scores = _expect(terms, _maximise(terms, floors, shares))
    return shares, scores


def _maximise(terms: np.ndarray, floors: np.ndarray, shares: np.ndarray) -> Mechanisms:
    """The M step: each cluster's graph, from the terms' covariances among its rows."""
    starts, clusters, rows = shares.shape
    shares, m = shares.reshape(-1, rows) + 1e-9, len(floors)  # no cluster is quite empty
    sizes = shares.sum(1, keepdims=True)
    means = shares @ terms / sizes
    weighted = (terms * own[:, None] for own in np.sqrt(shares / sizes))
    covariances = np.array([own.T @ own for own in weighted])
    covariances -= means[:, :, None] * means[:, None]
    graphs = grow_graphs(covariances, sizes[:, 0], floors)
    prior = PRIOR_NOISE * (np.einsum("bjj->bj", covariances[:, :m, :m]) + PRIOR_NOISE)
    variances = (sizes * graphs.variances + PRIOR_ROWS * prior) / (sizes + PRIOR_ROWS)
    weights = graphs.to_residuals.swapaxes(1, 2) / np.sqrt(variances)[:, :, None]
    return Mechanisms(
        weights.reshape(starts, clusters, m, -1),
        (weights @ means[:, :, None]).reshape(starts, clusters, m, 1),
        (floors / variances).reshape(starts, clusters, m, 1),
        (np.log(sizes[:, 0] / rows) - np.log(variances).sum(1) / 2).reshape(starts, clusters, 1),
        graphs.costs.reshape(starts, clusters).sum(1),
    )


def _expect(terms: np.ndarray, fit: Mechanisms) -> tuple[np.ndarray, np.ndarray]:
    """The E step: the shares, and each start's penalised log likelihood."""
    noise = np.tensordot(fit.weights, terms, (3, 1))
    noise -= fit.offsets
    noise *= noise
    noise += TAIL + fit.rounding  # the t density, up to a factor, is (ν + ε²)^(−(ν + 1)/2)
    logs = fit.log_priors - (TAIL + 1) / 2 * np.log(noise, out=noise).sum(2)
    totals = logsumexp(logs, 1, keepdims=True)
    return np.exp(logs - totals), totals.sum((1, 2)) - fit.costs


def _merge_and_split(shares: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Free a cluster, most likely a small one, and give it half of a large one's rows."""
    shares, sizes = shares + 1e-9, shares.sum(1) + 1
    freed = generator.choice(len(shares), p=sizes**-1 / (sizes**-1).sum())
    overlaps = shares @ shares[freed]
    overlaps[freed] = -1
    shares[overlaps.argmax()] += shares[freed]
    shares[freed] = 0
    squares = shares.sum(1) ** 2
    split = generator.choice(len(shares), p=squares / squares.sum())
    shares[freed] = shares[split] * generator.integers(2, size=shares.shape[1])
    shares[split] -= shares[freed]
    return shares
