"""The gaps in words that need no statistics."""

from circe_torch.testing.gaps.figures import Gap, GapFigures
from circe_torch.testing.gaps.grouping import in_words
from circe_torch.testing.gaps.rates import FALSE_POSITIVE, SELECTION, TRUE_POSITIVE

_LISTED = 3  # small groups, to be named one by one


def describe(gaps: GapFigures) -> list[str]:
    """The decision if there is one, the largest gap, and what limits them; a paragraph each."""
    parts = _decision, _largest, _bounds, _ranges, _small_groups, _more
    # Some terminals cannot print the sign of a crossing.
    return [text.replace(" × ", " and ") for part in parts if (text := part(gaps))]


def rate_name(rate: str) -> str:
    """A rate's name in a sentence. The user's labels in it keep their underscores."""
    name, space, rest = rate.partition(" ")
    return name.replace("_", " ") + space + rest


def points(fraction: float) -> str:
    """In percentage points."""
    return f"{100 * fraction:.1f}"


def _decision(gaps: GapFigures) -> str | None:
    if gaps.tolerance is None:
        return None
    limit = f"{100 * gaps.tolerance:g} points"
    return {
        "within": f"Within tolerance: no gap between groups is more than {limit}.",
        "exceeds": f"Tolerance exceeded: a gap between groups is more than {limit}.",
        "undecided": f"Undecided: these rows cannot tell whether every gap is within {limit}.",
    }[str(gaps.decision)]


def _largest(gaps: GapFigures) -> str:
    gap = gaps.largest
    if gap is None or gap.groups is None:
        return "The groups cannot be compared: no two of them have enough rows for any rate."
    [part] = (b for b in gaps.breakdowns if (b.grouping.title, b.rate) == (gap.attribute, gap.rate))
    places = {group: part.grouping.names.index(group) for group in gap.groups}
    high, low = (
        f"{points(part.estimate[g])}% for {_named(gap.attribute, group)} (of {part.rows[g]:,} rows)"
        for group, g in places.items()
    )
    where = ""
    if gaps.threshold is not None:
        worst = ", the worst one" if gaps.over_all_thresholds else ""
        where = f" and at the threshold {gaps.threshold:.6g}{worst}"
    return (
        f"The largest gap is {points(gap.estimate)} points "
        f"({100 * (1 - gaps.alpha):g}% interval {points(gaps.lower)} to {points(gaps.upper)}). "
        f"By {gap.attribute}{where}, the {rate_name(gap.rate)} is {high} and {low}."
        + _meaning(gaps, gap)
    )


def _meaning(gaps: GapFigures, gap: Gap) -> str:
    rows, strata = "all rows", gaps.outcome.strata
    if strata and gap.rate in (TRUE_POSITIVE, FALSE_POSITIVE):
        verb = "is" if gap.rate == TRUE_POSITIVE else "is not"
        rows = f"the rows where {strata.title} {verb} {gaps.positive} (the positive class)"
    elif gap.rate != SELECTION:
        return ""
    chosen = f"get the decision {gaps.selected}" if gaps.selected else "reach the threshold"
    return f" That is the share of {rows} that {chosen}."


def _bounds(gaps: GapFigures) -> str | None:
    """The ends of the interval, where other groups than the headline's set them."""
    largest = gaps.largest
    if largest is None:
        return None
    headline, sentences = (largest.rate, largest.attribute, largest.groups), []
    low = max(gaps.comparisons, key=lambda gap: gap.lower)
    if largest.lower == 0 and gaps.tolerance is not None and largest.estimate > gaps.tolerance:
        sentences.append("With so few rows, chance alone could give that gap.")
    if low.lower > 0 and low.clearest and (low.rate, low.attribute, low.clearest) != headline:
        sentences.append(
            f"The surest gap, of at least {points(low.lower)} points, is in "
            f"{_between(low, low.clearest)}."
        )
    high = max(gaps.comparisons, key=lambda gap: gap.upper)
    if high.least_certain and (high.rate, high.attribute, high.least_certain) != headline:
        sentences.append(
            f"A gap of up to {points(high.upper)} points cannot be ruled out in "
            f"{_between(high, high.least_certain)}."
        )
    lacking = [
        f"The {rate_name(part.rate)} of {_named(part.grouping.title, name)} cannot be compared: "
        "it has no rows for that rate."
        for part in gaps.breakdowns
        if part.compared
        for name, rows, among in zip(
            part.grouping.names, part.grouping.rows, part.rows, strict=True
        )
        if rows >= gaps.min_rows and not among
    ]
    return " ".join(sentences + lacking[:1])


def _between(gap: Gap, pair: tuple[str, str]) -> str:
    high, low = (_named(gap.attribute, group) for group in pair)
    return f"the {rate_name(gap.rate)} by {gap.attribute}, between {high} and {low}"


def _named(attribute: str, group: str) -> str:
    return group if " × " in attribute else in_words(attribute, group)


def _ranges(gaps: GapFigures) -> str | None:
    """What an upper bound says nothing about."""
    cut = [f"{g.title} in {len(g)} ranges" for g in gaps.groupings if g.ranges]
    if not cut or gaps.decision == "exceeds":
        return None
    return (
        f"Numbers are compared by range: {', '.join(cut)}. If they are codes, or other ranges "
        "matter, pass them as labels."
    )


def _small_groups(gaps: GapFigures) -> str | None:
    small = gaps.too_small
    if not small:
        return None
    named = [
        f"{name} ({rows:,} row{'s' * (rows > 1)}, by {attribute})"
        for attribute, name, rows in small[:_LISTED]
    ]
    more = f"; and {len(small) - _LISTED:,} more" if len(small) > _LISTED else ""
    return (
        f"Too few rows to judge (under {gaps.min_rows:,}), so left out of the gap: "
        f"{'; '.join(named)}{more}."
    )


def _more(gaps: GapFigures) -> str | None:
    if gaps.decision != "undecided":
        return None
    if gaps.tolerance is not None and gaps.upper <= gaps.tolerance:
        return (
            "All other groups are within the tolerance. The small ones would need about "
            f"{gaps.rows_per_group:,} rows each. To pass without them, name the smallest group "
            "that counts with the min-rows option."
        )
    text = "More rows are needed, of the groups with the fewest above all."
    if gaps.rows_needed:
        text = f"If the rates stay as they are, about {gaps.rows_needed:,} more rows would decide."
    if gaps.too_small and gaps.small_groups_count:
        text += " The min-rows option names the smallest group that counts."
    return text
