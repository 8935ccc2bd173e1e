"""The audit's HTML page."""

import hashlib
from itertools import groupby
from typing import Any

import pandas as pd

from circe_torch import __version__
from circe_torch.cli import rates_report, wording
from circe_torch.cli.findings import Findings
from circe_torch.report import Page, Ranged

_MAX_LISTED = 8  # labels, or like columns, to be listed one by one
_TONES: dict[Any, Any] = {
    None: "neutral",
    "within": "good",
    "undecided": "doubtful",
    "exceeds": "bad",
}


def build_report(findings: Findings, command: str) -> Page:
    """The decision and the largest gap first, then the rates, the test, and what was read."""
    page = Page(f"Audit of {findings.question.source}", wording.provenance(findings))
    models = findings.models
    if models.gaps and models.worst:
        headline, *details = wording.gap_paragraphs(findings)
        if models.gaps.decision is None:
            headline, stop, rest = headline.partition(". ")
            headline, details = headline + stop.strip(), [rest, *details]
        page.verdict(headline, details, _TONES[models.gaps.decision])
        if len(models.all) > 1:
            rates_report.add_models(page, findings)
        rates_report.add_comparisons(page, models.gaps)
        rates_report.add_rates(page, models.gaps)
        rates_report.add_calibration(page, findings, models.worst)
        page.heading("Is there any dependence at all?")
        page.text("This test looks for a link of any kind and size. It does not enter the gaps.")
    _add_tests(page, findings)
    _add_evidence(page, findings)
    _add_regressions(page, findings)
    page.heading("How each column was read")
    page.text(
        "The test only tells labels apart, while numbers also have an order. The gaps take a "
        "numeric score in its order either way. --labels and --numbers override."
    )
    page.table(_describe_columns(findings))
    if models.unmeasured:
        page.note(f"No gaps were measured: {models.unmeasured}.")
    page.heading("To repeat this audit")
    page.note(f"Version {__version__}: {command}")
    for path in findings.question.paths:
        with path.open("rb") as file:
            page.note(f"SHA-256 of {path.name}: {hashlib.file_digest(file, 'sha256').hexdigest()}")
    return page


def _add_tests(page: Page, findings: Findings) -> None:
    tone: Any = "bad" if findings.rejected else "doubtful" if findings.inconclusive else "neutral"
    gated = findings.models.gaps is not None and findings.models.gaps.decision is not None
    page.verdict(
        wording.headline(findings), wording.details(findings), "neutral" if gated else tone
    )
    several = len(findings.tests) > 1
    rows = []
    for test in findings.tests:
        row = {"Nuisance": wording.subject(test), "Outcome": wording.outcome(test)}
        alone = {"p before correction": test.result.p_value} if several else {}
        rows.append(row | {"Effect size": test.result.effect_size, "p": test.p_value} | alone)
    page.table(rows)
    page.text(
        "The effect size is near 0 without dependence and at most 1, whatever the number of rows."
        + " The p-values are corrected, by Holm's method, for running several tests." * several
    )


def _add_evidence(page: Page, findings: Findings) -> None:
    strongest = min(findings.tests, key=lambda test: test.p_value)
    result = strongest.result
    if result.null_draws is None:
        return
    page.heading("The evidence" if result.profile is None else "Where the dependence sits")
    caption = (
        f"The test of {wording.listing(strongest.columns, 'and')}: the statistic of this table, "
        "against those that chance alone gives."
    )
    if result.profile is not None:
        caption += (
            f" On the right, the effect size along {result.profile.column}; a dot well above its "
            "bar marks rows in which the dependence is clear."
        )
    page.figure(result.plot(), caption)


def _add_regressions(page: Page, findings: Findings) -> None:
    rows = {
        test.result.names[role]: quality
        for test in findings.tests
        for role, quality in test.result.regression_quality.items()
    }
    if not rows:
        return
    given = wording.listing(findings.question.roles["given"], "and")
    page.heading("The regressions")
    page.text(
        f"The test first removes what {given} predicts of each side, and compares what is left. "
        "A share near 0 is no fault: there was little to remove. A share near 1 leaves little to "
        "compare, so that small errors in this step can pass for dependence. Well below 0, the "
        "regression failed, and the verdict is in doubt."
    )
    shares = {name: Ranged(f"{share:z.3f}") for name, share in rows.items()}
    page.table([{"Columns": name, "Share predicted (R²)": cell} for name, cell in shares.items()])


def _describe_columns(findings: Findings) -> list[dict[str, Any]]:
    question, rows = findings.question, []
    for role, names in question.roles.items():
        variable = question.read(role)
        kinds = [variable.select([j]).schema.describe() for j in range(len(names))]
        for kind, run in groupby(zip(names, kinds, strict=True), lambda pair: pair[1]):
            alike, is_label = [name for name, _ in run], kind == "labels"
            pooled = len(alike) > _MAX_LISTED and not is_label
            for block in [alike] if pooled else [[name] for name in alike]:
                rows.append(
                    {
                        "Column": wording.listing(block, "and"),
                        "Role": role,
                        "Read as": kind,
                        "Values": _describe_values(question.frame[block], is_label),
                    }
                )
    return rows


def _describe_values(frame: pd.DataFrame, is_label: bool) -> str:
    if not is_label:
        return f"from {frame.min().min():,.6g} to {frame.max().max():,.6g}"
    counts = frame.iloc[:, 0].value_counts()
    if len(counts) > _MAX_LISTED**2:  # identifiers, which a report should not pass on
        return f"{len(counts):,} different"
    listed = [f"{label} ({count:,})" for label, count in counts.head(_MAX_LISTED).items()]
    rest = len(counts) - len(listed)
    return ", ".join(listed) + (f" and {rest:,} more" if rest else "")
