"""AutoWeight's controller, and what it achieves in a plain training loop."""

import copy
import io
import pickle
import re
import warnings

import pytest
import torch
from torch import nn

from circe_torch import CIRCE, GCM, HSCIC, HSIC, KCI, AutoWeight
from circe_torch.kernels import Gaussian, Laplace
from circe_torch.losses.multiplier import MAX_PUSH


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
    features = features.detach().requires_grad_()
    value = penalty(features, nuisance, given=target)
    ((features - target).square().mean() + value).backward()
    return value.detach(), features.grad, penalty.weight, penalty.dependence


@pytest.mark.parametrize(
    ("make", "loss_scale"),
    [
        (CIRCE, 1),
        (CIRCE, 1e-5),
        (KCI, 1e6),
        (HSIC, 1),
        (GCM, 100),
        (lambda: CIRCE(feature_kernel=Laplace(), nuisance_kernel=Gaussian(2.0)), 1),
    ],
)
def test_the_shortcut_is_dropped_whatever_the_units_of_the_loss(make, loss_scale):
    data = draw()
    penalty = AutoWeight(make()).fit(data[2], given=data[1])
    honest, shortcut = fit_line(penalty, *data, 400, loss_scale)
    assert abs(shortcut) < 0.15  # plain training gives it 0.83
    assert honest > 0.65


def test_tolerance_leaves_that_much_correlation_and_dependence_reads_it():
    data = draw()
    penalty = AutoWeight(GCM(), tolerance=0.4).fit(data[2], given=data[1])
    honest, shortcut = fit_line(penalty, *data, steps=600)
    correlation = 0.2 * shortcut / torch.hypot(0.2 * shortcut, 0.5 * honest)
    assert correlation.item() == pytest.approx(0.4, abs=0.06)
    assert penalty.dependence.item() == pytest.approx(correlation.item(), abs=0.06)


@pytest.mark.parametrize("rows", [1, 16, 512])
@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_dependence_is_the_partial_correlation_in_batches_of_any_size(correlation, rows):
    group, target = torch.randint(2, (2, 8000))
    features = (
        3 * target + correlation * (2 * group - 1) + (1 - correlation**2) ** 0.5 * torch.randn(8000)
    )
    penalty = AutoWeight(CIRCE()).fit(group, given=target)
    for batch in torch.randint(8000, (int(800 / rows**0.5), rows)):
        penalty(features[batch], group[batch], given=target[batch])
    assert penalty.dependence.item() == pytest.approx(correlation, abs=0.1)


@pytest.mark.parametrize("link", [lambda x: x, torch.sigmoid, lambda x: x[:, 0].double().tanh()])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_push_is_a_bounded_multiple_of_the_tasks_gradient(link, scale):
    group, target = torch.randint(2, (2, 256))
    logits = (group + target + torch.randn(256))[:, None].requires_grad_()
    penalty = AutoWeight(CIRCE()).fit(group, given=target)

    def task(output):
        return scale * nn.functional.binary_cross_entropy_with_logits(output[:, 0], target.float())

    (alone,) = torch.autograd.grad(task(logits), logits)
    for _ in range(150):  # the logits never give way
        output, logits.grad = logits * 1, None
        (task(output) + penalty(link(output), group, given=target)).backward()
    ratio = (logits.grad - alone).norm() / alone.norm()
    assert 1 < penalty.push <= MAX_PUSH
    assert ratio.item() == pytest.approx(penalty.push.item(), rel=0.05)


def test_two_penalties_do_not_take_each_other_for_the_task():
    first, second, target = torch.randint(2, (3, 256))
    logits = (first + second + torch.randn(256)).requires_grad_()
    pairs = [(AutoWeight(CIRCE()).fit(b, given=target), b) for b in (first, second)]
    for _ in range(100):
        output = logits * 1
        terms = [penalty(output, b, given=target) for penalty, b in pairs]
        ((output * (2 * target - 1)).mean() + sum(terms)).backward()  # 1 on every row
    for penalty, _ in pairs:
        assert penalty.weight.item() == pytest.approx(penalty.push.item(), rel=0.01)


