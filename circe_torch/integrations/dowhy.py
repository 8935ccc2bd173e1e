"""The tests for DoWhy's ``falsify_graph`` and its other users of independence tests."""

from circe_torch.inputs import Data
from circe_torch.integrations.core import Queries


class CITest(Queries):
    """Both an ``independence_test`` and a ``conditional_independence_test`` for DoWhy.

    Args:
        method: The test; `kci` by default.
        **options: Passed on to it.
    """

    def __call__(self, X: Data, Y: Data, Z: Data = None) -> float:
        """The p-value."""
        return self.result(X, Y, Z).p_value
