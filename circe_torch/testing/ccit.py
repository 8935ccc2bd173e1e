"""The classifier conditional-independence test of Sen et al. (arXiv 1709.06138).

scikit-learn and SciPy are imported where they are used, since loading them takes a second.
"""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from circe_torch.checks import check_alpha, check_seed
from circe_torch.embedding.estimators import seeded_clone
from circe_torch.inputs import Data, read_variables
from circe_torch.testing.ccit_twins import PreparedRows
from circe_torch.testing.result import IndependenceResult, describe_variables

MIN_ROWS = 30
"""Fewer would leave under ten rows to test on."""

TRAINING_SHARE = 2 / 3


def ccit(
    features: Data,
    nuisance: Data,
    *,
    given: Data = None,
    classifier: Any = None,
    repeats: int = 1,
    alpha: float = 0.05,
    seed: int = 0,
) -> IndependenceResult:
    """Test conditional independence by asking a classifier to tell real rows from imitations.

    A row's imitation takes the nuisance of its nearest neighbour in ``given``. The statistic is
    the held-out accuracy of a classifier that sees everything, less that of one that does not see
    the features, over its standard error (Sen, Suresh, Shanmugam, Dimakis and Shakkottai, 2017).
    The level is approximate.

    Args:
        features: Shape (n,) or (n, ...).
        nuisance: Likewise.
        given: Likewise; ``None`` asks about plain independence.
        classifier: Any scikit-learn classifier; by default histogram gradient boosting.
        repeats: The number of random splits. With more than one, the p-value is twice their
            median: steadier from seed to seed, but conservative.
        alpha: The level.
        seed: Fixes the splits, and the classifier's ``random_state`` if that is unset.

    Example:
        >>> c, e, f = np.random.default_rng(0).normal(size=(3, 600))
        >>> ccit(c + e, c + f, given=c).rejected, ccit(c + e, c + e + f, given=c).rejected
        (False, True)
    """
    check_alpha(alpha)
    check_seed(seed)
    if not isinstance(repeats, Integral) or repeats < 1:
        raise ValueError(f"repeats must be a whole number from 1 up, got {repeats!r}")
    x, y, z = read_variables(features, nuisance, given, MIN_ROWS)
    classifier = _seeded_classifier(classifier, len(x), seed)
    described = describe_variables(x.schema, y.schema, z.schema)
    settings = {"classifier": type(classifier).__name__, "repeats": int(repeats), "seed": int(seed)}
    if x.is_constant or y.is_constant:
        settings["compared"] = False
        return IndependenceResult("CCIT", 1.0, 0.0, alpha, len(x), settings=settings, **described)

    prepared, generator = PreparedRows.prepare(x, y, z), np.random.default_rng(seed % 2**64)
    splits = [_run_split(prepared, classifier, generator) for _ in range(repeats)]
    p_value = float(np.median([split.p_value for split in splits])) * min(repeats, 2)
    middle = sorted(splits)[repeats // 2]
    settings |= {
        "rows_tested": len(x) - int(TRAINING_SHARE * len(x)),
        "accuracy": middle.accuracy,
        "accuracy_without_features": middle.accuracy_without_features,
        "split_p_values": [split.p_value for split in splits],
    }
    return IndependenceResult(
        "CCIT",
        min(p_value, 1.0),
        middle.statistic,
        alpha,
        len(x),
        regression_quality=prepared.quality,
        settings=settings,
        null_draws=generator.standard_t(max(middle.clusters - 1, 1), 999),
        **described,
    )


class _Split(NamedTuple):
    p_value: float
    statistic: float
    clusters: int
    accuracy: float
    accuracy_without_features: float


def _run_split(prepared: PreparedRows, classifier: Any, generator: np.random.Generator) -> _Split:
    from scipy import sparse, stats
    from sklearn.base import clone

    order = generator.permutation(len(prepared.ties))
    train, test = map(prepared.twins, np.split(order, [int(TRAINING_SHARE * len(order))]))

    def hits(training: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        guesses = clone(classifier).fit(training, train.is_real).predict(held_out)
        return (guesses == test.is_real).reshape(2, -1).mean(0)

    full = hits(train.full, test.full)
    # With nothing given the imitations are perfect, and there is no bias to correct.
    reduced = (
        hits(train.reduced, test.reduced) if prepared.context.size else np.full_like(full, 0.5)
    )

    # Rows that share a nuisance value are dependent, so the error is summed cluster by cluster.
    gain, rows = full - reduced, len(full)
    links = sparse.coo_array((np.ones(rows), (np.arange(rows), test.neighbours)), (rows, rows))
    clusters, membership = sparse.csgraph.connected_components(links, directed=False)
    sums = np.bincount(membership, gain - gain.mean())
    accuracies = float(full.mean()), float(reduced.mean())
    if clusters < 2 or not gain.any():
        return _Split(1.0, 0.0, int(clusters), *accuracies)
    # The floor, one twin's worth, serves a classifier that gains the same on every row.
    statistic = float(gain.sum() / np.sqrt(max(clusters / (clusters - 1) * sums @ sums, 0.25)))
    p_value = max(float(stats.t.sf(statistic, clusters - 1)), float(np.finfo(float).tiny))
    return _Split(p_value, statistic, int(clusters), *accuracies)


def _seeded_classifier(classifier: Any, rows: int, seed: int) -> Any:
    from sklearn.base import BaseEstimator, is_classifier
    from sklearn.ensemble import HistGradientBoostingClassifier

    if classifier is None:
        # Early stopping would part twins, whose opposite labels then look like overfitting.
        classifier = HistGradientBoostingClassifier(
            max_iter=60,
            learning_rate=0.08,
            max_depth=4 if rows < 5000 else 6,
            max_bins=32,
            min_samples_leaf=min(30, rows // 10),
            l2_regularization=10,
            early_stopping=False,
        )
    if not isinstance(classifier, BaseEstimator) or not is_classifier(classifier):
        raise TypeError(f"classifier must be a scikit-learn classifier, got {classifier!r}")
    return seeded_clone(classifier, seed)
