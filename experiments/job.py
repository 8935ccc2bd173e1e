"""One job: its folder, its Weights & Biases run and its `results.json`."""

import hashlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from .settings import SettingsError, check_settings, check_value

FORMAT_VERSION = 1
RESULTS = "results.json"
SETTINGS = "settings.json"
ERROR = "error.txt"
CHECKPOINT = "last.ckpt"


def run_job(config: DictConfig, directory: Path) -> dict[str, Any]:
    """Train or run a study in `directory`, going on from whatever an earlier attempt left there."""
    settings = _claim(directory, config)
    if (directory / RESULTS).exists():
        print(f"{directory} already holds this job's results", file=sys.stderr)
        return read_results(directory)
    (directory / ERROR).unlink(missing_ok=True)
    try:
        with _wandb_run(config, settings, directory) as run:
            check_settings(config)
            if "study" in config:
                from .study import run_study

                outcome = run_study(config, directory, run)
            else:
                from .training import train

                outcome = train(config, directory, run)
            results = {
                "format_version": FORMAT_VERSION,
                "experiment": config.experiment,
                "method": settings.get("method", {}).get("name"),
                "seed": config.seed,
                **outcome,
                "settings": settings,
            }
            _write_json(directory / RESULTS, results)
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        (directory / ERROR).write_text(f"{cause}\n\n{traceback.format_exc()}", encoding="utf-8")
        raise
    return results


def read_results(directory: Path) -> dict[str, Any]:
    """The `results.json` of a finished job."""
    path = directory / RESULTS
    results = json.loads(path.read_bytes())
    if (version := results.get("format_version")) != FORMAT_VERSION:
        raise SettingsError(f"{path} has format version {version}; only {FORMAT_VERSION} is known")
    return results


def _claim(directory: Path, config: DictConfig) -> dict[str, Any]:
    """Record the settings that decide the results, refusing a folder with another job's work."""
    settings: Any = OmegaConf.to_container(config, resolve=True)
    del settings["wandb"]
    settings.get("trainer", {}).pop("enable_progress_bar", None)
    table = Path(str(settings.get("data", {}).get("path")))
    if table.is_file():  # other rows would give another split, and mix training rows into the test
        with table.open("rb") as file:
            settings["data"]["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    path = directory / SETTINGS
    if any((directory / name).exists() for name in (RESULTS, CHECKPOINT)):
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        if changed := [key for key in earlier | settings if earlier.get(key) != settings.get(key)]:
            raise SettingsError(
                f"{directory} holds a job that differs in {', '.join(changed)}. "
                "Repeat its settings to resume it, or choose another folder."
            )
    _write_json(path, settings)
    return settings


@contextmanager
def _wandb_run(config: DictConfig, settings: dict[str, Any], directory: Path) -> Iterator[Any]:
    """A run that ends with the job, so that the next job of a sweep gets its own."""
    check_value(config, "wandb.mode")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read on import
    import wandb

    offline = config.wandb.mode != "online"
    label = settings["method"]["name"] if "method" in settings else "study"
    print(f"{config.experiment}, {label}, seed {config.seed}", file=sys.stderr)
    run = wandb.init(
        **config.wandb,
        dir=directory,
        config=settings,
        group=config.experiment,
        job_type=label,
        name=f"{config.experiment}-{label}-{config.seed}",
        settings=wandb.Settings(silent=offline, x_disable_stats=offline, console="off"),
    )
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    # JSON has no NaN or infinity: a study's undefined figures become null.
    plain = json.loads(json.dumps(content), parse_constant=lambda _: None)
    partial.write_text(json.dumps(plain, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)
