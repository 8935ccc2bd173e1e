"""Probes: functions t(b, c) of the nuisance and of ``given`` whose mean is zero for every c.

Features a are independent of b given c only if E[φ(a) t(b, c)ᵀ] = 0 for every φ, and CIRCE is the
squared norm of that matrix when t is the product of the two kernels' features. `AutoWeight` needs
the matrix itself, so it keeps the leading part of t:

    t = [s, e, s ⊗ g(c), e ⊗ g(c)]

- e = ψ(b) − μ(c), the residuals of the nuisance's kernel features, and of its several columns;
- s, the residuals of E[g(c) | b], which is all that a shortcut can earn from the nuisance;
- g(c), orthonormal functions of ``given``, so that the dependence may not cancel along it.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.embedding.ridge import ridge_factor
from circe_torch.inputs import Encoder, Variable
from circe_torch.inputs.kinds import distinct_rows, same_rows
from circe_torch.kernels.spectrum import SOFTNESS, principal_axes, whitening
from circe_torch.losses.conditioning import Classes, Conditioning
from circe_torch.losses.lookup import Function
from circe_torch.sampling import fixed_normals
from circe_torch.state import record

# The total variance of each group of probes is capped, since each probe adds noise to the push.
_SHORTCUT_VARIANCE, _RESIDUAL_VARIANCE, _PRODUCT_VARIANCE = 2.0, 5.0, 2.0
_SHORTCUT_SCALE, _PRODUCT_SCALE = 0.6, 3.0  # before those caps; the second is for e ⊗ g(c)
_SHORTCUTS, _RESIDUALS, _PRODUCTS = 32, 512, 48  # the most probes of each group
_COLUMNS = 256  # of a nuisance with more, the principal components serve
_CURVED_COLUMNS, _BUMPS = 4, 9  # so few numbers may predict `given` along any curve
_JOINT_COMPONENTS, _JOINT_SCALE = 32, 0.5  # of the kernel on several columns, beside the columns
_CONTRASTS = 12  # of a numeric `given`; with few, a model uses the nuisance in a sawtooth along it
_ROUGHNESS = 0.7  # the k-th counts k^−0.7, as in a rough kernel
_CURVES = 2  # of a numeric `given`, to predict and to regress on beside its numbers
_DETERMINED = 0.01  # a prediction's residual so small beside it is the regression's own error
_TABLE_CELLS = 32


class ProbeRows(NamedTuple):
    """One batch, with a column for each of its n rows. Both matrices are zero where it is unknown.

    Attributes:
        probes: (P, n).
        basis: (q, n) orthogonal functions of ``given``, to regress features on.
        basis_mass: (q,) the sum of each one's square.
        known: (n,) 1 for a row with a known nuisance and a class that `fit` saw, and else 0.
    """

    probes: Tensor
    basis: Tensor
    basis_mass: Tensor
    known: Tensor


@record
class Directions:
    """Linear maps of the nuisance's columns and of bumps along them: (n, d) to (n, r)."""

    columns: Encoder
    bumps: Tensor  # their centres; none for labels, or many numbers
    weights: Tensor | None = None

    def __call__(self, nuisance: Tensor) -> Tensor:
        features = self.columns(nuisance)
        if len(self.bumps):
            distances = features[:, : len(self.columns.centre), None] - self.bumps
            features = torch.cat([features, distances.square_().mul_(-2).exp_().flatten(1)], 1)
        return features if self.weights is None else features @ self.weights


