"""Find structure that a smooth kernel would fit badly: sums of many columns, and steps.

A function of one sum of many columns is easy to fit along that sum, and hopeless for a kernel that
must discover it. A step leaves large errors on either side of it, however many rows there are.
"""

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, normalize

from circe_torch.sampling import fixed_normals, subsample

_WAVE_COLUMNS = 30
_WAVE_STARTS = 160
_MAX_STEPS = 12


def find_indices(x: Tensor, y: Tensor, oscillations: bool) -> Tensor:
    """A (d, k) matrix of up to four directions, scaled to give (n, d) ``x`` unit variance."""
    rows, columns = x.shape
    if columns < 3 or rows < 4 * columns:
        return x.new_zeros(columns, 0)
    x, y = x - x.mean(0), y - y.mean()
    variances, axes = torch.linalg.eigh(x.T @ x / rows)
    whitening = axes * (variances + 0.01).rsqrt()
    x = x @ whitening
    whole, first, second = (
        _slope_and_curvature(x[part], y[part])
        for part in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )
    halves_agree = (first * second).sum(0).square() > min(0.7, 6 / columns)
    candidates = list(whole.T[halves_agree])
    if oscillations and columns <= _WAVE_COLUMNS:
        candidates += _waves(subsample(x, 600), subsample(y - x @ (x.T @ y) / rows, 600), whitening)
    kept = x.new_zeros(columns, 0)
    for direction in candidates:
        if kept.shape[1] < 4 and not ((direction @ kept).square() > 0.7).any():
            kept = torch.cat([kept, direction[:, None]], 1)
    return whitening @ kept


def find_steps(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The columns of ``x``, and the thresholds in them, at which ``y`` jumps."""
    rows, window = len(x), max(6, round(len(x) ** 0.5 / 2))
    if rows < 8 * window or not x.shape[1]:
        return x.new_zeros(0, dtype=torch.long), x.new_zeros(0)
    ordered, order = x.T.contiguous().sort(stable=True)
    y = y[order]
    sums, places = y.cumsum(1), rows - 4 * window

    def jump(width: int) -> Tensor:
        before, at, after = (sums[:, 2 * window + k :][:, :places] for k in (-width, 0, width))
        return (after - 2 * at + before) / width

    # A slope cancels in this difference, and half of a step remains.
    noise = y.diff().std(1, keepdim=True).clamp_min(1e-12) / window**0.5
    scores = (jump(window) - jump(2 * window) / 2).abs() / (0.75 * noise)
    ordered = ordered[:, 2 * window :]
    scores *= ordered.diff()[:, :places] > 0
    scores *= scores == max_pool1d(scores, 2 * window + 1, 1, window)
    best, where = scores.flatten().topk(min(_MAX_STEPS, scores.numel()))
    columns, place = where[best > 4] // places, where[best > 4] % places
    return columns, (ordered[columns, place] + ordered[columns, place + 1]) / 2


def _slope_and_curvature(x: Tensor, y: Tensor) -> Tensor:
    """Unit vectors along the least-squares slope and the principal Hessian direction."""
    gram = x.T @ x + torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    slope = torch.linalg.solve(gram, x.T @ y)
    residual = y - x @ slope
    curvatures, axes = torch.linalg.eigh((x * (residual - residual.mean())[:, None]).T @ x)
    return normalize(torch.stack([slope, axes[:, curvatures.abs().argmax()]], 1), dim=0)


def _waves(x: Tensor, y: Tensor, whitening: Tensor) -> list[Tensor]:
    """The directions of the clear peaks of |Σ y exp(i wᵀx)|, the highest first.

    An oscillation has neither slope nor curvature on average. For whitened data its peak has the
    shape of a unit Gaussian, so a step of ∇ log |·| climbs straight to the top.
    """
    columns = x.shape[1]
    starts = fixed_normals(columns, _WAVE_STARTS, x)
    radii = torch.linspace(1, 4.5, _WAVE_STARTS, dtype=x.dtype, device=x.device)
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
