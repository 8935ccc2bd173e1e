"""Fit the regression kernel's weights and lengthscales by marginal likelihood."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from circe_torch.embedding.design import Design
from circe_torch.embedding.regression_kernel import FINE, RegressionKernel
from circe_torch.kernels.scales import principal_axes
from circe_torch.sampling import subsample

LEADING_OUTPUTS = 8
# A prior, in nats. Without it a Gaussian that is narrow in every column could pose as the noise.
_NARROWNESS_COST, _AMPLITUDE_COST, _FAINT = 1.5, 0.7, 0.02
_LOG_BOUNDS = (-10.0, 17.0)  # the upper one keeps the Gram matrix positive definite in float64


def tuning_rows(rows: int) -> int:
    """The most rows to tune on. The cost is cubic in them, so it grows about like ``rows``."""
    return min(1200, max(256, round(24 * rows ** (1 / 3))))


def leading_components(outputs: Tensor) -> Tensor:
    """A few centred principal components that carry most of the outputs' variance."""
    centred = outputs - outputs.mean(0)
    variances, axes = principal_axes(subsample(centred, 400), LEADING_OUTPUTS)
    return centred @ axes[:, variances > 0.01 * variances[:1]]


def tune(
    design: Design, given: Tensor, outputs: Tensor, rows: int, steps: int = 12
) -> RegressionKernel:
    """The kernel under which ``outputs`` are likeliest, judged on ``rows`` of the rows."""
    outputs = leading_components(outputs)
    if not outputs.shape[1]:
        outputs = torch.ones_like(given[:, :1])
    design = design.with_indices(given, outputs[:, 0])
    evidence = _Evidence(design, subsample(given, rows), subsample(outputs, rows))
    position = min(evidence.starts(), key=evidence.loss)

    # Rprop: each log-parameter keeps its own stride, so there is no line search to pay for.
    best, lowest = position, math.inf
    stride, previous = torch.full_like(position, 0.8), torch.zeros_like(position)
    for _ in range(steps):
        loss, gradient = evidence.loss_and_gradient(position)
        stalled = abs(lowest - loss) < 0.05
        if loss < lowest:
            best, lowest = position, loss
        if stalled:
            break
        direction = gradient.sign() * (gradient.abs() > 1e-3)
        agreement = direction * previous
        stride = (stride * torch.where(agreement < 0, 0.5, 1 + 0.25 * agreement)).clamp_max(2)
        previous = direction * (agreement >= 0)
        position = (position - stride * direction).clamp(*_LOG_BOUNDS)
    return evidence.kernel(best)


