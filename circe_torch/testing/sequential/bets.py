"""Betting strategies: from a run of payoffs in [−1, 1] to the log wealth after each.

A strategy takes the payoffs and its own state, and returns the log wealths and its next state.
Each stake depends on earlier payoffs only.
"""

import math
from collections.abc import Callable

import numpy as np

State = tuple[float, ...]
Strategy = Callable[[list[float], State], tuple[list[float], State]]

NEWTON_STEP = 2 / (2 - math.log(3))
CONSTANT_STAKES = np.arange(1, 20) / 20


def online_newton(payoffs: list[float], state: State) -> tuple[list[float], State]:
    """Move the stake by a Newton step on the log wealth, within [0, ½]."""
    log_wealth, stake, curvature = state or (0.0, 0.0, 1.0)
    path = []
    for payoff in payoffs:
        log_wealth += math.log1p(stake * payoff)
        path.append(log_wealth)
        slope = payoff / (1 + stake * payoff)
        curvature += slope * slope
        stake = min(max(stake + NEWTON_STEP * slope / curvature, 0.0), 0.5)
    return path, (log_wealth, stake, curvature)


def agrapa(payoffs: list[float], state: State) -> tuple[list[float], State]:
    """Stake what would have been nearly best so far, Σf / Σf², within [0, 0.9]."""
    log_wealth, total, squares = state or (0.0, 0.001, 1.0)
    path = []
    for payoff in payoffs:
        log_wealth += math.log1p(min(max(total / squares, 0.0), 0.9) * payoff)
        path.append(log_wealth)
        total += payoff
        squares += payoff * payoff
    return path, (log_wealth, total, squares)


def mixture(payoffs: list[float], state: State) -> tuple[list[float], State]:
    """Share the wealth out among constant stakes."""
    gains = np.log1p(np.outer(payoffs, CONSTANT_STAKES))
    paths = np.vstack([state or np.zeros(len(CONSTANT_STAKES)), gains]).cumsum(0)
    best = paths.max(1)
    mean = best + np.log(np.exp(paths - best[:, None]).mean(1))
    return mean[1:].tolist(), tuple(paths[-1].tolist())


STRATEGIES: dict[str, Strategy] = {"ons": online_newton, "agrapa": agrapa, "mixture": mixture}
