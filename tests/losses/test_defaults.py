"""What the default kernels see, and what they leave alone."""

import pytest
import torch

from circe_torch import CIRCE, GCM, HSIC, KCI
from circe_torch.losses.lookup import tabulate


def z_score(penalty, features, nuisance, given):
    return penalty(features, nuisance, given=given).item() * len(features) / 2**0.5


@pytest.mark.parametrize("make", [CIRCE, KCI, HSIC, GCM])
def test_independence_gives_standard_scores(make):
    c, noise, blur = torch.randn(3, 12_800)
    b, a = c.sin() + noise * (0.2 + c.abs()), c**2 + blur * (1 + c.sigmoid())
    penalty = make().fit(b, given=c)
    batches = zip(a.split(128), b.split(128), c.split(128), strict=True)
    scores = torch.tensor([z_score(penalty, *batch) for batch in batches])
    assert scores.mean().abs() < 0.35
    assert 0.5 < scores.std() < 1.5


@pytest.mark.parametrize(
    ("dependence", "seen_by"),
    [
        (lambda noise, c: noise, {CIRCE, KCI, HSIC, GCM}),
        (lambda noise, c: noise**2, {CIRCE, KCI, HSIC}),
        (lambda noise, c: noise * torch.randn_like(c).sign(), {CIRCE, KCI, HSIC}),
        (lambda noise, c: noise * c.sign(), {CIRCE, KCI}),
    ],
    ids=["linear", "square", "spread", "sign changes with given"],
)
def test_which_penalty_sees_which_dependence(dependence, seen_by):
    c, noise = torch.randn(2, 1500)
    b, a = c + 0.05 * noise, c + dependence(noise, c)
    for make in seen_by:
        assert z_score(make().fit(b, given=c), a, b, c) > 15
    if GCM not in seen_by:
        assert z_score(GCM().fit(b, given=c), a, b, c) < 15


def test_a_rare_class_is_not_drowned_out():
    c, b = (torch.rand(3000) < 0.15).long(), torch.randint(2, (3000,))
    gaps = torch.full((2,), 0.8, requires_grad=True)
    CIRCE().fit(b, given=c)(torch.randn(3000) + gaps[c] * b, b, given=c).backward()
    common, rare = gaps.grad
    assert rare > common / 12  # unbalanced it would be a thirty-second


@pytest.mark.parametrize("make", [CIRCE, GCM])
def test_a_nuisance_that_is_mostly_zero_is_still_seen(make):
    c, blur = torch.randn(2, 1000)
    b = (torch.rand(1000) < 0.03) * (1 + torch.rand(1000))
    penalty = make().fit(b, given=c)
    assert z_score(penalty, c + blur + 3 * b, b, c) > 15 > 3 * z_score(penalty, c + blur, b, c)


def test_a_nuisance_that_given_determines_leaves_nothing_to_penalise():
    c = torch.randn(500)
    with pytest.warns(UserWarning, match="given determines the nuisance"):
        penalty = CIRCE().fit(3 * c + 1, given=c)
    assert penalty(c + torch.randn(500), 3 * c + 1, given=c) == 0


def test_what_was_chosen_can_be_read_back():
    c, noise = torch.randn(2, 300)
    penalty = CIRCE(ridge=[0.5, 2.0]).fit(c + noise, given=c)
    assert penalty.ridge_ in (0.5, 2.0)
    assert f"nuisance_kernel={penalty.nuisance_kernel_}" in repr(penalty)
    assert f"given_kernel={penalty.given_kernel_}" in repr(penalty)


def test_a_second_derivative_is_refused():
    b, a = torch.randn(2, 20)
    a.requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(HSIC().fit(b)(a, b), a, create_graph=True)


def test_a_table_follows_its_function_within_and_beyond_the_sample():
    def function(x):
        return torch.cat([x.tanh(), 2 * x], 1)

    table = tabulate(function, torch.randn(5000, 1, dtype=torch.float64))
    x = torch.linspace(-12, 12, 999, dtype=torch.float64).sinh()[:, None]
    torch.testing.assert_close(table(x), function(x), atol=1e-3, rtol=1e-9)
