"""What every penalty does alike: fitting, reading a batch, gathering it, averaging over layers."""

import math
import warnings
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from circe_torch.inputs import Data, Schema, Variable, read_aligned
from circe_torch.kernels import Gaussian, Kernel
from circe_torch.losses.distributed import gather_rows, world_size
from circe_torch.losses.features import LENGTHSCALE, read_layers
from circe_torch.precision import fastest_float, full_precision, widest_float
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


class Measurement(NamedTuple):
    """A penalty on one batch, with what `AutoWeight` steers by.

    Attributes:
        value: The penalty.
        alignment: Its scale-free form, whose standard deviation is √2/n under independence.
        moments: Differentiable cross-covariances, whose squared norm resembles the alignment.
        rows: The size n of the global batch.
    """

    value: Tensor
    alignment: Tensor | None = None
    moments: Tensor | None = None
    rows: int = 0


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
        self.feature_kernel = None if unset else feature_kernel
        self.normalize = normalize
        self._small_batches = 0

    @full_precision()
    def fit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Learn how the nuisance relates to ``given``, from the training set or a sample of it.

        Args:
            nuisance: (m, ...) values of what the features must not depend on.
            given: (m, ...) values of what is controlled for. None asks for plain independence.
        """
        b, c = read_aligned(MIN_ROWS, nuisance=nuisance, given=given)
        return self._fit_and_store(b, c, None)

    @full_precision()
    def refit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Fit again without a search: for kernels on learned features, which drift in training."""
        old = self.fitted()
        encoded = old.schema.encode(nuisance)
        encoded_given = old.given_schema.encode(given, len(encoded))
        b, c = read_aligned(MIN_ROWS, nuisance=encoded, given=encoded_given)
        b, c = Variable(b.values, old.schema), Variable(c.values, old.given_schema)
        return self._fit_and_store(b, c, self.fitted(b.values.device))

    def forward(self, features: Data, nuisance: Data, *, given: Data = None) -> Tensor:
        """The penalty on a batch: a scalar, differentiable in ``features``.

        Args:
            features: An (n, ...) tensor, or a list or dict of them, one for each layer. The
                penalty is then the mean over the layers.
            nuisance: (n, ...) values, with the columns that `fit` saw.
            given: Likewise.
        """
        return self.measure(features, nuisance, given).value

    def measure(
        self, features: Data, nuisance: Data, given: Data, steering: bool = False
    ) -> Measurement:
        """The penalty, and with ``steering`` the statistics that go with it."""
        layers = read_layers(features)
        device, dtype = layers[0].device, layers[0].dtype
        fit = self._fit_for_batch(nuisance, given, device)
        b, c = _encode(fit, nuisance, given, layers[0])
        # Validation often runs on one rank, or on unequal numbers of batches, and would hang.
        if world_size() > 1 and (self.training or torch.is_grad_enabled()):
            *layers, b, c = gather_rows([*layers, b, c])
        if self.training:
            self._watch_batch_size(len(b))
        if len(b) < MIN_ROWS:
            return Measurement(torch.stack([layer.sum() for layer in layers]).sum() * 0)
        with _without_autocast(device):
            working = torch.promote_types(dtype, fastest_float(device))
            result = self._measure([layer.to(working) for layer in layers], fit, b, c, steering)
        return Measurement(result.value.to(dtype), result.alignment, result.moments, len(b))

    @abstractmethod
    def _fit(self, nuisance: Variable, given: Variable, like: PenaltyFit | None) -> tuple[Any, Any]:
        """What to precompute for the nuisance and for ``given``."""

    @abstractmethod
    def _measure(
        self, layers: list[Tensor], fit: PenaltyFit, nuisance: Tensor, given: Tensor, steering: bool
    ) -> Measurement:
        """The measurement of a global batch of at least `MIN_ROWS` rows."""

    def _watch_batch_size(self, rows: int) -> None:
        """A short last batch is normal, but a run of them would leave the nuisance in."""
        self._small_batches = self._small_batches + 1 if rows < _USEFUL_ROWS else 0
        if self._small_batches == 50:
            warnings.warn(
                f"batches of {rows} rows are too small for the penalty to work: it compares the "
                f"rows of one batch, and needs {_USEFUL_ROWS} or more. Accumulating gradients does "
                "not help",
                stacklevel=2,
            )

    def _fit_and_store(self, nuisance: Variable, given: Variable, like: PenaltyFit | None) -> Self:
        self.store(PenaltyFit(nuisance.schema, given.schema, *self._fit(nuisance, given, like)))
        return self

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
        return f"nuisance: {fit.schema.describe()}, given: {fit.given_schema.describe()}"


_DEFAULT_KERNEL = Gaussian(LENGTHSCALE)


def _without_autocast(device: torch.device) -> AbstractContextManager:
    known = device.type in ("cpu", "cuda", "mps", "xpu")  # older compilers cannot trace the query
    return torch.autocast(device.type, enabled=False) if known else nullcontext()


def _encode(fit: PenaltyFit, nuisance: Data, given: Data, like: Tensor) -> tuple[Tensor, Tensor]:
    if given is None and fit.given_schema.width:
        raise ValueError("given is None, but fit saw one: pass given=..., or fit without it")
    matrices = fit.schema.encode(nuisance), fit.given_schema.encode(given, len(like))
    for name, matrix in zip(("nuisance", "given"), matrices, strict=True):
        if len(matrix) != len(like):
            raise ValueError(f"{name} has {len(matrix)} rows, but features has {len(like)}")
    b, c = (
        matrix.to(like.device, widest_float(like.device))
        if matrix.shape[1]
        else like.new_empty(len(like), 0, dtype=widest_float(like.device))
        for matrix in matrices
    )
    return b, c


def mean_over_layers(parts: list[Measurement]) -> Measurement:
    """One measurement from one for each layer."""
    if len(parts) == 1:
        return parts[0]
    alignments = [part.alignment for part in parts if part.alignment is not None]
    moments = [part.moments for part in parts if part.moments is not None]
    return Measurement(
        torch.stack([part.value for part in parts]).mean(),
        torch.stack(alignments).mean() if alignments else None,
        torch.cat(moments) / math.sqrt(len(parts)) if moments else None,
    )
