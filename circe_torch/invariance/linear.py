"""Ridge-regularised linear models that also give each row a prediction it had no part in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from circe_torch.embedding.ridge import leave_one_out_residuals
from circe_torch.sampling import chunks, seeded
from circe_torch.state import record

Losses = Callable[[Tensor, Tensor], Tensor]
"""Maps outputs (n, k) and a target to each row's loss, of shape (n,)."""

_NEGLIGIBLE = 1e-7  # a variance this far below the largest is float32's rounding
_RIDGES = 300 * 0.25 ** torch.arange(12.0)  # in units of d / n, near which the best ridge lies
# The search ends after two ridges in a row that gain less than this share of the loss, or one that
# loses ten times as much.
_PROGRESS = 1e-3


@record
class Affine:
    """x ↦ x · weight + bias, with a weight of shape (d, k)."""

    weight: Tensor
    bias: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        return values.to(self.weight.dtype) @ self.weight + self.bias

    def then(self, other: "Affine") -> "Affine":
        """The map that applies this one and then `other`."""
        return Affine(self.weight.to(other.weight.dtype) @ other.weight, other(self.bias))


class CrossFit(NamedTuple):
    """A model, and for each of its rows the output of a like model that was fitted without it."""

    model: Affine
    held_out: Tensor


class Components(NamedTuple):
    """Rows as their centred principal components, with the map that gives them."""

    values: Tensor
    variances: Tensor
    rotation: Affine


def principal_components(values: Tensor) -> Components:
    """Of (n, d) `values`, without the directions in which these do not vary."""
    mean = values.mean(0)
    covariance = values.new_zeros(values.shape[1], values.shape[1], dtype=torch.float64)
    for rows in chunks(len(values), values.shape[1]):
        part = values[rows] - mean
        covariance += part.T @ part
    variances, axes = torch.linalg.eigh(covariance / len(values))
    # Rounding in the mean would pass for variance in a constant column.
    floor = _NEGLIGIBLE * (variances[-1:].sum() + 1e-3 * mean.square().sum())
    axes, variances = axes[:, variances > floor].to(values), variances[variances > floor].to(values)
    rotation = Affine(axes, -mean @ axes)
    return Components(torch.addmm(rotation.bias, values, axes), variances, rotation)


def orthonormaliser(values: Tensor, floor: float = 1e-6) -> Tensor:
    """W that makes the columns of `values` · W orthonormal on average, strongest first.

    Directions whose mean square is below `floor` times the largest are left out.
    """
    squares, axes = torch.linalg.eigh(values.T @ values / len(values))
    kept = squares > floor * squares[-1:].sum()
    return (axes[:, kept] / squares[kept].sqrt()).flip(1)


def ridge_regression(components: Components, targets: Tensor) -> CrossFit:
    """Least squares of (n, m) `targets` on the components.

    One ridge serves all targets: that with the least leave-one-out error.
    """
    inputs, variances, rotation = components
    n, mean = len(inputs), targets.mean(0)
    gains = 1 / (n * variances[:, None] + _RIDGES.to(inputs) * variances.sum())
    errors = torch.cat(list(leave_one_out_residuals(inputs, gains, targets - mean, 1 / n)))
    best = errors.square().sum((0, 2)).argmin()
    slopes = gains[:, best, None] * ((targets - mean).T @ inputs).T
    return CrossFit(rotation.then(Affine(slopes, mean)), targets - errors[:, best])


