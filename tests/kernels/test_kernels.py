import pytest
import torch
from sklearn.gaussian_process.kernels import Matern as ReferenceMatern
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from circe_torch.kernels import (
    Custom,
    Delta,
    FeatureMap,
    Gaussian,
    Laplace,
    Linear,
    Matern,
    OnFeatures,
)

STANDARD = [Gaussian(), Laplace(), Matern(nu=0.5), Matern(nu=1.5), Matern(), Linear()]
ALL = [
    *STANDARD,
    Delta(),
    Gaussian([0.5, 1, 2]),
    Gaussian(labels=(1,)),
    2 * Gaussian() + Linear(),
    Gaussian().on(0, 2) * Delta().on(1),
    Custom(lambda x, y: (1 + x @ y.T) ** 2),
    OnFeatures(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout()), Gaussian()),
]


def test_values_match_scikit_learn(normal):
    x, y = normal(20, 3), normal(9, 3)
    assert Gaussian(2.0)(x, y).numpy() == pytest.approx(rbf_kernel(x, y, gamma=1 / 8))
    assert Laplace(2.0)(x, y).numpy() == pytest.approx(laplacian_kernel(x, y, gamma=1 / 2))
    for nu in (0.5, 1.5, 2.5):
        expected = ReferenceMatern([0.5, 1, 2], nu=nu)(x.numpy(), y.numpy())
        assert Matern([0.5, 1, 2], nu=nu)(x, y).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("kernel", ALL, ids=repr)
def test_contract(kernel, normal):
    x = normal(40, 3).round(decimals=1).repeat(2, 1)
    fitted = kernel.fit(x)
    gram = fitted(x)
    assert torch.allclose(gram, gram.T)
    assert torch.linalg.eigvalsh(gram).min() > -1e-6
    assert torch.allclose(fitted.diagonal(x), gram.diagonal())
    assert gram.max() <= fitted.bound + 1e-12
    features = FeatureMap.fit(fitted, x)(x)
    assert torch.allclose(features @ features.T, gram, atol=1e-6)
    if not isinstance(kernel, Delta):  # every row is there twice, at distance zero
        (gradient,) = torch.autograd.grad(fitted(x.requires_grad_()).sum(), x)
        assert gradient.isfinite().all()


@pytest.mark.parametrize("kernel", STANDARD, ids=repr)
def test_defaults_ignore_units_and_constant_columns(kernel, normal):
    x = normal(60, 2)
    other = x * torch.tensor([1e-6, 1e3]) + torch.tensor([0, 1e9])
    assert torch.allclose(kernel.fit(x)(x), kernel.fit(other)(other), atol=1e-6)
    if not isinstance(kernel, Linear):
        padded = torch.cat([x, torch.full((60, 1), 5.0)], 1)
        assert torch.allclose(kernel.fit(x)(x), kernel.fit(padded)(padded), atol=1e-6)


def test_outliers_barely_move_the_lengthscale(normal):
    x = normal(400, 1)
    spoiled = torch.cat([x, torch.full((4, 1), 1e9)])
    assert Gaussian().fit(spoiled).lengthscale == pytest.approx(Gaussian().fit(x).lengthscale, 0.15)


@pytest.mark.parametrize("ones", [200, 1, 0])
def test_ties_give_a_positive_lengthscale(ones):
    assert Gaussian().fit(torch.tensor([[0.0]] * 50 + [[1.0]] * ones)).lengthscale > 0


def test_a_capped_rank_is_respected_and_close(normal):
    x = normal(1000, 3)
    features = FeatureMap.fit(Gaussian(2.0), x, max_rank=80)(x)
    assert features.shape[1] == 80
    assert (features @ features.T - Gaussian(2.0)(x)).abs().mean() < 1e-4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian(0), "lengthscale must be positive"),
        (lambda: Gaussian(float("nan")), "lengthscale must be positive"),
        (lambda: Matern(nu=2), "nu must be"),
        (lambda: -1 * Gaussian(), "must be positive"),
        (lambda: Gaussian([1, 2]).fit(torch.ones(5, 3)), "2 lengthscales for 3 columns"),
        (lambda: Custom(lambda x, y: x)(torch.ones(5, 3)), "must return shape"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("kernel", [Gaussian(), Laplace(), Matern()], ids=repr)
def test_an_unfitted_kernel_is_symmetric(kernel, normal):
    x, y = normal(300, 2), 10 * normal(250, 2)
    assert torch.allclose(kernel(x, y), kernel(y, x).T)
