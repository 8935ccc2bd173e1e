"""How far a model's rates differ between groups, and how far at most.

In reading order: `arguments` reads the rows, `grouping` sorts them into groups, `rates` says which
rates are compared, `bounds` holds the intervals' mathematics, and `measure` runs the three.
`figures` derives the decision, and `result` shows it through `wording` and `plots`.
"""

from circe_torch.testing.gaps.arguments import gaps
from circe_torch.testing.gaps.figures import Gap
from circe_torch.testing.gaps.result import Gaps

__all__ = ["Gap", "Gaps", "gaps"]
