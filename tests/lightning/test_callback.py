import pytest
import torch
from lightning.pytorch import LightningModule
from lightning_setups import network, shortcut_loader, trainer
from torch.utils.data import DataLoader, TensorDataset

from circe_torch import AuditCallback, DomainShiftModule
from circe_torch.testing import audit, gaps


def test_the_first_test_loader_is_audited_and_logged():
    module, callback = DomainShiftModule(network(), task="regression"), AuditCallback("1", seed=3)
    loaders = {"test": shortcut_loader(), "shifted": shortcut_loader(rows=99, shifted=True)}
    run = trainer(callbacks=callback)
    run.test(module, loaders, verbose=False)
    expected = audit(module, loaders["test"], layer="1", seed=3)
    assert callback.result.to_dict() == expected.to_dict()
    assert run.callback_metrics["audit/p_value"] == pytest.approx(expected.p_value)
    assert run.callback_metrics["audit/effect_size"] == pytest.approx(expected.effect_size)
    assert run.callback_metrics["audit/rejected"] == 1


def test_validation_audits_are_only_for_watching():
    callback = AuditCallback(every_n_epochs=2)
    for epochs in (1, 2):
        run = trainer(callbacks=callback, max_epochs=epochs)
        module = DomainShiftModule(network(), task="regression", weight=0)
        run.fit(module, shortcut_loader(), shortcut_loader(seed=1))
        assert ("val_audit/p_value" in run.callback_metrics) == (epochs == 2)
    assert callback.result is None


def test_a_users_own_module_is_audited_after_its_batch_hooks():
    class Own(LightningModule):
        def forward(self, inputs):
            return inputs.sum(1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * torch.tensor([1.0, 0.0]), *batch[1:]  # removes the shortcut

        def test_step(self, batch, batch_idx):
            pass

    callback = AuditCallback(alpha=0.01)
    trainer(callbacks=callback).test(Own(), shortcut_loader(), verbose=False)
    assert not callback.result.rejected
    assert audit(Own(), shortcut_loader(), alpha=0.01).rejected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alpha": 5}, "alpha"),
        ({"null": "bogus"}, "null"),
        ({"draws": 0}, "draws"),
        ({"null": "bogus", "conditional": False}, "null"),
        ({"layer": "1", "threshold": 0}, "leave out layer"),
    ],
)
def test_bad_options_fail_before_any_training(options, cause):
    with pytest.raises(ValueError, match=cause):
        AuditCallback(**options)


@pytest.mark.parametrize("threshold", [None, 0.0])
def test_the_bound_on_the_largest_gap_is_logged(threshold):
    target, nuisance = torch.randint(2, (2, 600), generator=torch.Generator().manual_seed(0))
    logits = (2 * target - 1 + nuisance + torch.linspace(-1, 1, 600))[:, None]
    loader = DataLoader(TensorDataset(logits, target, nuisance), batch_size=100)
    callback = AuditCallback(threshold=threshold)
    run = trainer(callbacks=callback)
    run.test(DomainShiftModule(torch.nn.Identity(), task="binary"), loader, verbose=False)
    expected = gaps(logits, nuisance, given=target, threshold=threshold)
    logged = [run.callback_metrics[f"audit/gap{end}"] for end in ("_lower", "", "_upper")]
    assert logged == pytest.approx([expected.lower, expected.estimate, expected.upper])
    assert callback.gaps.lower > 0.2
