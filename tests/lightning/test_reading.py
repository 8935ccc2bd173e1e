"""The penalty, the metrics and the audit all see the nuisance that the training step sees."""

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
from lightning_setups import network, shortcut_data, shortcut_loader, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from circe_torch import CIRCE, AuditCallback, DomainShiftModule, FairnessModule, as_labels
from circe_torch.testing import audit


@pytest.mark.parametrize("declared_by", ["argument", "penalty"])
def test_declared_labels_reach_the_metrics_and_the_audit(declared_by):
    hospital, target = 101 + torch.arange(600) % 20, torch.arange(600) // 300
    data = TensorDataset(hospital[:, None] % 2 - 0.5, target, hospital)
    options = {"nuisance_labels": [0]}
    if declared_by == "penalty":
        options = {"penalty": CIRCE().fit(as_labels(hospital), given=target)}
    auditor, module = AuditCallback(), FairnessModule(nn.Identity(), task="binary", **options)
    [logged] = trainer(callbacks=[auditor]).test(module, DataLoader(data, 100), verbose=False)
    assert logged["test/parity_gap"] == 1
    assert auditor.result.columns["nuisance"] == "labels"


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_the_fit_sees_what_batch_hooks_make_of_the_labels(hook):
    def rescale(self, batch, dataloader_idx):
        return batch[0], batch[1], 100 * batch[2] + 5000

    methods = {hook: rescale, "train_dataloader": lambda self: shortcut_loader()}
    module = DomainShiftModule(network(), CIRCE(), task="regression")
    trainer(max_steps=1).fit(module, type("Data", (pl.LightningDataModule,), methods)())
    inputs, target, nuisance = rescale(None, shortcut_data().tensors, 0)
    expected = CIRCE().fit(nuisance, given=target)(inputs, nuisance, given=target)
    assert module.penalty(inputs, nuisance, given=target).isclose(expected, rtol=1e-3)


def test_audit_takes_frames_and_declared_columns():
    inputs, target, nuisance = shortcut_data().tensors
    codes, halves = (4 * nuisance).round() + 100, (slice(128), slice(128, None))
    for wrap in as_labels, lambda x: pd.DataFrame({"z": x.numpy()}, dtype="category"):
        batches = [(inputs[rows], target[rows], wrap(codes[rows])) for rows in halves]
        result = audit(nn.Identity(), batches)
        assert (result.n, result.columns["nuisance"]) == (256, "labels")


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
def test_a_checkpoint_of_averaged_weights_holds_the_penalty(tmp_path):
    module = DomainShiftModule(network(), task="regression")
    runner = trainer(callbacks=[pl.callbacks.WeightAveraging()])
    runner.fit(module, shortcut_loader())
    runner.save_checkpoint(tmp_path / "model.ckpt")
    restored = DomainShiftModule.load_from_checkpoint(tmp_path / "model.ckpt", network=network())
    assert restored.penalty.is_fitted
    assert restored.penalty.weight == module.penalty.weight


def test_mistakes_are_named_before_training():
    with pytest.raises(TypeError, match="alhpa"):
        AuditCallback(alhpa=0.01)
    with pytest.raises(TypeError, match="penalty must be a module"):
        FairnessModule(network(), CIRCE, task="binary")
    with pytest.raises(TypeError, match="wrap it in a DataLoader"):
        audit(network(), shortcut_data())
    runner, module = (
        trainer(callbacks=[AuditCallback("fc")]),
        FairnessModule(network(), task="binary"),
    )
    with pytest.raises(ValueError, match="layer 'fc' is not in the network"):
        runner.fit(module, shortcut_loader("binary"))
    with pytest.raises(ValueError, match="needs class indices"):
        trainer().fit(FairnessModule(network(3), task="multiclass"), shortcut_loader())
