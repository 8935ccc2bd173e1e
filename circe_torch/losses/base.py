"""What every penalty does alike: fitting, reading a batch, gathering it, averaging over layers."""

import warnings
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from circe_torch.inputs import Data, Schema, Variable, encode_batch, read_known
from circe_torch.kernels import Gaussian, Kernel
from circe_torch.losses.distributed import gather_rows, world_size
from circe_torch.losses.features import LENGTHSCALE, read_layers
from circe_torch.precision import fastest_float, full_precision
from circe_torch.state import Fitted, record

MIN_ROWS = 4
"""The unbiased estimators need this many rows. A smaller batch has a penalty of zero."""

_USEFUL_ROWS = 8


@record
class PenaltyFit:
    """How a penalty reads its two variables, and what it precomputed for each."""

    schema: Schema
    given_schema: Schema
    nuisance: Any
    given: Any
    unknown: int = 0  # how many of the fitting rows had no nuisance


class Batch(NamedTuple):
    """n rows: each layer's (n, d) features, the encoded nuisance (NaN if unknown) and ``given``."""

    layers: list[Tensor]
    nuisance: Tensor
    given: Tensor

    def detach(self) -> "Batch":
        return Batch([layer.detach() for layer in self.layers], self.nuisance, self.given)

    def zero(self) -> Tensor:
        """A penalty of zero that is still part of the graph."""
        return torch.stack([layer.sum() for layer in self.layers]).sum() * 0


