import pytest
import torch
from circe_torch.experiments.baselines import (
    DFR,
    Adversarial,
    BalancedSampling,
    GroupDRO,
    Groups,
    Subsampling,
)
from circe_torch.experiments.data.task import Rows, Task
from lightning.pytorch import Trainer
from torch import nn

from circe_torch.batches import Batch

pytestmark = pytest.mark.filterwarnings("ignore")


def task(kind, rows):
    return Task(kind, rows, rows, rows)


def fit(module, rows, steps):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module, iter([rows[:]] * steps))


def test_group_dro_finds_the_minimax_prediction():
    # A constant for 90 zeros and 10 ones: the mean loss is least at 0.1, the worst group's at 0.5.
    group = (torch.arange(100) >= 90).long()
    rows = Rows(torch.ones(100, 1), group.float(), group)
    network = nn.Linear(1, 1, bias=False)
    nn.init.constant_(network.weight, 0.1)
    fit(GroupDRO(network, task("regression", rows), weight=0.1, learning_rate=0.05), rows, 200)
    assert network.weight.item() == pytest.approx(0.5, abs=0.03)


def test_groups_are_cells_of_class_and_nuisance_with_numbers_cut_in_two():
    rows = Rows(torch.ones(4, 1), torch.tensor([0, 0, 1, 1]), torch.tensor([1.0, 2.0, 3.0, 7.0]))
    assert Groups(task("binary", rows)).weights(rows).tolist() == [1, 1, 1, 1]
    cut = Groups(task("binary", rows), nuisance_cut=5).weights(rows)
    assert cut.tolist() == pytest.approx([2 / 3, 2 / 3, 4 / 3, 4 / 3])


def test_subsampling_keeps_the_smallest_groups_size_of_each():
    group = torch.tensor([0, 1, 0, 0, 2, 1, 0, 2, 2])
    module = Subsampling(nn.Linear(1, 1), task("binary", Rows(torch.ones(9, 1), 0 * group, group)))
    assert group[module.chances()].bincount().tolist() == [2, 2, 2]


@pytest.mark.parametrize("rival", [BalancedSampling, Subsampling, GroupDRO, DFR])
def test_a_rival_drops_a_shortcut(rival):
    torch.manual_seed(0)
    target = torch.randint(2, (3000,))
    colour = target.where(torch.rand(3000) < 0.9, 1 - target)
    rows = Rows(torch.stack([2 * target + torch.randn(3000), colour], 1), target, colour)
    network = nn.Linear(2, 1)
    fit(rival(network, task("binary", rows), weight=0.01, learning_rate=0.2), rows, 100)
    honest, shortcut = network.weight[0].tolist()  # plain training gives 2 and 4.4
    assert honest > 1.5
    assert abs(shortcut) < 0.5


@pytest.mark.parametrize("labels", [False, True])
def test_the_network_climbs_the_loss_that_the_adversary_descends(labels):
    torch.manual_seed(0)
    inputs = torch.randn(50, 2)
    rows = Rows(inputs, inputs[:, 0], (inputs[:, 1] > 0).long() if labels else inputs[:, 1])
    module = Adversarial(nn.Linear(2, 1), task("regression", rows), weight=3)
    module.log_training = lambda values: None  # there is no trainer
    module.training_loss(Batch(*rows[:])).backward()

    output = module.network(inputs)
    scaled = (output - output.mean()) / (output.var(correction=0) + 1e-5).sqrt()
    guess = module.adversary(torch.cat([scaled, module.target_code(rows.target)], dim=1))
    if labels:
        defeat = nn.functional.cross_entropy(guess, (rows.nuisance != rows.nuisance[0]).long())
    else:
        defeat = (guess[:, 0] - module.nuisance_code(rows.nuisance)[:, 0]) ** 2
    objectives = {
        module.network: (output[:, 0] - rows.target).square().mean() - 3 * defeat.mean(),
        module.adversary: defeat.mean(),
    }
    for player, objective in objectives.items():
        weights = next(player.parameters())
        (expected,) = torch.autograd.grad(objective, weights, retain_graph=True)
        torch.testing.assert_close(weights.grad, expected)
