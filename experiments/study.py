"""Run a study: a function that returns the rows of a table and a dict of figures."""

from pathlib import Path
from typing import Any

import wandb
from hydra.utils import instantiate
from omegaconf import DictConfig

from .report import write_study_report


def run_study(config: DictConfig, directory: Path, run: Any) -> dict[str, Any]:
    """Save the study's figures and report, log them, and return its part of `results.json`."""
    rows, figures = instantiate(config.study, _convert_="all")
    for name, figure in figures.items():
        path = directory / f"{name}.png"
        figure.savefig(path, dpi=150, bbox_inches="tight")
        run.log({name: wandb.Image(str(path))})
    run.summary["rows"] = rows
    write_study_report(directory, config.experiment, rows, figures)
    return {"rows": rows, "figures": [f"{name}.png" for name in figures]}
