import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import accuracy_score, precision_score, recall_score

from circe_torch import as_labels
from circe_torch.testing import gaps
from circe_torch.testing.gaps.bounds import Shares, Units
from circe_torch.testing.gaps.grouping import Grouping


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def decide(rng, outcome, true_positive=0.8, false_positive=0.1):
    return (rng.random(len(outcome)) < np.where(outcome, true_positive, false_positive)).astype(int)


@pytest.mark.parametrize("weighted", [False, True])
def test_rates_equal_scikit_learns(rng, weighted):
    group, outcome = rng.choice(list("abc"), 900), rng.integers(2, size=900)
    scores, weights = outcome + rng.normal(size=900), rng.lognormal(size=900) ** weighted
    result = gaps(scores, group, given=outcome, threshold=0.4, weights=weights)
    for name, rates in result.by_group.loc["nuisance"].iterrows():
        y, chosen, w = (column[group == name] for column in (outcome, scores >= 0.4, weights))
        assert rates.tolist() == pytest.approx(
            [
                len(y),
                np.average(chosen, weights=w),
                recall_score(y, chosen, sample_weight=w),
                recall_score(1 - y, chosen, sample_weight=w),
                precision_score(y, chosen, sample_weight=w),
                accuracy_score(y, chosen, sample_weight=w),
            ]
        )
    errors = result.by_group[["true_positive_rate", "false_positive_rate"]]
    assert result.estimate == pytest.approx((errors.max() - errors.min()).max())
    assert result.accuracy == pytest.approx(np.average((scores >= 0.4) == outcome, weights=weights))


@pytest.mark.parametrize("hits", [0, 1, 7, 20])
@pytest.mark.parametrize("repeats", [1, 5])
def test_limits_are_clopper_and_pearsons_however_often_a_subject_is_copied(hits, repeats):
    subjects = np.arange(20).repeat(repeats)
    units = Units(Grouping(("a",), [("g",)], np.zeros_like(subjects)), subjects)
    shares = Shares(units, units.add_rows(np.ones(len(subjects))), units.add_rows(subjects < hits))
    expected = stats.binomtest(hits, 20).proportion_ci(0.95)
    assert np.concatenate(shares.limits(0.025)) == pytest.approx(expected)


def test_differences_and_ratios_are_against_the_largest_group():
    decisions = np.repeat([1, 0, 1, 0, 0], [3000, 3000, 1000, 3000, 50])
    result = gaps(decisions, np.repeat(list("abc"), [6000, 4000, 50]))
    _, b, c = result.table.itertuples()
    assert (b.reference, b.difference, b.ratio, c.ratio, c.ratio_lower) == ("a", -0.25, 0.5, 0, 0)
    z = stats.norm.isf(0.05 / 18)
    margin = z * np.sqrt(0.25 / 6000 + 0.1875 / 4000)
    assert (b.difference_lower, b.difference_upper) == pytest.approx(
        (-0.25 - margin, -0.25 + margin), abs=1e-3
    )
    factor = np.exp(z * np.sqrt(0.5 / 3000 + 0.75 / 1000))
    assert (b.ratio_lower, b.ratio_upper) == pytest.approx((0.5 / factor, 0.5 * factor), abs=2e-3)
    assert 0 < c.ratio_upper < 0.3


def test_two_large_groups_get_nearly_the_textbook_interval(rng):
    group, outcome = rng.integers(2, size=(2, 20_000))
    result = gaps(decide(rng, outcome, 0.7 + 0.1 * group), group, given=outcome)
    textbook = 2 * 1.96 * np.sqrt((0.21 + 0.16) / 5000)
    assert 1 < (result.upper - result.lower) / textbook < 1.2
    assert (result.largest.rate, result.largest.groups) == ("true_positive_rate", ("1", "0"))


