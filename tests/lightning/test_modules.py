import math

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning_setups import network, shortcut_data, shortcut_loader, trainer
from omegaconf import ListConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from circe_torch import CIRCE, DomainShiftModule, FairnessModule, metrics

CLASSIFIER_METRICS = {"auc", "odds_gap", "parity_gap"} | {
    f"{who}{name}" for who in ("", "constant_") for name in ("accuracy", "balanced_accuracy")
}


def weights(module):
    return nn.utils.parameters_to_vector(module.network.parameters()).detach()


def record_calls(penalty):
    calls = []
    penalty.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((*args, kwargs["given"])), with_kwargs=True
    )
    return calls


def test_defaults_remove_a_shortcut_that_plain_training_takes():
    loaders = {"test": shortcut_loader(seed=1), "shifted": shortcut_loader(seed=2, shifted=True)}
    errors = {}
    for weight in (0, 1):
        torch.manual_seed(0)
        module = DomainShiftModule(
            nn.Linear(2, 1), task="regression", weight=weight, learning_rate=0.02
        )
        run = trainer(max_epochs=20)
        run.fit(module, shortcut_loader(rows=1024, batch_size=128, shuffle=True))
        run.test(module, loaders, verbose=False)
        errors[weight] = run.callback_metrics["shifted/mse"]
        assert module.penalty.is_fitted == bool(weight)
    # Least squares on the first input alone has an error of 0.2.
    assert errors[0] > 0.8
    assert errors[1] < 0.3


@pytest.mark.parametrize(
    ("task", "outputs", "expected"),
    [
        ("regression", 1, {"mse", "constant_mse", "r2", "nuisance_r2"}),
        ("binary", 1, {*CLASSIFIER_METRICS, "nuisance_r2"}),
        ("multiclass", 3, CLASSIFIER_METRICS),
    ],
)
def test_every_task_logs_its_push_and_metrics(task, outputs, expected, tmp_path):
    module = FairnessModule(network(outputs), task=task)
    run = trainer(logger=CSVLogger(tmp_path), log_every_n_steps=1)
    run.fit(module, shortcut_loader(task), shortcut_loader(task, seed=1))
    header = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()[0]
    assert "final/shifted_loss" in header
    assert {name for name in header.split(",") if not name.startswith("final/")} == {
        "epoch",
        "step",
        *(f"train/{name}" for name in ("loss", *module.recipe.logs())),
        *(f"val/{name}" for name in {"loss", "shifted_loss", "dependence", "worst_group_error"}),
        *(f"val/{name}" for name in expected),
    }
    logged = run.callback_metrics
    assert all(value.isfinite() for value in logged.values())


def test_training_is_logged_on_the_trainers_schedule(tmp_path):
    run = trainer(logger=CSVLogger(tmp_path), log_every_n_steps=3, max_epochs=2)
    run.fit(DomainShiftModule(network(), task="regression", weight=0), shortcut_loader(rows=320))
    rows = pd.read_csv(tmp_path / "lightning_logs/version_0/metrics.csv")
    assert rows["step"].tolist() == [2, 5, 8]
    assert rows["train/loss"].nunique() == 3


def test_metrics_are_those_of_all_rows_not_means_over_batches():
    module = FairnessModule(network(), task="binary")
    inputs, target, nuisance = shortcut_data("binary", rows=101).tensors
    module.network[3].bias.data -= module(inputs).median() + 1e-4
    [logged] = trainer().test(module, shortcut_loader("binary", 101, batch_size=7), verbose=False)
    decisions = module(inputs)[:, 0] > 0
    assert logged["test/accuracy"] == pytest.approx((decisions == target).float().mean())
    assert logged["test/odds_gap"] == pytest.approx(
        metrics.odds_gap(decisions, nuisance, given=target)
    )


def test_a_diverged_network_logs_nan_instead_of_raising():
    module = FairnessModule(network(), task="regression")
    module.network[3].bias.data.fill_(math.nan)
    [logged] = trainer().validate(module, shortcut_loader(), verbose=False)
    assert math.isnan(logged["val/loss"])


