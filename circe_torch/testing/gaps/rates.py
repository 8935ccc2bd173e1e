"""From a model's output and the true outcome to the rates that groups are compared on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from circe_torch.inputs import Variable
from circe_torch.testing.gaps.grouping import Grouping, by_range, by_value, column_of, cross

SELECTION = "selection_rate"
TRUE_POSITIVE = "true_positive_rate"
FALSE_POSITIVE = "false_positive_rate"
PRECISION = "precision"
ACCURACY = "accuracy"


@dataclass(frozen=True, eq=False)
class Rate:
    """P(hit | among), for masks of shape (n,).

    Attributes:
        compared: Whether its gaps count towards the largest gap. Other rates are only reported.
        matched_on: A number, (n,), whose distribution is to be made the same in every group.
    """

    name: str
    hit: np.ndarray
    among: np.ndarray
    compared: bool = False
    matched_on: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Classes:
    """Each row's class, as (n,) positions in `names`."""

    names: list[str]
    codes: np.ndarray


@dataclass(frozen=True, eq=False)
class Outcome:
    """What is held equal between the groups.

    Attributes:
        strata: Its classes, or the quarters of its numbers; None if there is no outcome.
        classes: Its classes, if it is one column of them. Of two, the second is the positive one.
        numbers: Its column of numbers, if it has one.
    """

    strata: Grouping | None = None
    classes: Classes | None = None
    numbers: np.ndarray | None = None

    @property
    def is_binary(self) -> bool:
        return self.classes is not None and len(self.classes.names) == 2


def read_outcome(given: Variable, scores: Variable, positive: object) -> Outcome:
    """Read `given`, in which at most one column may hold numbers."""
    fields = given.schema.fields
    if fields and given.is_constant:
        raise ValueError(f"{given.schema.title} has one value, so no error rates can be compared")
    # Many recurring whole numbers are counts, unless the model has a score or a label for each.
    per_class = scores.schema.width > 1 or (given.schema.all_labels and scores.schema.either)
    class_numbers = len(fields) == 1 and given.schema.either and per_class
    numeric = [j for j, field in enumerate(fields) if field.kind != "label" and not class_numbers]
    if len(numeric) > 1:
        raise ValueError(
            f"gaps can hold one column of numbers equal, but given has {len(numeric)}; combine "
            "them, or cut all but one into labels"
        )
    columns = [(by_range if j in numeric else by_value)(given, j) for j in range(len(fields))]
    strata = cross(*columns) if columns else None
    single = strata is not None and len(fields) == 1 and not numeric
    classes = Classes(strata.names, strata.codes) if strata and single else None
    if classes and len(classes.names) == 2:
        if _first_is_positive(classes, scores, positive):
            classes = Classes(classes.names[::-1], 1 - classes.codes)
    elif positive is not None:
        raise ValueError("positive names one of two classes, but given does not hold two")
    return Outcome(strata, classes, column_of(given, numeric[0]) if numeric else None)


def read_decisions(scores: Variable, outcome: Outcome) -> Classes | None:
    """The classes that the model chose, or None if `scores` has yet to meet a threshold."""
    classes, field = outcome.classes, scores.schema.fields[0]
    if scores.schema.width > 1:
        if outcome.strata and not classes:
            raise ValueError("scores has several columns, so given must be one column of classes")
        return _highest_scoring(scores, classes)
    if field.kind == "number" and not (field.guessed and scores.is_constant):
        return None
    chosen = by_value(scores)
    if classes and set(chosen.names) <= set(classes.names):
        return align(chosen.names, chosen.codes, classes.names)
    if len(chosen) > 2 and field.guessed:  # a score from 1 to 10
        return None
    if classes and len(chosen) > 2 and set(chosen.names) & set(classes.names):
        return align(chosen.names, chosen.codes, classes.names)  # a chosen class has no true rows
    # Of two words, such as "approve" and "deny", the one that goes with the positives selects.
    two_words = len(chosen) == 2 and scores.schema.tables
    if two_words and classes and outcome.is_binary and _higher_in_first(chosen.codes, classes):
        return Classes(chosen.names[::-1], 1 - chosen.codes)
    return Classes(chosen.names, chosen.codes) if len(chosen) > 1 else None


