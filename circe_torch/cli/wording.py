"""An audit's outcome in words that need no statistics."""

import textwrap

from circe_torch.cli.findings import Finding, Findings
from circe_torch.testing.gaps.wording import describe, points

_ALL_EXPLAINED = 0.99  # R²
_OFTEN = 0.5  # a p-value above this is not worth a percentage
_FEW = 4  # columns, to be named one by one


def summary(findings: Findings) -> str:
    """What the command prints. Under a tolerance the gaps come first, and otherwise the test."""
    test = [_wrap(paragraph) for paragraph in (headline(findings), *details(findings))]
    if len(findings.tests) > 1:
        width = max(len(subject(test)) for test in findings.tests)
        lines = [
            f"  {subject(test):{width}}  {outcome(test):19}  p = {test.p_value:.3g}"
            for test in findings.tests
        ]
        test.append("\n".join([f"Corrected for running {len(lines)} tests:", *lines]))
    gaps = [_wrap(paragraph) for paragraph in gap_paragraphs(findings)]
    if len(findings.models.all) > 1:
        gaps.append(_side_by_side(findings))
    gated = findings.models.gaps is not None and findings.models.gaps.decision is not None
    read_as = "; ".join(f"{role}: {kind}" for role, kind in findings.overall.columns.items())
    footer = f"{provenance(findings)}\nRead as {read_as}."
    if findings.models.unmeasured:
        gaps.append(_wrap(f"No gaps were measured: {findings.models.unmeasured}."))
    return "\n\n".join([*(gaps + test if gated else test + gaps), footer])


def gap_paragraphs(findings: Findings) -> list[str]:
    """The decision and the largest gap; nothing if no gaps were measured."""
    models = findings.models
    if models.gaps is None:
        return []
    first, *rest = describe(models.gaps)
    whose = [f"These figures are of the model {models.worst}."] if len(models.all) > 1 else []
    return [first, *whose, *rest]


def headline(findings: Findings) -> str:
    """The verdict in one sentence."""
    roles = findings.question.roles
    features = listing(roles["features"], "and")
    if findings.inconclusive:
        return (
            f"Inconclusive: these rows cannot tell whether there is a link between {features} and "
            f"{listing(roles['nuisance'], 'or')}{among(findings)}."
        )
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
    if findings.inconclusive:  # the test itself knows why
        unsure = next(test.result for test in findings.tests if test.inconclusive)
        reason = unsure.verdict.partition("): ")[2]
        return [f"This is no sign of independence: {reason}"]
    chance = (
        "often"
        if result.p_value > _OFTEN
        else f"in at most {_percent(result.p_value)} of such tables"
    )
    evidence = (
        f"If there were no link, chance alone would give evidence this strong {chance} "
        f"(p = {result.p_value:.3g}). The audit raises the alarm at "
        f"{_percent(result.alpha)} or less."
    )
    if not findings.rejected:
        caveat = f"This is no proof of independence: {result.n:,} rows can miss a weak link."
        return [f"{evidence} {caveat}", *_blind_spots(findings)]
    size = []
    if result.effect_size is not None:
        joint = " of all the nuisances together" if len(findings.tests) > 1 else ""
        size = [
            f"The effect size{joint} is {result.effect_size:.3f} on the scale of a squared "
            "correlation, where 0 is none and 1 the most."
        ]
    caveat = "The audit shows that there is a link, not what causes it."
    return [" ".join([evidence, *size, caveat])]


def provenance(findings: Findings) -> str:
    """The test, and the rows that it ran on."""
    question = findings.question
    text = f"{findings.overall.method} on {findings.overall.n:,} rows of {question.source}"
    if question.roles["groups"]:
        text += f", grouped by {question.roles['groups'][0]}"
    if question.dropped_rows:
        text += f"; {question.dropped_rows:,} more were left out for a missing value"
    if question.roles["weights"]:
        text += f"; the gaps, but not the test, are weighted by {question.roles['weights'][0]}"
    return text + "."


def among(findings: Findings) -> str:
    """The rows that are compared with each other, as a phrase to append."""
    given = findings.question.roles["given"]
    names = listing(given, "and") if given else ""
    return names and f" among rows with the same {names.removeprefix('the ')}"


def subject(test: Finding) -> str:
    """What one of several tests is about."""
    return test.columns[0] if len(test.columns) == 1 else "all together"


def outcome(test: Finding) -> str:
    """What one of several tests found."""
    if test.inconclusive:
        return "inconclusive"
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


def _side_by_side(findings: Findings) -> str:
    models = findings.models.all
    lines = ["Side by side:"]
    for name, gaps in models.items():
        interval = f"({points(gaps.lower)} to {points(gaps.upper)})"
        parts = [f"gap {points(gaps.estimate)} {interval}" if gaps.largest else "no gap measured"]
        if gaps.accuracy is not None and not gaps.over_all_thresholds:
            parts.insert(0, f"accuracy {points(gaps.accuracy)}%")
        lines.append(
            "  ".join(["", name.ljust(max(map(len, models))), *parts, gaps.decision or ""])
        )
    return "\n".join(line.rstrip() for line in lines)


def _wrap(paragraph: str) -> str:
    return textwrap.fill(paragraph, 100, break_on_hyphens=False)


def _percent(share: float) -> str:
    return f"{_rounded(100 * share, 2)}%"


def _rounded(value: float, digits: int) -> str:
    return f"{float(f'{value:.{digits}g}'):,.15g}"
