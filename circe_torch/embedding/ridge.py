"""Class means, and kernel ridge regression in low-rank form."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from circe_torch.inputs import Variable, class_codes
from circe_torch.inputs.kinds import class_positions, distinct_rows
from circe_torch.kernels import Delta, FeatureMap, Kernel
from circe_torch.kernels.feature_map import factorise
from circe_torch.sampling import chunks
from circe_torch.state import record

Outputs = Callable[[Tensor], Tensor]
"""Maps rows of the regressed variable to the outputs, which may be too wide to hold at once."""

CELL_ROWS = 8
"""With fewer rows in the average cell of crossed labels, a kernel shares strength between cells."""

_LEAST_FREEDOM = 1e-3  # a row that alone predicts itself has a residual of mere rounding


def has_classes(given: Variable) -> bool:
    """Whether class means are the right regression: all labels, in cells that are not sparse."""
    if not given.schema.all_labels:
        return given.is_constant
    return given.schema.width <= 1 or int(class_codes(given.values).max()) < len(given) // CELL_ROWS


def class_sums(x: Tensor, codes: Tensor, classes: int) -> Tensor:
    """The (classes, p) sums of (n, p) rows by their (n,) ``codes``."""
    return x.new_zeros(classes, x.shape[1]).index_add(0, codes, x)


def class_means(x: Tensor, codes: Tensor, classes: int) -> Tensor:
    """The (classes, p) means of (n, p) rows by their (n,) ``codes``; 0 for a class with no row."""
    return class_sums(x, codes, classes) / codes.bincount(minlength=classes).clamp_min(1)[:, None]


def ridge_factor(gram: Tensor, ridge: Tensor | float) -> Tensor:
    """The lower triangle L with LLᵀ = ``gram`` + λI. Overwrites ``gram``, and waits for no GPU."""
    gram.diagonal(0, -2, -1).add_(ridge)
    return torch.linalg.cholesky_ex(gram)[0]


def hat_root(features: Tensor, ridge: float) -> Tensor:
    """B = FL⁻ᵀ for LLᵀ = FᵀF + λI, so that BBᵀ is the hat matrix of ridge regression on F."""
    factor = ridge_factor(features.T @ features, ridge)
    return torch.linalg.solve_triangular(factor.T, features, upper=True, left=False)


def left_out(residual: Tensor, leverage: Tensor) -> Tensor:
    """rᵢ / (1 − Hᵢᵢ): what a linear smoother would have left of each row, had it not seen it."""
    return residual / (1 - leverage).clamp_min(_LEAST_FREEDOM)


@record
class ClassMeans:
    """The mean output of each class. A class that was never seen gets the overall mean."""

    pivots: Tensor  # (k, d) the classes
    means: Tensor  # (k + 1, p) a row for each class, then the overall mean

    kernel = Delta()
    ridge = 0.0
    leave_one_out_error = None

    @staticmethod
    def fit(given: Tensor, values: Tensor, outputs: Outputs) -> "ClassMeans":
        """Average the outputs within each distinct row of ``given``."""
        classes, codes = distinct_rows(given)
        sums = given.new_zeros(len(classes), outputs(values[:1]).shape[1])
        for rows in chunks(len(given), sums.shape[1]):
            sums.index_add_(0, codes[rows], outputs(values[rows]))
        overall = sums.sum(0, keepdim=True) / len(given)
        return ClassMeans(classes, torch.cat([sums / codes.bincount()[:, None], overall]))

    def __call__(self, given: Tensor) -> Tensor:
        return self.means[class_positions(given, self.pivots)]


@record
class KernelRidge:
    """The prediction ``offset`` + k(c, ``pivots``) ``weights``."""

    kernel: Kernel
    ridge: float
    pivots: Tensor  # (r, d)
    weights: Tensor  # (r, p)
    offset: Tensor  # (p,)
    leave_one_out_error: float | None = None

    @staticmethod
    def fit(
        basis: FeatureMap,
        ridge: float,
        given: Tensor,
        values: Tensor,
        outputs: Outputs,
        offset: Tensor,
        error: float | None = None,
    ) -> "KernelRidge":
        """Solve (FᵀF + λI)β = Fᵀ(G − offset) in one pass, for features F and outputs G."""
        gram = ridge * torch.eye(basis.rank, dtype=given.dtype, device=given.device)
        moments = given.new_zeros(basis.rank, len(offset))
        for rows in chunks(len(given), 4 * max(moments.shape)):
            features = basis(given[rows])
            gram.addmm_(features.T, features)
            moments.addmm_(features.T, outputs(values[rows]) - offset)
        weights = basis.pivot_weights(torch.linalg.solve(gram, moments))
        return KernelRidge(basis.kernel, ridge, basis.pivots, weights.contiguous(), offset, error)

    def __call__(self, given: Tensor) -> Tensor:
        return torch.addmm(self.offset, self.kernel.gram(given, self.pivots), self.weights)


def leave_one_out(
    kernel: Kernel,
    ridges: Sequence[float],
    given: Tensor,
    outputs: Tensor,
    max_rank: int,
    tolerance: float | None,
) -> tuple[float, float, FeatureMap]:
    """The least leave-one-out error among the ridges, its ridge, and the kernel's features.

    The error is the mean squared norm of the `leave_one_out_residuals`.
    """
    basis, features = factorise(kernel, given, max_rank, tolerance)
    features = basis(given) if features is None else features
    spectrum, axes = torch.linalg.eigh(features.T @ features)
    gains = 1 / (spectrum.clamp_min(0)[:, None] + given.new_tensor(ridges))
    parts = leave_one_out_residuals(features @ axes, gains, outputs)
    errors = torch.stack([part.square_().sum((0, 2)) for part in parts]).sum(0) / len(given)
    return errors.min().item(), ridges[int(errors.argmin())], basis


def leave_one_out_residuals(
    features: Tensor, gains: Tensor, outputs: Tensor, least_leverage: float = 0.0
) -> Iterator[Tensor]:
    """(gᵢ − ĝᵢ) / (1 − Hᵢᵢ) with H = F(FᵀF + λI)⁻¹Fᵀ, for R ridges λ at once.

    Args:
        features: (n, r) F, with orthogonal columns of squared norms s.
        gains: (r, R) 1 / (s + λ).
        outputs: (n, p) g.
        least_leverage: 1 / n if both were centred, which fits an intercept.

    Yields:
        A (rows, R, p) tensor for each chunk of the rows.
    """
    slopes = (gains[:, :, None] * (outputs.T @ features).T[:, None]).flatten(1)
    floor = torch.finfo(gains.dtype).eps ** 0.6  # of 1 − Hᵢᵢ, which is rounding below that
    for rows in chunks(len(features), max(slopes.shape)):
        free = (1 - least_leverage - features[rows].square() @ gains).clamp_min_(floor)
        fits = (features[rows] @ slopes).view(*free.shape, -1)
        yield fits.sub_(outputs[rows, None]).div_(-free[..., None])
