"""Fitted state that survives checkpoints, precision casts and moves between devices."""

from circe_torch.state.fitted import Fitted, NotFittedError, evaluating
from circe_torch.state.records import move, record
from circe_torch.state.storage import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "Fitted", "NotFittedError", "evaluating", "move", "record"]
