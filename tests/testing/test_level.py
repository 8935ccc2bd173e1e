"""Seeded checks that true hypotheses are rejected about as often as alpha says."""

from functools import partial

import numpy as np
import pytest
from circe_torch.experiments.studies.problems import draw

from circe_torch.testing import RegressionCache, gcm, hsic, kci, split_kci, weighted_gcm


def smooth(rng):
    c, e, f = rng.normal(size=(3, 100))
    return np.sin(2 * c) + 0.3 * e, np.sin(2 * c) + 0.3 * f, {"given": c}


def labels_and_a_number(rng):
    labels, (c, e, f) = rng.integers(0, 3, 100), rng.normal(size=(3, 100))
    return labels * c + e, labels * c + f, {"given": {"label": labels, "c": c}}


def binary_features(rng):
    c, e, f = rng.normal(size=(3, 100))
    return c + e > 0, c + f, {"given": c}


def small_classes(rng):
    classes = np.arange(300) // 3
    return *rng.normal(size=100)[classes] + rng.normal(size=(2, 300)), {"given": classes}


def rare_events(rng):
    return *(rng.random((2, 400)) < 0.05), {"given": rng.integers(0, 2, 400)}


def several_rows_a_person(rng):
    people = np.arange(300) // 5
    c, e, f = rng.normal(size=(3, 60))[:, people]
    return c + e + 0.3 * rng.normal(size=300), c + f, {"given": c, "groups": people}


@pytest.mark.parametrize(
    "problem",
    [
        smooth,
        labels_and_a_number,
        binary_features,
        small_classes,
        rare_events,
        several_rows_a_person,
    ],
)
def test_p_values_are_about_uniform(problem):
    runs, p_values = (split_kci, kci, gcm, weighted_gcm), []
    for seed in range(40):
        a, b, arguments = problem(np.random.default_rng(seed))
        with RegressionCache().active():
            p_values.append([run(a, b, **arguments, seed=seed, draws=199).p_value for run in runs])
    # A valid test exceeds 6 rejections in 40 three times in a thousand.
    assert (np.array(p_values) <= 0.05).sum(0).max() <= 6
    assert np.mean(p_values, 0).min() > 0.35
    assert np.mean(p_values, 0).max() < (0.8 if problem is rare_events else 0.68)


@pytest.mark.parametrize("null", ["permutation", "wild_bootstrap"])
def test_coin_flips_give_no_excess_of_small_p_values(null):
    flips = np.random.default_rng(0).integers(0, 2, (300, 2, 60))
    p_values = np.array([hsic(x, y, null=null, draws=199).p_value for x, y in flips])
    assert 0.01 <= (p_values <= 0.05).mean() <= 0.08


def precise_maximum(seed):
    rng = np.random.default_rng(seed)
    c = rng.normal(size=(400, 4))
    return *(1.5 * c.max(1) + 0.2 * rng.normal(size=(2, 400))), c


@pytest.mark.parametrize(
    "problem",
    [
        precise_maximum,
        partial(draw, "xor", 400, False),
        partial(draw, "noisy-quadrants", 400, False),
    ],
    ids=["maximum", "xor", "noisy-quadrants"],
)
def test_a_clear_kink_or_edge_that_both_sides_share_is_not_dependence(problem):
    p_values = []
    for a, b, c in map(problem, range(15)):
        with RegressionCache().active():
            p_values.append([run(a, b, given=c, draws=199).p_value for run in (split_kci, kci)])
    assert (np.array(p_values) <= 0.05).sum(0).max() <= 4


def two_sparse_labels(rng):
    a, b = rng.integers(0, 10, (2, 300))
    return 2 * rng.normal(size=(10, 10))[a, b] + rng.normal(size=(2, 300)), {"a": a, "b": b}


def codes_read_as_numbers(rng):
    codes = rng.integers(0, 60, 300)
    return 2 * rng.normal(size=60)[codes] + rng.normal(size=(2, 300)), codes + 1001.0


def many_classes(rng):
    return rng.normal(size=(2, 500)), rng.integers(0, 100, 500)


@pytest.mark.parametrize(
    ("problem", "run", "options"),
    [
        (two_sparse_labels, split_kci, {}),
        (codes_read_as_numbers, split_kci, {}),
        (codes_read_as_numbers, split_kci, {"test_share": 0.7}),
        (many_classes, split_kci, {"test_share": 0.7}),
        (many_classes, kci, {"weight_kernel": "tuned"}),
        (many_classes, weighted_gcm, {"weights": "estimated"}),
    ],
)
def test_classes_of_a_few_rows_raise_no_alarm(problem, run, options):
    samples = (problem(np.random.default_rng(seed)) for seed in range(12))
    assert sum(run(*pair, given=c, draws=199, **options).rejected for pair, c in samples) <= 3
