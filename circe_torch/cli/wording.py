"""An audit's outcome in words that need no statistics."""

import textwrap

from circe_torch.cli.findings import Finding, Findings

_ALL_EXPLAINED = 0.99  # R²
_FEW = 4  # columns, to be named one by one
_SOLID_GROUP = 30  # rows; a smaller group's average is too noisy to headline


def summary(findings: Findings) -> str:
    """What the command prints."""
    paragraphs = [headline(findings), *details(findings)]
    blocks = [textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in paragraphs]
    if len(findings.tests) > 1:
        width = max(len(subject(test)) for test in findings.tests)
        lines = [
            f"  {subject(test):{width}}  {outcome(test):19}  p = {test.p_value:.3g}"
            for test in findings.tests
        ]
        blocks.append("\n".join([f"Corrected for running {len(lines)} tests:", *lines]))
    read_as = "; ".join(f"{role}: {kind}" for role, kind in findings.overall.columns.items())
    blocks.append(f"{provenance(findings)}\nRead as {read_as}.")
    return "\n\n".join(blocks)


def headline(findings: Findings) -> str:
    """The verdict in one sentence."""
    roles = findings.question.roles
    features = listing(roles["features"], "and")
    if not findings.rejected:
        return (
            f"No dependence found: these rows show no clear link between {features} and "
            f"{listing(roles['nuisance'], 'or')}{among(findings)}."
        )
    culprits = [test.columns[0] for test in findings.tests[1:] if test.rejected]
    nuisance = listing(culprits or roles["nuisance"], "and")
    together = " taken together" if len(roles["nuisance"]) > 1 and not culprits else ""
    verb = "is" if len(roles["features"]) == 1 else "are"
    even = among(findings) and f", even{among(findings)}"
    return f"Dependence found: {features} {verb} related to {nuisance}{together}{even}."


def details(findings: Findings) -> list[str]:
    """How strong the evidence is, how large the effect, and what neither of them means."""
    result = findings.overall
    evidence = (
        "If there were no link, chance alone would give evidence this strong in no more than about "
        f"{_percent(result.p_value)} of such tables (p = {result.p_value:.3g}). The audit raises "
        f"the alarm at {_percent(result.alpha)} or less."
    )
    if not findings.rejected:
        caveat = f"This is no proof of independence: {result.n:,} rows can miss a weak link."
        return [evidence, caveat, *_blind_spots(findings)]
    size = []
    if result.effect_size is not None:
        joint = " of all the nuisances together" if len(findings.tests) > 1 else ""
        size = [
            f"The effect size{joint} is {result.effect_size:.3f} on the scale of a squared "
            "correlation, where 0 is none and 1 the most."
        ]
    found = [test.columns[0] for test in findings.tests if test.rejected and len(test.columns) == 1]
    gaps = filter(None, (_widest_gap(findings, name) for name in found))
    caveat = "The audit shows that there is a link, not what causes it."
    return [evidence, *size, *gaps, caveat]


def provenance(findings: Findings) -> str:
    """The test, and the rows that it ran on."""
    question = findings.question
    text = f"{findings.overall.method} on {findings.overall.n:,} rows of {question.source}"
    if question.roles["groups"]:
        text += f", grouped by {question.roles['groups'][0]}"
    if question.dropped_rows:
        text += f"; {question.dropped_rows:,} more were left out for a missing value"
    return text + "."


def among(findings: Findings) -> str:
    """The rows that are compared with each other, as a phrase to append."""
    given = findings.question.roles["given"]
    return f" among rows with the same {listing(given, 'and')}" if given else ""


def subject(test: Finding) -> str:
    """What one of several tests is about."""
    return test.columns[0] if len(test.columns) == 1 else "all together"


def outcome(test: Finding) -> str:
    """What one of several tests found."""
    return "dependence found" if test.rejected else "no dependence found"


def listing(names: list[str], conjunction: str) -> str:
    """Names in a sentence.

    Example:
        >>> listing(["race", "sex", "age"], "or")
        'race, sex or age'
    """
    if len(names) > _FEW:
        return f"the {len(names):,} columns {names[0]} to {names[-1]}"
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _blind_spots(findings: Findings) -> list[str]:
    """Reasons why the test could not have found anything, lest its silence reassure."""
    frame, roles = findings.question.frame, findings.question.roles
    notes = []
    for names in (roles["features"], *(test.columns for test in findings.tests)):
        values = frame[names].to_numpy()
        if (values == values[0]).all():
            notes.append(
                f"Nothing could be compared: every row has the same {listing(names, 'and')}."
            )
    for test in findings.tests:
        for role, share in test.result.regression_quality.items():
            if share > _ALL_EXPLAINED:
                notes.append(
                    f"Little could be compared: {test.result.names[role]} hardly varies"
                    f"{among(findings)}."
                )
    return list(dict.fromkeys(notes))


def _widest_gap(findings: Findings, nuisance: str) -> str | None:
    if len(findings.question.roles["features"]) > _FEW:
        return None  # the widest of many gaps is overstated, and names a column that no one knows
    gaps = findings.gaps[nuisance]
    table = gaps.table[gaps.table["rows"] >= _SOLID_GROUP].dropna().sort_values("gap")
    if len(table) < 2:
        return None
    low, high = table.iloc[0], table.iloc[-1]
    # The dependence may lie in the spread or the shape, and leave the averages alike.
    if high["gap"] - low["gap"] <= 2 * (high["error"] + low["error"]):
        return None
    return (
        f"On average {gaps.feature} is {_rounded(high['gap'] - low['gap'], 3)} higher where "
        f"{nuisance} is {high.name} than where it is {low.name}"
        f"{among(findings) and ',' + among(findings)}."
    )


def _percent(share: float) -> str:
    return f"{_rounded(100 * share, 2)}%"


def _rounded(value: float, digits: int) -> str:
    return f"{float(f'{value:.{digits}g}'):,.15g}"
