"""How far a model's rates differ between groups, and how far at most.

In reading order: `grouping` sorts the rows into groups, `rates` says which rates are compared,
`bounds` holds the intervals' mathematics, `measure` runs the three, and `result` holds the outcome.
"""

from circe_torch.testing.gaps.measure import gaps
from circe_torch.testing.gaps.result import Gap, Gaps

__all__ = ["Gap", "Gaps", "gaps"]