class Penalty(Fitted[PenaltyFit], ABC):
    """A differentiable measure of how much features depend on a nuisance, beyond ``given``."""

    _stored_settings: tuple[str, ...] = (
        "feature_kernel",
        "nuisance_kernel",
        "given_kernel",
        "normalize",
    )

    def __init__(self, feature_kernel: Kernel | None, normalize: bool) -> None:
        super().__init__()
        if not isinstance(feature_kernel, Kernel | None):
            raise TypeError(
                f"feature_kernel must be a Kernel, such as Gaussian() or Custom(function), got "
                f"{feature_kernel!r}"
            )
        unset = type(feature_kernel) is Gaussian and feature_kernel.lengthscale is None
        self.feature_kernel = None if unset and normalize else feature_kernel
        self.normalize = normalize
        self._small_batches = 0

    @full_precision()
    def fit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Learn how the nuisance relates to ``given``, from the training set or a sample of it.

        Args:
            nuisance: (m, ...) values of what the features must not depend on. NaN or None marks a
                row where it is unknown.
            given: (m, ...) values of what is controlled for. None asks for plain independence.
        """
        self.store(self._fit_known(*read_known(nuisance, given, MIN_ROWS), None))
        return self

    @full_precision()
    def refit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Fit again without a search: for kernels on learned features, which drift in training."""
        old = self.fitted()
        b, c, known = read_known(nuisance, given, MIN_ROWS, (old.schema, old.given_schema))
        self.store(self._fit_known(b, c, known, self.fitted(b.values.device)))
        return self

    def forward(self, features: Data, nuisance: Data, *, given: Data = None) -> Tensor:
        """The penalty on a batch: a scalar, differentiable in ``features``.

        Args:
            features: An (n, ...) tensor, or a list or dict of them, one for each layer. The
                penalty is then the mean over the layers.
            nuisance: (n, ...) values, with the columns that `fit` saw.
            given: Likewise.
        """
        # Validation often runs on one rank, or on unequal numbers of batches, and would hang.
        gather = self.training or torch.is_grad_enabled()
        fit, batch = self.read_batch(features, nuisance, given, gather)
        batch, known = _known_rows(batch, expected=fit.unknown > 0)
        if self.training:
            self._watch_batch_size(len(batch.nuisance))
        if len(batch.nuisance) < MIN_ROWS:
            return batch.zero()
        device, dtype = batch.layers[0].device, batch.layers[0].dtype
        with without_autocast(device):
            working = torch.promote_types(dtype, fastest_float(device))
            layers = [layer.to(working) for layer in batch.layers]
            values = self._measure(fit, batch._replace(layers=layers), known)
        return (values[0] if len(values) == 1 else torch.stack(values).mean()).to(dtype)

    def read_batch(
        self, features: Data, nuisance: Data, given: Data, gather: bool
    ) -> tuple[PenaltyFit, Batch]:
        """The fit and a batch on the features' device; with ``gather``, every rank's rows."""
        layers = read_layers(features)
        fit = self._fit_for_batch(nuisance, given, layers[0].device)
        b, c = encode_batch((fit.schema, fit.given_schema), nuisance, given, layers[0])
        if gather and world_size() > 1:
            *layers, b, c = gather_rows([*layers, b, c])
        return fit, Batch(layers, b, c)

    @abstractmethod
    def _fit(self, nuisance: Variable, given: Variable, like: PenaltyFit | None) -> tuple[Any, Any]:
        """What to precompute for the nuisance and for ``given``."""

    @abstractmethod
    def _measure(self, fit: PenaltyFit, batch: Batch, known: Tensor | None) -> list[Tensor]:
        """The value for each layer. Rows with 0 in the (n, 1) ``known`` must add nothing."""

    def _watch_batch_size(self, rows: int) -> None:
        """A short last batch is normal, but a run of them would leave the nuisance in."""
        self._small_batches = self._small_batches + 1 if rows < _USEFUL_ROWS else 0
        if self._small_batches == 50:
            warnings.warn(
                f"batches of {rows} rows are too small for the penalty to work: it compares the "
                f"rows of one batch, and needs {_USEFUL_ROWS} or more. Wrap it in AutoWeight, "
                "which adds up the evidence of many batches",
                stacklevel=2,
            )

    def _fit_known(
        self, nuisance: Variable, given: Variable, known: Tensor, like: PenaltyFit | None
    ) -> PenaltyFit:
        unknown = len(given) - len(nuisance)
        fits = self._fit(nuisance, given[known.to(given.values.device)] if unknown else given, like)
        return PenaltyFit(nuisance.schema, given.schema, *fits, unknown)

    def _fit_for_batch(self, nuisance: Data, given: Data, device: torch.device) -> PenaltyFit:
        return self.fitted(device)

    @property
    def _standardises(self) -> bool:
        return self.normalize or self.feature_kernel is None

    def _kernel_for(self, x: Tensor) -> Kernel:
        return (
            _DEFAULT_KERNEL if self.feature_kernel is None else self.feature_kernel.fit(x.detach())
        )

    def extra_repr(self) -> str:
        if not self.is_fitted:
            return "not fitted"
        fit = self.fitted()
        unknown = f" (unknown in {fit.unknown:,} rows)" if fit.unknown else ""
        return f"nuisance: {fit.schema.describe()}{unknown}, given: {fit.given_schema.describe()}"


_DEFAULT_KERNEL = Gaussian(LENGTHSCALE)


def without_autocast(device: torch.device) -> AbstractContextManager:
    """A context in which each operation keeps its inputs' precision."""
    known = device.type in ("cpu", "cuda", "mps", "xpu")  # older compilers cannot trace the query
    active = known and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


def _known_rows(batch: Batch, expected: bool) -> tuple[Batch, Tensor | None]:
    """The batch without its unknown rows; or with them filled in, and an (n, 1) mask of the others.

    Dropping rows waits for an accelerator and breaks a compiled graph. There it is done only if
    `fit` saw unknown rows too.
    """
    layers, b, c = batch
    unknown = b.isnan().any(1)
    if not expected and (b.device.type != "cpu" or torch.compiler.is_compiling()):
        return Batch(layers, b.nan_to_num(), c), ~unknown[:, None]
    if not unknown.any():
        return batch, None
    rows = (~unknown).nonzero()[:, 0]
    return Batch([layer[rows] for layer in layers], b[rows], c[rows]), None
