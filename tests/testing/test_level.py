"""Seeded checks that true hypotheses are rejected about as often as alpha says."""

import itertools

import numpy as np
import pytest
from circe_torch.experiments.studies.problems import HARD_PROBLEMS, RANDOM_PROBLEMS, draw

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


def test_p_values_are_about_uniform():
    problems = smooth, labels_and_a_number, binary_features, small_classes, several_rows_a_person
    runs, p_values = (split_kci, kci, gcm, weighted_gcm), []
    for problem, seed in itertools.product([*problems, rare_events], range(70)):
        a, b, arguments = problem(np.random.default_rng(seed))
        with RegressionCache().active():
            p_values.append([run(a, b, **arguments, seed=seed, draws=199).p_value for run in runs])
    p_values = np.reshape(p_values, (6, 70, len(runs)))
    # Of 420, a valid test rejects more than 31 once in 80 times, and a doubled rate 19 times in 20.
    assert (p_values <= 0.05).sum((0, 1)).max() <= 31
    assert (p_values <= 0.2).mean((0, 1)).max() <= 0.25
    assert (p_values <= 0.05).sum(1).max() <= 10
    assert 0.38 < p_values[:5].mean(1).min() < p_values[:5].mean(1).max() < 0.68


@pytest.mark.parametrize("null", ["permutation", "wild_bootstrap"])
def test_coin_flips_give_no_excess_of_small_p_values(null):
    flips = np.random.default_rng(0).integers(0, 2, (300, 2, 60))
    p_values = np.array([hsic(x, y, null=null, draws=199).p_value for x, y in flips])
    assert 0.01 <= (p_values <= 0.05).mean() <= 0.08


def test_signal_that_the_regressions_miss_is_inconclusive_and_not_dependence():
    results = []
    for name, seed in itertools.product([*HARD_PROBLEMS, *RANDOM_PROBLEMS], range(6)):
        a, b, c = draw(name, 400, False, seed)
        with RegressionCache().active():
            results += [run(a, b, given=c, draws=199) for run in (split_kci, kci)]
    rejected, inconclusive = np.mean([(r.rejected, r.inconclusive) for r in results], 0)
    assert rejected < 0.1 < inconclusive


@pytest.mark.parametrize("name", HARD_PROBLEMS)
def test_strong_dependence_is_found_beside_an_intricate_function(name):
    a, b, c = draw(name, 400, True)
    assert split_kci(a, b, given=c).rejected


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


@pytest.mark.parametrize("options", [{"test_share": 0.6}, {"weight_kernel": "tuned"}])
def test_rows_are_held_out_of_class_means_too(options, normal):
    classes, (e, f) = np.arange(600) % 20, normal(2, 600)
    means = 3 * normal(20)[classes]
    result = split_kci(means + e, means + f + 0.6 * e, given=classes, **options)
    assert result.rejected
    assert result.settings["rows_tested"] == 600 * options.get("test_share", 0.5)
