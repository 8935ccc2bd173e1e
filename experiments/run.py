"""The `circe-run` command. Heavy imports wait until a job starts, so that `--help` is quick."""

import io
import sys
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from .settings import SettingsError


class SweepWatcher(Callback):
    """Notes where a sweep writes, since Hydra calls no hook at its end if a job has failed."""

    started: ClassVar[list[Path]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.started.append(Path(config.hydra.sweep.dir))


@hydra.main(config_path="pkg://circe_torch.configs", config_name="config", version_base="1.3")
def launch(config: DictConfig) -> None:
    from .job import run_job

    context = HydraConfig.get()
    directory = Path(context.runtime.output_dir)
    swept = context.mode == RunMode.MULTIRUN
    joblib = swept and context.runtime.choices.get("hydra/launcher") == "joblib"
    if joblib and "trainer" in config and config.trainer.get("strategy") == "ddp_spawn":
        raise SettingsError(
            "trainer=ddp cannot start its processes from the workers of hydra/launcher=joblib: "
            "leave out one of the two, or use hydra/launcher=submitit_local"
        )
    try:
        results = run_job(config, directory)
    except (KeyboardInterrupt, SystemExit):
        key, folder = ("sweep", context.sweep.dir) if swept else ("run", directory)
        print(f"\nTo resume, repeat the command with hydra.{key}.dir={folder}", file=sys.stderr)
        sys.exit(1)  # on SIGTERM, Lightning would exit as if all had gone well
    if not swept:
        from .summary import describe_job

        print(f"{describe_job(results)}\n\nSaved in {directory}")


def main() -> None:
    """Run one job or a sweep; a sweep ends with a table and a report, whatever its jobs did."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some letters
    try:
        launch()
    finally:
        while SweepWatcher.started:
            directory = SweepWatcher.started.pop()
            if any(directory.glob("*/**/.hydra")):
                from .report import report_sweep

                print(report_sweep(directory))
