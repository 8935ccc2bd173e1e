"""AutoWeight's controller, and what it achieves in a plain training loop."""

import copy
import io

import pytest
import torch
from torch import nn

from circe_torch import CIRCE, GCM, HSCIC, HSIC, KCI, AutoWeight


def draw(rows=4000):
    """Inputs (an honest one, then the shortcut), the target and the nuisance."""
    target, blur, noise = torch.randn(3, rows)
    nuisance = target + 0.2 * noise
    return torch.stack([target + 0.5 * blur, nuisance], 1), target, nuisance


def fit_line(penalty, inputs, target, nuisance, steps=300, loss_scale=1.0):
    """The coefficients of a linear model trained with the penalty."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for rows in torch.randint(len(target), (steps, 128)):
        output = model(inputs[rows])[:, 0]
        loss = loss_scale * (output - target[rows]).square().mean()
        optimizer.zero_grad()
        (loss + penalty(output, nuisance[rows], given=target[rows])).backward()
        optimizer.step()
        schedule.step()
    return model.weight.detach()[0]


@pytest.fixture
def warm():
    """An AutoWeight that has seen dependence, and a batch for it."""
    _, target, nuisance = draw(128)
    penalty = AutoWeight(CIRCE()).fit(nuisance, given=target)
    for _ in range(15):
        penalty(nuisance, nuisance, given=target)
    return penalty, nuisance.clone().requires_grad_(), nuisance, target


def step(penalty, features, nuisance, target):
    value = penalty(features, nuisance, given=target)
    return value.detach(), torch.autograd.grad(value, features)[0], penalty.weight


@pytest.mark.parametrize(("make", "loss_scale"), [(CIRCE, 1), (KCI, 1), (HSIC, 1), (GCM, 100)])
def test_the_shortcut_is_dropped(make, loss_scale):
    data = draw()
    penalty = AutoWeight(make()).fit(data[2], given=data[1])
    honest, shortcut = fit_line(penalty, *data, 300 if loss_scale == 1 else 600, loss_scale)
    assert abs(shortcut) < 0.15  # plain training gives it 0.83
    assert honest > 0.65


def test_tolerance_leaves_that_much_correlation():
    data = draw()
    penalty = AutoWeight(GCM(), tolerance=0.4).fit(data[2], given=data[1])
    honest, shortcut = fit_line(penalty, *data, steps=500)
    correlation = 0.2 * shortcut / torch.hypot(0.2 * shortcut, 0.5 * honest)
    assert correlation.item() == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize("normalize", [True, False])
def test_the_weight_follows_the_evidence(normalize):
    _, target, nuisance = draw(1000)
    calm = AutoWeight(GCM(normalize=normalize)).fit(nuisance, given=target)
    alarmed, first, unrelated = copy.deepcopy(calm), calm.weight, torch.randn(1000)
    for rows in torch.randint(1000, (120, 64)):
        calm(unrelated[rows], nuisance[rows], given=target[rows])
        alarmed(nuisance[rows], nuisance[rows], given=target[rows])
    assert calm.weight < first < alarmed.weight / 100


def test_the_value_is_the_weight_times_the_penalty(warm):
    penalty, features, nuisance, target = warm
    expected = penalty.weight * penalty.penalty(features, nuisance, given=target)
    torch.testing.assert_close(penalty(features, nuisance, given=target), expected)


def test_evaluation_and_nans_leave_no_trace(warm):
    penalty, features, nuisance, target = warm
    twin = copy.deepcopy(penalty)
    assert penalty(features * torch.nan, nuisance, given=target).isnan()
    penalty(features[:3], nuisance[:3], given=target[:3])
    with torch.inference_mode():
        penalty.eval()(features, nuisance, given=target)
    torch.testing.assert_close(step(penalty.train(), *warm[1:]), step(twin, *warm[1:]))


def test_a_restored_run_goes_on_as_the_original(warm):
    penalty, *batch = warm
    file, restored = io.BytesIO(), AutoWeight(CIRCE())
    torch.save(penalty.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    restored.half()
    for _ in range(3):
        torch.testing.assert_close(step(restored, *batch), step(penalty, *batch))


def test_other_features_or_a_refit_keep_the_weight(warm):
    penalty, features, nuisance, target = warm
    weight = penalty.weight
    assert penalty.refit(nuisance, given=target).weight == weight
    for layers in (features, [features, torch.randn(128, 40)], features):
        assert penalty(layers, nuisance, given=target).isfinite()
    assert penalty.weight > weight


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="got HSCIC: multiply that by a fixed weight"):
        AutoWeight(HSCIC())
    with pytest.raises(ValueError, match="tolerance must be at least 0 and below 1"):
        AutoWeight(CIRCE(), tolerance=-0.1)
    with pytest.raises(ValueError, match="ridge must be positive"):
        CIRCE(ridge=0)
    with pytest.raises(TypeError, match="feature_kernel must be a Kernel"):
        CIRCE(feature_kernel="gaussian")


def test_a_saved_state_is_not_changed_by_training_on():
    target, noise = torch.randn(2, 256)
    penalty, twin = AutoWeight(CIRCE()).fit(target + noise, given=target), AutoWeight(CIRCE())
    state, first = penalty.state_dict(), penalty.weight
    for _ in range(2):
        twin.load_state_dict(state)
        assert twin.weight == first
        for _ in range(20):
            for module in penalty, twin:
                module(noise, target + noise, given=target)
        assert twin.weight > first
