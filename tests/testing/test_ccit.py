import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from circe_torch.testing import ccit
from circe_torch.testing.ccit_twins import nearest_neighbours


def sample(correlation, rows=400, seed=0):
    c, e, f = np.random.default_rng(seed).normal(size=(3, rows))
    f = correlation * e + np.sqrt(1 - correlation**2) * f
    return np.cos(2 * c) + 0.2 * e, np.cos(2 * c) + 0.2 * f, c


def test_a_confounded_null_is_rarely_rejected_and_dependence_is_found():
    def rejections(correlation, runs):
        samples = (sample(correlation, 500, seed) for seed in range(runs))
        return sum(ccit(x, y, given=c).rejected for x, y, c in samples)

    assert rejections(0, 20) <= 3
    assert rejections(0.7, 4) == 4


def test_nothing_given_is_the_unconditional_question():
    x, y, _ = sample(0)
    result = ccit(x, y)
    assert result.rejected
    assert result.settings["accuracy_without_features"] == 0.5
    for empty in np.empty((400, 0)), np.ones(400):
        assert ccit(x, y, given=empty).p_value == result.p_value
    assert not ccit(x, y[::-1]).rejected


def test_identical_variables_are_rejected_with_a_positive_p_value():
    x = np.arange(600.0)
    assert 0 < ccit(x, x).p_value < 1e-10


def test_label_names_containers_and_units_change_nothing():
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 4, 300)
    x, group = classes + rng.normal(size=300), rng.random(300) < 0.2 * (classes + 0.5)
    expected = ccit(x, group, given=classes)
    assert not expected.rejected
    names = np.array(list("dbca"))[classes]
    for given in names, pd.Categorical(names), torch.tensor(3 - classes)[:, None]:
        assert ccit(x.tolist(), pd.Series(group), given=given).p_value == expected.p_value
    padded = np.column_stack([1e-6 * x + 1, np.zeros(300)])
    assert ccit(padded, group, given=classes).p_value == pytest.approx(expected.p_value)
    assert ccit(x + 3 * group, group, given=pd.DataFrame({"a": names, "b": x[::-1]})).rejected


def test_outliers_do_not_hide_dependence():
    x, y, c = sample(0.8, 600)
    x[0], y[1], c[2] = 1e9, -1e9, 1e9
    assert ccit(x, y, given=c).rejected


def test_constant_variables_give_one():
    x, _, c = sample(0)
    assert ccit(x, np.ones(400), given=c).p_value == ccit(np.ones(400), x).p_value == 1


@pytest.mark.parametrize(
    "classifier",
    [
        make_pipeline(StandardScaler(), LogisticRegression()),
        RandomForestClassifier(20, min_samples_leaf=10),
    ],
    ids=["pipeline", "forest"],
)
def test_any_classifier_is_seeded_and_left_unfitted(classifier):
    x, y, c = sample(0.9)
    state = np.random.get_state()[1].copy()
    first, second = (ccit(x, y, given=c, classifier=classifier) for _ in range(2))
    assert first.rejected
    assert first.p_value == second.p_value
    assert not hasattr(classifier, "classes_")
    assert np.array_equal(state, np.random.get_state()[1])


def test_repeats_give_twice_the_median():
    x, y, c = sample(0.6)
    result = ccit(x, y, given=c, repeats=3)
    splits = json.loads(json.dumps(result.to_dict()))["settings"]["split_p_values"]
    assert len(set(splits)) == 3
    assert result.p_value == 2 * np.median(splits)
    assert "CCIT" in result.plot().axes[0].get_title()


@pytest.mark.parametrize("seed", range(5))
def test_a_neighbour_is_a_nearest_other_row_and_tied_rows_share_the_work(seed):
    places = np.random.default_rng(seed).normal(size=(80, 1)).round(1)
    neighbours = nearest_neighbours(places, np.unique(places[:, 0], return_inverse=True)[1])
    distances = np.abs(places - places.T) + np.diag(np.full(80, np.inf))
    np.testing.assert_allclose(distances[np.arange(80), neighbours], distances.min(1))
    assert np.bincount(nearest_neighbours(np.zeros((81, 1)), np.zeros(81))).max() == 2


def test_bad_input_is_named():
    x, y, c = sample(0)
    with pytest.raises(ValueError, match="too few"):
        ccit(x[:10], y[:10])
    with pytest.raises(ValueError, match="given holds NaN"):
        ccit(x, y, given=np.where(c > 2, np.nan, c))
    with pytest.raises(ValueError, match="repeats"):
        ccit(x, y, repeats=0)
    with pytest.raises(TypeError, match="classifier"):
        ccit(x, y, classifier=LinearRegression())