@pytest.mark.parametrize("design", ["many groups", "subjects", "a few heavy rows", "one winner"])
def test_the_interval_of_a_fair_model_holds_zero(rng, design):
    def lower():
        group, options = rng.integers(2, size=600), {}
        decisions = rng.random(600) < 0.3
        if design == "many groups":
            group = rng.integers(20, size=600)
        elif design == "subjects":
            options = {"groups": np.arange(600) // 10}
            group, decisions = group[options["groups"]], decisions[options["groups"]]
        elif design == "a few heavy rows":
            group, decisions = np.arange(5000) // 100, rng.random(5000) < 0.5
            options = {"weights": np.where(rng.random(5000) < 0.05, 20, 1)}
        else:  # each vacancy goes to one of two applicants, so their outcomes are opposed
            options, group = {"groups": np.arange(600) // 2}, np.arange(600) % 2
            decisions = group == rng.integers(2, size=300).repeat(2)
        return gaps(decisions, group, **options).lower

    assert sum(lower() > 0 for _ in range(150)) <= 9


@pytest.mark.parametrize("digits", [0, 8])
def test_without_a_threshold_the_gap_is_the_kolmogorov_smirnov_distance(rng, digits):
    group, outcome = rng.integers(3, size=3000), rng.integers(2, size=3000)
    scores = (outcome + rng.normal(size=3000) * np.where(group == 2, 2, 1)).round(digits)
    expected = max(
        stats.ks_2samp(*(scores[(group == g) & (outcome == y)] for g in pair)).statistic
        for pair in [(0, 1), (0, 2), (1, 2)]
        for y in (0, 1)
    )
    result = gaps(scores, group, given=outcome)
    assert result.estimate == pytest.approx(expected)
    assert 0 < result.lower < expected < result.upper
    at_worst = gaps(scores, group, given=outcome, threshold=result.threshold)
    assert at_worst.estimate == pytest.approx(expected)


@pytest.mark.parametrize("sites", [20, 60])
def test_one_harmed_site_among_numbered_ones_is_the_headline(rng, sites):
    site, outcome = 101 + rng.integers(sites, size=20_000), rng.integers(2, size=20_000)
    result = gaps(decide(rng, outcome, np.where(site == 117, 0.19, 0.8)), site, given=outcome)
    assert result.largest.groups[1] == "117"
    assert result.lower < 0.61 < result.upper


def test_ages_are_cut_into_named_quarters_and_a_few_codes_are_not(rng):
    decisions = rng.integers(2, size=4000)
    ages = gaps(decisions, {"age": np.arange(21, 61).repeat(100)}).by_group.loc["age"]
    assert list(ages.index) == ["21 to 30", "31 to 40", "41 to 50", "51 to 60"]
    assert len(gaps(decisions, np.arange(101, 121).repeat(200)).by_group) == 20


def test_harm_in_crossed_cells_alone_is_found(rng):
    sex, race, outcome = rng.integers(2, size=(3, 8000))
    decisions = decide(rng, outcome, np.where(sex == race, 0.85, 0.56))
    result = gaps(decisions, {"sex": sex, "race": race}, given=outcome, tolerance=0.1)
    assert (result.largest.attribute, result.decision) == ("sex × race", "exceeds")
    assert result.lower < 0.29 < result.upper
    assert repr(result).isascii()
    assert max(gap.estimate for gap in result.comparisons if gap.attribute == "sex") < 0.05


def test_a_small_group_sets_no_figure_but_keeps_the_decision_open(rng):
    group, outcome = rng.choice(["f", "m"], 30_000).astype(object), rng.integers(2, size=30_000)
    decisions = decide(rng, outcome)
    group[:2], outcome[:2], decisions[:2] = "unknown", 1, 0
    result = gaps(decisions, group, given=outcome, tolerance=0.05)
    assert (result.decision, result.too_small) == ("undecided", [("nuisance", "unknown", 2)])
    assert result.upper < 0.05
    assert "unknown (2 rows, by nuisance)" in " ".join(repr(result).split())
    assert gaps(decisions, group, given=outcome, tolerance=0.05, min_rows=20).decision == "within"


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("positives", [0, 3])
def test_a_group_with_too_few_positives_sets_no_estimate_and_cannot_pass(rng, threshold, positives):
    group = np.repeat(["a", "b"], 5000)
    outcome = np.concatenate([rng.integers(2, size=5000), np.arange(5000) < positives])
    scores = outcome * (group == "a") + rng.normal(size=10_000) / 4
    result = gaps(scores, group, given=outcome, threshold=threshold, tolerance=0.1, min_rows=20)
    assert (result.decision, result.largest.rate) == ("undecided", "false_positive_rate")
    assert result.upper > 0.9
    assert ("cannot be compared" in " ".join(repr(result).split())) == (positives == 0)


@pytest.mark.parametrize(("gap", "decision"), [(0.02, "within"), (0.08, "exceeds")])
def test_the_rows_said_to_be_needed_decide(gap, decision):
    def audit(rows):
        place = (np.arange(rows) + 0.5) / rows
        decisions = np.concatenate([place < 0.4, place < 0.4 + gap])
        return gaps(decisions, np.repeat([0, 1], rows), tolerance=0.05)

    needed = 300 + audit(300).rows_needed // 2
    assert audit(int(0.75 * needed)).decision == "undecided"
    assert audit(int(1.1 * needed)).decision == decision


@pytest.mark.parametrize("threshold", [None, 0.3])
def test_groups_are_matched_on_a_numeric_outcome(rng, threshold):
    group = rng.integers(2, size=40_000)
    outcome = group + rng.normal(size=40_000)
    fair = outcome + rng.normal(size=40_000) / 10
    assert gaps(fair, group, given=outcome, threshold=threshold).lower == 0
    assert gaps(fair + group / 10, group, given=outcome, threshold=threshold).lower > 0.05


def test_each_of_several_classes_is_taken_against_the_rest(rng):
    group, outcome = rng.integers(2, size=6000), rng.integers(3, size=6000)
    logits = 3 * np.eye(3)[outcome] + rng.normal(size=(6000, 3))
    logits[:, 2] -= 2 * group
    chosen, words = logits.argmax(1), np.array(["dog", "cat", "owl"])
    recall = [np.mean(chosen[(outcome == 2) & (group == g)] == 2) for g in (0, 1)]
    for scores, given, rate in [
        (logits, outcome, "2"),
        (chosen, outcome, "2"),
        (words[chosen], words[outcome], "owl"),
        (pd.DataFrame(logits, columns="p_" + words.astype(object)), words[outcome], "owl"),
    ]:
        result = gaps(scores, group, given=given)
        assert result.largest.rate == f"true_positive_rate of {rate}"
        assert result.estimate == pytest.approx(recall[0] - recall[1])
        assert result.accuracy == pytest.approx(np.mean(chosen == outcome))


@pytest.mark.parametrize("classes", [(1, 2), ("no", "yes"), ("paid", "default")])
@pytest.mark.parametrize("columns", [1, 2])
def test_the_outcome_may_be_coded_in_any_way(rng, classes, columns):
    group, outcome = rng.integers(2, size=(2, 2000))
    decisions, given = decide(rng, outcome, 0.6 + 0.3 * group), np.array(classes)[outcome]
    scores = decisions if columns == 1 else np.eye(2)[decisions][:, np.argsort(classes)]
    result = gaps(scores, group, given=given, positive=classes[1] if columns == 2 else None)
    assert result.positive == str(classes[1])
    assert result.by_group.equals(gaps(decisions, group, given=outcome).by_group)


def test_a_score_with_few_values_is_ordered_unless_it_is_declared_as_labels(rng):
    group = rng.integers(2, size=2000)
    deciles = rng.integers(1, 9, size=2000) + 2 * group
    assert gaps(deciles, group).estimate == pytest.approx(0.25, abs=0.04)
    assert gaps(as_labels(deciles), group).estimate == pytest.approx(0.125, abs=0.04)


def test_rows_of_weight_zero_do_not_exist_and_weights_have_no_unit(rng):
    group, decisions = rng.integers(2, size=(2, 500))
    weights = rng.random(500) * (np.arange(500) < 400)
    one = gaps(decisions, group, weights=1e200 * weights).table
    pd.testing.assert_frame_equal(
        one, gaps(decisions[:400], group[:400], weights=weights[:400]).table
    )


def test_the_result_is_plain_data_and_a_figure(rng):
    group, outcome = rng.integers(2, size=(2, 500))
    result = gaps(decide(rng, outcome), {"sex": group}, given=outcome, tolerance=0.5)
    plain = json.loads(json.dumps(result.to_dict()))
    assert (plain["decision"], plain["gap"]["upper"]) == ("within", result.upper)
    assert [entry["rows"] for entry in plain["groups"]] == np.bincount(group).tolist()
    titles = [axes.get_title() for axes in result.plot().axes]
    assert titles == ["true positive rate", "false positive rate"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 5}, "must be a fraction"),
        ({"threshold": float("nan")}, "finite"),
        ({"weights": [-1] + [1] * 39}, "none negative"),
        ({"groups": [1, 2]}, "groups has 2 rows"),
        ({"given": [1] * 40}, "one value"),
        ({"nuisance": ["a"] * 40}, "one value"),
        ({"given": [0, 1] * 20, "positive": "yes"}, "the classes are"),
        ({"given": np.linspace([0, 1], [1, 0], 40)}, "one column of numbers"),
        ({"scores": np.eye(40)[:, :3], "given": [0, 1] * 20}, "one for each class"),
        ({"scores": ["no", "yes"] * 20, "threshold": 0.5}, "one column of scores"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        gaps(**{"scores": np.linspace(0, 1, 40), "nuisance": [0, 0, 1, 1] * 10} | options)


@pytest.mark.parametrize("whole", [False, True])
def test_harm_to_the_oldest_is_not_diluted_by_their_quarter(rng, whole):
    age = rng.uniform(20, 80, 40_000).round(0 if whole else 3)
    decisions = rng.random(40_000) < np.where(age > 77, 0.25, 0.5)
    result = gaps(decisions, {"age": age}, tolerance=0.1)
    assert (result.decision, result.largest.groups[1][:2]) in [("exceeds", "77"), ("exceeds", "78")]
    fair = gaps(rng.random(40_000) < 0.5, {"age": age}, tolerance=0.1)
    assert fair.decision == "within"
    assert "age in 4 ranges" in repr(fair)


def test_one_heavy_row_sets_no_headline(rng):
    group, decisions = np.repeat(list("abc"), [2000, 2000, 50]), np.arange(4050) % 2
    result = gaps(decisions, group, weights=np.where(np.arange(4050) == 4049, 1000, 1))
    assert result.estimate == 0
    assert result.upper > 0.45


@pytest.mark.parametrize(
    ("decided", "classes", "positive"),
    [
        (("deny", "approve"), (0, 1), None),
        (("deny", "approve"), ("default", "repaid"), "repaid"),
        ((0, 1), (2, 1), None),
    ],
)
def test_decisions_go_with_the_class_that_they_predict(rng, decided, classes, positive):
    group, outcome = rng.integers(2, size=(2, 2000))
    decisions = decide(rng, outcome)
    given = np.array(classes)[outcome]
    result = gaps(np.array(decided)[decisions], group, given=given, positive=positive)
    assert result.by_group.equals(gaps(decisions, group, given=outcome).by_group)


def test_a_useless_model_leaves_yes_as_the_positive_class():
    outcome, group = ["no", "yes"] * 100, [0] * 100 + [1] * 100
    scores = np.linspace(1, 0, 200)  # a trace higher for "no"
    assert gaps(scores, group, given=outcome).positive == "yes"


def test_the_rows_said_to_be_needed_clear_a_small_group():
    def audit(rows):
        group = np.repeat(["large", "also large", "small"], [50_000, 50_000, rows])
        return gaps(np.arange(len(group)) % 2, group, tolerance=0.05)

    needed = audit(4).rows_per_group
    assert f"about {needed} rows each" in " ".join(repr(audit(4)).split())
    assert audit(4).rows_needed == pytest.approx(100_000 * needed / 4, rel=0.05)
    assert [audit(2 * int(share * needed / 2)).decision for share in (0.8, 1.2)] == [
        "undecided",
        "within",
    ]


def test_a_float32_score_at_the_threshold_is_selected():
    scores = torch.tensor([0.7, 0.2]).repeat_interleave(50)
    for threshold in (0.7, torch.tensor(0.7)):
        assert gaps(scores, [0] * 50 + [1] * 50, threshold=threshold).estimate == 1


def test_groups_are_in_natural_order_and_attributes_of_one_name_stay_apart(rng):
    bands = ["0 to 4", "5 to 9", "10 to 14"]
    frame = pd.DataFrame(rng.choice(bands, (600, 2)), columns=["age", "age"])
    table = gaps(rng.integers(2, size=600), frame).by_group
    assert list(table.loc["age[0]"].index) == list(table.loc["age[1]"].index) == bands


def test_too_many_classes_are_refused_at_once():
    classes = as_labels(np.arange(2000).repeat(4))
    with pytest.raises(ValueError, match="at most 1,000 classes"):
        gaps(classes, [0, 1] * 4000, given=classes)


def test_too_many_attributes_or_groups_are_refused(rng):
    decisions = rng.integers(2, size=100_020)
    with pytest.raises(ValueError, match="at most 20 attributes, but nuisance has 21"):
        gaps(decisions[:200], rng.integers(2, size=(200, 21)))
    with pytest.raises(ValueError, match="5,001 groups, over the limit of 5,000"):
        gaps(decisions, as_labels(np.arange(5001).repeat(20)))


@pytest.mark.parametrize(("attributes", "groupings"), [(4, 2**4 - 1), (5, 5 + 10)])
def test_four_attributes_are_crossed_in_every_way_and_more_in_pairs(rng, attributes, groupings):
    nuisance = {name: rng.choice(["x", "y"], 2000) for name in "abcde"[:attributes]}
    result = gaps(rng.integers(2, size=2000), nuisance)
    assert result.by_group.index.get_level_values(0).nunique() == groupings