def test_dict_batches_train_as_tuples_do():
    data = shortcut_data()
    as_dicts = [dict(zip(("inputs", "target", "nuisance"), row, strict=True)) for row in data]
    results = []
    for rows in (data, as_dicts):
        module = DomainShiftModule(network(), task="regression")
        trainer().fit(module, DataLoader(rows, batch_size=64))
        results.append(weights(module))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "nuisance_of",
    [
        lambda z: "high" if z > 0 else "low",
        lambda z: {"side": "high" if z > 0 else "low", "size": z.abs()},
        lambda z: ("high" if z > 0 else "low", z.abs()),
    ],
    ids=["strings", "dict", "tuple"],
)
def test_nuisances_may_be_strings_or_mixed_columns(nuisance_of):
    loader = DataLoader([(x, y, nuisance_of(z)) for x, y, z in shortcut_data("binary")], 64)
    run = trainer()
    run.fit(FairnessModule(network(), task="binary"), loader, loader)
    assert run.callback_metrics["val/shifted_loss"] > 0
    assert 0 <= run.callback_metrics["val/odds_gap"] <= 2


def test_several_layers_reach_the_penalty():
    module = DomainShiftModule(network(), task="regression", layer=["1", "output"])
    calls = record_calls(module.penalty)
    trainer(max_steps=1).fit(module, shortcut_loader())
    [(features, _, _)] = calls
    assert {name: part.shape for name, part in features.items()} == {
        "1": (64, 8),
        "output": (64, 1),
    }


def test_parity_gives_the_penalty_no_target():
    module = FairnessModule(network(), task="binary", conditional=False)
    calls = record_calls(module.penalty)
    trainer(max_steps=1).fit(module, shortcut_loader("binary"))
    assert calls[0][2] is None


def test_a_fixed_weight_scales_a_penalty_that_the_user_fitted():
    inputs, target, nuisance = shortcut_data(rows=64).tensors
    _, other_target, other_nuisance = shortcut_data(seed=5).tensors
    penalty = CIRCE().fit(other_nuisance, given=other_target)
    module = DomainShiftModule(network(), penalty, task="regression", weight=7)
    expected = penalty(module(inputs), nuisance, given=target).item()
    run = trainer()
    run.fit(module, shortcut_loader(rows=64))
    logged = run.callback_metrics
    assert logged["train/penalty"] == pytest.approx(expected, rel=1e-5)
    assert logged["train/loss"] == pytest.approx(logged["train/task_loss"] + 7 * expected)


def test_a_torchvision_backbone_is_penalised_at_a_named_layer():
    torch.manual_seed(0)
    backbone = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    _, target, nuisance = shortcut_data("multiclass", rows=32).tensors
    loader = DataLoader(TensorDataset(torch.randn(32, 3, 32, 32), target, nuisance), 32)
    module = DomainShiftModule(backbone, task="multiclass", layer="conv5")
    calls = record_calls(module.penalty)
    run = trainer()
    run.fit(module, loader)
    assert calls[0][0].shape == (32, 1024)
    assert calls[0][0].requires_grad
    assert run.callback_metrics["train/loss"].isfinite()


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_half_precision_rounds_neither_nuisance_nor_target(precision):
    inputs, target, _ = shortcut_data(rows=64).tensors
    years = 2001.0 + torch.arange(64) % 3
    module = DomainShiftModule(network(), task="regression")
    calls = record_calls(module.penalty)
    run = trainer(precision=precision, gradient_clip_val=1.0 if precision == "bf16-mixed" else None)
    loader = DataLoader(TensorDataset(inputs, target, years), 64)
    run.fit(module, loader, loader)
    [(features, seen_years, seen_target)] = calls
    assert features.dtype == torch.bfloat16
    assert torch.equal(seen_years, years)
    assert torch.equal(seen_target, target)
    assert run.callback_metrics["train/loss"].isfinite()


