import numpy as np
import pandas as pd
import pytest
import torch

from circe_torch import as_labels
from circe_torch.metrics import nuisance_r2, odds_gap, parity_gap, worst_group_error


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("classes", [2, 4])
def test_gaps_equal_their_definitions(seed, classes):
    rng = np.random.default_rng(seed)
    decisions, target = rng.integers(classes, size=(2, 300))
    group = rng.choice(["a", "b", "NA"], 300)

    def spread(label, rows):
        return np.ptp([np.mean(decisions[rows & (group == g)] == label) for g in set(group)])

    labels = [1] if classes == 2 else range(classes)
    odds = np.mean([spread(k, target == k) + spread(k, target != k) for k in labels])
    assert odds_gap(decisions, group, given=target) == pytest.approx(odds)
    assert parity_gap(decisions, group) == pytest.approx(
        np.mean([spread(k, target >= 0) for k in labels])
    )


def test_a_group_without_positives_cannot_be_compared_on_that_rate():
    decisions, group, target = [1, 0, 0, 1, 1, 0], list("aabbcc"), [1, 0, 0, 0, 1, 0]
    assert odds_gap(decisions, group, given=target) == 0.5
    assert np.isnan(odds_gap(decisions[:4], group[:4], given=target[:4]))


def test_two_stray_rows_do_not_set_a_gap():
    decisions, group = [1, 0] * 50 + [1, 1], ["f"] * 50 + ["m"] * 50 + ["?"] * 2
    assert parity_gap(decisions, group) == 0


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([1, 2] * 20, "code them alike"),
        ([-1, 1] * 20, "code them alike"),
        (["no", "yes"] * 20, "code them alike"),
        (np.linspace(0, 1, 40), "holds fractions"),
        (np.arange(40) * 7, "holds amounts"),
    ],
)
def test_decisions_and_outcomes_must_be_the_same_classes(target, message):
    with pytest.raises(ValueError, match=message):
        odds_gap([0, 0, 1, 1] * 10, ["a"] * 20 + ["b"] * 20, given=target)


def test_declared_labels_share_one_numbering_whichever_of_them_a_batch_holds():
    assert odds_gap(as_labels([0, 1, 1, 1]), list("aabb"), given=[1, 2, 1, 2]) == 0.5


def test_classes_may_be_words_in_any_order():
    assert odds_gap(["no", "yes"] * 2, [0, 0, 1, 1], given=["yes", "no", "no", "yes"]) == 2


def test_numbers_are_cut_at_quartiles_and_the_worst_column_counts():
    age = np.linspace(20, 60, 100)
    nuisance = pd.DataFrame({"sex": ["f", "m"] * 50, "age": age})
    assert worst_group_error(age > 55, nuisance) == pytest.approx(13 / 25)
    assert parity_gap(age > 50, nuisance) == 1


@pytest.mark.parametrize("slope", [0, 0.5, 2])
def test_nuisance_r2_is_the_squared_partial_correlation_of_normal_data(slope):
    target, own, noise = np.random.default_rng(0).normal(size=(3, 5000))
    scores, nuisance = 3 * target + slope * own + noise, 1e6 + target + own
    expected = slope**2 / (slope**2 + 1)
    assert nuisance_r2(scores, nuisance, given=target) == pytest.approx(expected, abs=0.02)


def test_nuisance_r2_sees_effects_that_cancel_between_classes():
    rng = np.random.default_rng(0)
    target, nuisance = rng.integers(2, size=1000), rng.normal(size=1000)
    assert nuisance_r2((2 * target - 1) * nuisance, nuisance, given=target) > 0.99


def test_nuisance_r2_is_zero_where_nothing_is_left_to_explain():
    target, nuisance = np.random.default_rng(0).normal(size=(2, 200))
    assert nuisance_r2(target, nuisance, given=target) == 0
    assert nuisance_r2(np.ones(200), nuisance, given=target) == 0


@pytest.mark.parametrize(
    ("decisions", "nuisance", "message"),
    [([0.2, 0.7], [0, 1], "threshold the scores"), ([0, 1], [0, 1, 1], "nuisance has 3 rows")],
)
def test_bad_input_is_named(decisions, nuisance, message):
    with pytest.raises(ValueError, match=message):
        parity_gap(decisions, nuisance)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_that_most_rows_have_is_a_group(sign):
    nuisance = torch.cat([torch.ones(800), torch.linspace(0, 0.9, 200)])
    assert parity_gap(nuisance == 1, sign * nuisance) == 1


def test_the_worst_group_is_a_class_within_a_group():
    target = np.repeat([0, 1, 0, 1], [94, 6, 6, 94])
    place = np.repeat(["land", "water"], 100)
    errors = np.isin(np.arange(200), [94, 95])
    assert worst_group_error(errors, place, given=target) == pytest.approx(1 / 3)
    assert worst_group_error(errors, place) == pytest.approx(0.02)