def define_rates(decisions: Classes, outcome: Outcome) -> Iterator[Rate]:
    """The rates of a decision between two classes, or of each class against the rest.

    With an outcome of the same classes, groups are compared on the true and false positive rates
    (equalised odds). With another outcome, they are compared on the selection rate within each of
    its strata; with none, on the selection rate (demographic parity).
    """
    everyone = np.ones(len(decisions.codes), dtype=bool)
    truth, strata, binary = outcome.classes, outcome.strata, len(decisions.names) == 2
    if truth and not (outcome.is_binary if binary else _extends(decisions, truth)):
        truth = None
    for code in [1] if binary else range(len(decisions.names)):
        of = "" if binary else f" of {decisions.names[code]}"
        selected = decisions.codes == code
        yield Rate(SELECTION + of, selected, everyone, compared=strata is None)
        if truth:
            actual = truth.codes == code
            occurs = binary or bool(actual.any())  # a class may be chosen, but never be true
            yield Rate(TRUE_POSITIVE + of, selected, actual, compared=occurs)
            yield Rate(FALSE_POSITIVE + of, selected, ~actual, compared=occurs)
            yield Rate(PRECISION + of, actual, selected)
        elif strata:
            for stratum, label in enumerate(strata.names):
                name = f"{SELECTION}{of} where {strata.title} is {label}"
                yield Rate(name, selected, strata.codes == stratum, True, outcome.numbers)
    if truth:
        yield Rate(ACCURACY, decisions.codes == truth.codes, everyone)


def at_threshold(scores: np.ndarray, threshold: float) -> Classes:
    """A row is selected if its score is at least the threshold."""
    selected = scores >= threshold
    if threshold % 1 > 0:  # float32's 0.7 is a trace below 0.7, yet reaches it in PyTorch
        selected |= scores == float(np.float32(threshold))
    return Classes(["below", "selected"], selected.astype(int))


def align(names: list[str], codes: np.ndarray, known: list[str]) -> Classes:
    """Classes that are numbered as the `known` ones are, with any others after them."""
    places = {name: place for place, name in enumerate(dict.fromkeys(known + names))}
    return Classes(list(places), np.array([places[name] for name in names])[codes])


def _extends(decisions: Classes, truth: Classes) -> bool:
    return decisions.names[: len(truth.names)] == truth.names


def _first_is_positive(two: Classes, scores: Variable, positive: object) -> bool:
    """1 is positive beside 0 or −1. Otherwise the class whose rows score higher is."""
    if positive is not None:
        name = positive if isinstance(positive, str) else f"{positive:.15g}"
        if name not in two.names:
            raise ValueError(f"positive is {positive!r}, but the classes are {two.names}")
        return name == two.names[0]
    if two.names[1] == "1" or scores.schema.width > 1:
        return False
    if not scores.schema.tables:
        return _higher_in_first(column_of(scores), two)
    chosen = by_value(scores)
    return not set(chosen.names) <= set(two.names) and _higher_in_first(chosen.codes, two)


def _higher_in_first(values: np.ndarray, two: Classes) -> bool:
    """By two standard errors, so that a weak model leaves "yes" positive beside "no"."""
    first, second = (values[two.codes == code] for code in (0, 1))
    error = values.std() * np.sqrt(1 / len(first) + 1 / len(second))
    return bool(first.mean() - second.mean() > 2 * error)


def _highest_scoring(scores: Variable, classes: Classes | None) -> Classes:
    """Columns belong to classes by number, by a name that ends in the class's, or else in order."""
    highest = scores.values.argmax(1).numpy(force=True)
    columns, numbered = scores.schema.columns, [str(j) for j in range(scores.schema.width)]
    if scores.schema.tables:
        raise ValueError("scores has several columns, so each must hold a class's score, not text")
    if classes is None:
        owners = [name or number for name, number in zip(columns, numbered, strict=True)]
    elif set(classes.names) <= set(numbered) and len(classes.names) > 2:
        owners = numbered
    elif len(classes.names) == len(columns):
        named = [
            max((c for c in classes.names if n.endswith(c)), key=len, default="") for n in columns
        ]
        owners = named if set(named) == set(classes.names) else _by_position(highest, classes)
    else:
        raise ValueError(
            f"scores has {len(columns)} columns, but given has {len(classes.names)} classes: pass "
            "one score, or one for each class"
        )
    return align(owners, highest, classes.names if classes else [])


def _by_position(highest: np.ndarray, classes: Classes) -> list[str]:
    """The classes in sorted order; or two in reverse, if the columns predict them so."""
    if len(classes.names) != 2:
        return classes.names
    two = align(classes.names, classes.codes, sorted(classes.names))
    return two.names[::-1] if _higher_in_first(highest, two) else two.names
