"""Loaders, strategies and networks that differ from the plainest kind."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import DeepSpeedPrecision, FSDPPrecision
from lightning.pytorch.strategies import FSDPStrategy, SingleDeviceStrategy
from lightning_setups import network, shortcut_data, shortcut_loader, trainer
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from circe_torch import CIRCE, AuditCallback, DomainShiftModule, streams
from circe_torch.lightning import keep_labels_exact, sample_labels
from circe_torch.testing import audit


def regressor(net=None, **options):
    return DomainShiftModule(net or network(), task="regression", **options)


def weights(module):
    return nn.utils.parameters_to_vector(module.network.parameters()).detach()


class OnePass(IterableDataset):
    def __init__(self, data):
        self.rows = iter(data)

    def __iter__(self):
        yield from self.rows


@pytest.mark.parametrize("fit_rows", [40, 20_000])
def test_a_stream_that_is_read_once_loses_no_step_to_the_fit(fit_rows):
    class Recorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(batch[1])

    seen, data, module = [], shortcut_data(), regressor(fit_rows=fit_rows)
    trainer(callbacks=Recorder()).fit(module, DataLoader(OnePass(data), 8))
    assert torch.equal(torch.cat(seen), data.tensors[1])
    assert module.penalty.is_fitted


def test_a_stream_is_read_ahead_only_as_far_as_memory_allows(monkeypatch):
    monkeypatch.setattr(streams, "_MAX_WAITING_BYTES", 100)
    loader = streams.ReadAhead(torch.full([10], float(i)) for i in range(9))
    batches = iter(loader)
    assert len(list(loader.preview())) == 3  # of 40 bytes each
    assert [batch[0] for batch in batches] == list(range(9))


def test_the_fit_sees_what_a_loaders_subclass_makes_of_the_labels():
    class Rescaling(DataLoader):
        def __iter__(self):
            return ((x, y, 100 * z) for x, y, z in super().__iter__())

    data = shortcut_data()
    assert torch.equal(sample_labels(Rescaling(data, 64))[0], 100 * data.tensors[2])


def test_nested_loaders_are_logged_under_their_own_names():
    a, b, c = (shortcut_loader(seed=seed) for seed in range(3))
    module, run = regressor(), trainer()
    run.test(module, {"in": [a, b], "shifted": c}, verbose=False)
    logged = dict(run.callback_metrics)
    for name, loader in {"in": a, "in_1": b, "shifted": c}.items():
        inputs, target, _ = loader.dataset.tensors
        expected = (module(inputs)[:, 0] - target).square().mean().item()
        assert logged[f"{name}/mse"].item() == pytest.approx(expected)


@pytest.mark.parametrize("plugin", [DeepSpeedPrecision("bf16-mixed"), FSDPPrecision("bf16-true")])
@pytest.mark.parametrize("key", ["inputs", "pixel_values"])
def test_sharded_half_precision_casts_only_the_inputs(plugin, key):
    run, years = trainer(), torch.tensor([2001.0, 2002.0, 2003.0])
    run.strategy.precision_plugin = plugin
    keep_labels_exact(run)
    batch = run.precision_plugin.convert_input({key: years, "target": years, "nuisance": years})
    assert batch[key].element_size() == 2
    assert batch["nuisance"].tolist() == batch["target"].tolist() == [2001, 2002, 2003]


def test_fsdp_does_not_cast_the_batch_again():
    class Run:
        strategy = FSDPStrategy(precision_plugin=FSDPPrecision("bf16-true"))
        precision_plugin = strategy.precision_plugin

    keep_labels_exact(Run)
    config = Run.strategy.mixed_precision_config
    assert (config.param_dtype, config.cast_root_forward_inputs) == (torch.bfloat16, False)


class LoadsLate(SingleDeviceStrategy):
    restore_checkpoint_after_setup = True  # as FSDP and DeepSpeed do


@pytest.mark.parametrize(
    ("strategy", "workers"),
    [(LoadsLate, {}), (SingleDeviceStrategy, {"num_workers": 1, "persistent_workers": True})],
)
def test_resuming_is_exact_with_late_loading_and_persistent_workers(strategy, workers, tmp_path):
    def fit(epochs, path=None):
        module = regressor(network(dropout=0.2))
        run = trainer(max_epochs=epochs, strategy=strategy("cpu"))
        loaders = shortcut_loader(shuffle=True, **workers), shortcut_loader(seed=1, **workers)
        run.fit(module, *loaders, ckpt_path=path)
        run.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return weights(module)

    fit(1)
    assert torch.equal(fit(3, tmp_path / "1.ckpt"), fit(3))


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def copy_until_full(source, target):
        Path(target).write_bytes(Path(source).read_bytes()[:100])
        Path(source).unlink()
        raise OSError(errno.ENOSPC, "No space left on device")

    run, path = trainer(), tmp_path / "last.ckpt"
    run.fit(regressor(), shortcut_loader())
    run.save_checkpoint(path)
    good = path.read_bytes()
    monkeypatch.setattr(shutil, "move", copy_until_full)  # how Lightning crosses file systems
    with pytest.raises(OSError, match="No space left"):
        run.save_checkpoint(path)
    assert path.read_bytes() == good
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_layer_in_a_reentrant_checkpoint_is_refused():
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return self[1](checkpoint(self[0], inputs, use_reentrant=self.reentrant))

    net = Checkpointed(network(4), nn.Linear(4, 1))
    net.reentrant = False
    trainer().fit(regressor(net, layer="0.1"), shortcut_loader())
    net.reentrant = True
    with pytest.raises(ValueError, match=r"layer '0\.1' runs without a gradient.*use_reentrant"):
        trainer().fit(regressor(net, layer="0.1"), shortcut_loader())


def test_a_compiled_network_is_penalised_and_audited_by_its_own_layer_names():
    outcomes = []
    for net in network(), torch.compile(network(), backend="eager"):
        module, auditor = regressor(net, penalty=CIRCE(), layer="1"), AuditCallback("1")
        run = trainer(callbacks=auditor)
        run.fit(module, shortcut_loader(), shortcut_loader(seed=1))
        run.test(module, shortcut_loader(seed=2), verbose=False)
        outcomes.append((weights(module), auditor.result.statistic))
    torch.testing.assert_close(*outcomes)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, signal, shortcut):
        return {"logits": self.inner(torch.stack([signal, shortcut], 1))}


class OneDict(TwoInputs):
    def forward(self, signal):
        return super().forward(**signal)


@pytest.mark.parametrize("kind", [TwoInputs, OneDict])
@pytest.mark.parametrize("flat", [True, False])
def test_dict_inputs_go_by_keyword_to_a_network_that_names_them(kind, flat):
    def row(inputs, target, nuisance):
        named = {"signal": inputs[0], "shortcut": inputs[1]}
        rest = named | {"labels": target} if flat else {"inputs": named, "target": target}
        return rest | {"nuisance": nuisance}

    loader = DataLoader([row(*values) for values in shortcut_data()], 64)
    plain, module = regressor(), regressor(kind())
    trainer().fit(plain, shortcut_loader())
    trainer().fit(module, loader)
    assert torch.equal(weights(module), weights(plain))
    assert torch.equal(
        *(trainer().predict(*pair)[0] for pair in [(module, loader), (plain, shortcut_loader())])
    )
    assert audit(module.network, loader).p_value == audit(plain, shortcut_loader()).p_value


def test_audit_takes_a_plain_function():
    loader = shortcut_loader()
    assert audit(lambda inputs: inputs.numpy()[:, 1], loader).rejected
    assert not audit(lambda inputs: inputs[:, 0], loader).rejected
    with pytest.raises(TypeError, match=r"needs an nn\.Module"):
        audit(torch.sigmoid, loader, layer="0")
