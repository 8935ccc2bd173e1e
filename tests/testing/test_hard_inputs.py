"""Inputs that break other libraries' tests, each with its right outcome."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from circe_torch import ConditionalMeanEmbedding
from circe_torch.kernels import Gaussian
from circe_torch.testing import RegressionCache, gcm, hsic, kci, split_kci, weighted_gcm

every_test = pytest.mark.parametrize("run", [split_kci, kci, gcm, weighted_gcm])


def sample(rows=120, strength=0.15, seed=0):
    c, e, f = np.random.default_rng(seed).normal(size=(3, rows))
    return np.sin(c) + 0.5 * e, c + 0.5 * (f + strength * e), c


def outcome(result):
    return pytest.approx((result.p_value, result.statistic), rel=1e-3, abs=2e-3)


def same(first, second):
    return (first.p_value, first.statistic) == outcome(second)


@every_test
def test_a_dead_column_is_ignored(run):
    a, b, c = sample()
    padded = [np.column_stack([x, np.full(len(x), 3.0)]) for x in (a, b, c)]
    assert same(run(*padded[:2], given=padded[2]), run(a, b, given=c))
    labelled = {"dead": np.zeros(120), "label": np.where(c > 0, "yes", "no")}
    assert same(run(a, b, given=labelled), run(a, b, given=c > 0))


@every_test
def test_nothing_left_to_depend_gives_p_one(run):
    a, b, c = sample()
    assert run(np.ones(120), b, given=c).p_value == 1
    assert run(a, ["same"] * 120, given=c).p_value == 1
    assert run(2 * c, np.sin(c), given=c).p_value == 1
    assert run(c > 0, b, given=c > 0).p_value == 1


@every_test
def test_empty_or_constant_given_is_the_unconditional_test(run):
    a, b, _ = sample(strength=0)
    b = b[::-1]
    for given in (np.empty((120, 0)), np.ones(120)):
        assert same(run(a, b, given=given), run(a, b))


@every_test
def test_wild_outliers_hide_no_dependence_and_make_none(run):
    p_values = []
    for strength in (0, 0.6):
        a, b, c = sample(300, strength)
        a[:3], b[3:6], c[6:9] = 1e6, -1e9, 1e7
        p_values.append(run(a, b, given=c).p_value)
    assert p_values[0] > 0.05
    assert p_values[1] < 0.005


@every_test
@pytest.mark.parametrize(("zeros", "ones"), [(50, 200), (99, 1)])
@pytest.mark.parametrize("role", range(3))
def test_lopsided_columns_give_a_result(run, zeros, ones, role):
    columns = list(sample(zeros + ones))
    columns[role] = np.r_[np.zeros(zeros), np.ones(ones)]
    result = run(*columns[:2], given=columns[2])
    assert 0 < result.p_value <= 1
    json.dumps(result.to_dict(), allow_nan=False)


@every_test
@pytest.mark.parametrize("rows", [8, 9, 13, 20])
def test_the_fewest_rows_give_a_result(run, rows):
    a, b, c = sample(rows)
    json.dumps(run(a, b, given=np.c_[c, c**2, c**3]).to_dict(), allow_nan=False)


@every_test
@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1, 1e9), (1e-6, 0), (1e5, -3)])
def test_units_do_not_matter(run, scale, offset):
    a, b, c = (x * scale + offset for x in sample())
    expected = run(*sample()[:2], given=sample()[2])
    assert same(run(a, b, given=c), expected)


def test_near_copies_in_eight_columns_are_dependent():
    x, noise = np.random.default_rng(0).normal(size=(2, 100, 8))
    assert [run(x, x + 0.1 * noise).p_value for run in (hsic, kci, split_kci)] == [0.001] * 3


def test_p_is_never_zero():
    assert hsic(np.arange(25), np.arange(25), draws=100).p_value == 1 / 101


@every_test
def test_renaming_labels_changes_nothing(run):
    a, b, c = sample()
    labels = np.arange(120) % 3
    results = [
        run(a + labels, b - labels, given=pd.DataFrame({"k": np.array(names)[labels], "c": c}))
        for names in ([0, 1, 2], [9, 2, 4], ["z", "NA", "b"])
    ]
    assert same(results[0], results[1])
    assert same(results[0], results[2])


@every_test
@pytest.mark.parametrize("role", range(3))
def test_classes_may_come_in_any_form(run, role):
    labels = np.random.default_rng(1).integers(0, 4, 120)
    words = np.array(["w", "c", "x", "a"])[labels]
    results = []
    for form in (
        labels,
        words,
        labels[:, None],
        pd.Categorical(words),
        pd.Series(labels, dtype="category"),
    ):
        columns = list(sample())
        columns[role] = form
        results.append(run(*columns[:2], given=columns[2]))
    assert all(same(result, results[0]) for result in results)


@every_test
def test_any_container_gives_the_same_answer_and_is_left_alone(run):
    data = sample()
    expected = run(*data[:2], given=data[2])
    for form in (np.ndarray.tolist, torch.from_numpy, pd.Series, pd.DataFrame):
        assert run(form(data[0]), form(data[1]), given=form(data[2])).p_value == expected.p_value
    assert np.array_equal(data, sample())


@every_test
def test_bad_input_names_the_argument(run):
    a, b, c = sample()
    with pytest.raises(ValueError, match="nuisance holds NaN in row 119"):
        run(a, np.r_[b[1:], np.nan], given=c)
    with pytest.raises(ValueError, match="given holds infinity in row 0"):
        run(a, b, given=np.r_[np.inf, c[1:]])
    with pytest.raises(ValueError, match="given has 119 rows, but features has 120"):
        run(a, b, given=c[1:])
    with pytest.raises(ValueError, match="features has no rows"):
        run([], [], given=[])
    with pytest.raises(ValueError, match="3 rows: too few"):
        run(a[:3], b[:3], given=c[:3])
    with pytest.raises(ValueError, match="groups holds 2 groups"):
        run(a, b, given=c, groups=c > 0)
    with pytest.raises(ValueError, match="alpha"):
        run(a, b, given=c, alpha=5)
    with pytest.raises(ValueError, match="at most 5,000,000 and 2,000"):
        run(a, b, given=np.zeros((120, 2001)))


@every_test
def test_results_depend_on_the_seed_alone(run):
    a, b, c = sample()
    state = torch.get_rng_state()
    first = run(a, b, given=c)
    assert torch.equal(state, torch.get_rng_state())
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        torch.set_default_dtype(torch.float64)
        with torch.autocast("cpu"), torch.inference_mode():
            second = run(a, b, given=c, seed=0)
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
    assert second.p_value == first.p_value
    assert not np.array_equal(run(a, b, given=c, seed=1).null_draws, first.null_draws)


def test_the_cache_changes_no_result_and_stays_bounded():
    a, b, c = sample()
    cache = RegressionCache(max_bytes=400_000)
    with cache.active():
        kci(a, b, given=c)
        assert kci(b, a, given=c).p_value == kci(a, b, given=c).p_value
        assert cache.hits >= 4
        remembered = kci(a, b, given=c)
        for seed in range(4):
            kci(*sample(seed=seed + 1)[:2], given=c)
            assert 0 < cache.bytes <= 400_000
    assert remembered.statistic == kci(a, b, given=c).statistic
    assert pickle.loads(pickle.dumps(cache)).bytes == 0


MEMORY = """
import sys, torch
from circe_torch.testing import kci, split_kci

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e6

