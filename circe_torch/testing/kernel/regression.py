"""Subtract from some features what ``given`` predicts of them, on each part of a sample."""

from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.ridge import Outputs, left_out
from circe_torch.embedding.search import screen
from circe_torch.embedding.smoother import make_smoother, tune_smoother
from circe_torch.testing.cache import cached
from circe_torch.testing.kernel.factors import Residuals
from circe_torch.testing.kernel.missed import missed_share
from circe_torch.testing.kernel.split import Sample, one_of_each

FOLDS = 5
"""A user's regression predicts each fifth of its own rows from the other four."""


class Regression:
    """The default: a smoother for each part, with one kernel that is tuned to (n, p) ``outputs``.

    Attributes:
        kernel: None for class means.
        variance: (n, 1) each residual's variance when the noise has variance 1.
        leverage: (n, 1) each row's weight in its own prediction.
        missed: The largest share of the residuals' variance that may be signal.
    """

    def __init__(self, sample: Sample, outputs: Tensor, faint: bool = False) -> None:
        self.sample, self.kernel = sample, _tuned_kernel(sample, outputs, faint)
        self.rows = [torch.cat([part, sample.held_out]) for part in sample.parts]
        self.smoothers = [
            make_smoother(self.kernel, sample.given.values[rows], len(part))
            for part, rows in zip(sample.parts, self.rows, strict=True)
        ]
        self.variance = self._merge([smoother.variance[:, None] for smoother in self.smoothers])
        self.leverage = torch.zeros_like(self.variance)
        for part, smoother in zip(sample.parts, self.smoothers, strict=True):
            self.leverage[part, 0] = smoother.leverage
        self.missed = 0.0
        for smoother, rows in zip(self.smoothers, self.rows, strict=True):
            if self.kernel is not None:
                data = sample.given.values[rows], outputs[rows], sample.groups_of(rows)
                self.missed += missed_share(self.kernel, smoother, *data) / len(self.rows)

    def refitted(self, outputs: Tensor) -> "Regression":
        """The regression for other outputs; this one, if they show no curve along ``given``."""
        if self.kernel is None:
            return self
        rows = torch.cat(self.sample.parts)
        x, y = self.kernel.design.search_rows(self.sample.given.values[rows], outputs[rows])
        return Regression(self.sample, outputs, True) if screen(x, y)[1].any() else self

    def standardised(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Residuals that are alike in all rows, held out or not, and the rows' leverages.

        A second regression can only learn from the fitting rows what holds for the tested ones too.
        """
        if not len(self.sample.held_out):
            return self.residual(outputs) * self.variance.rsqrt(), self.leverage
        pooled = make_smoother(self.kernel, self.sample.given.values, len(outputs))
        return pooled.residual(outputs) * pooled.variance[:, None].rsqrt(), pooled.leverage[:, None]

    def residual(self, outputs: Tensor) -> Tensor:
        """Each row's residual in its own part; for held-out rows, the mean over the parts."""
        return self._merge(self._by_part(outputs))

    def factor(self, name: str, outputs: Tensor, scale: Tensor | float = 1.0) -> Residuals:
        """The residuals of the test's own rows, each row multiplied by its ``scale``."""
        pieces, held_out, own = (
            self._by_part(outputs),
            self.sample.held_out,
            slice(self.sample.rows),
        )
        features = self._merge(pieces).mul_(scale)
        missed, overlap, spread = self._diagnose(features)
        signs = torch.ones_like(features[0])
        if len(held_out) and len(pieces) == 2:
            difference = torch.zeros_like(features)
            difference[held_out] = (pieces[0][-len(held_out) :] - pieces[1][-len(held_out) :]) / 2
            features = torch.stack([features, difference * scale], 2).flatten(1)
            signs = torch.stack([signs, -signs], 1).flatten()
        return Residuals(
            name, features[own], signs, missed=missed, overlap=overlap[own], spread=spread[own]
        )

    def quality(self, outputs: Tensor) -> float:
        """The leave-one-out R², over the rows that have others to be predicted from."""
        errors = left_out(self.residual(outputs), self.leverage)[self.leverage[:, 0] < 0.99]
        return 1 - (errors.square().sum(1).mean() / outputs.var(0).sum()).nan_to_num(1).item()

    def describe(self) -> dict[str, object]:
        return {
            "regression": "class means" if self.kernel is None else repr(self.kernel),
            "regression_rows": [len(part) for part in self.sample.parts],
            "degrees_of_freedom": round(self.leverage.sum().item() / len(self.rows), 1),
        }

    def _by_part(self, outputs: Tensor) -> list[Tensor]:
        """For each part, the residuals of its rows and then of the held-out rows."""
        return [s.residual(outputs[i]) for s, i in zip(self.smoothers, self.rows, strict=True)]

    def _merge(self, pieces: list[Tensor]) -> Tensor:
        merged = pieces[0].new_zeros(len(self.sample.given), pieces[0].shape[1])
        for piece, rows in zip(pieces, self.rows, strict=True):
            merged.index_add_(0, rows, piece)
        merged[self.sample.held_out] /= len(pieces)
        return merged

    def _diagnose(self, residual: Tensor) -> tuple[float, Tensor, Tensor]:
        """The `Residuals` attributes ``missed``, ``overlap`` and ``spread``."""
        overlap = self._merge([smoother.overlap()[:, None] for smoother in self.smoothers])
        if len(self.sample.held_out):  # the bound is for fitting rows, which are predicted better
            missed, spread = _regress_again(self.sample, residual)
            return max(missed, self.missed), overlap[:, 0], spread
        size = residual.norm(dim=1, keepdim=True).square()
        return self.missed, overlap[:, 0], (size - self.residual(size))[:, 0]


class UserRegression(Regression):
    """The regression or sampler of each part's embedding, which never sees the row it predicts.

    A sampler predicts the ``feature_map`` of its draws. The parts' own rows take a regression for
    each of a few folds, so their residuals are zero unless ``own_rows`` asks for them.
    """

    def __init__(
        self,
        sample: Sample,
        embeddings: list[ConditionalMeanEmbedding],
        own_rows: bool,
        feature_map: Outputs | None = None,
    ) -> None:
        self.sample, self.embeddings, self.kernel = sample, embeddings, None
        self.own_rows, self.feature_map = own_rows, feature_map
        self.rows = [torch.cat([part, sample.held_out]) for part in sample.parts]
        self.variance = sample.given.values.new_ones(len(sample.given), 1)
        self.leverage = 1 - self.variance  # 1 marks the rows that have no residual
        self.leverage[sample.rows :] = 1
        if not own_rows:
            self.leverage[torch.cat(sample.parts)] = 1
        self._latest: tuple[Tensor, list[Tensor]] | None = None

    def standardised(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.residual(outputs), self.leverage

    def describe(self) -> dict[str, object]:
        return {"regression": "as passed", "regression_rows": [len(p) for p in self.sample.parts]}

    def _by_part(self, outputs: Tensor) -> list[Tensor]:
        if self._latest is None or self._latest[0] is not outputs:
            parts = zip(self.embeddings, self.sample.parts, self.rows, strict=True)
            self._latest = outputs, [self._cross_fit(e, p, outputs)[i] for e, p, i in parts]
        return self._latest[1]

    def _cross_fit(self, embedding: ConditionalMeanEmbedding, part: Tensor, y: Tensor) -> Tensor:
        sample, residual = self.sample, torch.zeros_like(y)
        units = part if sample.groups is None else sample.groups[part]
        folds = units.unique(return_inverse=True)[1] % FOLDS
        jobs = [(part, sample.held_out)]
        if self.own_rows:
            own = part < sample.rows
            jobs += [(part[folds != k], part[(folds == k) & own]) for k in range(FOLDS)]
        for fitting, rows in (job for job in jobs if len(job[1])):
            given = sample.given[fitting]
            if self.feature_map is None:
                mean, _ = embedding.regress(replace(given, values=y[fitting]), given, torch.clone)
            else:
                mean, _ = embedding.regress(sample.variable[fitting], given, self.feature_map)
            residual[rows] = y[rows] - mean(sample.given.values[rows])
        return residual

    def _diagnose(self, residual: Tensor) -> tuple[float, Tensor, Tensor]:
        missed, spread = _regress_again(self.sample, residual)
        return missed, torch.zeros_like(spread), spread


def _regress_again(sample: Sample, residual: Tensor) -> tuple[float, Tensor]:
    """``missed`` and ``spread``: what can still be predicted of the tested residuals was missed."""
    everyone = torch.arange(sample.rows, device=residual.device)
    rows = sample.held_out if len(sample.held_out) else everyone
    part, tested = everyone[: len(rows)], residual[rows]
    alone = Sample(sample.variable[rows], sample.given[rows], len(rows), [part], part[:0], None)
    again = Regression(replace(alone, groups=sample.groups_of(rows)), tested)
    missed, _, spread = again._diagnose(tested)
    left = again.residual(tested).square().sum() / again.variance.mean() / tested.square().sum()
    share = 1 - left.nan_to_num(1).clamp_max(1).item() * (1 - missed)
    return share, torch.zeros_like(residual[:, 0]).index_copy(0, rows, spread)


def _tuned_kernel(sample: Sample, outputs: Tensor, faint: bool) -> RegressionKernel | None:
    rows = torch.cat(sample.parts).sort().values
    if sample.groups is not None:
        # Rows that repeat within a group would pass for a variable without noise.
        keys = torch.cat([sample.groups[rows, None], sample.given.values[rows]], 1)
        rows = rows[one_of_each(keys)]
    return cached(tune_smoother, sample.given[rows], outputs[rows], faint)
