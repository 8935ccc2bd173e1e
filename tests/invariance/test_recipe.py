import copy
import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning_setups import trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from circe_torch import CIRCE, AutoWeight, DomainShiftModule, FairnessModule, Recipe, metrics
from circe_torch.invariance.last_layer import read_layer, read_rows
from circe_torch.invariance.validation import Validation

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(n, agreement=0.9, seed=0, width=100, share=0.5):
    """An honest input, a colour, and enough noise to memorise any row by."""
    torch.manual_seed(seed)
    target, other = (torch.rand(2, n) < share).long()
    colour = target.where(torch.rand(n) < agreement, other)
    inputs = torch.randn(n, width)
    inputs[:, 0] += 2.5 * target - 1.25
    inputs[:, 1] = 4 * colour - 2
    return inputs, target, colour


def loader(data, **options):
    return DataLoader(TensorDataset(*data), 250, **options)


def network(width=100):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))


def linear(honest, colour, bias=0.0):
    layer = nn.Linear(2, 1)
    layer.load_state_dict(
        {"weight": torch.tensor([[honest, colour]]), "bias": torch.tensor([bias])}
    )
    return layer


def fitted(model, data, **options):
    return Recipe(task="binary", **options).fit(data[2], given=data[1], network=model)


def gap(model):
    inputs, target, colour = rows(10_000, 0, seed=9, width=next(model.parameters()).shape[1])
    return metrics.odds_gap(model(inputs) > 0, colour, given=target)


def fit(epochs=15, checkpoint=None, validation=True, callbacks=None, **options):
    module = DomainShiftModule(network(), task="binary", learning_rate=0.01, **options)
    run = trainer(max_epochs=epochs, callbacks=callbacks)
    loaders = loader(rows(2000), shuffle=True), loader(rows(600, seed=1)) if validation else None
    run.fit(module, *loaders, ckpt_path=checkpoint, weights_only=True)
    return module, run


def test_the_defaults_hold_on_new_rows_where_the_penalty_alone_is_memorised():
    assert gap(fit(offset=False, keep_best=False, correct=False)[0]) > 0.3
    assert gap(fit()[0]) < 0.12


def test_the_offset_is_the_log_odds_that_the_nuisance_gives():
    data = rows(20_000, width=2)
    recipe = fitted(linear(0, 0), data, offset=True)
    colour = torch.tensor([0, 1, math.nan])
    for row, chance in enumerate([0.05, 0.95, 0.5]):
        recipe(torch.zeros(1, 1), torch.ones(1), colour[row, None])
        assert recipe.logs()["task_loss"].neg().exp() == pytest.approx(chance, abs=0.01)


def test_the_penalty_leaves_slight_dependence_to_a_strong_offset_after_the_first_pass():
    seen = []
    for agreement in 0.9, 0.0:
        data, model = rows(2000, agreement), network()
        recipe = fitted(model, data)
        recipe.penalty.register_forward_hook(lambda penalty, *_: seen.append(penalty.tolerance))
        for _ in range(2):
            recipe(model(data[0]), *data[1:])
        assert recipe.penalty.tolerance == 0
    assert seen == pytest.approx([0, 0.15, 0, 0], abs=0.02)


def test_the_steps_are_for_networks_that_can_memorise():
    def steps(model, **options):
        plan = fitted(model, rows(500), **options).fitted()
        return plan.offset, plan.keep_best, plan.correct

    assert steps(network()) == (True, True, True)
    assert steps(nn.Linear(100, 1)) == (False, False, False)
    assert steps(network(), conditional=False) == (False, False, True)
    assert steps(network(), penalty=AutoWeight(CIRCE(), tolerance=0.1)) == (False, True, True)
    assert not fitted(network(), rows(500), penalty=CIRCE()).is_fitted


