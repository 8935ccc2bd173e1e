"""Fit the regression kernel's weights and lengthscales by marginal likelihood."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from circe_torch.embedding.design import Coordinates, Design
from circe_torch.embedding.regression_kernel import RegressionKernel, gaussian, isotropic
from circe_torch.embedding.search import find_indices, propose_steps, screen
from circe_torch.kernels.spectrum import principal_axes
from circe_torch.precision import fastest_float
from circe_torch.sampling import subsample

LEADING_OUTPUTS = 8

FAINT = 0.02
"""A term with less than this share of the noise's variance does not show in a few hundred rows."""

# The prior, in nats for each e-fold of a weight beyond FAINT, or of a precision beyond BROAD.
# Without it a Gaussian that is narrow in every column could pose as the noise.
ADDITIVE_COST, ISOTROPIC_COST, SMOOTH_COST, PRECISION_COST = 0.4, 0.5, 0.7, 1.0
BROAD = 0.3

STEPS_GAIN = 10.0
"""In nats. Steps are chosen to suit the outputs, so by chance they gain a few."""

MAX_ITERATIONS, TOLERANCE, STRIDE = 10, 1.0, 2.0
"""Newton's method stops at a gain of 1 nat, and moves a logarithm by about 2 at most."""

BOUNDS = (1e-5, 2e7)
"""On every parameter. The upper one keeps the Gram matrix positive definite in float64."""

FLOAT32_SIGNAL = 1000
"""Up to this ratio of signal to noise, float32 rounds far below the noise, at twice the speed."""


def tuning_rows(rows: int, fewest: int = 256) -> int:
    """The rows to tune on. The cost is cubic in them, so it grows about like ``rows``."""
    return min(1200, max(fewest, round(20 * rows ** (1 / 3))))


def leading_components(outputs: Tensor) -> Tensor:
    """A few centred principal components that carry most of the outputs' variance."""
    centred = outputs - outputs.mean(0)
    variances, axes = principal_axes(subsample(centred, 400), LEADING_OUTPUTS)
    return centred @ axes[:, variances > 0.01 * variances[:1]]


def tune(design: Design, given: Tensor, outputs: Tensor, rows: int) -> RegressionKernel:
    """The kernel under which (n, p) ``outputs`` are likeliest, judged on ``rows`` of the rows.

    The Gaussian is offered the indices that a search of all the rows finds, and then the steps.
    """
    outputs = leading_components(outputs)
    if not outputs.shape[1]:
        outputs = torch.ones_like(given[:, :1])
    sample = subsample(given, rows), subsample(outputs, rows)
    x, y = design.search_rows(given, outputs)
    design = replace(design, indices=find_indices(x.linear[:, : design.columns], y[:, 0]))
    evidence = Evidence(design, *sample)
    fit = evidence.maximise(evidence.starts(*screen(x, y)))
    kernel = evidence.kernel(fit.parameters)
    needed = lowest = fit.loss - STEPS_GAIN
    if fit.parameters[1 : sum(evidence.sizes[:3])].max() < FAINT:  # a straight line
        return kernel
    for columns, thresholds, shares in propose_steps(x.linear[:, : design.columns], y, fit.noise):
        stepped = Evidence(replace(design, stepped=columns, steps=thresholds), *sample)
        better = stepped.maximise(stepped.starts_with_steps(fit.parameters, shares), needed)
        if better.loss < lowest:
            kernel, lowest = stepped.kernel(better.parameters), better.loss
    return kernel


class Fit(NamedTuple):
    """The loss at some parameters, the first output's noise variance, and matrices to reuse."""

    loss: float
    noise: float
    parameters: Tensor
    cholesky: Tensor
    features: Tensor
    gaussian: Tensor


