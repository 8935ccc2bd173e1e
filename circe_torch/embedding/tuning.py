"""Fit the regression kernel's weights and lengthscales by marginal likelihood."""

import math
from collections.abc import Iterator
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import normalize

from circe_torch.embedding.design import Coordinates, Design
from circe_torch.embedding.regression_kernel import RegressionKernel, rough_gram
from circe_torch.kernels.spectrum import principal_axes
from circe_torch.precision import fastest_float
from circe_torch.sampling import subsample

LEADING_OUTPUTS = 8
# A prior, in nats. Without it a Gaussian that is narrow in every column could pose as the noise.
_NARROWNESS_COST, _AMPLITUDE_COST, _FAINT = 1.5, 0.7, 0.02
_ROUGHNESS_COST, _ROUGH_WEIGHTS = 0.8, (0.15, 0.6, 2.5, 10.0, 40.0, 160.0)
_LOG_BOUNDS = (-10.0, 17.0)  # the upper one keeps the Gram matrix positive definite in float64


def tuning_rows(rows: int) -> int:
    """The most rows to tune on. The cost is cubic in them, so it grows about like ``rows``."""
    return min(1200, max(256, round(20 * rows ** (1 / 3))))


def leading_components(outputs: Tensor) -> Tensor:
    """A few centred principal components that carry most of the outputs' variance."""
    centred = outputs - outputs.mean(0)
    variances, axes = principal_axes(subsample(centred, 400), LEADING_OUTPUTS)
    return centred @ axes[:, variances > 0.01 * variances[:1]]


def tune(
    design: Design, given: Tensor, outputs: Tensor, rows: int, quick: bool = False
) -> RegressionKernel:
    """The kernel under which ``outputs`` are likeliest, judged on ``rows`` of the rows.

    ``quick`` is for outputs that are probably noise: it stops at once if they look like it.
    """
    outputs = leading_components(outputs)
    if not outputs.shape[1]:
        outputs = torch.ones_like(given[:, :1])
    design = design.adapted(given, outputs[:, 0], thorough=not quick)
    evidence = _Evidence(design, subsample(given, rows), subsample(outputs, rows))
    lowest, position = min(((evidence.loss(s), s) for s in evidence.starts()), key=itemgetter(0))
    if quick and evidence.loss(noise := evidence.noise()) < lowest - 2:
        return evidence.kernel(noise)

    # Rprop: each log-parameter keeps its own stride, so there is no line search to pay for.
    best, lowest = position, math.inf
    stride, previous = torch.ones_like(position), torch.zeros_like(position)
    for _ in range(12):
        loss, gradient = evidence.loss_and_gradient(position)
        stalled = abs(lowest - loss) < 0.15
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


def likeliest_roughness(kernel: RegressionKernel, given: Tensor, outputs: Tensor) -> float:
    """The weight of the rough term that suits ``outputs`` best; 0 unless it clearly helps.

    A kink, as in a maximum or an absolute value, shows as errors that near neighbours share.
    """
    outputs, gram = leading_components(outputs), kernel.gram(given, given)
    gram.diagonal().add_(1)
    rough = rough_gram(kernel.gaussian(kernel.design(given)))
    best, lowest = 0.0, _misfit(gram, outputs)[0]
    needed = lowest - _ROUGHNESS_COST
    for weight in _ROUGH_WEIGHTS:
        loss = _misfit(gram.add(rough, alpha=weight), outputs)[0]
        if loss >= lowest:
            break
        best, lowest = weight, loss
    return best if lowest < needed else 0.0


def _misfit(gram: Tensor, outputs: Tensor) -> tuple[float, Tensor]:
    """The negative log likelihood with each output's scale profiled out, and gram's factor."""
    cholesky, failed = torch.linalg.cholesky_ex(gram.T)
    rows, columns = outputs.shape
    whitened = torch.linalg.solve_triangular(cholesky, outputs.to(gram), upper=False)
    fit = whitened.double().square().sum(0).log().sum() * rows / 2
    loss = (fit + columns * cholesky.diagonal().double().log().sum()).item()
    return loss if math.isfinite(loss) and not failed else math.inf, cholesky