def test_load_from_checkpoint_restores_the_settings_and_the_fitted_penalty(tmp_path):
    module = FairnessModule(
        network(), task="binary", layer=ListConfig(["1"]), learning_rate=np.float64(0.01)
    )
    run = trainer()
    run.fit(module, shortcut_loader("binary"))
    run.save_checkpoint(tmp_path / "model.ckpt")

    blank = network()
    random_state = torch.get_rng_state()
    loaded = FairnessModule.load_from_checkpoint(
        tmp_path / "model.ckpt", network=blank, weights_only=True
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded.hparams == module.hparams
    inputs, target, nuisance = shortcut_data("binary", seed=1).tensors
    values = [m.eval().penalty(m(inputs), nuisance, given=target) for m in (module, loaded)]
    assert values[0] == values[1] != 0


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    def fit(epochs, checkpoint=None):
        module = DomainShiftModule(network(dropout=0.2), task="regression")
        run = trainer(max_epochs=epochs)
        loaders = shortcut_loader(shuffle=True), shortcut_loader(seed=1)
        run.fit(module, *loaders, ckpt_path=checkpoint, weights_only=True)
        return module, run

    whole, _ = fit(4)
    fit(2)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed, _ = fit(4, tmp_path / "half.ckpt")
    assert torch.equal(weights(resumed), weights(whole))


def test_fitting_the_penalty_changes_no_later_batch():
    class Recorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen[-1].append(batch[1])

    seen = []
    for weight in (0, 1):
        seen.append([])
        module = DomainShiftModule(network(), task="regression", weight=weight)
        trainer(max_epochs=2, callbacks=Recorder()).fit(module, shortcut_loader(shuffle=True))
    assert torch.equal(torch.cat(seen[0]), torch.cat(seen[1]))


def test_predict_takes_whole_batches_or_inputs_alone():
    module, data = DomainShiftModule(network(), task="regression"), shortcut_data(rows=8)
    for rows in (data, TensorDataset(data.tensors[0]), data.tensors[0]):
        [output] = trainer().predict(module, DataLoader(rows, batch_size=8))
        assert torch.equal(output, module(data.tensors[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "classify"}, "task must be one of"),
        ({"task": "binary", "weight": -1}, "weight must be"),
        ({"task": "binary", "layer": "33"}, "layer '33' is not in the network.*'3'"),
    ],
)
def test_bad_settings_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        FairnessModule(network(), **options)


@pytest.mark.parametrize(
    ("task", "outputs", "data", "message"),
    [
        ("binary", 1, "multiclass", "target of 0 or 1, got 2"),
        ("binary", 2, "binary", "one logit and one target per row"),
        ("multiclass", 1, "binary", "a logit per class"),
        ("regression", 2, "regression", r"output of shape \(64, 2\)"),
    ],
)
def test_a_task_that_does_not_fit_the_data_is_an_error(task, outputs, data, message):
    with pytest.raises(ValueError, match=message):
        trainer().fit(FairnessModule(network(outputs), task=task), shortcut_loader(data))


@pytest.mark.parametrize(
    ("kind", "task", "squashed"),
    [
        (FairnessModule, "binary", True),
        (FairnessModule, "regression", False),
        (DomainShiftModule, "binary", False),
    ],
)
def test_fairness_penalises_a_binary_classifiers_probabilities(kind, task, squashed):
    inputs, target, nuisance = shortcut_data(task).tensors
    penalty = CIRCE().fit(nuisance, given=target)
    module = kind(network(), penalty, task=task)
    output = module(10 * inputs)
    expected = penalty(output.sigmoid() if squashed else output, nuisance, given=target).item()
    runner = trainer()
    runner.fit(module, DataLoader(TensorDataset(10 * inputs, target, nuisance), len(inputs)))
    assert runner.callback_metrics["train/penalty"].item() == pytest.approx(expected, rel=1e-4)
