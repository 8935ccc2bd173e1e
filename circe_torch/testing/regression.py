"""The default regression of a test, fitted on each part of its sample."""

import torch
from torch import Tensor

from circe_torch.embedding.neighbours import nearest_neighbours
from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.ridge import has_classes
from circe_torch.embedding.smoother import ClassSmoother, KernelSmoother, Smoother, tune_for_test
from circe_torch.kernels.feature_map import distinct_rows
from circe_torch.precision import fastest_float
from circe_torch.sampling import fixed_normals
from circe_torch.testing.cache import cached
from circe_torch.testing.sides import NOTHING, Sample, Unresolved, View, probe

NEIGHBOURS = 3


class Regression:
    """A smoother for each part of a sample, with one tuned kernel for all of them."""

    def __init__(self, sample: Sample, outputs: Tensor, quick: bool = False) -> None:
        self.sample, self.kernel = sample, _tuned_kernel(sample, outputs, quick)
        self.rows = [torch.cat([part, sample.held_out]) for part in sample.parts]
        self.smoothers: list[Smoother] = [
            ClassSmoother(sample.given.values[rows], len(part))
            if self.kernel is None
            else KernelSmoother(self.kernel, sample.given.values[rows], len(part), quick)
            for part, rows in zip(sample.parts, self.rows, strict=True)
        ]
        self.variance = self._merge([s.variance[:, None] for s in self.smoothers])[:, 0]
        self.support = self._merge([s.support[:, None] for s in self.smoothers])
        self.leverage = torch.zeros_like(self.variance)
        for part, smoother in zip(sample.parts, self.smoothers, strict=True):
            self.leverage[part] = smoother.leverage

    def residual(self, outputs: Tensor) -> Tensor:
        """Each row's residual in its own part; for held-out rows, the mean over the parts."""
        return self._merge(self._residuals(outputs))

    def view(
        self, name: str, outputs: Tensor, prior: float = 1.0, scale: Tensor | None = None
    ) -> View:
        """The residuals of the test's own rows, with what is known of their noise."""
        residuals, held_out = self._residuals(outputs), self.sample.held_out
        unresolved = self._unresolved(residuals)
        if scale is not None:
            residuals = [
                part * scale[rows] for part, rows in zip(residuals, self.rows, strict=True)
            ]
        features, own = self._merge(residuals), slice(self.sample.rows)
        energy = features.square().sum(1, keepdim=True)
        known = {"prior": prior, "energy": (energy - self.residual(energy))[own, 0]}
        known["unresolved"] = unresolved
        difference = None
        if len(held_out) and len(residuals) == 2:
            first, second = (residual[-len(held_out) :] for residual in residuals)
            difference = torch.zeros_like(features[own])
            difference[held_out] = (first - second) / 2
        if not len(held_out) and self.kernel is None:
            known["class_overlap"] = (self.leverage / self.variance)[own].clamp_max(1)
        elif not len(held_out):
            known["correlation"] = self._correlation()
        return View.of(name, features[own], difference, **known)

    def quality(self, outputs: Tensor) -> float:
        """The leave-one-out R², over the rows that have others to be predicted from."""
        predictable = self.leverage < 0.99
        errors = self.residual(outputs)[predictable] / (1 - self.leverage[predictable, None])
        return 1 - (errors.square().sum(1).mean() / outputs.var(0).sum()).nan_to_num(1).item()

    def describe(self) -> dict[str, object]:
        return {
            "regression": "class means" if self.kernel is None else repr(self.kernel),
            "regression_rows": [len(part) for part in self.sample.parts],
            "degrees_of_freedom": round(self.leverage.sum().item() / len(self.smoothers), 1),
        }

    def _residuals(self, outputs: Tensor) -> list[Tensor]:
        pairs = zip(self.smoothers, self.rows, strict=True)
        return [smoother.residual(outputs[rows]) for smoother, rows in pairs]

    def _merge(self, pieces: list[Tensor]) -> Tensor:
        merged = pieces[0].new_zeros(len(self.sample.values), pieces[0].shape[1])
        for piece, rows in zip(pieces, self.rows, strict=True):
            merged.index_add_(0, rows, piece)
        merged[self.sample.held_out] /= len(pieces)
        return merged

    def _unresolved(self, residuals: list[Tensor]) -> Unresolved:
        if self.kernel is None:
            return NOTHING
        shared = variance = missed = 0.0
        for part, smoother, residual in zip(
            self.sample.parts, self.smoothers, residuals, strict=True
        ):
            assert isinstance(smoother, KernelSmoother)
            rows = self.sample.held_out if len(self.sample.held_out) else part
            tested = slice(len(residual) - len(rows), None)
            groups = None if self.sample.groups is None else self.sample.groups[rows]
            points = self.kernel.locate(self.sample.given.values[rows])
            i, j = nearest_neighbours(points, NEIGHBOURS, groups)
            noise = fixed_normals(len(residual), 8, residual)
            fitted = smoother.residual(noise)[tested]
            # Fitting alone relates neighbours' residuals, by as much as it does for noise.
            chance = _likeness(noise[tested], i, j).mean() * fitted.square().mean().clamp_max(1)
            expected = _likeness(fitted, i, j).mean() - chance
            products = _likeness(residual[tested, :8], i, j)
            shared += (products.mean() - expected).nan_to_num(0).item()
            pairs = len(products)
            if groups is not None:
                products = groups[i].bincount(products)
            # Most rows are a neighbour's neighbour, so most products occur twice.
            variance += (1.7 * products.square().sum() / pairs**2).nan_to_num(0).item()
            missed += smoother.missed
        return Unresolved(*(total / len(residuals) for total in (shared, variance**0.5, missed)))

    def _correlation(self) -> Tensor:
        rows = probe(self.sample.rows).to(self.variance.device)
        correlation = self.variance.new_zeros(
            len(rows), len(rows), dtype=fastest_float(rows.device)
        )
        for part, smoother in zip(self.sample.parts, self.smoothers, strict=True):
            assert isinstance(smoother, KernelSmoother)
            inside = torch.isin(rows, part).nonzero()
            places = torch.searchsorted(part, rows[inside[:, 0]])
            correlation[inside, inside.T] = smoother.correlation(places).to(correlation)
        return correlation


def _likeness(values: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """The inner products of rows i and j, over the rows' mean squared norm."""
    return (values[i] * values[j]).sum(1) / values.square().sum(1).mean()


def _tuned_kernel(sample: Sample, outputs: Tensor, quick: bool) -> RegressionKernel | None:
    if has_classes(sample.given):
        return None
    rows = torch.cat(sample.parts).sort().values
    if sample.groups is not None:
        # Rows that repeat within a group would pass for a variable without noise.
        keyed = torch.cat([sample.groups[rows, None], sample.given.values[rows]], 1)
        codes = distinct_rows(keyed)[1]
        rows = rows.new_zeros(int(codes.max()) + 1).scatter_reduce(0, codes, rows, "amax")
    if sample.given[rows].is_constant:
        return None
    return cached(tune_for_test, sample.given[rows], outputs[rows], quick)
