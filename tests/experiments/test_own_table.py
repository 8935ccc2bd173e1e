"""`circe-run` on a user's table, end to end."""

import json

import numpy as np
import pandas as pd
import pytest

COMMON = "experiment=table", "data.target=y", "trainer.max_steps=4", "wandb.mode=disabled"


@pytest.fixture
def run(circe_run, tmp_path):
    rng = np.random.default_rng(0)
    rarer = 0.8 ** np.arange(14)
    states = rng.choice(list("abcdefghijklmn"), 600, p=rarer / rarer.sum())
    x, age = rng.normal(size=(2, 600))
    frame = pd.DataFrame({"x": x, "age": age, "state": states, "y": x + age > 0})
    frame.to_csv(tmp_path / "table.csv", index=False)

    def run(*arguments, folder="out"):
        out = circe_run(*COMMON, "data.path=table.csv", *arguments, folder=folder, small=False)
        return out if "-m" in arguments else json.loads((out / "results.json").read_text())

    return run


@pytest.mark.parametrize("method", ["circe", "adversarial"])
@pytest.mark.parametrize(
    ("nuisance", "read_as"),
    [("state", "labels"), ("[age,state]", "numbers, with labels in column 1")],
)
def test_text_stays_labels(run, method, nuisance, read_as):
    found = run(f"data.nuisance={nuisance}", f"method={method}")
    assert found["audit"]["columns"]["nuisance"] == read_as


def test_the_chosen_layer_is_audited_in_the_chosen_precision(run):
    found = run("data.nuisance=age", "method.layer=2", "trainer.precision=64-true")
    assert found["audit"]["names"]["features"] == "the model's layer '2'"


def test_a_changed_file_is_not_resumed(run, tmp_path, capsys):
    run("data.nuisance=age")
    pd.read_csv(tmp_path / "table.csv").head(300).to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(SystemExit):
        run("data.nuisance=age")
    assert "differs in data" in capsys.readouterr().err


def test_each_split_counts_as_a_seed(run, capsys):
    run("-m", "data.nuisance=age", "method=erm", "data.seed=0,1")
    assert "±" in capsys.readouterr().out
