import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from circe_torch.batches import concatenate, pool, read_batch, run_network, unpadded_length


@pytest.mark.parametrize(
    ("batch", "described"),
    [
        ((1, 2), "a tuple of 2 items"),
        ({"x": 1, "target": 2}, r"a dict with keys \['x', 'target'\]"),
        (torch.ones(3), "a Tensor"),
    ],
)
def test_a_batch_without_three_parts_is_described(batch, described):
    with pytest.raises(ValueError, match=f"inputs, target, nuisance.*got {described}"):
        read_batch(batch)


def test_collated_tuples_are_columns_not_rows():
    [batch] = DataLoader([(0.0, 0, ("a", 1.5)), (0.0, 1, ("b", 2.5))], batch_size=2)
    words, numbers = read_batch(batch).nuisance.values()
    assert (list(words), numbers.tolist()) == (["a", "b"], [1.5, 2.5])


def test_features_survive_an_in_place_activation_and_keep_their_gradient():
    network = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU(inplace=True))
    network[0].weight.data.fill_(-2)
    output, features = run_network(network, torch.ones(1, 1), "0")
    assert (output.item(), features["0"].item()) == (0, -2)
    features["0"].sum().backward()
    assert network[0].weight.grad.item() == 1


def test_no_hook_outlives_a_failed_pass():
    network = nn.Sequential(nn.Linear(2, 1))
    with pytest.raises(RuntimeError):
        run_network(network, torch.ones(1, 5), "0")
    assert not network[0]._forward_hooks


def test_a_layer_that_returns_a_tuple_gives_its_first_item():
    inputs, network = torch.ones(4, 3, 2), nn.Sequential(nn.LSTM(2, 5, batch_first=True))
    assert torch.equal(run_network(network, inputs, "0")[1]["0"], network(inputs)[0].flatten(1))


def test_a_layer_that_never_runs_is_an_error():
    network = nn.Linear(1, 1)
    network.spare = nn.ReLU()
    with pytest.raises(ValueError, match="layer 'spare' did not run"):
        run_network(network, torch.ones(1, 1), "spare")


def test_batches_of_any_kind_are_joined_and_cut():
    part = {"tensor": torch.ones(2), "array": np.ones(2), "inner": {"text": ("a", "b")}, "no": None}
    assert concatenate([part, part])["inner"]["text"] == ["a", "b", "a", "b"]
    rows = pool([part, part], limit=3)
    assert (len(rows["tensor"]), len(rows["array"]), rows["no"]) == (3, 3, None)


@pytest.mark.parametrize("rows", [1, 7, 8, 9])
def test_unpadded_shards_hold_every_row_once(rows):
    kept = []
    for rank in range(4):
        sampler = DistributedSampler(range(rows), num_replicas=4, rank=rank)
        kept += list(sampler)[: unpadded_length(DataLoader(range(rows), sampler=sampler))]
    assert sorted(kept) == list(range(rows))
