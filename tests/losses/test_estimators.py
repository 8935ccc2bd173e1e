"""With explicit settings, the penalties are the papers' estimators."""

import json
import math
from pathlib import Path

import dense
import pytest
import torch

from circe_torch import CIRCE, GCM, HSCIC, HSIC, KCI
from circe_torch.kernels import Custom, Delta, Gaussian, Laplace, Linear, Matern
from circe_torch.losses import pairs

FOLDER = Path(__file__).parents[1] / "reference"
PAPER = {
    "feature_kernel": Gaussian(1.5),
    "nuisance_kernel": Gaussian(0.8),
    "given_kernel": Gaussian(1.2),
    "ridge": 0.1,
    "normalize": False,
}


def reference(name):
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    fit, batch = (
        [
            torch.tensor(stored[part][key], dtype=torch.float64)
            for key in ("features", "nuisance", "given")
        ]
        for part in ("fit", "batch")
    )
    return stored, fit, batch


def draw(rows, columns=1):
    c = torch.randn(rows, columns, dtype=torch.float64)
    b = c.sum(1, keepdim=True).sin() + 0.5 * torch.randn_like(c[:, :1])
    return b + c[:, :1] + torch.randn(rows, 3, dtype=torch.float64), b, c


def value_and_gradient(function, x):
    x = x.detach().requires_grad_()
    value = function(x)
    return value.detach(), torch.autograd.grad(value, x)[0]


