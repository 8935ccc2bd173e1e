"""Find what gradient steps on a kernel would not: the columns, sums and thresholds that matter."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from circe_torch.embedding.design import Coordinates
from circe_torch.embedding.ridge import ridge_factor
from circe_torch.sampling import fixed_normals, subsample

MAX_INDICES = 4
WAVE_COLUMNS, WAVE_STARTS, WAVE_ROWS = 30, 160, 600
"""The search for oscillations is hopeless in more columns, and clear enough in this many rows."""

SWITCH_ROWS = 8000
"""A switch is scored at every row, by a small factorisation."""

LEAVES, STEP_SIZE = 16, 10
"""A tree of 16 leaves proposes the steps that explain 10 rows' worth of noise, or more."""


def screen(u: Coordinates, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Two (d,) masks: the columns with a curve of their own, and those that matter in any way.

    These are χ² score tests on what a line leaves of the (n, p) ``outputs``. A column also matters
    through a product with another, or if the size of the residuals changes along it, which gives
    away products of three and more.
    """
    rows, columns = u.ranks.shape
    if not columns:
        return (u.ranks.new_zeros(0, dtype=torch.bool),) * 2
    x, y = u.linear - u.linear.mean(0), outputs - outputs.mean(0)
    residual, waves = y - x @ _ridge_slopes(x, y), u.waves(max(3, min(12, 1000 // columns)))
    waves = normalize(waves - waves.mean(0), dim=0)

    def follows(values: Tensor, count: int, deviations: float) -> Tensor:
        unit = normalize(values - values.mean(0), dim=0)
        scores = torch.einsum("ndk,np->dkp", waves[:, :, :count], unit).square().mean(2).sum(1)
        return rows * scores > count + deviations * math.sqrt(2 * count / values.shape[1])

    additive, slopes = follows(residual, waves.shape[2], 4), waves[:, :, 0]
    weighted = slopes * residual[:, :1]
    products = (weighted.T @ slopes).square() / (weighted.square().T @ slopes.square())
    in_product = (products > 6 + 2 * math.log(columns)).any(1)
    return additive, additive | in_product | follows(residual.abs(), 3, 3)


def propose_steps(x: Tensor, outputs: Tensor, noise: float) -> Iterator[tuple[Tensor, ...]]:
    """Sets of steps: a tree's, and one switch if that leaves about a smooth fit's ``noise``."""
    columns, thresholds, shares = find_steps(x, outputs)
    if not len(columns):
        return
    yield columns, thresholds, shares
    gains = shares.new_zeros(x.shape[1]).index_add_(0, columns, shares)
    few = subsample(x, SWITCH_ROWS), subsample(outputs[:, 0], SWITCH_ROWS)
    column, threshold, error = find_switch(*few, gains.topk(min(3, len(gains))).indices)
    if error < 1.1 * noise:
        yield column, threshold, torch.ones_like(threshold)


def find_steps(x: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The splits of a small regression tree: columns of ``x``, thresholds, and shares of the gain.

    A step leaves a smooth kernel with large errors on either side, however many rows there are.
    """
    if not x.shape[1]:
        return x.new_zeros(0, dtype=torch.long), x.new_zeros(0), x.new_zeros(0)
    from sklearn import config_context
    from sklearn.tree import DecisionTreeRegressor

    model = DecisionTreeRegressor(max_leaf_nodes=LEAVES, min_samples_leaf=3, random_state=0)
    with config_context(skip_parameter_validation=True):  # its checks take longer than the fit
        tree = model.fit(x.float().cpu().numpy(), outputs.cpu().numpy(), check_input=False).tree_
    errors, is_split = tree.impurity * tree.n_node_samples, tree.feature >= 0
    gains = errors - errors[tree.children_left] - errors[tree.children_right]
    kept = is_split & (gains > STEP_SIZE * errors[~is_split].sum() / len(x))
    shares = x.new_tensor(gains[kept])
    columns = torch.tensor(tree.feature[kept], dtype=torch.long, device=x.device)
    return columns, x.new_tensor(tree.threshold[kept]), shares / shares.sum()


def find_switch(x: Tensor, y: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where one formula for (n,) ``y`` gives way to another: a column, its threshold, the error.

    A tree compares means, so it misplaces such a step. Here every threshold on the ``columns`` is
    scored by the mean squared error of an additive quadratic in them, fitted on each side.
    """
    chosen = x[:, columns]
    features = torch.cat([torch.ones_like(x[:, :1]), chosen, chosen.square(), y[:, None]], 1)
    ordered, order = chosen.T.sort()
    # Running sums of [f, y] ⊗ [f, y], whose Cholesky factors end in the root of the squared error.
    below = (features[order, :, None] * features[order, None]).cumsum(1)
    sides = torch.stack([below, below[:, -1:] - below])
    errors = ridge_factor(sides, 0.1)[:, :, :-1, -1, -1].square().sum(0)
    errors = errors.nan_to_num(math.inf).masked_fill(ordered.diff() == 0, math.inf)
    best, row = divmod(int(errors.argmin()), len(x) - 1)
    return columns[best, None], ordered[best, row : row + 2].mean()[None], errors.min() / len(x)


def find_indices(x: Tensor, y: Tensor) -> Tensor:
    """A (d, k) matrix of up to four directions, scaled to give (n, d) ``x`` unit variance.

    A function of one sum of many columns is easy to fit along that sum, and hopeless for a kernel
    that must discover it. The candidates are the slope of (n,) ``y``, if two halves of the rows
    agree on it, and the peaks of its periodogram.
    """
    rows, columns = x.shape
    if columns < 3 or rows < 4 * columns:
        return x.new_zeros(columns, 0)
    x, y = x - x.mean(0), y - y.mean()
    variances, axes = torch.linalg.eigh(x.T @ x / rows)
    whitening = axes * (variances + 0.01).rsqrt()
    x = x @ whitening
    whole, first, second = (
        normalize(_ridge_slopes(x[part], y[part]), dim=0)
        for part in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )
    candidates = [whole] if (first @ second).square() > min(0.7, 6 / columns) else []
    if columns <= WAVE_COLUMNS:
        few, left = (subsample(values, WAVE_ROWS) for values in (x, y - x @ (x.T @ y) / rows))
        candidates += _waves(few, left, whitening)
    kept = x.new_zeros(columns, 0)
    for direction in candidates:
        if kept.shape[1] < MAX_INDICES and not ((direction @ kept).square() > 0.7).any():
            kept = torch.cat([kept, direction[:, None]], 1)
    return whitening @ kept


def _ridge_slopes(x: Tensor, y: Tensor) -> Tensor:
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    return torch.linalg.solve(x.T @ x + identity, x.T @ y)


def _waves(x: Tensor, y: Tensor, whitening: Tensor) -> list[Tensor]:
    """The directions of the clear peaks of |Σ y exp(i wᵀx)|, the highest first.

    An oscillation has no slope on average. For whitened data its peak has the
    shape of a unit Gaussian, so a step of ∇ log |·| climbs straight to the top.
    """
    columns = x.shape[1]
    starts = fixed_normals(columns, WAVE_STARTS, x)
    radii = torch.linspace(1, 4.5, WAVE_STARTS, dtype=x.dtype, device=x.device)
    frequencies = normalize(whitening.T @ starts, dim=0) * radii
    weighted = torch.cat([y[:, None], x * y[:, None]], 1).T
    for _ in range(5):
        peaks, phases = frequencies, (x @ frequencies).float()
        real, imaginary = weighted @ phases.cos().to(x), weighted @ phases.sin().to(x)
        power = real[0].square() + imaginary[0].square()
        step = (imaginary[0] * real[1:] - real[0] * imaginary[1:]) / power.clamp_min(1e-30)
        frequencies = frequencies + step / step.norm(dim=0).clamp_min(1)
    clear = (power > (10 + 1.5 * columns) * y.square().sum()) & (power > 0.6 * power.max())
    return list(normalize(peaks[:, clear], dim=0).T[power[clear].argsort(descending=True)][:16])
