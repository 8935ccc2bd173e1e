"""The loaders of published data, on the real files. No test downloads them."""

import os
from pathlib import Path

import pytest
import torch
from circe_torch.experiments.data import fairness, observational
from circe_torch.experiments.data.digits import coloured_digits


def require(folder):
    root = os.environ.get("CIRCE_DATA_DIR")
    if not root or not Path(root, folder).is_dir():
        pytest.skip(f"no {folder} folder under CIRCE_DATA_DIR")


@pytest.mark.parametrize(
    ("name", "rows", "kind", "nuisance_values"),
    [
        ("adult", 48_842, "binary", 2),
        ("compas", 6_172, "binary", 2),
        ("communities", 1_994, "regression", 100),
        ("law_school", 21_791, "regression", 16),
    ],
)
def test_fairness_tasks_have_the_published_rows(name, rows, kind, nuisance_values):
    require(name)
    task = getattr(fairness, name)()
    splits = task.train, task.validation, task.test
    assert (sum(map(len, splits)), task.kind) == (rows, kind)
    assert all(split.inputs.isfinite().all() for split in splits)
    nuisance = torch.cat([split.nuisance for split in splits])
    assert len(nuisance.unique(dim=0)) == nuisance_values
    if name == "adult":
        assert (len(task.test), task.test.target.sum()) == (16_281, 3_846)


def test_car_insurance_has_the_published_rows():
    require("car_insurance")
    states = map(observational.car_insurance, observational.CAR_INSURANCE)
    assert sum(map(len, states)) == 122_391


def test_sachs_has_the_published_rows():
    require("sachs")
    assert observational.sachs().shape == (7_466, 11)
    assert observational.sachs(pooled=False).shape == (853, 11)


def test_mnist_is_read():
    require("mnist")
    task = coloured_digits("mnist")
    assert task.train.inputs.shape == (6_000, 3, 28, 28)
    assert (
        sum((rows.target == 1).sum() for rows in (task.train, task.validation, task.test)) == 1135
    )


def test_a_file_of_the_wrong_shape_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCE_DATA_DIR", str(tmp_path))
    (tmp_path / "law_school").mkdir()
    (tmp_path / "law_school/law_data.csv").write_text(",race,sex\n0,White,1\n")
    with pytest.raises(ValueError, match="should hold 21791 rows"):
        fairness.law_school()