class _Evidence:
    """The negative log posterior of a kernel, with each output's scale profiled out.

    A position holds the logarithms of the linear and Gaussian weights, of the additive weights,
    and of the precisions. The gradient is written out: autograd takes twice as long.
    """

    def __init__(self, design: Design, given: Tensor, outputs: Tensor) -> None:
        self.design, self.outputs = design, outputs
        self.u = u = design(given)
        self.single = Coordinates(
            u.linear, u.smooth.to(fastest_float(given.device)), u.ranks, u.labels
        )
        self.columns = u.ranks.shape[1]
        self.wave_count = min(32, max(2, 80 // max(self.columns, 1)))
        waves, ones = u.waves(self.wave_count).flatten(1), given.new_ones(len(given), 1)
        self.features = torch.cat([ones, u.linear, waves], 1)
        self.energies = self.features.square().mean(0)
        self.same = [labels[:, None] == labels for labels in u.labels.T]
        self.sizes = [2, self.columns + len(self.same), u.smooth.shape[1] + len(self.same)]
        self.first_wave = 1 + u.linear.shape[1]

    def kernel(self, position: Tensor) -> RegressionKernel:
        (linear, smooth), additive, precisions = position.exp().split(self.sizes)
        return RegressionKernel(self.design, self.wave_count, linear, additive, precisions, smooth)

    def noise(self) -> Tensor:
        """The position at which ``given`` explains next to nothing."""
        position = self.outputs.new_full((sum(self.sizes),), -7.0)
        position[-self.sizes[2] :] = -math.log(self.sizes[2])
        return position

    def starts(self) -> Iterator[Tensor]:
        """Broad and narrow Gaussians on all columns, and on those that matter by themselves."""
        rows, coordinates, count = len(self.outputs), self.sizes[2], self.wave_count
        waves = self.features[:, self.first_wave :]
        waves, unit = (normalize(x - x.mean(0), dim=0) for x in (waves, self.outputs))
        explained = (waves.T @ unit).square().mean(1).view(self.columns, count).sum(1)
        matters = explained > (count + 4 * math.sqrt(2 * count)) / rows
        additive = unit.new_full((self.sizes[1],), 0.3)
        additive[: self.columns] = torch.where(matters, 0.3, 0.003)
        even = unit.new_full((coordinates,), 1 / coordinates)
        shapes = [(0.2, even), (5, even), (5, 0.2 * even if coordinates > 3 else 10 * even)]
        if coordinates <= 2:
            shapes.append((5, 100 * even))
        chosen = torch.ones_like(even)
        chosen[: self.columns] = matters
        if 0 < chosen.sum() < coordinates:
            shapes += [(5, n * chosen / chosen.sum() + 0.03 * even) for n in (1, 10, 100)]
        for smooth, precisions in shapes:
            weights = unit.new_tensor([0.5 / max(self.columns, 1), smooth])
            yield torch.cat([weights, additive, precisions]).log()

    def loss(self, position: Tensor) -> float:
        return self._evaluate(self.kernel(position))[0]

    def loss_and_gradient(self, position: Tensor) -> tuple[float, Tensor]:
        kernel = self.kernel(position)
        loss, cholesky, gaussian = self._evaluate(kernel)
        if math.isinf(loss):
            return loss, torch.ones_like(position)
        rows, outputs = self.outputs.shape
        inverse = torch.cholesky_inverse(cholesky).T
        features, z = self.features.to(inverse), self.u.smooth.to(inverse)
        solved = inverse @ self.outputs.to(inverse)
        solved = solved * (rows / (solved * self.outputs.to(inverse)).sum(0)).sqrt()
        slope = inverse.addmm_(solved, solved.T, beta=outputs / 2, alpha=-0.5)  # of loss in K

        by_feature = ((slope @ features) * features).sum(0)
        by_column = by_feature[self.first_wave :].view(self.columns, self.wave_count).sum(1)
        additive = torch.cat([by_column, *(_inner(slope, same)[None] for same in self.same)])
        pull = gaussian.mul_(slope)
        pull_sums = pull.sum(0)
        by_coordinate = ((pull @ z) * z).sum(0) - pull_sums @ z.square()
        by_label = ((_inner(pull, same) - pull_sums.sum())[None] for same in self.same)
        precisions = kernel.smooth * torch.cat([by_coordinate, *by_label])
        precisions = precisions + _NARROWNESS_COST / (1 + kernel.precisions)
        smooth = pull_sums.sum() + _AMPLITUDE_COST / (_FAINT + float(kernel.smooth))
        weights = torch.stack([by_feature[: self.first_wave].sum(), smooth])
        return loss, position.exp() * torch.cat([weights, additive, precisions])

    def _evaluate(self, kernel: RegressionKernel) -> tuple[float, Tensor, Tensor]:
        by_wave = kernel.additive[: self.columns].repeat_interleave(self.wave_count)
        variances = torch.cat([kernel.linear.expand(self.first_wave), by_wave])
        variances[0] += 1
        # float32 is twice as fast, and enough unless the signal dwarfs the noise.
        mild = self.outputs.is_cpu and kernel.smooth + self.energies @ variances < 300
        gaussian = kernel.gaussian(self.single if mild else self.u)
        features = self.features.to(gaussian)
        weighted = features * variances.to(gaussian)
        gram = torch.addmm(gaussian, weighted, features.T, beta=float(kernel.smooth))
        for same, weight in zip(self.same, kernel.additive[self.columns :], strict=True):
            gram += same * weight.to(gram)
        gram.diagonal().add_(1)
        misfit, cholesky = _misfit(gram, self.outputs)
        prior = _NARROWNESS_COST * kernel.precisions.log1p().sum()
        prior += _AMPLITUDE_COST * (_FAINT + kernel.smooth).log()
        return misfit + prior.item(), cholesky, gaussian


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()