assert not {"lightning", "hydra", "wandb", "pandas", "matplotlib"} & set(sys.modules)
torch.manual_seed(0)
for count in range(500):
    kci(*torch.randn(2, 30), given=torch.arange(30) % 2, draws=49)
    settled = peak() if count == 50 else settled if count > 50 else 0
assert peak() - settled < 0.02
c, e, f = torch.randn(3, 100_000)
assert split_kci(c.sin() + e, c + f + 0.03 * e, given=c).rejected
assert peak() < 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_memory_is_flat_over_many_tests_and_small_for_many_rows():
    subprocess.run([sys.executable, "-c", MEMORY], check=True)


@every_test
def test_ambiguous_integers_are_tested_as_labels_and_as_numbers(run):
    rng = np.random.default_rng(0)
    percent, hospital = rng.integers(0, 101, 200), rng.integers(101, 121, 200)
    by_percent = run(percent + 60 * rng.normal(size=200), percent)
    assert (by_percent.columns["nuisance"], by_percent.rejected) == ("labels or numbers", True)
    by_hospital = run(hospital % 2 * 2 + rng.normal(size=200), hospital)
    assert (by_hospital.columns["nuisance"], by_hospital.rejected) == ("numbers or labels", True)


def test_a_test_that_cannot_reject_says_so():
    a, b, c = sample()
    assert "nothing to compare" in split_kci(np.ones(len(a)), b, given=c).verdict
    assert "nothing to compare" not in split_kci(a, b[::-1], given=c).verdict
    with pytest.warns(UserWarning, match="can never reach"):
        split_kci(a, a, draws=10)
    with pytest.raises(ValueError, match="alpha must be at least"):
        split_kci(a, a, alpha=1e-7)


@pytest.mark.parametrize("run", [hsic, split_kci, gcm])
def test_a_code_for_missing_scores_hides_no_gap(run):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        group = rng.random(300) < 0.5
        scores = np.where(rng.random(300) < 0.1, -9999, 2 * group + rng.normal(size=300))
        assert run(scores, group).p_value < 0.01


@pytest.mark.parametrize("lengthscale", [1e-9, 1e-3, 1e9])
@pytest.mark.parametrize("role", ["kernel", "given_kernel"])
def test_a_kernel_that_sees_nothing_is_refused(lengthscale, role):
    a, b, c = sample()
    blind = ConditionalMeanEmbedding(**{role: Gaussian(lengthscale)})
    with pytest.raises(ValueError, match="sees nothing"):
        split_kci(a, b, given=c, feature_embedding=blind)


def test_a_result_prints_in_any_encoding():
    a, b, c = sample()
    result = split_kci(a, b, given=c)
    assert str(result).isascii()
    assert str(replace(result, p_value=0.5, inconclusive=True)).isascii()
