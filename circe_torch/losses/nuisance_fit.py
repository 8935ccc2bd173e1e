"""All that a penalty precomputes of the nuisance: its residuals, and from them its probes."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.inputs import Variable
from circe_torch.kernels.spectrum import sample_rows
from circe_torch.losses.conditioning import Conditioning
from circe_torch.losses.lookup import Function
from circe_torch.losses.nuisance import Residuals, regress
from circe_torch.losses.probes import (
    Directions,
    ProbeRows,
    Probes,
    fit_directions,
    fit_probes,
    with_table,
)
from circe_torch.sampling import spread_rows
from circe_torch.state import record

_CLASSIFIER_GRADIENT = 0.3  # the usual size of a cross-entropy's, on a row's logits


@record
class NuisanceFit:
    """The nuisance's residuals, and what `AutoWeight` needs beside them.

    Attributes:
        rows: How many fitting rows had a known nuisance.
        directions: Further functions of the nuisance, and their regression on ``given``.
        probes: None in a state of format 1, until the first batch has weighed them.
        gradient: The task's gradient on a row, as far as ``given`` suggests it.
    """

    residuals: Residuals
    rows: int
    directions: tuple[Directions, Function] | None = None
    probes: Probes | None = None
    gradient: float = _CLASSIFIER_GRADIENT

    def probe_inputs(self, nuisance: Tensor, given: Tensor) -> list[Tensor]:
        """The residuals of the kernel's features, and those of the directions."""
        components = self.residuals(nuisance, given, nuisance.dtype).leading()
        if self.directions is None:
            return [components, components[:, :0]]
        directions, mean = self.directions
        return [components, directions(nuisance) - mean(given)]

    def probe_rows(
        self, conditioning: Conditioning, nuisance: Tensor, given: Tensor, dtype: torch.dtype
    ) -> ProbeRows:
        """The probes of a batch, in which NaN marks an unknown row."""
        assert self.probes is not None
        if self.probes.table is not None:
            return self.probes.look_up(nuisance, given, dtype)
        known = (nuisance.sum(1) + given.sum(1)).isfinite()
        residuals = torch.cat(self.probe_inputs(nuisance, given), 1).to(dtype)
        return self.probes(residuals, conditioning.basis(given).to(dtype), known)


class ProbePlan(NamedTuple):
    """Which probes a penalty wants beside its residuals.

    Attributes:
        shortcuts: The nuisance's predictions of ``given``.
        curved: Whether those may be nonlinear.
        products: The products with functions of ``given``.
    """

    shortcuts: bool
    curved: bool
    products: bool


def with_probes(
    fit: NuisanceFit,
    plan: ProbePlan,
    conditioning: Conditioning,
    embedding: ConditionalMeanEmbedding,
    nuisance: Variable,
    given: Variable,
) -> NuisanceFit:
    """``fit`` with its directions, its probes and their table."""
    components = fit.probe_inputs(nuisance.values[:1], given.values[:1])[0].shape[1]
    width = components + nuisance.schema.width + conditioning.basis(given.values[:1]).shape[1]
    rows = spread_rows(len(given), sample_rows(width))
    b, c = nuisance[rows], given.values[rows]
    basis, found = conditioning.basis(c), None
    if not components and not nuisance.is_constant:
        warnings.warn(
            "given determines the nuisance, so any features are independent of the nuisance "
            "given it, and the penalty is zero",
            stacklevel=7,
        )
    elif components and plan.shortcuts:
        found = fit_directions(b, basis, conditioning, plan.curved)
    if found is not None:
        mean = regress(embedding, nuisance, given, found[0], fit.residuals.regression)
        fit = replace(fit, directions=(found[0], mean))
    strengths = c.new_empty(0) if found is None else found[1]
    inputs = fit.probe_inputs(b.values, c)
    probes = fit_probes(inputs[0], inputs[1], strengths, basis, conditioning, plan.products)
    fit = replace(fit, probes=probes)

    def rows_of(cells: Tensor) -> Tensor:
        split = nuisance.schema.width
        parts = fit.probe_rows(conditioning, cells[:, :split], cells[:, split:], cells.dtype)
        return torch.cat([parts.probes, parts.basis, parts.known[None]])

    if given.is_constant and given.schema.width:  # whose column the cells would lack
        return fit
    return replace(fit, probes=with_table(probes, nuisance, conditioning, rows_of))
