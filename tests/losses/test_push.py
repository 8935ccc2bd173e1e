"""Each mechanism behind AutoWeight's push, on features that stand still."""

import pytest
import torch
from torch import nn

from circe_torch import CIRCE, GCM, AutoWeight

pytestmark = pytest.mark.filterwarnings("ignore:the features still depend")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def feed(features, nuisance, target, steps, batch=128, penalty=CIRCE):
    """The penalty after so many random batches."""
    auto = AutoWeight(penalty()).fit(nuisance, given=target)
    for rows in torch.randint(len(nuisance), (steps, batch)):
        auto(features[rows], nuisance[rows], given=None if target is None else target[rows])
    return auto


def layer_of(auto):
    state = auto.fitted()
    return state.layers[state.latest][0]


def noisy_labels(share, rows=8000):
    """An accurate score, a nuisance that follows the true class, and labels of which some flip."""
    truth = torch.randint(2, (rows,))
    nuisance = truth + torch.randn(rows) / 2
    return 6 * truth + torch.randn(rows), nuisance, truth ^ (torch.rand(rows) < share)


@pytest.mark.parametrize(("share", "doubt"), [(0, 0), (0.06, 1)])
def test_wrong_labels_raise_doubt(share, doubt):
    auto = feed(*noisy_labels(share), 60)
    assert layer_of(auto).columns.standardiser.doubt == doubt


def test_heavy_tails_on_both_sides_raise_no_doubt():
    _, nuisance, target = noisy_labels(0)
    features = 6 * target + torch.distributions.StudentT(3).sample([8000])
    assert layer_of(feed(features, nuisance, target, 60)).columns.standardiser.doubt == 0


def test_features_that_do_not_yet_follow_the_target_raise_no_doubt():
    _, nuisance, target = noisy_labels(0)
    auto = AutoWeight(CIRCE()).fit(nuisance, given=target)
    for rows in torch.randint(8000, (100, 512)):
        auto(torch.randn(512), nuisance[rows], given=target[rows])
        assert layer_of(auto).columns.standardiser.doubt < 0.5


def test_with_nothing_given_skewed_features_raise_no_doubt():
    features, nuisance = torch.randn(2, 4000)
    assert layer_of(feed(features.exp(), nuisance, None, 60)).columns.standardiser.doubt == 0


def test_doubt_holds_the_push_to_the_shortcuts_reward():
    """Here ρ² = 0.39, so the bound is ρ / √(1 − ρ²) + 0.2 / ρ² = 1.3."""
    assert feed(*noisy_labels(0.06), 400, 256).push.item() == pytest.approx(1.3, abs=0.15)


def test_doubt_does_not_spare_a_dependence_that_wrong_labels_cannot_cause():
    features, _, target = noisy_labels(0.06)
    unrelated = torch.randn(8000)
    auto = feed(features + 0.2 * unrelated, unrelated, target, 300, 256)
    assert layer_of(auto).columns.standardiser.doubt == 1
    assert auto.push > 3


def test_what_the_rows_show_by_chance_builds_no_multiplier():
    features, noise, target = torch.randn(3, 2000)
    auto = feed(target + features, target + noise, target, 300, 2000)
    assert layer_of(auto).columns.multiplier.count_nonzero() < 0.5 * 7 * 100


def test_a_faint_dependence_builds_a_push_only_if_many_rows_show_it():
    def push(rows):
        features, nuisance, target = torch.randn(3, rows)
        return feed(features + 0.05 * nuisance, nuisance, target, 300, 256, GCM).push

    assert push(30_000) > max(3 * push(1000), 2)


def test_a_tight_shortcut_is_met_with_a_large_push_at_once():
    def push(spread):
        blur, noise, target = torch.randn(3, 8000)
        return feed(target + blur + 0.1 * noise, target + spread * noise, target, 15, 256).push

    assert push(0.1) > 3 * push(1.0)


def test_the_push_has_no_part_that_given_explains():
    noise, target = torch.randn(2, 2048)
    auto, features = feed(noise, target + noise, target, 30, 2048), noise.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(auto(features, target + noise, given=target), features)
    for function in torch.ones(2048), target:
        assert abs(torch.cosine_similarity(gradient, function, 0)) < 0.003


def test_a_rows_own_evidence_does_not_pull_it_towards_the_regression():
    noise, nuisance, target = torch.randn(3, 8000)
    auto, cosines = feed(noise, nuisance, target, 50, 4), []
    for rows in torch.randint(8000, (300, 4)):
        features = noise[rows].requires_grad_()
        value = auto(features, nuisance[rows], given=target[rows])
        cosines.append(
            torch.cosine_similarity(torch.autograd.grad(value, features)[0], features, 0)
        )
    assert abs(torch.stack(cosines).mean()) < 0.1


@pytest.mark.parametrize("classes", [2, 5])
def test_the_read_out_of_a_hidden_layer_is_the_span_of_its_head(classes):
    group, target = torch.randint(classes, (2, 128))
    hidden, head = torch.randn(128, 64, requires_grad=True), nn.Linear(64, classes)
    auto = AutoWeight(CIRCE()).fit(group, given=target)
    for _ in range(100):
        features = hidden * 1
        loss = nn.functional.cross_entropy(head(features), target)
        (loss + auto(features, group, given=target)).backward()
    directions, differences = layer_of(auto).read_out.directions, head.weight.detach().diff(dim=0)
    assert directions.shape == (64, classes - 1)
    torch.testing.assert_close(
        differences @ directions @ directions.T, differences, atol=2e-3, rtol=0
    )


def test_logits_have_no_read_out():
    group, target = torch.randint(5, (2, 128))
    for given in target, None:
        assert layer_of(feed(torch.randn(128, 5), group, given, 1)).read_out is None


def test_a_read_out_that_the_task_never_showed_gets_no_push():
    group, target = torch.randint(2, (2, 128))
    tokens, auto = torch.randn(128, 3, 8, requires_grad=True), AutoWeight(CIRCE())
    auto.fit(group, given=target)
    for _ in range(3):
        hidden = tokens * 1
        (hidden[:, 0].square().mean() + auto(hidden.mean(1), group, given=target)).backward()
    assert layer_of(auto).read_out.share == 0


def test_features_that_given_fixes_exactly_leave_the_state_usable():
    group, target = torch.randint(2, (2, 256))
    auto = feed(target.float(), group, target, 300)
    for _ in range(30):
        features = (group + torch.randn(256)).requires_grad_()
        (gradient,) = torch.autograd.grad(auto(features, group, given=target), features)
    assert torch.cosine_similarity(gradient, group - 0.5, 0) > 0.3
