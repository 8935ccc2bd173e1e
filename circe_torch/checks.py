"""Checks of the settings that all tests take."""

import numbers


def check_alpha(alpha: float) -> None:
    """Refuse a level that is not a probability."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie strictly between 0 and 1, got {alpha}")


def check_seed(seed: int) -> None:
    """Refuse a seed that is not an integer."""
    if not isinstance(seed, numbers.Integral):
        raise ValueError(f"seed must be an integer, got {seed!r}")
