import numpy as np
import pandas as pd
import pytest
import torch
from circe_torch.experiments.data.frames import frame_task
from circe_torch.experiments.data.table import table


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    n = 200
    return pd.DataFrame(
        {
            "income": random.normal(5e4, 1e4, n),
            "job": random.choice(["a", "b", "c"], n),
            "sex": random.choice([1, 2], n),
            "age": random.integers(18, 90, n),
            "repaid": random.choice(["no", "yes"], n),
        }
    )


@pytest.fixture
def load(frame, tmp_path):
    def load(**options):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        return table(
            str(tmp_path / "rows.csv"), **{"target": "repaid", "nuisance": "sex"} | options
        )

    return load


def test_preprocessing_sees_only_training_rows(frame):
    split = torch.arange(200).tensor_split([120, 140])
    before = frame_task(frame, "regression", "income", ["age"], 0, split)
    frame.loc[120:, ["income", "age", "sex", "job"]] = [1e9, 500, 7, "unseen"]
    after = frame_task(frame, "regression", "income", ["age"], 0, split)
    for ours, theirs in zip(before.train[:], after.train[:], strict=True):
        assert torch.equal(ours, theirs)
    assert after.test.inputs.isfinite().all()


def test_csv_and_parquet_give_the_same_task(frame, load, tmp_path):
    frame.to_parquet(tmp_path / "rows.parquet")
    text, parquet = load(), table(str(tmp_path / "rows.parquet"), "repaid", "sex")
    torch.testing.assert_close(text.train[:], parquet.train[:])
    assert [len(rows) for rows in (text.train, text.validation, text.test)] == [120, 20, 60]


@pytest.mark.parametrize(
    ("options", "kind", "inputs", "nuisance"),
    [
        ({}, "binary", 5, (torch.int64, ())),
        ({"drop": ["job"]}, "binary", 2, (torch.int64, ())),
        ({"target": "job", "nuisance": "age"}, "multiclass", 4, (torch.float32, ())),
        ({"target": "income", "nuisance": ["sex", "age"]}, "regression", 5, (torch.float32, (2,))),
        (
            {"target": "sex", "nuisance": "job", "kind": "regression"},
            "regression",
            4,
            (torch.int64, ()),
        ),
    ],
)
def test_columns_take_their_roles(load, options, kind, inputs, nuisance):
    task = load(**options)
    assert (task.kind, task.input_shape) == (kind, (inputs,))
    assert (task.train.nuisance.dtype, task.train.nuisance.shape[1:]) == nuisance


def test_missing_inputs_are_filled_and_missing_targets_are_not(frame, load):
    frame.loc[:9, ["income", "job"]] = None
    task = load()
    assert len(task.train) == 120
    assert task.train.inputs.isfinite().all()
    frame.loc[:9, "repaid"] = None
    with pytest.raises(ValueError, match="repaid"):
        load()
    assert len(load(drop_missing=True).train) == 114


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "repayd"}, "no column 'repayd'"),
        ({"nuisance": "repaid"}, "other than the target"),
        ({"drop": "*"}, "no column left"),
        ({"kind": "regression"}, "needs numbers"),
        ({"kind": "ranking"}, "kind must be one of"),
        ({"target": "income", "kind": "classification"}, "200 classes in 200 rows"),
    ],
)
def test_mistakes_are_named(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(**options)