@record
class Probes:
    """The linear maps from a batch's residuals and `Conditioning.basis` to its probes.

    Attributes:
        mix: (r, P₀) from the residuals to [s, e].
        regressors: From the raw basis to the orthogonal one; None if it is orthogonal already.
        contrasts: From the raw basis to g(c).
        paired: The (r, k) columns of ``mix`` that are multiplied by g(c).
        variances: (P,) of the probes.
        whitener: (P, P′) makes the probes uncorrelated, with variances up to 1.
        rank: The sum of those variances.
        squared_correlation: The largest canonical one between the nuisance and ``given``.
        cells: For a few labels, each possible row [b, c].
        table: And a column for each: its probes, its basis and a 1.
    """

    mix: Tensor
    regressors: Tensor | None
    contrasts: Tensor
    paired: Tensor
    variances: Tensor
    whitener: Tensor
    rank: float
    squared_correlation: float
    cells: Tensor | None = None
    table: Tensor | None = None

    @property
    def terms(self) -> int:
        """The number q of functions in the orthogonal basis."""
        return len(self.contrasts) if self.regressors is None else self.regressors.shape[1]

    @property
    def reward(self) -> float:
        """ρ / √(1 − ρ²): a push of so many task gradients cancels all that a shortcut can earn."""
        return (self.squared_correlation / (1 - self.squared_correlation)) ** 0.5

    @property
    def has_classes(self) -> bool:
        """Whether ``given`` falls into two or more classes."""
        return self.regressors is None and self.terms > 1

    def __call__(self, residuals: Tensor, basis: Tensor, known: Tensor) -> ProbeRows:
        """The probes for (n, r) residuals, an (n, q) raw basis and an (n,) mask."""
        residuals = torch.where(known[:, None], residuals, 0).T
        basis = torch.where(known[:, None], basis, 0).T
        known = basis.any(0).to(basis.dtype)
        products = (self.paired.T.to(known) @ residuals)[:, None] * (
            self.contrasts.T.to(known) @ basis
        )
        probes = torch.cat([self.mix.T.to(known) @ residuals * known, products.flatten(0, 1)])
        orthogonal = basis if self.regressors is None else self.regressors.T.to(known) @ basis
        return ProbeRows(probes, orthogonal, orthogonal.square().sum(1), known)

    def look_up(self, nuisance: Tensor, given: Tensor, dtype: torch.dtype) -> ProbeRows:
        """The same from the table, in two products."""
        assert self.cells is not None
        assert self.table is not None
        rows = torch.cat([nuisance, given], 1)
        columns = self.table.to(dtype) @ same_rows(self.cells, rows).to(dtype)
        basis = columns[len(self.variances) : -1]  # indicators, which are their own squares
        return ProbeRows(columns[: len(self.variances)], basis, basis.sum(1), columns[-1])


