"""The `report.html` of a sweep or a study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.image import imread
from omegaconf import OmegaConf

from circe_torch.report import Page

from .figures import trade_off
from .folder import ERROR, RESULTS, read_results
from .summary import as_text, compare, study_table, study_tables

REPORT = "report.html"
READING = (
    "Figures are means ± standard deviations over seeds. The audit is SplitKCI on the test rows, "
    "and its effect size runs from 0 to 1. Finding no dependence does not prove independence."
)


def report_sweep(directory: Path) -> str:
    """Write the report of every job in a sweep's folder, and return its tables as text."""
    folders = [hydra.parent for hydra in directory.glob("*/**/.hydra")]
    folders.sort(key=lambda folder: [(len(part), part) for part in folder.parts])
    finished = {folder: read_results(folder) for folder in folders if (folder / RESULTS).exists()}
    page = Page("Sweep results", f"{len(finished)} of {len(folders)} jobs finished")
    text = []

    for comparison in compare([job for job in finished.values() if "metrics" in job]):
        table, selection = comparison.table(), comparison.selection()
        text.append(as_text(comparison.title, table, selection))
        _add_table(page, comparison.title, table)
        page.text(f"{READING} {selection}")
        page.figure(trade_off(comparison), "Bars span one standard deviation on either side.")

    studies = {folder: job for folder, job in finished.items() if "rows" in job}
    for (folder, job), (title, table) in zip(
        studies.items(), study_tables(list(studies.values())), strict=True
    ):
        text.append(as_text(title, table))
        _add_table(page, title, table)
        for name in job["figures"]:
            page.figure(_picture(folder / name), Path(name).stem)

    if failures := [_failure(folder) for folder in folders if folder not in finished]:
        text.append("\n".join(["\nUnfinished jobs", *failures]))
        page.verdict("Unfinished jobs", failures, tone="bad")
    page.write(directory / REPORT)
    return "\n".join([*text, f"\nReport: {directory / REPORT}"])


def write_study_report(
    directory: Path, title: str, rows: list[dict[str, Any]], figures: Mapping[str, Figure]
) -> None:
    """Write one study's table and figures."""
    page = Page(title)
    for name, figure in figures.items():
        page.figure(figure, name)
    _add_table(page, "Results", study_table(rows))
    page.write(directory / REPORT)


def _add_table(page: Page, title: str, table: pd.DataFrame) -> None:
    page.heading(title)
    page.table(table.to_dict("records"))


def _picture(path: Path) -> Figure:
    pixels = imread(path)
    figure = Figure(figsize=(pixels.shape[1] / 150, pixels.shape[0] / 150))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(pixels, interpolation="none")
    axes.set_axis_off()
    return figure


def _failure(folder: Path) -> str:
    overrides = " ".join(map(str, OmegaConf.load(folder / ".hydra" / "overrides.yaml")))
    error = folder / ERROR
    cause = error.read_text(encoding="utf-8").splitlines()[0] if error.exists() else "interrupted"
    return f"{folder} ({overrides}): {cause}"
