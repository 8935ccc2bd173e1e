"""The features of a variable that the default tests regress: its columns, and curves of them."""

from collections.abc import Collection

import torch
from torch import Tensor

from circe_torch.embedding.ridge import ridge_factor
from circe_torch.inputs import Encoder, Kind, Variable
from circe_torch.inputs.scales import QUANTILE_ROWS
from circe_torch.kernels.distances import median_positive
from circe_torch.kernels.grams import gaussian_gram
from circe_torch.kernels.spectrum import principal_axes
from circe_torch.sampling import chunks, subsample

SWAMPED = 0.1
"""If the middle 60% of a column span less than this in standard deviations, the rest are codes."""

SOFTNESS = 0.3
"""Whitening adds this share of the mean variance to each, so as not to blow up faint axes."""

AXES_ROWS, WIDE_AXES = 10_000, 48
"""Rows enough to find the leading axes, and how many of them a wide variable has shrunk."""

CURVED_COLUMNS, MAX_CURVES, FAINT_CURVE = 32, 12, 0.02
"""Curves of so many leading columns are kept, down to this share of the strongest's variance."""


def encode(
    variable: Variable, either: Kind, columns: Collection[int] | None = None, max_width: int = 256
) -> Tensor:
    """Scaled numbers and indicators of labels, with columns of either kind read as ``either``."""
    variable, width = variable.read_either_as(either), min(max_width, 32 + 2**24 // len(variable))
    encoder = Encoder.fit(variable, columns=columns, max_indicators=width, drop_binary=True)
    numbers = encoder.numbers(variable.values)
    # A code such as −9999 in up to a fifth of the rows must not set the scale of the others.
    ordered = subsample(numbers, QUANTILE_ROWS).sort(0).values
    bulk = ordered[-1 - len(ordered) // 5] - ordered[len(ordered) // 5]
    swamped = (bulk > 0) & (bulk < SWAMPED)
    numbers[:, swamped] = (numbers[:, swamped] / bulk[swamped]).asinh().asinh()
    return torch.cat([numbers, 2 * encoder.indicators(variable.values)], 1)


def whitened(x: Tensor, residual: Tensor) -> Tensor:
    """x (Σ + SOFTNESS · I)^(−1/2), for (n, p) x and the correlation matrix Σ of its residual."""
    sample, width = subsample(residual, AXES_ROWS), residual.shape[1]
    variances, axes = principal_axes(sample, width if width <= 2 * WIDE_AXES else WIDE_AXES)
    if width <= 2 * WIDE_AXES:
        return x @ (axes * (variances + SOFTNESS * variances.mean()).rsqrt())
    # Only the leading axes need shrinking. The rest of each row follows them as it is.
    scores, rest = x @ axes, SOFTNESS + (1 - variances.sum() / width).clamp_min(0)
    remainder = torch.addmm(x, scores, axes.T, alpha=-1).div_(rest.sqrt())
    return torch.cat([scores * (variances + SOFTNESS).rsqrt(), remainder], 1)


def curves(values: Tensor, scale: float = 1.0) -> Tensor:
    """φ: the leading Gaussian-kernel components of (n, p) ``values``, less their linear part.

    The lengthscale is ``scale`` times about the median distance between rows. The kernel's features
    are Nyström's, L⁻¹k(landmarks, x), where LLᵀ is the landmarks' Gram matrix.
    """
    x = values[:, : min(CURVED_COLUMNS, len(values) // 10 + 1)]
    sample = subsample(x, AXES_ROWS)
    lengthscale = scale * 2**0.5 * median_positive((sample - sample.median(0).values).norm(dim=1))
    landmarks = subsample(x, 32 + 2 * x.shape[1]) / lengthscale

    def basis(rows: Tensor) -> Tensor:
        bumps = gaussian_gram(rows / lengthscale, landmarks)
        return torch.cat([bumps, rows, torch.ones_like(rows[:, :1])], 1)

    bumps, lines = (sampled := basis(sample)).tensor_split([len(landmarks)], 1)
    slopes = torch.linalg.pinv(lines.T @ lines, hermitian=True) @ (lines.T @ bumps)
    less_lines = torch.cat([torch.eye(len(landmarks)).to(x), -slopes.T], 1)
    root = ridge_factor(gaussian_gram(landmarks), 1e-4)
    coefficients = torch.linalg.solve_triangular(root, less_lines, upper=False).T
    variances, axes = principal_axes(sampled @ coefficients, MAX_CURVES)
    kept = (variances > FAINT_CURVE * variances[:1]) & (variances > 1e-6)
    return torch.cat(
        [basis(x[rows]) @ (coefficients @ axes[:, kept]) for rows in chunks(len(x), 64)]
    )