def fit_directions(
    nuisance: Variable, basis: Tensor, conditioning: Conditioning, curved: bool
) -> tuple[Directions, Tensor] | None:
    """The functions of the nuisance that predict ``given``, then its columns if there are several.

    Args:
        basis: The raw basis of these rows' ``given``.
        curved: Whether the predictions may be nonlinear in the numbers.

    Returns:
        The directions, and for each of the first its squared canonical correlation with ``given``
        beyond chance. None if there are no directions.
    """
    width = nuisance.schema.width
    columns = Encoder.fit(nuisance, max_indicators=max(_COLUMNS // width, 8))
    if not columns.width:
        return None
    count = _BUMPS if curved and 0 < len(columns.centre) <= _CURVED_COLUMNS else 0
    directions = Directions(columns, torch.linspace(-2, 2, count).to(basis))
    features = directions(nuisance.values)
    features = features - features.mean(0)
    axes = torch.eye(features.shape[1]).to(features) if features.shape[1] <= 2 * _COLUMNS else None
    axes = principal_axes(features, _COLUMNS)[1] if axes is None else axes
    features = features @ axes

    targets = basis @ _orthonormal(basis, conditioning)[:, 1:]
    if not isinstance(conditioning, Classes):
        targets = targets[:, : conditioning.linear + _CURVES]
    weights, strengths = axes[:, :0], axes.new_empty(0)
    if targets.shape[1]:
        factor = ridge_factor(features.T @ features, 1.0)
        coefficients = torch.cholesky_solve(features.T @ targets, factor)
        strengths, turns = principal_axes(features @ coefficients, _SHORTCUTS)
        # The largest squared canonical correlation of unrelated variables (Marchenko and Pastur).
        chance = (features.shape[1] ** 0.5 + targets.shape[1] ** 0.5) ** 2 / len(features)
        real = strengths > chance
        weights, strengths = axes @ coefficients @ turns[:, real], strengths[real] - chance
    if width > 1:
        weights = torch.cat([weights, axes[:, : columns.width]], 1)
    return (replace(directions, weights=weights), strengths) if weights.shape[1] else None


def fit_probes(
    components: Tensor,
    directions: Tensor,
    strengths: Tensor,
    basis: Tensor,
    conditioning: Conditioning,
    with_products: bool,
) -> Probes:
    """Weigh the probes, on a sample of n rows. A batch's residuals are [components, directions].

    Args:
        components: (n, k) residuals of the nuisance's kernel features.
        directions: (n, r) residuals of the `Directions`.
        strengths: As `fit_directions` gives them.
        basis: (n, q) raw basis of ``given``.
    """
    residuals = torch.cat([components, directions], 1)
    start, stop = components.shape[1], components.shape[1] + len(strengths)

    def placed(block: Tensor, first: int) -> Tensor:
        whole = block.new_zeros(residuals.shape[1], block.shape[1])  # torch 2.6 cannot pad nothing
        whole[first : first + len(block)] = block
        return whole

    def capped(mix: Tensor, variance: float, factors: Tensor | None = None) -> Tensor:
        squares = (residuals @ mix).square().sum(1)
        total = squares.mean() if factors is None else squares @ factors / len(squares)
        return mix * (variance / total).clamp_max(1).sqrt()

    spreads = residuals[:, start:stop].square().mean(0).sqrt()
    scales = torch.where(spreads > _DETERMINED * strengths.sqrt(), strengths.sqrt() / spreads, 0)
    shortcuts = capped(placed(_SHORTCUT_SCALE * scales.diag(), start), _SHORTCUT_VARIANCE)
    if residuals.shape[1] > stop:
        own = _top_one(residuals[:, stop:], whitening(residuals[:, stop:], SOFTNESS, _COLUMNS))
        joint = _strongest(components, _JOINT_COMPONENTS) * _JOINT_SCALE
        others = torch.cat([placed(own, stop), placed(joint, 0)], 1)
    else:
        others = placed(_strongest(components, _RESIDUALS), 0)
    others = capped(others, _RESIDUAL_VARIANCE)

    orthonormal = _orthonormal(basis, conditioning)
    regressors, contrasts = None, orthonormal[:, 1:]
    if not isinstance(conditioning, Classes):
        regressors, contrasts = (
            orthonormal[:, : 1 + conditioning.linear + _CURVES],
            contrasts[:, :_CONTRASTS],
        )
        contrasts = contrasts / torch.arange(1, contrasts.shape[1] + 1).to(contrasts) ** _ROUGHNESS
    if not with_products or contrasts.shape[1] >= _PRODUCTS:
        contrasts = contrasts[:, :0]
    count, factors = _PRODUCTS // max(contrasts.shape[1], 1), (basis @ contrasts).square().sum(1)
    groups = _SHORTCUT_SCALE * shortcuts, _PRODUCT_SCALE * others
    paired = [capped(mix[:, :count], _PRODUCT_VARIANCE, factors) for mix in groups]

    strongest = min(float(strengths[:1].sum()), 1 - _DETERMINED**2)
    empty = residuals.new_empty(0)
    mix = torch.cat([shortcuts, others], 1)
    probes = Probes(mix, regressors, contrasts, torch.cat(paired, 1), empty, empty, 0.0, strongest)
    sample = probes(residuals, basis, basis.any(1)).probes.T
    whitener = _top_one(sample, whitening(sample, SOFTNESS, sample.shape[1]))
    rank = float((sample @ whitener).square().mean(0).sum())
    return replace(probes, variances=sample.square().mean(0), whitener=whitener, rank=rank)


def with_table(
    probes: Probes, nuisance: Variable, conditioning: Conditioning, rows_of: Function
) -> Probes:
    """Add the table if both variables are a few labels.

    Args:
        rows_of: Maps (n, d) rows [b, c] to their `ProbeRows`, stacked as in the table.
    """
    if not isinstance(conditioning, Classes) or not nuisance.schema.all_labels:
        return probes
    if nuisance.schema.either or nuisance.schema.width > _TABLE_CELLS:
        return probes
    labels = [distinct_rows(column[:, None])[0] for column in nuisance.values.T]
    cells = nuisance.values.new_empty(1, 0)
    for part in (*labels, conditioning.pivots):
        if len(cells) * len(part) > _TABLE_CELLS:
            return probes
        cells = torch.cat([cells.repeat_interleave(len(part), 0), part.repeat(len(cells), 1)], 1)
    return replace(probes, cells=cells, table=rows_of(cells))


def _orthonormal(basis: Tensor, conditioning: Conditioning) -> Tensor:
    """A map from the raw basis to the constant, and then to orthonormal functions in order."""
    if isinstance(conditioning, Classes):
        # A class that the sample missed counts as one row.
        roots = (basis.sum(0).clamp_min(1) / len(basis)).sqrt()
        stacked = torch.cat([roots[:, None], torch.eye(len(roots)).to(roots)], 1)
        return torch.linalg.qr(stacked).Q / roots[:, None]
    factor = ridge_factor(basis.T @ basis / len(basis), 1e-6)
    return torch.linalg.solve_triangular(factor.T, torch.eye(len(factor)).to(factor), upper=True)


def _strongest(components: Tensor, count: int) -> Tensor:
    """A map to the components by falling variance, or to ``count`` random mixtures of too many."""
    width = components.shape[1]
    if width > _RESIDUALS:  # indicators, of which none matters more than another
        return _top_one(components, fixed_normals(width, count, components))
    order = components.square().mean(0).argsort(descending=True, stable=True)[:count]
    return _top_one(components, torch.eye(width).to(components)[:, order])


def _top_one(sample: Tensor, axes: Tensor) -> Tensor:
    """``axes``, scaled so that the largest variance along one of them is 1."""
    if not axes.numel():
        return axes
    top = (sample @ axes).square().mean(0).max()
    return axes * torch.where(top > 0, top.rsqrt(), 0)