def pushed(extra, steps=100):
    """The penalty's gradient on a network's input over the task's, at each step; and its `push`."""
    group, target = torch.randint(2, (2, 256))
    inputs = (group + target + torch.randn(256)).requires_grad_()
    penalty, ratios = AutoWeight(CIRCE()).fit(group, given=target), []
    for count in range(steps):
        layers, inputs.grad = [inputs * 1], None
        layers += [layers[0] * 2]
        layers += [layers[1] / 2]
        term = extra(count, layers, lambda x: penalty(x, group, given=target))
        ((layers[-1] * (2 * target - 1)).mean() + term).backward()
        ratios.append((256 * inputs.grad - (2 * target - 1)).square().mean().sqrt())
    return torch.stack(ratios), penalty.push


def test_pushes_on_several_layers_add_and_do_not_multiply():
    ratios, push = pushed(lambda _, layers, penalty: penalty(layers))
    assert push < ratios[-1] < 4 * push


def test_looking_at_the_penaltys_gradient_first_changes_nothing():
    def look(_, layers, penalty):
        term = penalty(layers[-1])
        torch.autograd.grad(term, layers[-1], retain_graph=True)
        return term

    ratios, push = pushed(look)
    assert ratios[-1].item() == pytest.approx(push.item(), rel=0.05)


def test_a_schedule_on_the_penalty_keeps_the_bound():
    ratios, _ = pushed(lambda count, layers, penalty: 1e-3 ** (count < 50) * penalty(layers[-1]))
    assert ratios.max() < MAX_PUSH


def test_a_constraint_that_cannot_be_met_is_reported_once():
    group, target = torch.randint(2, (2, 128))
    features, penalty = group + 0.3 * torch.randn(128), AutoWeight(CIRCE()).fit(group, given=target)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(1000):
            penalty(features, group, given=target)
    (warning,) = caught
    assert re.search(r"correlation of 0\.(8\d|9[01])", str(warning.message))  # it is 0.86
    assert "would cost the model more" in str(warning.message)
    assert warning.filename == __file__


def test_in_evaluation_the_value_is_the_weight_times_the_penalty(warm):
    penalty, features, nuisance, target = warm
    expected = penalty.weight * penalty.penalty(features, nuisance, given=target)
    assert expected > 0
    torch.testing.assert_close(penalty.eval()(features, nuisance, given=target), expected)


def test_evaluation_leaves_no_trace(warm):
    penalty, features, nuisance, target = warm
    twin = copy.deepcopy(penalty)
    penalty(features[:0], nuisance[:0], given=target[:0])
    with torch.no_grad():
        penalty(features, nuisance, given=target)
    with torch.inference_mode():
        penalty.eval()(features, nuisance, given=target)
    torch.testing.assert_close(step(penalty.train(), *warm[1:]), step(twin, *warm[1:]))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_batch_that_overflows_shows_in_the_value_and_does_not_poison_the_state(warm, bad):
    penalty, features, nuisance, target = warm
    assert step(penalty, features * bad, nuisance, target)[0].isnan()
    assert all(x.isfinite().all() for x in step(penalty, features, nuisance, target))


def test_a_restored_run_goes_on_as_the_original(warm):
    penalty, *batch = warm
    file, restored = io.BytesIO(), AutoWeight(CIRCE())
    torch.save(penalty.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    restored.half()
    for _ in range(3):
        torch.testing.assert_close(step(restored, *batch), step(penalty, *batch))


def test_each_shape_of_features_keeps_its_own_evidence(warm):
    penalty, features, nuisance, target = warm
    twin = copy.deepcopy(penalty)
    assert penalty([features, torch.randn(128, 40)], nuisance, given=target).isfinite()
    torch.testing.assert_close(step(penalty, *warm[1:]), step(twin, *warm[1:]))
    for width in range(2, 8):
        penalty(torch.randn(128, width), nuisance, given=target)
    with pytest.raises(ValueError, match="pool over the positions"):
        penalty(torch.randn(128, 8), nuisance, given=target)


def test_a_refit_keeps_the_weight(warm):
    penalty, _, nuisance, target = warm
    weight = penalty.weight
    assert penalty.refit(nuisance, given=target).weight == weight
    assert step(*warm)[1].isfinite().all()


def test_compiling_in_place_still_sees_the_task(warm):
    penalty, *batch = warm
    twin = copy.deepcopy(penalty)
    torch.compiler.reset()
    twin.compile(backend="aot_eager", fullgraph=True)
    for _ in range(3):
        torch.testing.assert_close(step(twin, *batch), step(penalty, *batch))
    copied = pickle.loads(pickle.dumps(twin))
    torch.testing.assert_close(step(copied, *batch), step(penalty, *batch))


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
