import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch

from circe_torch import as_labels, as_numbers
from circe_torch.inputs import Encoder, class_codes, read, read_aligned, read_known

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
        (iter([1, 2]), "is a list_iterator"),
        ([[1, 2], [3]], "unequal length"),
        ([1.0, float("inf")], "x holds infinity in row 1"),
        (pd.DataFrame({"age": [1.0, None, 3.0]}), "column 'age' holds NaN in row 1"),
        (pd.Series(["a", None, "b"]), "a missing value in row 1"),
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


@pytest.mark.parametrize("step", [1, -3, 0.5, 1e9])
def test_class_codes_agree_with_pandas(step):
    frame = pd.DataFrame(step * np.random.default_rng(2).integers(9, size=(200, 3)))
    expected = frame.groupby([0, 1, 2], sort=False).ngroup().tolist()
    assert class_codes(torch.tensor(frame.to_numpy()).double()).tolist() == expected


def test_dates_in_any_form_are_numbers():
    days = pd.Series(pd.date_range("2024-01-01", periods=30))
    expected = read(days, "x").values
    for form in (days.dt.date, days.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")):
        variable = read(form, "x")
        assert torch.equal(variable.values, expected)
        assert not variable.schema.labels


def test_masked_values_are_missing():
    with pytest.raises(ValueError, match="x holds NaN in row 1"):
        read(np.ma.masked_equal([1.0, -999, 3], -999), "x")


def test_the_columns_of_a_dict_are_declared_one_by_one():
    codes = [7, 9, 8] * 5
    schema = read({"stars": as_numbers(codes), "zip": as_labels(range(15)), "k": codes}, "x").schema
    assert (schema.labels, schema.guessed) == ((1, 2), (2,))


def test_a_smoothed_label_counts_as_its_class():
    schema = read([0, 1] * 5, "x").schema
    assert schema.encode([0.05, 0.95]).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("offset", [0, 18, 101])
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_many_recurring_whole_numbers_are_either_in_any_dtype_and_from_any_start(offset, dtype):
    ages = np.random.default_rng(1).integers(0, 81, 2000)
    variable, plain = read((ages + offset).astype(dtype), "x"), read(ages, "x")
    assert variable.schema.either == (0,)
    features = Encoder.fit(variable)(variable.values)
    assert features.shape == (2000, 1 + 81)
    assert torch.allclose(features, Encoder.fit(plain)(plain.values))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_are_matched_by_name(frame):
    columns = {"age": [30.5, 41.0, 22.0], "sex": ["F", "M", "F"], "pay": [1.5, 2.5, 9.0]}
    variable = read(frame(columns), "x")
    assert variable.values.tolist() == [[30.5, 0, 1.5], [41, 1, 2.5], [22, 0, 9]]
    reordered = frame(columns)[["pay", "sex", "age"]]
    assert torch.equal(variable.schema.encode(reordered), variable.values)
    assert read(variable.schema.declare(reordered), "x").schema.labels == (1,)


def test_record_batches_and_structured_arrays_are_matched_by_name():
    schema = read({"a": [1.5, 2.5, 3.5], "b": [7.5, 8.5, 9.5]}, "x").schema
    swapped = {"b": [7.5], "a": [1.5]}
    for data in pa.record_batch(swapped), pd.DataFrame(swapped).to_records(index=False):
        assert schema.encode(data).tolist() == [[1.5, 7.5]]


def test_a_frame_may_repeat_its_column_names():
    twice = pd.concat([pd.DataFrame(np.eye(3))] * 2, axis=1)
    assert read(twice, "x").values.shape == (3, 6)


def test_a_lazy_frame_is_refused_by_name():
    with pytest.raises(ValueError, match="lazy frame"):
        read(pl.LazyFrame({"a": [1, 2]}), "x")


@pytest.mark.parametrize(
    "wrap", [pd.Categorical, pd.CategoricalIndex, lambda x: pa.array(x).dictionary_encode()]
)
def test_categories_of_numbers_are_labels(wrap):
    assert read(wrap(rng.integers(100, 150, 300)), "x").schema.fields[0].kind == "label"


UNKNOWN = [
    ["a", None, "b", "a"],
    ["a", float("nan"), "b", "a"],
    ["a", pd.NA, "b", "a"],
    [0, pd.NA, 1, 0],
    [0, None, 1, 0],
    torch.tensor([0, torch.nan, 1, 0]),
    np.ma.masked_equal([0, 9, 1, 0], 9),
    pd.Series(["a", None, "b", "a"], dtype="string").values,
    pd.Series(["a", None, "b", "a"], dtype="category"),
    pd.Series([0, None, 1, 0], dtype="category"),
    pd.Series([0, None, 1, 0], dtype="Int64"),
    pd.Series([False, None, True, False], dtype="boolean"),
    pl.Series([0, None, 1, 0]),
    pl.Series([False, None, True, False]),
    pl.Series(["a", None, "b", "a"], dtype=pl.Categorical),
]


@pytest.mark.parametrize("data", UNKNOWN)
def test_an_unknown_row_is_masked_in_a_fit_nan_in_a_batch_and_refused_elsewhere(data):
    b, c, known = read_known(data, [1.5, 2.5, 3.5, 4.5])
    assert known.tolist() == [True, False, True, True]
    assert (b.values[:, 0].tolist(), b.schema.labels, len(c)) == ([0, 1, 0], (0,), 4)
    assert b.schema.encode(data).nan_to_num(-1)[:, 0].tolist() == [0, -1, 1, 0]
    assert b.schema.encode([None, None]).isnan().all()
    with pytest.raises(ValueError, match="in row 1"):
        read(data, "x")


def test_too_few_known_rows_are_counted():
    with pytest.raises(ValueError, match="known in 1 of its 3 rows"):
        read_known([None, "a", None], None, 4)


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, pd.Series, pl.Series, list])
def test_huge_identifiers_stay_apart(wrap):
    ids = [2**60 + j % 100 for j in range(300)]
    variable = read(wrap(ids), "x")
    assert (len(variable.values.unique()), variable.schema.labels) == (100, (0,))
    assert variable.schema.encode(wrap(ids[5:7]))[:, 0].tolist() == [5, 6]


