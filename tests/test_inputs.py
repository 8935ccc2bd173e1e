import numpy as np
import pandas as pd
import pytest
import torch

from circe_torch import as_labels, as_numbers
from circe_torch.inputs import class_codes, read, read_aligned

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("column", "is_labels"),
    [
        (rng.integers(0, 1000, 2000), True),
        (rng.integers(1, 51, 400), True),
        (rng.choice([10, 20, 70], 100), True),
        (rng.integers(0, 2, 100) * 1e-6, True),
        (rng.random(100) < 0.5, True),
        (pd.Series(rng.integers(100, 150, 300), dtype="category"), True),
        (as_labels(rng.integers(18, 90, 400)), True),
        (rng.integers(18, 90, 4000), False),
        (rng.gamma(4, 9, 4000).astype(int).clip(0, 99), False),
        (rng.poisson(np.exp(rng.normal(size=400))), False),
        (rng.integers(20_000, 200_000, 400), False),
        (np.arange(25), False),
        (np.r_[np.zeros(97), 0.3, 0.7, 1.9], False),
        (as_numbers(rng.integers(0, 4, 100)), False),
    ],
)
def test_labels_are_told_from_numbers(column, is_labels):
    assert read(column, "x").schema.all_labels == is_labels


def test_mixed_rows_keep_their_numbers():
    rows = [[1.5, "a"], [2.5, "b"], [3.5, "a"]]
    for data in (rows, np.array(rows, dtype=object), pd.DataFrame(rows)):
        variable = read(data, "x")
        assert variable.values.tolist() == [[1.5, 0], [2.5, 1], [3.5, 0]]
        assert variable.schema.labels == (1,)


def test_rows_pair_by_position_and_are_flattened():
    series = pd.Series([1.0, 2.0, 3.0], index=[2, 0, 1])
    a, b = read_aligned(a=series, b=torch.ones(3, 2, 4))
    assert a.values[:, 0].tolist() == [1, 2, 3]
    assert b.values.shape == (3, 8)


def test_later_rows_use_the_fitted_codes():
    schema = read({"sex": ["F", "M"], "age": torch.tensor([30.5, 41.0])}, "x").schema
    later = schema.encode({"sex": ("M", "X", "F"), "age": [1.0, 2.0, 3.0]})
    assert later.tolist() == [[1, 1], [2, 2], [0, 3]]
    assert schema.encode({"age": [7.0], "sex": ["M"]}).tolist() == [[1, 7]]
    with pytest.raises(ValueError, match="has the columns"):
        schema.encode({"sex": ["F"], "height": [1.0]})


def test_fractional_labels_match_across_dtypes():
    labels = torch.tensor([0.1, 0.9] * 5, dtype=torch.float64)
    variable = read(labels, "x")
    assert torch.equal(variable.schema.encode(labels.float()), variable.values)


def test_dates_are_numbers():
    days = pd.Series(pd.date_range("2020-01-01", periods=30))
    assert read(days, "x").values[:, 0].diff().unique().tolist() == [86400]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "x has no rows"),
        (3.0, "single value"),
        ([[1, 2], [3]], "unequal length"),
        ([1.0, float("inf")], "x holds infinity in row 1"),
        (pd.DataFrame({"age": [1.0, None, 3.0]}), "column 'age' has 1 missing"),
        (pd.Series(["a", None, "b"]), "1 missing values, the first in row 1"),
        ([1.0, "n/a", 3.0], "'n/a' in row 1"),
        (torch.ones(3, dtype=torch.complex64), "complex"),
        ([f"id{i}" for i in range(30)], "never repeat"),
        (as_numbers(["a", "b"]), "holds text"),
    ],
)
def test_bad_input_names_its_cause(data, message):
    with pytest.raises(ValueError, match=message):
        read_aligned(x=data)


def test_class_codes_count_by_first_appearance():
    rows = torch.tensor([[7.0, 1], [2, 1], [7, 1], [7, 0]])
    assert class_codes(rows).tolist() == [0, 1, 0, 2]


def test_dates_in_any_form_are_numbers():
    days = pd.Series(pd.date_range("2024-01-01", periods=30))
    expected = read(days, "x").values
    for form in (days.dt.date, days.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")):
        variable = read(form, "x")
        assert torch.equal(variable.values, expected)
        assert not variable.schema.labels


def test_masked_values_are_missing():
    with pytest.raises(ValueError, match="x has 1 masked values"):
        read(np.ma.masked_equal([1.0, -999, 3], -999), "x")


def test_the_columns_of_a_dict_are_declared_one_by_one():
    codes = [7, 9, 8] * 5
    schema = read({"stars": as_numbers(codes), "zip": as_labels(range(15)), "k": codes}, "x").schema
    assert (schema.labels, schema.guessed) == ((1, 2), (2,))


def test_a_smoothed_label_counts_as_its_class():
    schema = read([0, 1] * 5, "x").schema
    assert schema.encode([0.05, 0.95]).flatten().tolist() == [0, 1]
