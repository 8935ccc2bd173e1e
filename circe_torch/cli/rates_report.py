"""The report's sections on gaps: models side by side, each group's rates, and calibration."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circe_torch.cli.findings import Findings
from circe_torch.report import Page, Ranged, plain_text
from circe_torch.testing.gaps import Gap, Gaps
from circe_torch.testing.gaps.grouping import Grouping
from circe_torch.testing.gaps.plots import MAX_DRAWN
from circe_torch.testing.gaps.rates import FALSE_POSITIVE, SELECTION, TRUE_POSITIVE
from circe_torch.testing.gaps.wording import points, rate_name

_MAX_RATES = 5  # columns that fit a printed page
_MAX_TABLE_ROWS = 200
_MAX_COMPARISONS = 16
_MAX_CROSSINGS = 3
_MAX_CURVES = 8  # colours that can be told apart
_SCORE_BINS = 10
_MIN_BIN_ROWS = 20


def add_models(page: Page, findings: Findings) -> None:
    """What each model gets right, beside its gaps."""
    page.heading("The models side by side")
    rows = []
    for name, gaps in findings.models.all.items():
        row: dict[str, Any] = {"Model": name}
        if gaps.accuracy is not None and not gaps.over_all_thresholds:
            row["Accuracy"] = Ranged(f"{points(gaps.accuracy)}%")
        if (observed := _observations(findings, name)) is not None and gaps.positive:
            from sklearn.metrics import roc_auc_score

            row["AUC"] = roc_auc_score(
                observed.outcome, observed.score, sample_weight=observed.weight
            )
        row["Largest gap"] = _in_points(gaps)
        if gap := gaps.largest:
            row["In"] = f"{rate_name(gap.rate)}, by {gap.attribute}"
        rows.append(row | ({"Decision": gaps.decision} if gaps.decision else {}))
    page.table(rows)
    page.text(f"Gaps are in points. The sections below are about {findings.models.worst}.")


def add_comparisons(page: Page, gaps: Gaps) -> None:
    """The largest gap in each rate, for each attribute and crossing."""
    ranked = sorted(gaps.comparisons, key=lambda gap: (-gap.lower, -np.nan_to_num(gap.estimate)))
    if not ranked:
        return
    page.heading("The largest gap in each rate")
    page.table(
        [
            {"By": gap.attribute, "Rate": rate_name(gap.rate), "Gap": _in_points(gap)}
            | dict(zip(("Highest", "Lowest"), gap.groups or ("", ""), strict=True))
            for gap in ranked[:_MAX_COMPARISONS]
        ]
    )
    text = (
        "Gaps are in percentage points, with the surest first. The lower ends hold together, and "
        "each upper end by itself."
    )
    if len(ranked) > _MAX_COMPARISONS:
        text += f" The other {len(ranked) - _MAX_COMPARISONS:,} are in the output of --json."
    if gaps.over_all_thresholds:
        text += (
            " No threshold was given, so each gap is the largest over all thresholds. The rates "
            f"below are at the worst one, {gaps.threshold:.6g}."
        )
    page.text(text)


def add_rates(page: Page, gaps: Gaps) -> None:
    """A section for each attribute, and for the crossings with the surest gaps."""

    def surest(grouping: Grouping) -> tuple[float, float]:
        own = [gap for gap in gaps.comparisons if gap.attribute == grouping.title and gap.groups]
        return max(((gap.lower, gap.estimate) for gap in own), default=(0, 0))

    def is_headline(grouping: Grouping) -> bool:
        return gaps.largest is not None and gaps.largest.attribute == grouping.title

    alone = [grouping for grouping in gaps.groupings if len(grouping.attributes) == 1]
    crossed = sorted(gaps.groupings[len(alone) :], key=lambda g: (is_headline(g), surest(g)))
    for grouping in alone + crossed[::-1][:_MAX_CROSSINGS]:
        page.heading(("Rates by " if grouping in alone else "Crossed cells: ") + grouping.title)
        if text := _usual_gaps(gaps, grouping):
            page.text(text)
        _add_grouping(page, gaps, grouping)
        if grouping is alone[0]:
            page.note(
                f"Under each figure is its {100 * (1 - gaps.alpha):g}% interval. Those of all "
                "groups hold together, so each is wider than it would be alone. A star, or a "
                "hollow dot, marks a rate with too few rows to set the headline."
            )
    if left_out := crossed[:-_MAX_CROSSINGS]:
        titles = "; ".join(grouping.title for grouping in left_out)
        page.note(f"These crossings count too, and are in the output of --json: {titles}.")


def add_calibration(page: Page, findings: Findings, name: str) -> None:
    """Whether one score means the same outcome in every group."""
    observed, gaps = _observations(findings, name), findings.models.all[name]
    if observed is None or observed.score.nunique() <= 2:
        return
    [given] = findings.question.roles["given"]
    outcome = f"share with {given} = {gaps.positive}" if gaps.positive else f"average {given}"
    page.heading("Calibration by group")
    page.text(
        f"A score is calibrated alike if, at the same {name}, the {outcome} is the same in every "
        "group: the lines then coincide. Where groups' outcomes differ, a model cannot in general "
        "have both that and equal error rates. Calibration does not enter the decision."
    )
    few = observed.score.nunique() <= _SCORE_BINS
    bins = observed.score if few else pd.qcut(observed.score, _SCORE_BINS, duplicates="drop")
    for grouping in gaps.groupings:
        large = np.flatnonzero(grouping.rows >= gaps.min_rows)
        if len(grouping.attributes) > 1 or not len(large):
            continue
        overall = _averages(observed, [grouping.codes])
        binned = _averages(observed, [grouping.codes, bins]).query(f"rows >= {_MIN_BIN_ROWS}")
        if len(binned):
            caption = (
                f"By {grouping.title}, for at most the {_MAX_CURVES} largest groups. Each dot is "
                f"at least {_MIN_BIN_ROWS} rows with like scores, and grows with their number."
            )
            page.figure(_plot_calibration(binned, grouping, name, outcome), caption)
        titles = f"Average {name}", outcome[0].upper() + outcome[1:]
        page.table(
            [
                {grouping.title: grouping.names[group], "Rows": grouping.rows[group]}
                | dict(zip(titles, overall.loc[group, ["score", "outcome"]], strict=True))
                for group in large[:_MAX_TABLE_ROWS]
            ]
        )


def _add_grouping(page: Page, gaps: Gaps, grouping: Grouping) -> None:
    table = gaps.table[gaps.table["attribute"] == grouping.title]
    sizes = pd.Series(grouping.rows, grouping.names)
    large, small = sizes[sizes >= gaps.min_rows], sizes[sizes < gaps.min_rows]
    rates = list(table["rate"].unique())
    own = [gap for gap in gaps.comparisons if gap.attribute == grouping.title]
    widest = sorted(own, key=lambda gap: -np.nan_to_num(gap.estimate))[: _MAX_RATES - 1]
    compared = [rate for rate in rates if rate in {gap.rate for gap in widest}]
    if len(rates) > _MAX_RATES:
        page.note(f"Of {len(rates):,} rates, those with the widest gaps; --json has all.")
        rates = compared or rates[:_MAX_RATES]
    if len(large) > _MAX_TABLE_ROWS:
        extremes = {name for gap in own for name in gap.groups or ()}
        largest = large.nlargest(_MAX_TABLE_ROWS).index
        page.note(f"Of {len(large):,} groups, the largest and the extreme ones; --json has all.")
        large = large[large.index.isin(extremes) | large.index.isin(largest)]
    cells = {(row.group, row.rate): row for row in table.itertuples()}

    if len(large):
        page.table(
            [
                {"Group": name, "Rows": rows}
                | {_heading(rate): _rate(cells[name, rate]) for rate in rates}
                for name, rows in large.items()
            ]
        )
    if len(small):
        listed = "; ".join(f"{name} ({rows})" for name, rows in small[:_MAX_TABLE_ROWS].items())
        more = f"; and {len(small) - _MAX_TABLE_ROWS:,} more" * (len(small) > _MAX_TABLE_ROWS)
        page.note(f"Too few rows to judge: {listed}{more}.")
    if len(large) < 2:
        return
    caption = f"The compared rates by {grouping.title}"
    caption += f", for the {MAX_DRAWN} groups at the extremes" * (len(large) > MAX_DRAWN)
    if gaps.largest and gaps.largest.attribute == grouping.title:
        caption += ". Red marks the largest gap"
    page.figure(gaps.plot(grouping.title), caption + ".")
    if len(grouping.attributes) == 1:
        reference = table["reference"].iloc[0]
        page.table(
            [
                {f"Against {reference}": name}
                | {f"{_heading(r)}, points": _difference(cells[name, r]) for r in compared}
                | {f"{_heading(r)}, ratio": _ratio(cells[name, r]) for r in rates if r == SELECTION}
                for name in large.index.drop(reference, errors="ignore")
            ]
        )


def _usual_gaps(gaps: Gaps, grouping: Grouping) -> str:
    """The two figures that papers and `circe_torch.metrics` report."""
    spreads = {b.rate: b.spread for b in gaps.breakdowns if b.grouping is grouping}
    sentences = []
    if not math.isnan(parity := spreads.get(SELECTION, math.nan)):
        sentences.append(f"Selection rates differ by up to {points(parity)} points (parity gap).")
    odds = spreads.get(TRUE_POSITIVE, math.nan) + spreads.get(FALSE_POSITIVE, math.nan)
    if not math.isnan(odds):
        sentences.append(
            f"With {gaps.positive} as the positive class, the largest gaps in the true and in the "
            f"false positive rate add up to {points(odds)} points (odds gap)."
        )
    return " ".join(sentences)


def _heading(rate: str) -> str:
    name = rate_name(rate)
    return name[0].upper() + name[1:]


def _in_points(gap: Gap | Gaps) -> Ranged:
    if math.isnan(gap.estimate):
        return Ranged("cannot be compared")
    return Ranged(points(gap.estimate), f"{points(gap.lower)} to {points(gap.upper)}")


def _rate(row: Any) -> Ranged:
    if not row.rows:
        return Ranged("no rows")
    star = "" if row.judged else "*"
    return Ranged(f"{star}{points(row.estimate)}%", f"{points(row.lower)} to {points(row.upper)}")


def _difference(row: Any) -> Ranged:
    if math.isnan(row.difference):
        return Ranged("cannot be compared")
    ends = (f"{100 * end:+z.1f}" for end in (row.difference_lower, row.difference_upper))
    return Ranged(f"{100 * row.difference:+z.1f}", " to ".join(ends))


def _ratio(row: Any) -> Ranged:
    if not math.isfinite(row.ratio):
        return Ranged("cannot be compared")
    return Ranged(f"{row.ratio:.2f}", f"{row.ratio_lower:.2f} to {row.ratio_upper:.2f}")


def _observations(findings: Findings, name: str) -> pd.DataFrame | None:
    """The `score`, `outcome` and `weight` of the rows that count; None if these are not numbers."""
    frame, roles = findings.question.frame, findings.question.roles
    outcome = findings.models.all[name].outcome
    truth = outcome.classes.codes if outcome.classes and outcome.is_binary else outcome.numbers
    if (
        truth is None
        or len(roles["given"]) > 1
        or name not in frame
        or frame[name].dtype == "category"
    ):
        return None
    weights = frame[roles["weights"][0]] if roles["weights"] else 1.0
    rows = pd.DataFrame({"score": frame[name], "weight": weights})
    return rows[rows["weight"] > 0].assign(outcome=truth)


def _averages(observed: pd.DataFrame, keys: list[Any]) -> pd.DataFrame:
    weighted = observed[["score", "outcome"]].mul(observed["weight"], axis=0)
    sums = weighted.assign(weight=observed["weight"], rows=1).groupby(keys, observed=True).sum()
    return sums[["score", "outcome"]].div(sums["weight"], axis=0).assign(rows=sums["rows"])


def _plot_calibration(binned: pd.DataFrame, grouping: Grouping, score: str, outcome: str) -> Figure:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    drawn = binned["rows"].groupby(level=0).sum().nlargest(_MAX_CURVES).index.sort_values()
    for group in drawn:
        dots = binned.loc[group]
        label = plain_text(grouping.names[group], 28)
        [line] = axes.plot(dots["score"], dots["outcome"], linewidth=1.2, label=label)
        sizes = 6 + 50 * dots["rows"] / binned["rows"].max()
        axes.scatter(dots["score"], dots["outcome"], s=sizes, color=line.get_color())
    axes.set(xlabel=plain_text(score), ylabel=plain_text(outcome))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, title=plain_text(grouping.title, 28))
    return figure
