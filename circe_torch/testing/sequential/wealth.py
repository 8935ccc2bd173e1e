"""The wealth of a sequential test, in bounded memory."""

import math
from typing import TYPE_CHECKING

from circe_torch.state import record
from circe_torch.testing.sequential.bets import STRATEGIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 2048


@record
class WealthProcess:
    """The bets so far.

    Attributes:
        strategy: The betting strategy's state.
        peak: The largest log wealth so far.
        rejected_at: The number of rows at which the wealth first reached 1/α.
        trace: The rows seen and the log wealth after every ``stride``-th round.
        latest: The same after the last round.
    """

    strategy: tuple[float, ...] = ()
    rounds: int = 0
    peak: float = 0.0
    rejected_at: int | None = None
    trace: tuple[tuple[int, float], ...] = ()
    stride: int = 1
    latest: tuple[int, float] = (0, 0.0)

    def settle(
        self, rows: list[int], payoffs: list[float], bet: str, alpha: float
    ) -> "WealthProcess":
        """Bet on rounds that ended when ``rows`` rows had been seen."""
        if not payoffs:
            return self
        path, strategy = STRATEGIES[bet](payoffs, self.strategy)
        points = tuple(zip(rows, path, strict=True))
        peak, rejected_at = max(self.peak, *path), self.rejected_at
        if rejected_at is None and math.exp(-peak) <= alpha:
            rejected_at = next(row for row, log in points if log > 0 and math.exp(-log) <= alpha)
        stride = self.stride
        trace = self.trace + points[(-self.rounds - 1) % stride :: stride]
        while len(trace) > MAX_POINTS:
            trace, stride = trace[1::2], 2 * stride
        rounds = self.rounds + len(points)
        return WealthProcess(strategy, rounds, peak, rejected_at, trace, stride, points[-1])

    @property
    def points(self) -> tuple[tuple[int, float], ...]:
        """The trace, ending with the last round."""
        return (*self.trace, self.latest) if self.rounds % self.stride else self.trace

    def plot(self, alpha: float) -> "Figure":
        from matplotlib.figure import Figure

        rows, logs = zip((0, 0.0), *self.points, strict=True)
        figure = Figure(figsize=(6, 3.3), layout="constrained")
        axes = figure.subplots()
        axes.plot(rows, [log / math.log(10) for log in logs], color="#33658a", label="wealth")
        axes.axhline(
            -math.log10(alpha), color="#c2410c", linestyle="--", label=f"1/α = {1 / alpha:g}"
        )
        if self.rejected_at is not None:
            label = f"rejected after {self.rejected_at:,} rows"
            axes.axvline(self.rejected_at, color="#c2410c", linestyle=":", label=label)
        axes.set(xlabel="rows seen", ylabel="log₁₀ wealth")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        return figure
