"""Payoffs for kernels with no bound.

Under the null a pair's unnormalised statistic C is symmetric about zero, so any odd function of it
that stays within [−1, 1] is a fair payoff. The function may depend on earlier rounds.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque

from circe_torch.state import record

SYMMETRIC_PAYOFFS = ("tanh", "sine", "rank", "predictive")
WINDOW = 1024
"""Scales and ranks come from this many latest rounds, so that memory stays bounded."""
ROUNDS_BEFORE_SCALING = 10


@record
class OddFunction:
    """The odd function named by ``payoff``, with what it has learned from earlier rounds."""

    payoff: str
    recent: tuple[float, ...] = ()
    slope: float = 0.0
    curvature: float = 1.0

    def apply(self, statistics: list[float]) -> tuple[list[float], "OddFunction"]:
        """The payoffs of consecutive rounds, and the function for the next round."""
        window, payoffs = _Window(self.recent), []
        slope, curvature = self.slope, self.curvature
        for statistic in statistics:
            if statistic == 0:  # tied rows, which would drag every scale to zero
                payoffs.append(0.0)
            elif self.payoff in ("tanh", "sine"):
                spread = window.spread()
                squash = math.tanh if self.payoff == "tanh" else math.sin
                payoffs.append(squash(statistic / spread) if spread else 0.0)
                window.add(statistic)
            else:
                window.add(abs(statistic))
                size = rank = window.share_up_to(abs(statistic))
                if self.payoff == "predictive":
                    # One Newton step of a logistic regression of the sign on the size's rank.
                    size = math.tanh(slope * rank / 2)
                    positive = (1 + size) / 2
                    curvature += positive * (1 - positive) * rank**2
                    slope = max(0.0, slope + ((statistic > 0) - positive) * rank / curvature)
                payoffs.append(math.copysign(size, statistic))
        return payoffs, OddFunction(self.payoff, tuple(window.in_time), slope, curvature)


class _Window:
    """The latest values, in order of arrival and in order of size."""

    def __init__(self, values: tuple[float, ...]) -> None:
        self.in_time, self.in_size = deque(values), sorted(values)

    def add(self, value: float) -> None:
        if len(self.in_time) == WINDOW:
            del self.in_size[bisect_left(self.in_size, self.in_time.popleft())]
        self.in_time.append(value)
        insort(self.in_size, value)

    def share_up_to(self, value: float) -> float:
        return bisect_right(self.in_size, value) / len(self.in_size)

    def spread(self) -> float:
        """The distance from the first decile to the last; 0 while there are too few values."""
        if len(self.in_size) < ROUNDS_BEFORE_SCALING:
            return 0.0
        return self._quantile(0.9) - self._quantile(0.1)

    def _quantile(self, level: float) -> float:
        share, index = math.modf(level * (len(self.in_size) - 1))
        low, high = self.in_size[int(index) : int(index) + 2]
        return low + share * (high - low)
