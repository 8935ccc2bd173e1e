"""Independence testing by betting, valid whenever one chooses to stop."""

from circe_torch.testing.sequential.monitor import SequentialTest

__all__ = ["SequentialTest"]
