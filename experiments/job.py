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

from .folder import CHECKPOINT, ERROR, FORMAT_VERSION, RESULTS, SETTINGS, read_results, write_json
from .settings import SettingsError, check_settings, check_value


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
            write_json(directory / RESULTS, results)
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        (directory / ERROR).write_text(f"{cause}\n\n{traceback.format_exc()}", encoding="utf-8")
        raise
    return results


def _claim(directory: Path, config: DictConfig) -> dict[str, Any]:
    """Record the settings that decide the results, refusing a folder with another job's work."""
    settings: Any = OmegaConf.to_container(config, resolve=True)
    del settings["wandb"]
    settings.get("trainer", {}).pop("enable_progress_bar", None)
    # Other rows would give another split, and mix training rows into the test.
    for key, digest in (("path", "sha256"), ("embeddings", "embeddings_sha256")):
        if (source := Path(str(settings.get("data", {}).get(key)))).is_file():
            with source.open("rb") as file:
                settings["data"][digest] = hashlib.file_digest(file, "sha256").hexdigest()
    path = directory / SETTINGS
    if any((directory / name).exists() for name in (RESULTS, CHECKPOINT)):
        earlier = _set_only(json.loads(path.read_bytes()) if path.exists() else {})
        now = _set_only(settings)
        if changed := [key for key in earlier | now if earlier.get(key) != now.get(key)]:
            raise SettingsError(
                f"{directory} holds a job that differs in {', '.join(changed)}. "
                "Repeat its settings to resume it, or choose another folder."
            )
    write_json(path, settings)
    return settings


def _set_only(settings: Any) -> Any:
    """Without the options that are null, which the job of an earlier version may not have had."""
    if not isinstance(settings, dict):
        return settings
    return {key: _set_only(value) for key, value in settings.items() if value is not None}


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
        dir=str(directory),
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