def assert_agree(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(
    ("key", "centered"), [("circe_u_statistic", False), ("circe_centered", True)]
)
def test_circe_matches_the_authors_code(key, centered):
    stored, (_, fit_b, fit_c), (a, b, c) = reference("circe")
    penalty = CIRCE(**PAPER, centered=centered).fit(fit_b, given=fit_c)
    expected = [torch.tensor(stored[key][part], dtype=a.dtype) for part in ("value", "gradient")]
    assert_agree(value_and_gradient(lambda x: penalty(x, b, given=c), a), expected, 1e-5)


def test_hsic_matches_the_authors_code():
    stored, (_, fit_b, _), (a, b, _) = reference("circe")
    penalty = HSIC(feature_kernel=Gaussian(1.5), nuisance_kernel=Gaussian(0.8), normalize=False)
    assert penalty.fit(fit_b)(a, b).item() == pytest.approx(stored["hsic_unbiased"], rel=1e-8)


@pytest.mark.parametrize("fitted", [False, True])
def test_hscic_matches_the_authors_code(fitted):
    stored, (_, fit_b, fit_c), (a, b, c) = reference("circe")
    penalty = HSCIC(**PAPER).fit(fit_b, given=fit_c) if fitted else HSCIC(**PAPER)
    assert penalty(a, b, given=c).item() == pytest.approx(stored["hscic"], rel=1e-7)


def test_the_dense_formulas_match_the_authors_code():
    stored, (fit_a, fit_b, fit_c), (a, b, c) = reference("split_kci")
    nuisance = dense.Embedding(fit_b, fit_c, 0.8, 1.2, 0.1)
    residuals = dense.Embedding(fit_a, fit_c, 1.5, 1.2, 0.1).residual_gram(a, c)
    value = dense.u_statistic(residuals, nuisance.pair_weights(b, c))
    assert value.item() == pytest.approx(stored["kci"]["u_statistic"], rel=1e-9)
    errors = reference("circe")[0]["leave_one_out_error"]["values"]
    assert nuisance.leave_one_out_error().item() == pytest.approx(errors[1], rel=1e-9)


def dense_penalty(name, gram, embedding, b, c):
    given_gram = dense.gaussian(c, c, 1.2)
    if name == "hscic":
        return dense.hscic(gram, dense.gaussian(b, b, 0.8), given_gram, 0.1)
    if name == "hsic":
        return dense.unbiased_hsic(gram, embedding.residual_gram(b, c))
    if name == "kci":
        return dense.kci(gram, given_gram, embedding.pair_weights(b, c), 0.1)
    estimator = dense.unbiased_hsic if name == "circe" else dense.u_statistic
    return estimator(gram, embedding.pair_weights(b, c))


BUILDERS = {
    "circe": CIRCE,
    "uncentered": lambda **settings: CIRCE(**settings, centered=False),
    "kci": KCI,
    "hsic": HSIC,
    "hscic": HSCIC,
}


@pytest.mark.parametrize("columns", [1, 2, 3, 4])
@pytest.mark.parametrize("name", BUILDERS)
def test_float32_agrees_with_the_dense_float64_formula(name, columns):
    _, fit_b, fit_c = (x.float().double() for x in draw(400, columns))
    a, b, c = (x.float().double() for x in draw(96, columns))
    embedding = dense.Embedding(fit_b, fit_c, 0.8, 1.2, 0.1)
    penalty = BUILDERS[name](**PAPER).fit(fit_b.float(), given=fit_c.float())
    assert_agree(
        value_and_gradient(lambda x: penalty(x, b.float(), given=c.float()), a.float()),
        value_and_gradient(
            lambda x: dense_penalty(name, dense.gaussian(x, x, 1.5), embedding, b, c), a
        ),
        1e-4,
    )


@pytest.mark.parametrize("kept_rows", [0, 2048])
@pytest.mark.parametrize("name", BUILDERS)
def test_several_strips_add_up_to_the_whole(name, kept_rows, monkeypatch):
    monkeypatch.setattr(pairs, "KEPT_ROWS", kept_rows)
    a, b, c = draw(531)
    embedding = dense.Embedding(b, c, 0.8, 1.2, 0.1)
    penalty = BUILDERS[name](**PAPER).fit(b, given=c)
    assert_agree(
        value_and_gradient(lambda x: penalty(x, b, given=c), a),
        value_and_gradient(
            lambda x: dense_penalty(name, dense.gaussian(x, x, 1.5), embedding, b, c), a
        ),
        1e-5,
    )


@pytest.mark.parametrize(
    "kernel",
    [
        Laplace(2.0),
        Matern(1.0),
        Linear(1.0),
        Gaussian([1.0, 2.0, 3.0]),
        Gaussian(1.0) + Linear(2.0) * Laplace(3.0),
        Custom(lambda x, y: (1 + x @ y.T) ** 2),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
@pytest.mark.parametrize("name", ["circe", "kci"])
def test_any_kernel_serves_for_the_features(name, kernel):
    a, b, c = draw(270)
    embedding = dense.Embedding(b, c, 0.8, 1.2, 0.1)
    penalty = BUILDERS[name](**PAPER | {"feature_kernel": kernel}).fit(b, given=c)
    assert_agree(
        value_and_gradient(lambda x: penalty(x, b, given=c), a),
        value_and_gradient(lambda x: dense_penalty(name, kernel(x), embedding, b, c), a),
        1e-5,
    )


def test_delta_kernels_give_the_class_by_class_formula():
    c, b = torch.randint(3, (2, 200))
    a = torch.randn(200, 2, dtype=torch.float64) + b[:, None]
    settings = {"nuisance_kernel": Delta(), "given_kernel": Delta(), "ridge": None}
    penalty = CIRCE(**PAPER | settings).fit(b, given=c)
    same, one_hot = (c[:, None] == c).double(), torch.eye(3, dtype=torch.float64)[b]
    residuals = one_hot - same @ one_hot / same.sum(1, keepdim=True)
    expected = dense.unbiased_hsic(dense.gaussian(a, a, 1.5), same * (residuals @ residuals.T))
    assert penalty(a, b, given=c).item() == pytest.approx(expected.item(), rel=1e-9)


@pytest.mark.parametrize("width", [1, 200])
def test_gcm_is_the_unbiased_squared_covariance_of_residuals(width):
    c = torch.randint(2, (40,))
    a, b = torch.randn(2, 40, width, dtype=torch.float64)
    same = (c[:, None] == c).double()
    d, e = (x - same @ x / same.sum(1, keepdim=True) for x in (a, b))
    value = GCM(normalize=False).fit(b, given=c)(a, b, given=c)
    assert value.item() == pytest.approx(dense.u_statistic(d @ d.T, e @ e.T).item(), rel=1e-9)


def test_kci_approaches_a_closed_form_that_gcm_cannot_see():
    rows, beta = 6000, 1.0
    c, first, second = torch.randn(3, rows)
    correlation = torch.sin(beta * c)
    a = c.cos() + first
    b = c + correlation * first + (1 - correlation**2).sqrt() * second
    kernels = {"feature_kernel": Linear(1.0), "nuisance_kernel": Linear(1.0)}
    penalty = KCI(**kernels, given_kernel=Gaussian(1.0), ridge=0.1, normalize=False).fit(b, given=c)
    expected = 0.5 * math.sqrt(1 / 3) * math.exp(-(beta**2)) * math.expm1(2 * beta**2 / 3)
    assert penalty(a, b, given=c).item() == pytest.approx(expected, rel=0.15)
    assert GCM(normalize=False).fit(b, given=c)(a, b, given=c).abs() < 0.02 * expected


def test_the_normalised_value_divides_by_both_norms():
    a, b, _ = draw(300)
    kernels = {"feature_kernel": Gaussian(1.0), "nuisance_kernel": Gaussian(0.8)}
    scaled = (a - a.mean(0)) / a.std(0, correction=0) / 3**0.5
    gram, centring = dense.gaussian(scaled, scaled, 1.0), torch.eye(300) - 1 / 300
    weights = centring.double() @ dense.gaussian(b, b, 0.8) @ centring.double()
    norms = dense.unbiased_hsic(gram, gram) * 300 * 297 * dense.off_diagonal(weights).square().sum()
    expected = dense.unbiased_hsic(gram, weights) * 300 * 297 / norms.sqrt()
    assert HSIC(**kernels).fit(b)(a, b).item() == pytest.approx(expected.item(), rel=1e-5)
