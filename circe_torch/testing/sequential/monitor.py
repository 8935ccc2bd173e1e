"""The sequential kernel independence test of Podkopaev et al. (arXiv 2212.07383)."""

import math
import sys
from collections.abc import Sized
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from circe_torch.checks import check_alpha
from circe_torch.inputs import Data, Schema, Variable
from circe_torch.inputs.containers import describe_column, require_same_order
from circe_torch.kernels import Kernel, fit_kernel
from circe_torch.state import Fitted, record
from circe_torch.testing.result import IndependenceResult, describe_variables
from circe_torch.testing.sequential.bets import STRATEGIES
from circe_torch.testing.sequential.reader import read_more, rows_by_class, with_guessed_labels
from circe_torch.testing.sequential.strata import Settings, Stratum
from circe_torch.testing.sequential.symmetry import SYMMETRIC_PAYOFFS, OddFunction
from circe_torch.testing.sequential.wealth import WealthProcess
from circe_torch.testing.sequential.witnesses import Kernels, Pair

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BOUNDED_PAYOFFS = ("hsic", "coco", "kcc")
MAX_CLASSES = 10_000
"""Each class keeps rows and a witness of its own."""
CHUNK_ROWS = 2**14
"""A long update is played in pieces, so that its memory is bounded too."""


@record
class Stream:
    """Everything that a `SequentialTest` remembers. There is a stratum for each class."""

    settings: dict[str, Any]
    schemas: tuple[Schema, ...]
    rows: int
    strata: dict[tuple[float, ...], Stratum]
    odd_function: OddFunction
    process: WealthProcess

    @property
    def largest_stratum(self) -> Stratum:
        return max(self.strata.values(), key=lambda stratum: stratum.learned)


