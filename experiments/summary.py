"""Tables of results, with the jobs that differ only in their seed averaged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

Results = dict[str, Any]

SHOWN = (
    *("test/mse", "shifted/mse", "test/accuracy", "shifted/accuracy"),
    *("test/auc", "test/odds_gap", "test/nuisance_r2", "effect size"),
)
UNVARIED = (
    "seed",
    "data.seed",
    "data.sha256",
    "study.seed",
    "method.name",
    "method.weight",
    "method.tolerance",
)


@dataclass(frozen=True)
class Comparison:
    """Training jobs on one task with one budget: a row per method, weight and seed."""

    title: str
    jobs: pd.DataFrame

    def variants(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """Each method and weight, with its jobs."""
        for (method, weight), jobs in self.jobs.groupby(["method", "weight"], sort=False):
            yield str(method), str(weight), jobs

    def table(self) -> pd.DataFrame:
        """Means ± standard deviations over seeds, and the audits' verdicts, as text."""
        rows = []
        for method, weight, jobs in self.variants():
            row = {"method": method, "weight": weight, "seeds": len(jobs)}
            row |= {name: _spread(jobs[name]) for name in SHOWN if name in jobs}
            row |= self._gap_closed(jobs)
            row["median p"] = f"{jobs['p_value'].median():.3f}"
            row["audit"] = _verdict(jobs["rejected"])
            rows.append(row)
        return pd.DataFrame(rows).fillna("")

    def selection(self) -> str:
        """How each method's model was chosen."""
        methods = self.jobs.groupby("selection", sort=False)["method"].unique()
        rules = " ".join(f"{', '.join(names)}: {rule}." for rule, names in methods.items())
        return f"Selection, without test or shifted rows. {rules}"

    def _gap_closed(self, jobs: pd.DataFrame) -> dict[str, str]:
        """(plain − method) / (plain − oracle) on shifted rows, over the seeds all three ran."""
        metric = next((name for name in SHOWN if name.startswith("shifted/") and name in jobs), "")
        if not metric:
            return {}
        plain, oracle = (
            self.jobs[self.jobs["name"] == name].drop_duplicates("seed")
            for name in ("erm", "oracle")
        )
        scores = [part.set_index("seed")[metric] for part in (plain, jobs, oracle)]
        worst, own, best = pd.concat(scores, axis="columns", join="inner").mean()
        return (
            {"gap closed": f"{(worst - own) / (worst - best):z.0%}"}
            if abs(worst - best) > 0
            else {}
        )


def compare(jobs: Sequence[Results]) -> list[Comparison]:
    """Sort training jobs into groups in which everything but the method and seed is equal."""
    comparisons = []
    for experiment, results in _by_experiment(jobs).items():
        settings = _flat_settings(results)
        of_method = settings.columns.str.startswith("method.")
        frame = pd.DataFrame([_job_row(job) for job in results])
        for name, rows in frame.groupby("method").groups.items():
            frame.loc[rows, "method"] = _label(str(name), settings.loc[rows, of_method])
        frame["title"] = _label(experiment, settings.loc[:, ~of_method])
        # Sweeping weights repeats the methods that have none; the repeats are no new evidence.
        frame = frame.drop_duplicates(["title", "method", "weight", "seed"])
        for title, part in frame.groupby("title", sort=False):
            comparisons.append(Comparison(str(title), part.dropna(axis="columns", how="all")))
    return comparisons


def study_tables(jobs: Sequence[Results]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each study's rows, titled by the settings that set it apart."""
    titles = {
        experiment: iter(_label(experiment, _flat_settings(results)))
        for experiment, results in _by_experiment(jobs).items()
    }
    for job in jobs:
        yield f"{next(titles[job['experiment']])}, seed {job['seed']}", study_table(job["rows"])


def study_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """A study's rows as text."""
    return pd.DataFrame(rows, dtype=object).fillna("").map(_cell)


def describe_job(results: Results) -> str:
    """What `circe-run` prints when a single job ends."""
    if "rows" in results:
        return as_text(*next(study_tables([results])))
    (comparison,) = compare([results])
    note = f"{comparison.selection()}\n{results['audit']['verdict']}"
    from circe_torch.tasks import describe_collapse  # late, since it imports torch

    metrics = results["metrics"].items()
    scores = {name.removeprefix("test/"): value for name, value in metrics}
    if collapse := describe_collapse(scores):
        note += f"\nWarning: {collapse}"
    return as_text(comparison.title, comparison.table(), note)


def as_text(title: str, table: pd.DataFrame, note: str = "") -> str:
    widths = {name: max(len(str(cell)) for cell in [name, *table[name]]) + 1 for name in table}
    return f"\n{title}\n{table.to_string(index=False, col_space=widths)}\n{note}".rstrip()


def _by_experiment(jobs: Sequence[Results]) -> dict[str, list[Results]]:
    groups: dict[str, list[Results]] = {}
    for job in jobs:
        groups.setdefault(job["experiment"], []).append(job)
    return groups


def _flat_settings(jobs: Sequence[Results]) -> pd.DataFrame:
    settings = pd.json_normalize([job["settings"] for job in jobs])
    return settings.drop(columns=list(UNVARIED), errors="ignore").map(str)


def _label(name: str, settings: pd.DataFrame) -> list[str]:
    varied = [key for key in settings if settings[key].nunique() > 1]
    return [
        " ".join([name, *(f"{key}={row[key]}" for key in varied if row[key] != "nan")])
        for _, row in settings.iterrows()
    ]


def _job_row(job: Results) -> dict[str, Any]:
    audit = job["audit"]
    return {
        **{key: job[key] for key in ("method", "selection")},
        "name": job["method"],
        "seed": f"{job['seed']} {job['settings'].get('data', {}).get('seed')}",
        "weight": _weight(job),
        **job["metrics"],
        "effect size": audit["effect_size"],
        "p_value": audit["p_value"],
        "rejected": audit["rejected"],
    }


def _weight(job: Results) -> str:
    tolerance = job["settings"]["method"]["tolerance"]
    if job["weight"] == "auto" and tolerance:
        return f"auto {tolerance:g}"
    return "" if job["weight"] is None else _cell(job["weight"])


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _spread(values: pd.Series) -> str:
    mean = f"{values.mean():z.3f}"
    return mean if len(values) == 1 else f"{mean} ± {values.std():.3f}"


def _verdict(rejected: pd.Series) -> str:
    if not rejected.any():
        return "no dependence found"
    return (
        "dependent" if len(rejected) == 1 else f"dependent in {rejected.sum()} of {len(rejected)}"
    )