def fit_linear_model(
    components: Components,
    target: Tensor,
    losses: Losses,
    constant: Tensor,
    control: Tensor | None = None,
    folds: int = 5,
    stride: int = 1,
) -> CrossFit:
    """Minimise mean loss(xW + b + c · control) + λ‖W‖² / 2, with λ chosen by cross-validation.

    All folds are fitted at once, from the largest λ down, and the model is their mean.

    Args:
        target: Class indices of shape (n,), or numbers of shape (n, k) with unit variance.
        constant: The best constant output, of shape (k,).
        control: Shape (n, k). It absorbs what it can explain, and is left out of the result.
        stride: 2 tries only every other λ.
    """
    inputs, variances, rotation = components
    n, k = len(inputs), len(constant)
    control = inputs.new_zeros(1, k) if control is None else control
    fold = stratified_folds(target, folds)
    trains = (fold[:, None] != torch.arange(folds, device=fold.device)).flatten() / n
    own = torch.arange(n, device=fold.device), fold
    repeated = target.repeat_interleave(folds, 0)
    curvature = _curvature(losses, constant, target)

    def outputs(weight: Tensor, bias: Tensor) -> Tensor:
        # In this layout the product's gradient is ten times as fast as in the other.
        return F.linear(inputs, weight.flatten(0, 1)).view(n, folds, k) + bias

    def solve(ridge: Tensor, start: list[Tensor]) -> list[Tensor]:
        def objective(weight: Tensor, bias: Tensor, share: Tensor) -> Tensor:
            controlled = outputs(weight, bias) + share * control[:, None]
            fit = losses(controlled.flatten(0, 1), repeated) @ trains
            return fit + ridge * weight.square().sum() / 2

        units = (variances * curvature[:, None] + ridge).rsqrt(), curvature.rsqrt(), 1.0
        return minimise(objective, start, units)

    fitted = [inputs.new_zeros(folds, k, len(variances)), constant.repeat(folds, 1)]
    fitted.append(inputs.new_ones(folds, 1))
    least, stalls, best = torch.inf, 0, fitted
    for ridge in _RIDGES[stride - 1 :: stride].to(inputs) * curvature.mean() * variances.sum() / n:
        fitted = weight, bias, share = solve(ridge, fitted)
        loss = losses(outputs(weight, bias)[own] + share[fold] * control, target).mean().item()
        stalls = stalls + 1 if loss > least * (1 - _PROGRESS) else 0
        if loss < least:
            least, best = loss, fitted
        if stalls == 2 or loss > least * (1 + 10 * _PROGRESS):
            break
    weight, bias, _ = best
    model = Affine(weight.mean(0).T, bias.mean(0))
    # The folds' own intercepts differ by chance, which would blur the held-out outputs.
    return CrossFit(rotation.then(model), outputs(weight, model.bias)[own])


def minimise(
    objective: Callable[..., Tensor], start: list[Tensor], units: tuple[Tensor | float, ...]
) -> list[Tensor]:
    """L-BFGS on a smooth function of several tensors, each of which moves in its own `units`."""
    with torch.enable_grad():
        steps = [torch.zeros_like(part, requires_grad=True) for part in start]
        optimizer = torch.optim.LBFGS(
            steps,
            max_iter=30,
            history_size=10,
            tolerance_change=1e-5,
            line_search_fn="strong_wolfe",
        )

        def point() -> list[Tensor]:
            return [a + unit * step for a, unit, step in zip(start, units, steps, strict=True)]

        def closure() -> Tensor:
            optimizer.zero_grad()
            value = objective(*point())
            value.backward()
            return value.detach()

        optimizer.step(closure)
        return [part.detach() for part in point()]


def softmax_losses(logits: Tensor, classes: Tensor) -> Tensor:
    """Each row's cross-entropy."""
    return F.cross_entropy(logits, classes, reduction="none")


def stratified_folds(target: Tensor, folds: int) -> Tensor:
    """Each row's fold. Rows are dealt in order of the target, so rare classes are spread out."""
    shuffled = torch.randperm(len(target), generator=seeded(0)).to(target.device)
    order = shuffled[target.reshape(len(target), -1)[shuffled, 0].argsort(stable=True)]
    return order.argsort() % folds


def _curvature(losses: Losses, constant: Tensor, target: Tensor) -> Tensor:
    """The variance of the loss's gradient at the constant model, which estimates its curvature."""
    with torch.enable_grad():
        outputs = constant.repeat(len(target), 1).requires_grad_()
        (gradient,) = torch.autograd.grad(losses(outputs, target).sum(), outputs)
    return gradient.square().mean(0).clamp_min(1 / len(target))
