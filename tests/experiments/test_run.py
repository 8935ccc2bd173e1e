"""`circe-run`, end to end, with real Hydra, Lightning and offline W&B."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from circe_torch.experiments import training
from circe_torch.experiments.data.synthetic import tabular
from circe_torch.experiments.models import mlp
from lightning.pytorch import Callback

from circe_torch import CIRCE, AutoWeight
from circe_torch.lightning import DomainShiftModule

OWN = "experiments_own_code"
QUIET = "wandb.mode=disabled"


class Interrupt(Callback):
    def __init__(self, steps):
        self.step = steps // 2 + 1

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            raise KeyboardInterrupt


def results(folder):
    return json.loads((folder / "results.json").read_text())


def wandb_runs(folder):
    return list(folder.rglob("offline-run-*/run-*.wandb"))


def test_a_job_leaves_results_a_checkpoint_and_a_run(circe_run, capsys):
    folder = circe_run("seed=3")
    found = results(folder)
    assert (found["experiment"], found["method"], found["seed"]) == ("tabular", "circe", 3)
    assert 0 < found["audit"]["p_value"] <= 1
    assert len(wandb_runs(folder)) == 1
    assert f"{found['metrics']['shifted/mse']:.3f}" in capsys.readouterr().out

    module = DomainShiftModule.load_from_checkpoint(
        folder / "last.ckpt", network=mlp([6], 1), penalty=AutoWeight(CIRCE()), weights_only=True
    )
    task = tabular(rows=512, held_out=100, seed=3)
    for name, rows in (("test", task.test), ("shifted", task.shifted), ("val", task.validation)):
        error = (module(rows.inputs)[:, 0] - rows.target).square().mean().item()
        assert found["metrics"][f"{name}/mse"] == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("method", ["circe", "adversarial"])
def test_an_interrupted_run_resumes_to_the_same_file(circe_run, monkeypatch, capsys, method):
    arguments = f"method={method}", QUIET
    whole = circe_run(*arguments, folder="whole")
    with monkeypatch.context() as patch:
        patch.setattr(training, "StepProgress", Interrupt)
        with pytest.raises(SystemExit):
            circe_run(*arguments)
    assert "To resume, repeat the command with hydra.run.dir=" in capsys.readouterr().err
    assert torch.load(whole.parent / "out/last.ckpt")["global_step"] == 6
    resumed = circe_run(*arguments)
    assert "6/12" in capsys.readouterr().err
    assert (resumed / "results.json").read_bytes() == (whole / "results.json").read_bytes()
    (resumed / "results.json").unlink()  # as if it was stopped during the audit
    # The correction then meets the same rows in another order, which changes its rounding.
    assert results(circe_run(*arguments))["metrics"] == pytest.approx(
        results(whole)["metrics"], 1e-4
    )


def test_another_jobs_folder_is_left_alone(circe_run, capsys):
    folder = circe_run("method=erm", QUIET)
    before = results(folder)
    with pytest.raises(SystemExit):
        circe_run("method=erm", "batch_size=64", QUIET)
    assert "differs in batch_size" in capsys.readouterr().err
    assert results(circe_run("method=erm", QUIET)) == before


def test_a_sweep_survives_a_failed_job(circe_run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        circe_run("-m", "method=erm,hscic,oracle", "method.weight=auto")
    folder, printed = tmp_path / "out", capsys.readouterr().out
    assert len({run.name for run in wandb_runs(folder)}) == 3
    assert [results(folder / job)["method"] for job in "02"] == ["erm", "oracle"]
    for text in (printed, (folder / "report.html").read_text()):
        assert "gap closed" in text
        assert "multiply that by a fixed weight" in text


def test_every_penalty_changes_the_training(circe_run):
    methods = "erm,circe,hsic,hscic,gcm"  # AutoWeight pushes alike for KCI and CIRCE
    folder = circe_run("-m", f"method={methods}", QUIET)
    assert len({results(folder / str(job))["metrics"]["test/mse"] for job in range(5)}) == 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=3", "max_step"),
        ("method=cirse", "cirse"),
        ("data.shortcut=con", "'con'"),
        ("wandb.mode=of", "wandb.mode must be one of"),
        ("method.layer=nowhere", "nowhere"),
        ("optimizer.learning_rate=1e30", "diverged"),
    ],
)
def test_a_mistake_fails_and_is_named(circe_run, capsys, override, message):
    with pytest.raises(SystemExit):
        circe_run("method=erm", QUIET, override)
    assert message in capsys.readouterr().err


def test_own_data_and_penalty_take_one_override_each(circe_run):
    folder = circe_run(
        *("experiment=custom", f"data._target_={OWN}.data", "goal=fairness", QUIET),
        *(f"method.penalty._target_={OWN}.Shrink", "method.weight=0.1", "trainer.max_steps=30"),
        small=False,
    )
    metrics = results(folder)["metrics"]
    assert metrics["test/accuracy"] > 0.85
    assert 0 <= metrics["test/odds_gap"] < 0.5


def test_own_table_is_trained_on_and_audited(circe_run, tmp_path):
    noise = torch.randn(600, 2, generator=torch.Generator().manual_seed(0))
    frame = {"group": noise[:, 0] > 0, "proxy": noise[:, 0], "y": noise.sum(1)}
    pd.DataFrame(frame).to_csv(tmp_path / "rows.csv", index=False)
    columns = "data.path=rows.csv", "data.target=y", "data.nuisance=group"
    folder = circe_run(
        "experiment=table", *columns, "method=erm", "trainer.max_steps=30", QUIET, small=False
    )
    assert results(folder)["audit"]["rejected"]


def test_a_study_is_swept_through_submitit(circe_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    (tmp_path / "own/experiment").mkdir(parents=True)
    (tmp_path / "own/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /job: study\n"
        "study:\n  _target_: experiments_own_study.study\n  seed: ${seed}\n  size: 2\n"
    )
    sweep = "experiment=mine", "study.size=2,5", "hydra/launcher=submitit_local"
    folder = circe_run("-m", "--config-dir=own", *sweep, small=False)
    assert len(wandb_runs(folder)) == 2
    assert results(folder / "1")["rows"] == [{"name": "<b>row</b>", "value": 5, "undefined": None}]
    assert "mine study.size=5, seed 0" in capsys.readouterr().out
    assert (folder / "1/curve.png").exists()
    for page, figures in ((folder / "report.html", 2), (folder / "1/report.html", 1)):
        assert "&lt;b&gt;row" in page.read_text()
        assert page.read_text().count("data:image/svg+xml") == figures


def test_joblib_gives_the_results_of_a_plain_run(circe_run):
    swept = circe_run("-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1")
    alone = circe_run(QUIET, "seed=1", folder="alone")
    assert results(swept / "1")["metrics"] == pytest.approx(results(alone)["metrics"], rel=1e-3)
    assert len(wandb_runs(swept)) == 2
    assert (swept / "report.html").exists()


def test_joblib_with_ddp_is_refused_by_name(circe_run, capsys):
    with pytest.raises(SystemExit):
        circe_run("-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1", "trainer=ddp")
    assert "trainer=ddp cannot start" in capsys.readouterr().err


def test_a_sweep_in_nested_folders_gets_its_report(circe_run, capsys):
    folder = circe_run("-m", QUIET, "seed=0,1", "hydra.sweep.subdir=${method.name}/${seed}")
    assert "2 of 2 jobs finished" in (folder / "report.html").read_text()
    assert "±" in capsys.readouterr().out


def test_two_processes_train_as_one_does(circe_run):
    one, two = circe_run(QUIET, folder="one"), circe_run("trainer=ddp", folder="two")
    # The penalty is fitted on the same rows in another order, which picks other landmarks.
    assert results(two)["metrics"] == pytest.approx(results(one)["metrics"], rel=0.01, abs=0.01)
    assert len(wandb_runs(two)) == 1


def test_help_does_not_import_torch():
    code = "from circe_torch.experiments.run import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "--help"],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "group_dro" in done.stdout
    assert not {"torch", "wandb"} & {line.split()[-1] for line in done.stderr.splitlines()}