class SequentialTest(Fitted[Stream]):
    """Test independence on a stream, and look at the verdict as often as you like.

    A gambler starts with wealth 1 and bets on each round of new rows, Wₜ = Wₜ₋₁(1 + λₜfₜ). The
    payoff fₜ is fair under independence, so the wealth ever reaches 1/α with probability at most α
    (Podkopaev, Blöbaum, Kasiviswanathan and Ramdas, 2023). Time and memory per row are bounded.
    ``state_dict`` and ``load_state_dict`` save and resume a test.

    Args:
        alpha: The chance of ever rejecting a true hypothesis is at most this.
        payoff: ``"hsic"``, ``"coco"`` or ``"kcc"``, for bounded kernels; or ``"tanh"``,
            ``"sine"``, ``"rank"`` or ``"predictive"``, for any kernels.
        bet: How the stake λ is chosen: ``"ons"``, ``"agrapa"`` or ``"mixture"``.
        batch_size: The rows in a round. One of the two variables must keep its distribution
            within a round; both may drift between rounds.
        feature_kernel: By default Gaussian, or delta for labels, with scales from past rows.
        nuisance_kernel: Likewise.

    Example:
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 600))
        >>> stream = SequentialTest(alpha=0.05)
        >>> stream.update(x[:10], (x + noise)[:10]).rejected
        False
        >>> stream.update(x[10:], (x + noise)[10:]).rejected
        True
    """

    def __init__(
        self,
        alpha: float = 0.05,
        *,
        payoff: str = "hsic",
        bet: str = "ons",
        batch_size: int = 2,
        feature_kernel: Kernel | None = None,
        nuisance_kernel: Kernel | None = None,
    ) -> None:
        super().__init__()
        check_alpha(alpha)
        _check_choice("payoff", payoff, BOUNDED_PAYOFFS + SYMMETRIC_PAYOFFS)
        _check_choice("bet", bet, tuple(STRATEGIES))
        if not isinstance(batch_size, Integral) or batch_size < 2:
            raise ValueError(f"batch_size must be a whole number from 2 up, got {batch_size!r}")
        if payoff in SYMMETRIC_PAYOFFS and batch_size != 2:
            raise ValueError(f"payoff {payoff!r} is fair only for pairs: batch_size must be 2")
        _check_kernel("feature_kernel", feature_kernel, payoff)
        _check_kernel("nuisance_kernel", nuisance_kernel, payoff)
        self.alpha: float = float(alpha)
        self.payoff: str = payoff
        self.bet: str = bet
        self.batch_size: int = int(batch_size)
        self.feature_kernel: Kernel | None = feature_kernel
        self.nuisance_kernel: Kernel | None = nuisance_kernel

    @torch.no_grad()
    def update(self, features: Data, nuisance: Data, *, given: Data = None) -> Self:
        """Take any number of further rows. How the stream is cut into updates changes nothing.

        Args:
            features: Shape (n,) or (n, ...), or a single value. One row of d columns is (1, d).
            nuisance: Likewise.
            given: Class labels. Rows are then paired within a class, and the hypothesis is
                independence in every class.
        """
        if _is_empty(features) and _is_empty(nuisance):
            return self
        x, y, classes = self._read(features, nuisance, given)
        schemas = x.schema, y.schema, classes.schema
        if self.is_fitted:
            stream = replace(self.fitted(x.values.device), schemas=schemas)
        else:
            stream = Stream(
                self._settings(), schemas, 0, {}, OddFunction(self.payoff), WealthProcess()
            )
        rows = torch.cat([x.values, y.values.to(x.values.device)], 1)
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            stream = self._play(stream, rows[chunk], classes[chunk])
        # Only now does the state change, so an update that fails leaves no trace.
        self._fitted, self._fitted_device = stream, rows.device
        return self

    @property
    def n(self) -> int:
        """The number of rows seen."""
        return self.fitted().rows if self.is_fitted else 0

    @property
    def log_wealth(self) -> float:
        """The natural logarithm of the wealth, which cannot overflow."""
        return self._process.latest[1]

    @property
    def wealth(self) -> float:
        """The wealth now, an e-value. It stops at the largest float."""
        return math.exp(min(self.log_wealth, math.log(sys.float_info.max)))

    @property
    def p_value(self) -> float:
        """One over the greatest wealth so far. It is valid at all times and never rises."""
        return max(math.exp(-self._process.peak), sys.float_info.min)

    @property
    def rejected(self) -> bool:
        """Whether the wealth has ever reached 1/α."""
        return self.rejected_at is not None

    @property
    def rejected_at(self) -> int | None:
        """The number of rows seen when it first did."""
        return self._process.rejected_at

    @property
    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows seen and the log wealth after each round; past 2,048 rounds, an even sample."""
        rows, log_wealth = np.reshape(self._process.points, (-1, 2)).T
        return rows.astype(int), log_wealth

    def result(self) -> IndependenceResult:
        """The verdict so far, with the greatest log wealth as the statistic."""
        schemas = self.fitted().schemas if self.is_fitted else ()
        settings = self._settings() | {
            "rounds": self._process.rounds,
            "rejected_at": self.rejected_at,
            "compared": self._process.rounds > 0 or self.n < 100,
        }
        described = describe_variables(*self._as_read(schemas))
        if ordered := None if self.rejected else self._ordered_column():
            settings["doubt"] = (
                f"the rows arrive in order of {ordered}, and only rows of one round are compared, "
                "so the order hides any dependence on it. If the order is not that of time, "
                "shuffle the rows."
            )
        return IndependenceResult(
            "Sequential test",
            self.p_value,
            self._process.peak,
            self.alpha,
            self.n,
            settings=settings,
            inconclusive=bool(ordered),
            **described,
        )

    def plot(self) -> "Figure":
        """Draw the wealth against the rows seen."""
        return self._process.plot(self.alpha)

    def _check_loaded(self, fitted: Stream) -> None:
        own = self._settings()
        if changed := {key: value for key, value in fitted.settings.items() if value != own[key]}:
            raise ValueError(f"this state was saved by a test with {changed}: construct the same")

    def extra_repr(self) -> str:
        return (
            f"alpha={self.alpha:g}, payoff={self.payoff!r}, bet={self.bet!r}, n={self.n}, "
            f"wealth={self.wealth:.3g}, rejected={self.rejected}"
        )

    @property
    def _process(self) -> WealthProcess:
        return self.fitted().process if self.is_fitted else WealthProcess()

    def _settings(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("alpha", "payoff", "bet", "batch_size")}
        return plain | {
            name: type(getattr(self, name)).__name__ if getattr(self, name) else "default"
            for name in ("feature_kernel", "nuisance_kernel")
        }

    def _ordered_column(self) -> str | None:
        """The name of a column by which the largest class's rows are sorted, if there is one."""
        if not self.is_fitted:
            return None
        ordered = self.fitted().largest_stratum.ordered_columns(self.batch_size).tolist()
        schemas = self.fitted().schemas[:2]
        columns = [(schema, j) for schema in schemas for j in range(schema.width)]
        for (schema, j), is_ordered in reversed(list(zip(columns, ordered, strict=True))):
            if is_ordered:
                return describe_column(schema.name, schema.columns, j)
        return None

    def _as_read(self, schemas: tuple[Schema, ...]) -> list[Schema]:
        """The schemas with the labels that the kernels see: ``given`` is nothing but labels."""
        if not schemas:
            return []
        stratum = self.fitted().largest_stratum
        rows = torch.cat([stratum.past, stratum.pending]).tensor_split([schemas[0].width], 1)
        seen = [
            with_guessed_labels(own, schema).schema
            for own, schema in zip(rows, schemas, strict=False)
        ]
        return [*seen, schemas[2].with_kinds(dict.fromkeys(range(schemas[2].width), "label"))]

    def _read(self, features: Data, nuisance: Data, given: Data) -> tuple[Variable, ...]:
        require_same_order({"features": features, "nuisance": nuisance, "given": given})
        known = self.fitted().schemas if self.is_fitted else (None, None, None)
        x, y = read_more(features, "features", known[0]), read_more(nuisance, "nuisance", known[1])
        empty = given is None or getattr(given, "shape", ())[1:] == (0,)
        if known[2] and bool(known[2].width) == empty:
            raise ValueError("given must be passed to every update of a test, or to none")
        classes = read_more(torch.empty(len(x), 0) if empty else given, "given", known[2])
        for variable in (x, y, classes):
            if len(variable) != len(x):
                name = variable.schema.name
                raise ValueError(f"{name} has {len(variable)} rows, but features has {len(x)}")
            if variable is not classes and not variable.schema.width:
                raise ValueError(f"{variable.schema.name} has no columns")
        return x, y, classes

    def _play(self, stream: Stream, rows: Tensor, classes: Variable) -> Stream:
        fit_kernels = partial(self._fit_kernels, stream.schemas)
        settings = Settings(self.payoff, self.batch_size, stream.schemas[0].width, fit_kernels)
        members, strata = rows_by_class(classes), dict(stream.strata)
        rounds: list[tuple[int, float]] = []
        if len(strata) + sum(label not in strata for label in members) > MAX_CLASSES:
            raise ValueError(f"given has more than {MAX_CLASSES:,} classes: is it an identifier?")
        for label, positions in members.items():
            stratum = strata.get(label) or Stratum.start(rows, settings)
            own = rows if len(members) == 1 else rows[positions]
            ends, payoffs, strata[label] = stratum.advance(own, settings)
            rounds += zip((stream.rows + positions[end] + 1 for end in ends), payoffs, strict=True)
        rounds.sort()
        payoffs, odd_function = [payoff for _, payoff in rounds], stream.odd_function
        if not all(map(math.isfinite, payoffs)):
            raise ValueError("a kernel gave NaN or infinity on these rows of features or nuisance")
        if self.payoff in SYMMETRIC_PAYOFFS:
            payoffs, odd_function = odd_function.apply(payoffs)
        else:
            kernels = self.feature_kernel, self.nuisance_kernel
            bound = math.sqrt(math.prod(kernel.bound for kernel in kernels if kernel))
            payoffs = [min(max(payoff / bound, -1.0), 1.0) for payoff in payoffs]
        process = stream.process.settle([row for row, _ in rounds], payoffs, self.bet, self.alpha)
        seen = stream.rows + len(rows)
        return Stream(stream.settings, stream.schemas, seen, strata, odd_function, process)

    def _fit_kernels(self, schemas: tuple[Schema, ...], past: Pair) -> Kernels:
        return (
            fit_kernel(self.feature_kernel, with_guessed_labels(past[0], schemas[0])),
            fit_kernel(self.nuisance_kernel, with_guessed_labels(past[1], schemas[1])),
        )


def _is_empty(data: Data) -> bool:
    return isinstance(data, Sized) and getattr(data, "ndim", 1) > 0 and not len(data)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def _check_kernel(name: str, kernel: Kernel | None, payoff: str) -> None:
    if kernel is not None and not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a Kernel, such as Gaussian(), got {kernel!r}")
    if kernel is not None and payoff in BOUNDED_PAYOFFS and math.isinf(kernel.bound):
        raise ValueError(
            f"payoff {payoff!r} needs bounded kernels, but {name} is {kernel}: choose a payoff "
            f"from {', '.join(SYMMETRIC_PAYOFFS)}"
        )
