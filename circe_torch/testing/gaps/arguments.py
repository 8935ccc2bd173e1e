"""`gaps`, and the reading and checking of its arguments."""

import math

import numpy as np

from circe_torch.checks import check_alpha
from circe_torch.inputs import Data, Variable, class_codes, read, read_aligned
from circe_torch.inputs.containers import require_same_order
from circe_torch.testing.gaps.grouping import (
    column_of,
)
from circe_torch.testing.gaps.measure import Audit
from circe_torch.testing.gaps.rates import (
    at_threshold,
    read_decisions,
    read_outcome,
)
from circe_torch.testing.gaps.result import Gaps

MAX_ATTRIBUTES = 20
"""Their pairs alone are 190 groupings."""

MAX_CLASSES = 1000
"""Of the outcome, or of the decisions. Each costs a few passes over all rows."""


def gaps(
    scores: Data,
    nuisance: Data,
    *,
    given: Data = None,
    threshold: float | None = None,
    tolerance: float | None = None,
    groups: Data = None,
    weights: Data = None,
    positive: object = None,
    min_rows: int | None = None,
    alpha: float = 0.05,
) -> Gaps:
    """Each group's rates, and the largest gap between two groups, with confidence intervals.

    For a yes-or-no outcome y the largest gap is the distance from equalised odds,

        max over y, and groups g and h, of  P(selected | y, g) − P(selected | y, h),

    where g and h are two groups of one attribute, or two cells of several crossed. It lies between
    `lower` and `upper` with probability at least 1 − alpha, however many groups there are.

    Args:
        scores: Of shape (n,), scores or decisions. Of shape (n, classes), a score for each class,
            of which the highest is the decision.
        nuisance: The attributes, (n,) or (n, d). Each label is a group, and numbers are cut into
            quarters, or more finely where that shows a larger gap.
        given: The true outcome. Of more than two classes, each is taken against the rest. Numbers
            are cut into quarters, within which the groups are matched. Without it, the gap is in
            the selection rate (demographic parity).
        threshold: A row is selected if its score is at least this. Without it, the gap is the
            largest over all thresholds.
        tolerance: The largest acceptable gap, as a fraction. It sets the result's `decision`.
        groups: The person or place of each row, where these repeat.
        weights: Each row's sampling weight. Only their ratios matter.
        positive: The positive one of two classes. By default it is 1 beside 0, and otherwise the
            class whose rows score higher. The largest gap does not depend on it.
        min_rows: The smallest group that counts. By default groups of under 20 rows are left out
            of the gap, and keep the decision from being "within"; with this, they are only listed.
        alpha: The chance that the interval misses.

    Example:
        >>> outcome = [0, 1] * 1000
        >>> site = ["north"] * 1000 + ["south"] * 1000
        >>> scores = outcome[:1800] + [0] * 200  # misses a fifth of the south's positives
        >>> result = gaps(scores, site, given=outcome, tolerance=0.1)
        >>> [round(x, 3) for x in (result.lower, result.estimate, result.upper)], result.decision
        ([0.156, 0.2, 0.238], 'exceeds')
    """
    settings = threshold, tolerance, groups, weights, positive, min_rows, alpha
    audit = read_audit(scores, nuisance, given, *settings)
    return audit.run(audit.choose_groups())


def read_audit(
    scores: Data,
    nuisance: Data,
    given: Data,
    threshold: float | None,
    tolerance: float | None,
    groups: Data,
    weights: Data,
    positive: object,
    min_rows: int | None,
    alpha: float,
) -> Audit:
    """Read and check the arguments of `gaps`."""
    check_settings(threshold, tolerance, min_rows, alpha)
    require_same_order({"scores": scores, "groups": groups, "weights": weights})
    variables = read_aligned(scores=scores, nuisance=nuisance, given=given)
    row_weights, subjects = _read_design(variables[0], weights, groups)
    if not (kept := row_weights > 0).all():
        rows = variables[0].values.new_tensor(kept).bool()
        variables, row_weights = [variable[rows] for variable in variables], row_weights[kept]
        subjects = None if subjects is None else subjects[kept]
    output, attributes, truth = variables
    if attributes.schema.width > MAX_ATTRIBUTES:
        raise ValueError(
            f"gaps compares the groups of at most {MAX_ATTRIBUTES} attributes, but nuisance has "
            f"{attributes.schema.width} columns"
        )
    if threshold is not None and (output.schema.width > 1 or output.schema.tables):
        raise ValueError("a threshold needs one column of scores; classes are compared without one")

    outcome = read_outcome(truth, output, positive)
    values = column_of(output)
    if threshold is None:
        decisions = read_decisions(output, outcome)
    else:
        decisions = at_threshold(values, threshold := float(threshold))
    strata = len(outcome.strata) if outcome.strata else 0
    if (count := max(strata, len(decisions.names) if decisions else 0)) > MAX_CLASSES:
        raise ValueError(f"gaps compares at most {MAX_CLASSES:,} classes, but there are {count:,}")
    settings = threshold, min_rows, tolerance, alpha
    return Audit(values, decisions, attributes, outcome, row_weights, subjects, *settings)


def check_settings(
    threshold: float | None, tolerance: float | None, min_rows: int | None, alpha: float
) -> None:
    """Refuse settings of `gaps` that no rows could make sense of."""
    check_alpha(alpha)
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"threshold must be a finite number, got {threshold}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be a fraction, as 0.05 is 5 points, got {tolerance}")
    if min_rows is not None and min_rows < 1:
        raise ValueError(f"min_rows must be at least 1, got {min_rows}")


def _read_design(
    scores: Variable, weights: Data, groups: Data
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's weight, scaled to at most 1, and the number of its subject."""

    def beside(data: Data, name: str) -> Variable:
        variable = read(data, name)
        if len(variable) != len(scores):
            raise ValueError(f"{name} has {len(variable)} rows, but scores has {len(scores)}")
        return variable

    row_weights, subjects = np.ones(len(scores)), None
    if weights is not None:
        schema = (variable := beside(weights, "weights")).schema
        row_weights = column_of(variable)
        if schema.width > 1 or schema.tables or row_weights.min() < 0 or not row_weights.any():
            raise ValueError("weights must be one column of numbers, none negative and not all 0")
        row_weights = row_weights / row_weights.max()
    if groups is not None:
        subjects = class_codes(beside(groups, "groups").values).numpy(force=True)
    return row_weights, subjects
