import numpy as np
import pandas as pd
import pytest

from circe_torch.cli.gaps import MAX_GROUPS, measure_gaps, name_groups
from circe_torch.inputs import read


def gaps_of(features, nuisance, given):
    nuisance = pd.Series(nuisance)
    variables = read(nuisance, "nuisance"), read(given, "given", len(nuisance))
    return measure_gaps(pd.DataFrame(features), nuisance, *variables)


@pytest.mark.parametrize("discrete", [False, True])
def test_a_known_gap_is_recovered_although_the_group_predicts_the_outcome(discrete):
    rng = np.random.default_rng(0)
    member = rng.random(5000) < 0.3
    outcome = 1.5 * member + rng.normal(size=5000)
    outcome = (outcome > 0.5).astype(int) if discrete else outcome
    features = {"wild": 100 * rng.normal(size=5000), "score": 3 * outcome + 2 * member}
    features["score"] = features["score"] + rng.normal(size=5000)
    gaps = gaps_of(features, np.where(member, "b", "a"), outcome)
    assert gaps.feature == "score"
    assert gaps.table["gap"].tolist() == pytest.approx([-0.6, 1.4], abs=0.08)


def test_the_error_is_that_of_a_difference_of_means():
    score = np.random.default_rng(0).normal(size=4000)
    table = gaps_of({"score": score}, ["a", "b"] * 2000, None).table
    assert table["error"].tolist() == pytest.approx([4000**-0.5] * 2, rel=0.05)


def test_there_is_no_gap_where_the_outcome_reveals_the_group():
    table = gaps_of({"score": np.arange(40.0)}, ["a", "b"] * 20, [0, 1] * 20).table
    assert table["gap"].isna().all()


def test_numbers_give_named_quarters_and_rare_labels_are_pooled():
    years = pd.Series(np.arange(2001, 2041))
    assert list(name_groups(years, read(years, "years")).cat.categories) == [
        "2001 to 2010",
        "2011 to 2020",
        "2021 to 2030",
        "2031 to 2040",
    ]
    labels = pd.Series([f"g{size}" for size in range(1, 21) for _ in range(size)])
    counts = name_groups(labels, read(labels, "labels")).value_counts()
    assert (len(counts), counts["g20"], counts["9 other groups"]) == (MAX_GROUPS, 20, 45)
