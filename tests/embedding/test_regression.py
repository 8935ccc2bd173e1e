import pytest
import torch

from circe_torch.embedding.design import Design
from circe_torch.embedding.indices import find_indices, find_steps
from circe_torch.embedding.neighbours import nearest_neighbours
from circe_torch.embedding.smoother import RIDGE, KernelSmoother, tune_for_test
from circe_torch.embedding.tuning import _Evidence
from circe_torch.inputs import read


def test_the_written_out_gradient_matches_finite_differences(normal):
    given = read({"x": normal(60), "y": normal(60), "label": torch.arange(60) % 4}, "given")
    evidence = _Evidence(Design.fit(given), given.values, normal(60, 2))
    position = 0.5 * normal(sum(evidence.sizes))
    position[1] = 6.5  # a signal this strong is evaluated in float64
    steps = 1e-5 * torch.eye(len(position), dtype=torch.float64)
    numeric = [(evidence.loss(position + h) - evidence.loss(position - h)) / 2e-5 for h in steps]
    assert evidence.loss_and_gradient(position)[1].tolist() == pytest.approx(numeric, abs=1e-4)


def test_the_smoother_matches_its_dense_form(normal):
    given = read(normal(150, 2), "given")
    y = (2 * given.values[:, :1]).sin() + 0.3 * normal(150, 1)
    kernel = tune_for_test(given, y)
    gram, identity = kernel(given.values), torch.eye(150)
    assert torch.allclose(kernel.diagonal(given.values), gram.diagonal())
    maker = RIDGE * torch.linalg.inv(gram + RIDGE * identity)
    covariance = maker @ maker
    correlation = covariance / covariance.diagonal().outer(covariance.diagonal()).sqrt() - identity
    smoother = KernelSmoother(kernel, given.values, 150)
    assert torch.allclose(smoother.residual(y), maker @ (y - y.mean()), atol=0.03)
    assert torch.allclose(smoother.variance, covariance.diagonal(), atol=0.06)
    assert torch.allclose(smoother.correlation(torch.arange(150)), correlation, atol=0.06)


@pytest.mark.parametrize("link", [torch.tanh, torch.square, lambda u: (2.5 * u).sin()])
def test_the_direction_of_a_function_of_one_sum_is_found(link, normal):
    x = normal(600, 6)
    index = x.sum(1) / 6**0.5
    found = x @ find_indices(x, link(index) + 0.3 * normal(600), oscillations=True)
    assert torch.corrcoef(torch.stack([index, found[:, 0]]))[0, 1].abs() > 0.97


def test_steps_are_found_and_slopes_are_not(normal):
    x, noise = normal(1000, 3), 0.3 * normal(1000)
    columns, thresholds = find_steps(x, 2.0 * (x[:, 1] > 0.4) + noise)
    assert columns.tolist() == [1]
    assert thresholds.item() == pytest.approx(0.4, abs=0.01)
    assert not len(find_steps(x, x[:, 0] + noise)[0])


def test_neighbours_are_near_and_outside_the_group(normal):
    points, groups = normal(1500, 2).repeat(2, 1), torch.arange(1500).repeat(2)
    i, j = nearest_neighbours(points, 1, groups)
    exact = torch.cdist(points, points).masked_fill(groups[:, None] == groups, torch.inf).amin(1)
    assert (groups[i] != groups[j]).all()
    assert ((points[i] - points[j]).norm(dim=1) < exact[i] + 0.01).float().mean() > 0.85