@pytest.mark.parametrize("start", [2**63, 2**100])
def test_hashes_in_a_list_stay_apart(start):
    assert len(read([start + j % 100 for j in range(300)] + [5, 5], "x").values.unique()) == 101


def test_one_index_in_two_orders_is_refused():
    series = pd.Series(rng.normal(size=20))
    shuffled = series.sample(frac=1, random_state=0)
    for arguments in (
        {"a": series, "b": as_numbers(shuffled)},
        {"a": {"x": series, "y": shuffled}},
    ):
        with pytest.raises(ValueError, match="same pandas index in different orders"):
            read_aligned(**arguments)
    read_aligned(a=shuffled, b=shuffled, c=series.set_axis(range(100, 120)))


def test_sparse_matrices_are_read_unless_huge():
    for sparse in (scipy.sparse.eye(4, format="csr"), torch.eye(4).to_sparse()):
        assert torch.equal(read(sparse, "x").values, torch.eye(4).double())
    with pytest.raises(ValueError, match="sparse matrix"):
        read(scipy.sparse.eye(10**5), "x")


def test_new_text_labels_keep_their_identity():
    later = read(["a", "b"], "x").schema.read(["c", "d", "a"])
    assert later.values[:, 0].tolist() == [2, 3, 0]
    assert later.schema.encode(["d", "c"])[:, 0].tolist() == [3, 2]


def test_very_many_labels_get_random_codes():
    variable = read(as_labels(torch.arange(600) % 300), "x")
    encoder = Encoder.fit(variable, max_indicators=64)
    features = encoder(torch.tensor([[0.0], [0.0], [1.0], [-5.0]]).double())
    assert (encoder.width, features.norm(dim=1).tolist()) == (64, [1, 1, 1, 0])
    assert torch.equal(features[0], features[1])
    assert abs(features[0] @ features[2]) < 0.5


def test_a_variable_can_be_declared_anew():
    variable = read({"site": list("abab"), "age": [1.5, 2.5, 3.5, 4.5]}, "x")
    again = read(as_labels(variable), "groups")
    assert torch.equal(again.values, variable.values)
    assert (again.schema.labels, again.schema.tables) == ((0, 1), {0: ("a", "b")})