@pytest.mark.parametrize(("tie", "keeps"), [(0, False), (1, True), (10, False)])
def test_no_step_is_chosen_by_an_estimate_that_is_blind_or_extrapolates(tie, keeps):
    target, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    recipe = Recipe(task="regression").fit(tie * target + noise, given=target, network=network())
    assert recipe.fitted().keep_best == keeps


@pytest.mark.parametrize("colour", [0.0, 1.0])
def test_skewed_rows_give_the_loss_on_shifted_ones(colour):
    model, data = linear(2.5, colour), rows(20_000, width=2)
    inputs, target, _ = rows(20_000, 0, seed=1, width=2)
    truth = nn.functional.binary_cross_entropy_with_logits(model(inputs)[:, 0], target.float())
    found = fitted(model, data).validate(model, [data])
    assert found["shifted_loss"] == pytest.approx(truth.item(), rel=0.07)
    assert (found["dependence"] > 0.2) == bool(colour)


def test_finish_goes_back_to_the_best_step():
    data, model = rows(2000, width=2), linear(2.5, 0)
    recipe = fitted(model, data, keep_best=True)
    for colour in 1.0, 0.0, 2.0:
        model.weight.data[0, 1] = colour
        recipe.validate(model, [data])
    recipe.finish(model, [data], [data])
    assert model.weight.tolist() == [[2.5, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_finish_corrects_the_last_layer_from_rows_whose_nuisance_is_known(dtype):
    inputs, target, colour = rows(8000, width=2)
    data = inputs.to(dtype), target, colour.where(torch.arange(8000) % 2 == 0, math.nan)
    model = linear(2.5, 1.0).to(dtype)
    found = fitted(model, data, correct=True).finish(model, [data], [data])
    assert model.weight[0].tolist() == pytest.approx([2.5, 0], abs=0.25)
    assert found["dependence"] < 0.03


def test_a_linear_model_on_frozen_features_makes_few_validation_rows_enough():
    def left(frozen, seed):
        # A trainable layer in front hides the frozen features, and changes nothing else.
        model = nn.Sequential(*[] if frozen else [nn.PReLU(init=1.0)], linear(2.5, 1.0))
        train, validation = rows(3000, width=2), rows(200, seed=seed, width=2)
        fitted(model, train, correct=True, penalty=nn.Identity()).finish(
            model, [train], [validation]
        )
        return (model[-1].weight[0, 1] / model[-1].weight[0, 0]).abs().item()

    with_them, without = (
        sum(left(frozen, seed) for seed in range(1, 5)) for frozen in (True, False)
    )
    assert with_them < without / 2


def test_a_corrected_model_still_chooses_the_rarer_class():
    data, model = rows(10_000, 0.7, width=2, share=0.1), linear(2.5, 1.0)
    fitted(model, data, correct=True).finish(model, [data], [data])
    # Calibrated, it would choose that class in 7% of the rows.
    assert (model(data[0]) > 0).float().mean() > 0.085


@pytest.mark.parametrize("honest", [10.0, math.nan])
def test_a_correction_that_costs_much_and_removes_little_is_not_made(monkeypatch, honest):
    data, model = rows(2000, width=2), linear(2.5, 1.0)
    worse = read_layer(linear(honest, 4.0))
    monkeypatch.setattr(Validation, "_corrected_layer", lambda *_: worse)
    fitted(model, data, correct=True).finish(model, [data], [data])
    assert model.weight.tolist() == [[2.5, 1]]


@pytest.mark.parametrize(
    ("tail", "found"),
    [(nn.Flatten(0), True), (nn.ReLU(inplace=True), False), (nn.Linear(1, 1, bias=False), False)],
)
def test_only_a_layer_that_gives_the_output_is_corrected(tail, found):
    model = nn.Sequential(linear(1.0, 1.0), tail)
    assert (read_rows(model, [rows(50, width=2)], 50).layer is model[0]) == found


def test_finish_says_what_it_could_not_do_and_when_the_model_has_collapsed():
    data, model = rows(500, width=2), linear(0.0, 0.0)
    with pytest.warns(UserWarning, match="not corrected|no better than a constant") as caught:
        fitted(model, data, correct=True).finish(model, [], [data])
    assert len(caught) == 2


def test_finish_says_that_a_network_has_diverged():
    data, model = rows(500, width=2), linear(math.nan, 0.0)
    with pytest.warns(UserWarning, match="has diverged"):
        assert fitted(model, data).finish(model, [data], [data]) == {}


def test_the_offset_is_for_training_only():
    data, model = rows(500, width=2), linear(2.5, 0.0)
    recipe, output = fitted(model, data, offset=True).eval(), model(data[0])
    recipe(output, *data[1:])
    usual = nn.functional.binary_cross_entropy_with_logits(output[:, 0], data[1].float())
    torch.testing.assert_close(recipe.logs()["task_loss"], usual.detach())


def test_a_finished_run_resumes_as_if_it_had_not_stopped(tmp_path):
    whole, _ = fit(6)
    fit(3)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed, _ = fit(6, tmp_path / "half.ckpt")
    torch.testing.assert_close(
        resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0
    )


def test_the_default_checkpoint_holds_the_finished_model(tmp_path):
    module = FairnessModule(network(), task="binary", learning_rate=0.03)
    run = trainer(max_epochs=6, enable_checkpointing=True, default_root_dir=tmp_path)
    run.fit(module, loader(rows(1000)), loader(rows(500, seed=1)))
    path = run.checkpoint_callback.best_model_path
    loaded = FairnessModule.load_from_checkpoint(path, network=network(), weights_only=True)
    torch.testing.assert_close(loaded.network.state_dict(), module.network.state_dict())
    unfinished = torch.load(path, weights_only=True)["held_out_steps"]["unfinished"]
    assert not torch.equal(unfinished["0.weight"], module.network[0].weight)


def test_early_stopping_can_monitor_the_shifted_loss():
    module, run = fit(100, callbacks=EarlyStopping("val/shifted_loss"))
    assert run.current_epoch < 20
    assert gap(copy.deepcopy(module.network)) < 0.12


def test_metrics_leave_out_rows_whose_nuisance_is_unknown():
    inputs, target, colour = rows(400, 0.3, width=2)
    module = FairnessModule(linear(1.0, 1.0), task="binary")
    data = inputs, target, colour.where(torch.arange(400) < 200, math.nan)
    [logged] = trainer().test(module, loader(data), verbose=False)
    known = metrics.odds_gap(module(inputs[:200]) > 0, colour[:200], given=target[:200])
    assert logged["test/odds_gap"] == pytest.approx(known)
    assert logged["test/accuracy"] == pytest.approx(
        ((module(inputs)[:, 0] > 0) == target).float().mean()
    )


ODD = {
    "dead units": lambda x, y, z: (0 * x, y, z),
    "one class in validation": lambda x, y, z: (x, y * (len(y) > 100), z),
    "a new class in validation": lambda x, y, z: (x, y + (len(y) <= 100), z),
    "a constant nuisance": lambda x, y, z: (x, y, 0 * z),
    "the target as nuisance": lambda x, y, z: (x, y, y),
    "new labels": lambda x, y, z: (x, y, [f"{len(y)}-{label}" for label in z.tolist()]),
    "wide numbers": lambda x, y, z: (x, y, 1e6 * torch.randn(len(y), 50) + z[:, None]),
    "unknown in validation": lambda x, y, z: (x, y, z / (len(y) > 100) * (len(y) > 100)),
}


@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.parametrize("case", ODD)
def test_odd_rows_never_cost_a_trained_network(task, case):
    train, validation = (ODD[case](*rows(n, width=4)) for n in (300, 100))
    model = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 1 + 2 * (task != "regression")))
    recipe = Recipe(task=task).fit(train[2], given=train[1], network=model)
    recipe(model(train[0]), *train[1:]).backward()
    assert "shifted_loss" in recipe.finish(model, [train], [validation])
    assert model(train[0]).isfinite().all()