class _Evidence:
    """The negative log marginal likelihood, with each output's scale profiled out.

    A position holds the logarithms of the linear, coarse and fine weights, of the additive
    weights, and of the precisions. The gradient is written out: autograd takes twice as long.
    """

    def __init__(self, design: Design, given: Tensor, outputs: Tensor) -> None:
        self.design, self.outputs = design, outputs
        self.u = u = design(given)
        self.columns = u.ranks.shape[1]
        self.wave_count = min(24, max(2, 96 // max(self.columns, 1)))
        self.waves = u.waves(self.wave_count)
        self.linear_gram = 1 + u.linear @ u.linear.T
        self.same = [(labels[:, None] == labels).to(given.dtype) for labels in u.labels.T]
        self.sizes = [3, self.columns + len(self.same), u.smooth.shape[1] + len(self.same)]

    def kernel(self, position: Tensor) -> RegressionKernel:
        (linear, coarse, fine), additive, precisions = position.exp().split(self.sizes)
        return RegressionKernel(
            self.design, self.wave_count, linear, additive, precisions, coarse, fine
        )

    def starts(self) -> Iterator[Tensor]:
        """Broad and narrow Gaussians on all columns, and on those that matter by themselves."""
        rows, coordinates = len(self.outputs), self.sizes[2]
        unit = torch.nn.functional.normalize(self.outputs - self.outputs.mean(0), dim=0)
        waves = torch.nn.functional.normalize(self.waves - self.waves.mean(0), dim=0)
        explained = torch.einsum("nck,np->ckp", waves, unit).square().sum(1).mean(1)
        matters = explained > (self.wave_count + 4 * math.sqrt(2 * self.wave_count)) / rows
        additive = unit.new_full((self.sizes[1],), 0.3)
        additive[: self.columns] = torch.where(matters, 0.3, 0.003)
        even = unit.new_full((coordinates,), 1 / coordinates)
        chosen = torch.ones_like(even)
        chosen[: self.columns] = matters
        shapes = [even, 0.2 * even] if coordinates > 3 else [even, 10 * even]
        if 0 < chosen.sum() < coordinates:
            focused = chosen / chosen.sum() + 0.03 * even
            shapes += [focused, 10 * focused]
        linear = 1 / max(self.columns, 1)
        for coarse, precisions in [(0.3, even), *((5, shape) for shape in shapes)]:
            yield torch.cat([unit.new_tensor([linear, coarse, 0.02]), additive, precisions]).log()

    def loss(self, position: Tensor) -> float:
        return self._evaluate(self.kernel(position))[0]

    def loss_and_gradient(self, position: Tensor) -> tuple[float, Tensor]:
        kernel = self.kernel(position)
        loss, cholesky, coarse, fine = self._evaluate(kernel)
        if math.isinf(loss):
            return loss, torch.ones_like(position)
        rows, outputs = self.outputs.shape
        inverse = torch.cholesky_inverse(cholesky).T
        solved = inverse @ self.outputs
        solved = solved * (rows / (solved * self.outputs).sum(0)).sqrt()
        slope = inverse.addmm_(solved, solved.T, beta=outputs / 2, alpha=-0.5)  # of loss in K
        coarse, fine = coarse.mul_(slope), fine.mul_(slope)
        weights = [kernel.linear * _inner(slope, self.linear_gram), coarse.sum(), fine.sum()]
        flat = self.waves.flatten(1)
        by_column = ((slope @ flat) * flat).sum(0).view(self.columns, self.wave_count).sum(1)
        additive = torch.cat([by_column, *(_inner(slope, same)[None] for same in self.same)])
        pull, z = coarse.add_(fine, alpha=FINE), self.u.smooth
        by_coordinate = ((pull @ z) * z).sum(0) - pull.sum(0) @ z.square()
        by_label = ((_inner(pull, same) - pull.sum())[None] for same in self.same)
        precisions = torch.cat([by_coordinate, *by_label])
        precisions += _NARROWNESS_COST / (1 + kernel.precisions)
        amplitudes = torch.stack([0 * kernel.linear, kernel.coarse, kernel.fine])
        pressure = _AMPLITUDE_COST * amplitudes / (_FAINT + amplitudes)
        parts = [
            torch.stack(weights) + pressure,
            kernel.additive * additive,
            kernel.precisions * precisions,
        ]
        return loss, torch.cat(parts)

    def _evaluate(self, kernel: RegressionKernel) -> tuple[float, Tensor, Tensor, Tensor]:
        gaussian = kernel.gaussian(self.u, self.u)
        fine = gaussian.square().square_().square_().mul_(kernel.fine)
        coarse = gaussian.mul_(kernel.coarse)
        waves = (self.waves * kernel.additive[: self.columns, None].sqrt()).flatten(1)
        gram = (coarse + fine).addcmul_(self.linear_gram, kernel.linear).addmm_(waves, waves.T)
        for same, weight in zip(self.same, kernel.additive[self.columns :], strict=True):
            gram.addcmul_(same, weight)
        gram.add_(1).diagonal().add_(1)
        cholesky, failed = torch.linalg.cholesky_ex(gram.T)
        rows, outputs = self.outputs.shape
        whitened = torch.linalg.solve_triangular(cholesky, self.outputs, upper=False)
        fit = whitened.square().sum(0).log().sum() * rows / 2
        prior = _NARROWNESS_COST * kernel.precisions.log1p().sum()
        prior += _AMPLITUDE_COST * ((_FAINT + kernel.coarse) * (_FAINT + kernel.fine)).log()
        loss = (fit + outputs * cholesky.diagonal().log().sum() + prior).item()
        return loss if math.isfinite(loss) and not failed else math.inf, cholesky, coarse, fine


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.reshape(-1), b.reshape(-1))
