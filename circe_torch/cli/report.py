"""The audit's HTML page."""

from itertools import groupby
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from circe_torch import __version__, metrics
from circe_torch.cli import wording
from circe_torch.cli.findings import Findings, read_columns
from circe_torch.cli.gaps import Gaps
from circe_torch.report import Page, plain_text

_MAX_CLASSES = 4  # of `given`, to get a column each in the table of groups
_MAX_LISTED = 8  # labels, or like columns, to be listed one by one


def build_report(findings: Findings) -> Page:
    """The verdict first, then ever more technical sections."""
    page = Page(f"Audit of {findings.question.source}", wording.provenance(findings))
    page.verdict(wording.headline(findings), wording.details(findings), findings.rejected)
    _add_tests(page, findings)
    for nuisance, gaps in findings.gaps.items():
        _add_gaps(page, findings, nuisance, gaps)
    _add_evidence(page, findings)
    _add_regressions(page, findings)
    page.heading("How each column was read")
    page.text(
        "Labels are only told apart; numbers also have an order. --labels and --numbers override."
    )
    page.table(_describe_columns(findings))
    page.text(f"Made by circe-audit {__version__}.")
    return page


def _add_tests(page: Page, findings: Findings) -> None:
    page.heading("Tests and effect sizes")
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


def _add_gaps(page: Page, findings: Findings, nuisance: str, gaps: Gaps) -> None:
    question, table = findings.question, gaps.table
    page.heading(f"Gaps by {nuisance}")
    among = wording.among(findings)
    text = f"A gap is how far a group's {gaps.feature} lies above the average{among}."
    if len(question.roles["features"]) > 1:
        text += " Of all the features its gaps are the widest, partly by chance."
    if table["gap"].isna().all():
        text += " The gaps cannot be measured: the given columns reveal some of the groups."
    page.text(text)

    columns = {"Group": table.index, "Rows": table["rows"], "Average": table["mean"]}
    given = question.frame[question.roles["given"]]
    if given.shape[1] == 1 and given.iloc[:, 0].nunique() <= _MAX_CLASSES:
        for label, values in gaps.values.groupby(given.iloc[:, 0], observed=True):
            title = f"Average where {given.columns[0]} is {label}"
            columns[title] = values.groupby(gaps.groups, observed=False).mean()
    page.table(pd.DataFrame(columns | {"Gap": table["gap"]}).to_dict("records"))

    if rates := _describe_rates(findings, nuisance):
        page.text(rates)
    if table["gap"].notna().all():
        # The errors assume independent rows, which --groups denies.
        ranges = not question.roles["groups"]
        caption = f"Each group's gap in {gaps.feature}" + ", with its 95% range" * ranges + "."
        page.figure(_plot_gaps(gaps, ranges), caption)


def _describe_rates(findings: Findings, nuisance: str) -> str | None:
    """The usual fairness gaps, where the feature is a yes-or-no decision."""
    question = findings.question
    features, given = (question.frame[question.roles[role]] for role in ("features", "given"))
    if features.shape[1] != 1 or features.iloc[:, 0].nunique() != 2:
        return None
    decisions, groups = features.iloc[:, 0], findings.gaps[nuisance].groups
    parity = metrics.parity_gap(decisions, groups)
    text = f"Decision rates differ between groups by up to {100 * parity:.1f} points (parity gap)."
    if given.shape[1] == 1 and set(given.iloc[:, 0]) == set(decisions):
        odds = metrics.odds_gap(decisions, groups, given=given.iloc[:, 0])
        text += (
            " The widest gaps in the true and in the false positive rate add up to "
            f"{100 * odds:.1f} points (odds gap)."
        )
    return text


def _plot_gaps(gaps: Gaps, ranges: bool) -> Figure:
    table = gaps.table
    figure = Figure(figsize=(7.5, 0.9 + 0.3 * len(table)), layout="constrained")
    axes = figure.subplots()
    places = range(len(table))
    axes.axvline(0, color="grey", linewidth=0.8)
    errors = 1.96 * table["error"] if ranges else None
    axes.errorbar(table["gap"], places, xerr=errors, fmt="o", color="#2f6fb3")
    axes.set_yticks(places, [plain_text(name) for name in table.index])
    axes.set(xlabel=f"gap in {plain_text(gaps.feature)}", ylim=(len(table) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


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
    page.table([{"Columns": name, "Share predicted (R²)": share} for name, share in rows.items()])


def _describe_columns(findings: Findings) -> list[dict[str, Any]]:
    question, rows = findings.question, []
    for role, names in question.roles.items():
        labels = {names[j] for j in read_columns(question, role).schema.labels}
        for is_label, run in groupby(names, lambda name: name in labels or role == "groups"):  # noqa: B023
            alike = list(run)
            pooled = len(alike) > _MAX_LISTED and not is_label
            for block in [alike] if pooled else [[name] for name in alike]:
                rows.append(
                    {
                        "Column": wording.listing(block, "and"),
                        "Role": role,
                        "Read as": "labels" if is_label else "numbers",
                        "Values": _describe_values(question.frame[block], is_label),
                    }
                )
    return rows


def _describe_values(frame: pd.DataFrame, is_label: bool) -> str:
    if not is_label:
        return f"from {frame.min().min():,.6g} to {frame.max().max():,.6g}"
    counts = frame.iloc[:, 0].value_counts()
    listed = [f"{label} ({count:,})" for label, count in counts.head(_MAX_LISTED).items()]
    rest = len(counts) - len(listed)
    return ", ".join(listed) + (f" and {rest:,} more" if rest else "")
