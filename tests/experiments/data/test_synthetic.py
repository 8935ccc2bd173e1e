import pytest
import torch
from circe_torch.experiments.data.digits import PALETTE, coloured_digits
from circe_torch.experiments.data.synthetic import CANVAS, sprites, tabular
from torch.utils.data import DataLoader

SHORTCUTS = ["linear", "tricky", "cone"]


def correlation(a, b):
    return torch.corrcoef(torch.stack([a, b]))[0, 1].item()


def centres(images):
    """Each image's centre of mass, with the middle half of the canvas mapped to [0, 1]."""
    position = 2 * (torch.arange(CANVAS) + 0.5) / CANVAS - 0.5
    mass = images[:, 0] / images.sum((1, 2, 3))[:, None, None]
    return mass.sum(1) @ position, mass.sum(2) @ position


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_the_shortcut_works_in_training_and_not_after_the_shift(shortcut):
    task = tabular(shortcut)
    assert correlation(task.train.inputs[:, 1], task.train.target) > 0.95
    assert correlation(task.test.inputs[:, 1], task.test.target) > 0.95
    assert abs(correlation(task.shifted.inputs[:, 1], task.shifted.target)) < 0.05
    assert correlation(task.shifted.inputs[:, 0], task.shifted.target) == pytest.approx(
        1.25**-0.5, abs=0.01
    )


def test_the_tricky_shortcut_is_dependent_on_the_nuisance_but_uncorrelated():
    rows = tabular("tricky").train
    excess = rows.inputs[:, 1] - rows.target
    assert abs(correlation(excess, rows.nuisance)) < 0.05
    assert correlation(excess, rows.nuisance**2) > 0.99


@pytest.mark.parametrize("load", [tabular, sprites, coloured_digits])
def test_the_oracle_differs_only_in_its_training_rows(load):
    size = {} if load is coloured_digits else {"rows": 1000, "held_out": 50}
    plain, oracle = load(**size), load(**size, oracle=True)
    for split in ("test", "shifted"):
        for ours, theirs in zip(getattr(plain, split)[:], getattr(oracle, split)[:], strict=True):
            assert torch.equal(ours, theirs)
    assert correlation(plain.train.nuisance, plain.train.target) > 0.9
    assert abs(correlation(oracle.train.nuisance, oracle.train.target)) < 0.1


def test_the_seed_alone_decides_the_rows():
    state = torch.get_rng_state()
    first, again, other = (sprites(rows=20, held_out=5, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first.train.inputs, again.train.inputs)
    assert not torch.equal(first.train.inputs, other.train.inputs)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("shortcut", ["linear", "cone"])
def test_sprites_are_drawn_where_their_labels_say(shortcut):
    rows = sprites(shortcut, rows=2000, held_out=5).train
    across, down = centres(rows.inputs)
    assert (across - rows.nuisance).abs().max() < 0.02
    height = 0.5 + rows.target / 12**0.5
    assert (down - height).std() == pytest.approx(0.13, abs=0.01)


def test_digits_are_tinted_by_their_nuisance():
    task = coloured_digits(agreement=0.8)
    tint = task.train.inputs.amax((2, 3))
    torch.testing.assert_close(tint / tint.amax(1, keepdim=True), PALETTE[task.train.nuisance])
    agreement = (task.train.nuisance == task.train.target).float().mean()
    assert agreement == pytest.approx(0.8 + 0.2 / 10, abs=0.04)
    assert (task.kind, task.outputs, task.input_shape) == ("multiclass", 10, (3, 8, 8))


def test_a_loader_slices_whole_batches():
    rows = tabular(rows=10).train
    batches = list(DataLoader(rows, batch_size=4, collate_fn=tuple))
    assert [len(target) for _, target, _ in batches] == [4, 4, 2]
    assert torch.equal(torch.cat([inputs for inputs, _, _ in batches]), rows.inputs)


def test_an_unknown_shortcut_is_named():
    with pytest.raises(ValueError, match="shortcut must be one of linear, tricky, cone; got 'con'"):
        tabular("con")
