import pytest
import torch
from lightning_setups import network, shortcut_data, shortcut_loader
from torch import nn

from circe_torch import FairnessModule
from circe_torch.testing import audit, gcm, split_kci


def reading(column):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.eye(2)[column : column + 1]
    return model


def test_only_the_model_that_reads_the_shortcut_is_rejected():
    assert audit(reading(1), shortcut_loader()).rejected
    assert not audit(reading(0), shortcut_loader(), alpha=0.01).rejected
    assert audit(reading(0), shortcut_loader(), conditional=False).rejected


def test_it_is_split_kci_on_the_named_layer_and_says_so():
    model, (inputs, target, nuisance) = network(), shortcut_data().tensors
    result = audit(model, shortcut_loader(batch_size=256), layer="0", seed=4)
    expected = split_kci(model[0](inputs), nuisance, given=target, seed=4)
    assert (result.statistic, result.effect_size) == (expected.statistic, expected.effect_size)
    assert result.hypothesis == (
        "the model's layer '0' and the nuisance are independent, once the target is accounted for."
    )


def test_it_is_repeatable_and_leaves_no_trace():
    model = network(dropout=0.5)
    model[0].eval()
    results = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results.append(audit(model, shortcut_loader(shuffle=True), method=gcm).statistic)
        assert torch.equal(torch.get_rng_state(), state)
    assert results[0] == results[1]
    assert [layer.training for layer in model] == [False, True, True, True]


def test_a_half_precision_model_gets_inputs_to_match():
    assert audit(reading(1).bfloat16(), shortcut_loader(), method=gcm).rejected


def test_a_module_trained_for_parity_is_tested_for_parity():
    module = FairnessModule(network(), task="binary", conditional=False)
    assert "given" not in audit(module, shortcut_loader("binary"), layer="1").names


def test_groups_come_from_dict_batches():
    inputs, target, nuisance = shortcut_data().tensors
    groups = torch.arange(256) // 2
    batch = {"inputs": inputs, "target": target, "nuisance": nuisance, "groups": groups}
    expected = gcm(inputs[:, :1], nuisance, given=target, groups=groups)
    assert audit(reading(0), [batch], method=gcm).p_value == expected.p_value
    with pytest.raises(ValueError, match="groups must be a key of dict batches"):
        audit(reading(0), [batch], groups=groups)


def test_an_empty_loader_is_an_error():
    with pytest.raises(ValueError, match="loader gave no batches"):
        audit(reading(0), [])