class Evidence:
    """The negative log posterior of a `RegressionKernel`, with each output's scale profiled out.

    For the Gram matrix K, C = K + I, and p outputs y on n rows:

        loss = (n/2) Σ log(yᵀC⁻¹y) + (p/2) log det C + Σ cost · log(1 + parameter / knee).

    The parameters are the weights of the explicit features (linear, then each column's waves), of
    the fixed matrices (each label column, then the isotropic Gaussian), and of the Gaussian,
    and then its precisions.
    """

    def __init__(self, design: Design, given: Tensor, outputs: Tensor) -> None:
        self.design, self.outputs, self.u = design, outputs, design(given)
        u, columns, labels = self.u, design.columns, len(design.labels)
        self.waves = min(32, max(3, 96 // max(columns, 1)))
        ones = given.new_ones(len(given), 1)
        self.features = torch.cat([ones, u.linear, u.waves(self.waves).flatten(1)], 1)
        counts = torch.tensor([1 + u.linear.shape[1], *[self.waves] * columns], device=ones.device)
        self.owner = torch.repeat_interleave(counts)
        self.energies = self.features.square().mean(0)
        self.sizes = [1 + columns, labels + 1, 1, u.smooth.shape[1] + labels]
        costs = [0, *[ADDITIVE_COST] * (columns + labels), ISOTROPIC_COST, SMOOTH_COST]
        self.costs = given.new_tensor(costs + [PRECISION_COST] * self.sizes[3])
        self.knees = given.new_tensor([FAINT] * len(costs) + [BROAD] * self.sizes[3])
        self._by_dtype: dict[torch.dtype, tuple[Coordinates, Tensor]] = {}

    def kernel(self, parameters: Tensor) -> RegressionKernel:
        explicit, fixed, (smooth,), precisions = parameters.split(self.sizes)
        additive = torch.cat([explicit[1:], fixed[:-1]])
        spread = fixed[-1].item() * (fixed[-1].item() > FAINT)  # it needs many features
        return RegressionKernel(
            self.design, self.waves, explicit[0], additive, precisions, smooth, spread
        )

    def starts(self, additive: Tensor, relevant: Tensor) -> Iterator[Tensor]:
        """A nearly linear fit, a broad Gaussian, and narrower ones on the ``relevant`` columns."""
        columns, coordinates = len(additive), self.sizes[3]
        even = self.costs.new_full((coordinates,), 1 / coordinates)
        shapes = [(FAINT, even), (3, even)]
        chosen = torch.cat([relevant.to(even), even.new_ones(coordinates - columns)])
        if count := int(chosen.sum()):
            narrowness = (2, 12) if count > 2 else (2, 12, 80)
            shapes += [(3, factor / count * chosen + 0.03 * even) for factor in narrowness]
        linear, waves = [2 / max(columns, 1)], torch.where(additive, 0.3, 0.003).tolist()
        for smooth, precisions in shapes:
            others = [0.3] * (self.sizes[1] - 1) + [0.04 + smooth / 10, smooth]
            yield torch.cat([even.new_tensor(linear + waves + others), precisions])

    def starts_with_steps(self, earlier: Tensor, shares: Tensor) -> Iterator[Tensor]:
        """The ``earlier`` fit with a little of each step, and two fits in which the steps lead."""
        weights, smooth, labels = earlier.tensor_split(
            [sum(self.sizes[:3]), len(earlier) - len(self.design.labels)]
        )
        steps = (shares / len(shares)).sqrt()
        yield torch.cat([weights, smooth, 0.1 * steps, labels])
        plain = torch.full_like(weights, FAINT / 2)
        plain[0], plain[-1] = weights[0], 10
        for factor in (0.03, 0.25):
            yield torch.cat([plain, factor * smooth, 0.7 * steps, labels])

    def maximise(self, starts: Iterable[Tensor], worst: float = math.inf) -> Fit:
        """Newton's method in the logarithms, from the best start, if that beats ``worst``."""
        fit = min(map(self.evaluate, starts), key=lambda fit: fit.loss)
        for _ in range(MAX_ITERATIONS if fit.loss < worst else 0):
            gradient, information = self.derivatives(fit)
            damping = torch.diag(gradient.abs() / STRIDE + FAINT)
            step = -torch.linalg.solve(information + damping, gradient)
            if -gradient @ step < TOLERANCE:
                break
            step = step.clamp(-1.25 * STRIDE, 1.25 * STRIDE)
            moves = ((fit.parameters * (step / k).exp()).clamp(*BOUNDS) for k in (1, 3))
            better = next((new for new in map(self.evaluate, moves) if new.loss < fit.loss), fit)
            fit, gain = better, fit.loss - better.loss
            if gain < TOLERANCE:
                break
        return fit

    def evaluate(self, parameters: Tensor) -> Fit:
        """The loss at some parameters."""
        explicit, fixed, smooth, precisions = parameters.split(self.sizes)
        variances = explicit[self.owner]
        mild = smooth + fixed.sum() + self.energies @ variances < FLOAT32_SIGNAL
        u, matrices = self._in(fastest_float(parameters.device) if mild else parameters.dtype)
        features = (self.features * variances.sqrt()).to(matrices)
        curved = gaussian(u, u, precisions).mul_(smooth.item())
        gram = torch.addmm(curved, features, features.T)
        for matrix, weight in zip(matrices, fixed.tolist(), strict=True):
            gram.add_(matrix, alpha=weight)
        gram.diagonal().add_(1)
        cholesky, failed = torch.linalg.cholesky_ex(gram.T)
        whitened = torch.linalg.solve_triangular(cholesky, self.outputs.to(gram), upper=False)
        loss = float(
            whitened.square().sum(0).double().log().sum() * len(gram) / 2
            + whitened.shape[1] * cholesky.diagonal().double().log().sum()
            + self.costs @ (parameters / self.knees).log1p()
        )
        loss = loss if math.isfinite(loss) and not failed else math.inf
        return Fit(
            loss, whitened[:, 0].square().mean().item(), parameters, cholesky, features, curved
        )

    def derivatives(self, fit: Fit) -> tuple[Tensor, Tensor]:
        """The gradient in the logarithms, and the average information (Gilmour et al., 1995).

        With α = C⁻¹y/σ, and Kᵢ the derivative of K in the i-th logarithm, each output adds
        (tr C⁻¹Kᵢ − αᵀKᵢα)/2 to the gradient and (Kᵢα)ᵀC⁻¹(Kⱼα)/2 to the information. That stands
        in for the Hessian at no further cubic cost, which an optimiser from autograd cannot.
        """
        inverse = torch.cholesky_inverse(fit.cholesky).T
        y = self.outputs.to(inverse)
        alpha = inverse @ y
        alpha *= (len(y) / (alpha * y).sum(0)).sqrt()
        by_kind = zip(*self._traces_and_images(fit, inverse, alpha), strict=True)
        traces, images = (torch.cat(pieces, -1) for pieces in by_kind)
        fits = (alpha.T[:, None] @ images)[:, 0]
        stacked = images.transpose(0, 1)
        solved = (inverse @ stacked.flatten(1)).view(-1, len(traces))
        information = stacked.flatten(0, 1).T @ solved
        information -= fits.T @ fits / len(y)  # for the scales that are profiled out
        gradient = (y.shape[1] * traces - fits.sum(0)).double() / 2
        prior = self.costs * fit.parameters / (fit.parameters + self.knees)
        return gradient + prior, information.double() / 2

    def _traces_and_images(
        self, fit: Fit, inverse: Tensor, alpha: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The (k,) tr C⁻¹Kᵢ and the (p, n, k) Kᵢα, for each kind of parameter in turn."""
        u, matrices = self._in(inverse.dtype)
        _, fixed, _, precisions = fit.parameters.to(inverse).split(self.sizes)

        def dense(matrix: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
            trace = matrix.flatten() @ inverse.flatten()
            return weight * trace[None], weight * (alpha.T @ matrix)[:, :, None]

        f, owners = fit.features, one_hot(self.owner).to(inverse)
        yield ((inverse @ f) * f).sum(0) @ owners, f @ (owners * (alpha.T @ f)[:, :, None])
        yield from map(dense, [*matrices, fit.gaussian], [*fixed, 1.0])
        # A precision's Kᵢ is −G ∘ (z − z′)²/2 for the Gaussian G, which expands into moments of z.
        z, pull = u.smooth * precisions[: u.smooth.shape[1]].sqrt(), fit.gaussian * inverse
        powers = torch.cat([torch.ones_like(alpha[:, :1]), z, z.square()], 1)
        powers = alpha[:, :, None] * powers[:, None]
        moments = (fit.gaussian @ powers.flatten(1)).view_as(powers).transpose(0, 1)
        zeroth, first, second = moments.tensor_split([1, 1 + z.shape[1]], 2)
        traces = ((pull @ z) * z).sum(0) - pull.sum(0) @ z.square()
        yield traces, z * first - (z.square() * zeroth + second) / 2
        for same, precision in zip(matrices[:-1], precisions[z.shape[1] :], strict=True):
            yield dense(fit.gaussian * (same - 1), precision)

    def _in(self, dtype: torch.dtype) -> tuple[Coordinates, Tensor]:
        """The coordinates and the stack of fixed matrices, in this precision."""
        if dtype not in self._by_dtype:
            u = self.u._replace(smooth=self.u.smooth.to(dtype))
            same = (u.labels.T[:, :, None] == u.labels.T[:, None]).to(dtype)
            self._by_dtype[dtype] = u, torch.cat([same, isotropic(u, u)[None]])
        return self._by_dtype[dtype]
