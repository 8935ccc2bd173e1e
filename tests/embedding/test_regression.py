import pytest
import torch

from circe_torch.embedding.design import Design
from circe_torch.embedding.search import find_indices, find_steps, find_switch
from circe_torch.embedding.smoother import (
    RIDGE,
    DenseSmoother,
    LowRankSmoother,
    make_smoother,
    tune_smoother,
)
from circe_torch.embedding.tuning import Evidence
from circe_torch.inputs import read


def test_the_written_out_gradient_matches_finite_differences(normal):
    given = read({"x": normal(60), "y": normal(60), "label": torch.arange(60) % 4}, "given")
    evidence = Evidence(Design.fit(given), given.values, normal(60, 2))
    logs = 0.5 * normal(sum(evidence.sizes))
    logs[1] = 7.5  # a signal this strong is evaluated in float64

    def loss(position):
        return evidence.evaluate(position.exp()).loss

    steps = 1e-5 * torch.eye(len(logs), dtype=torch.float64)
    numeric = [(loss(logs + h) - loss(logs - h)) / 2e-5 for h in steps]
    gradient, _ = evidence.derivatives(evidence.evaluate(logs.exp()))
    assert gradient.tolist() == pytest.approx(numeric, abs=1e-4)


@pytest.mark.parametrize(("kind", "error"), [(DenseSmoother, 1e-3), (LowRankSmoother, 0.06)])
def test_the_smoother_matches_its_formula(kind, error, normal):
    given = read(normal(150, 2), "given")
    y = (2 * given.values[:, :1]).sin() + 0.3 * normal(150, 1)
    kernel = tune_smoother(given, y)
    gram = kernel(given.values)
    assert torch.allclose(kernel.diagonal(given.values), gram.diagonal())
    maker = RIDGE * torch.linalg.inv(gram + RIDGE * torch.eye(150))
    smoother = kind(kernel, given.values, 150)
    assert torch.allclose(smoother.residual(y), maker @ (y - y.mean()), atol=error)
    assert (smoother.variance - maker.square().sum(1)).abs().mean() < error / 3
    assert smoother.freedom == pytest.approx(150 - maker.trace().item(), error)
    assert smoother.missed == pytest.approx((maker @ gram @ maker).trace().item(), 8 * error)


def missed(given, mean, noise):
    """The share of the default regression's residuals that is signal, at 3 times the noise."""
    given, mean = read(given, "given"), 3 * mean[:, None] / mean.std()
    outputs = mean + noise[:, None]
    smoother = make_smoother(tune_smoother(given, outputs), given.values, len(given))
    return smoother.residual(mean).square().sum() / smoother.residual(outputs).square().sum()


SHAPES = {
    "the slope's direction": (10, lambda x: (0.6 * x.sum(1)).tanh()),
    "the periodogram": (10, lambda x: (0.8 * x.sum(1)).sin()),
    "a tree's steps": (3, lambda x: (x[:, 0] * x[:, 1]).sign()),
    "the switch": (4, lambda x: torch.where(x[:, 0] > 0, x[:, 1], -x[:, 2].square())),
    "narrow starts": (16, lambda x: (2.5 * x[:, :2].norm(dim=1)).cos()),
    "one-column waves": (
        5,
        lambda x: (7 * x[:, 0]).sin() + (6 * x[:, 1]).cos() + (5 * x[:, 2]).sin(),
    ),
}


@pytest.mark.parametrize("needs", SHAPES)
def test_the_regression_resolves_a_function_that_needs(needs, normal):
    columns, function = SHAPES[needs]
    shares = [missed(x := normal(400, columns), function(x), normal(400)) for _ in range(3)]
    assert sorted(shares)[1] < 0.07


def test_skewed_columns_are_also_seen_as_normal_scores(normal):
    x = normal(400, 3)
    assert missed((1.5 * x).exp(), x[:, 0] * x[:, 1] + (2 * x[:, 2]).sin(), normal(400)) < 0.07


@pytest.mark.parametrize("link", [torch.tanh, lambda u: (2.5 * u).sin()])
def test_the_direction_of_a_function_of_one_sum_is_found(link, normal):
    x = normal(600, 6)
    index = x.sum(1) / 6**0.5
    found = x @ find_indices(x, link(index) + 0.3 * normal(600))
    assert torch.corrcoef(torch.stack([index, found[:, 0]]))[0, 1].abs() > 0.97


def test_a_step_and_a_switch_are_placed(normal):
    x, noise = normal(1000, 3), 0.3 * normal(1000)
    columns, thresholds, _ = find_steps(x, (2.0 * (x[:, 1] > 0.4) + noise)[:, None])
    assert (columns[0], thresholds[0]) == (1, pytest.approx(0.4, abs=0.01))
    y = torch.where(x[:, 2] > -0.3, x[:, 0], -x[:, 0]) + noise
    column, threshold, error = map(float, find_switch(x, y, torch.arange(3)))
    assert (column, threshold, error) == pytest.approx((2, -0.3, 0.09), abs=0.015)
