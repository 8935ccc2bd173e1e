"""Lightning callbacks for a budget that is counted in steps."""

import math
import sys
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm


class CosineSchedule(Callback):
    """Lowers every learning rate to zero along half a cosine, whichever module is trained."""

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        factor = (1 + math.cos(math.pi * trainer.global_step / trainer.max_steps)) / 2
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = factor * group.setdefault("initial_lr", group["lr"])


class StepProgress(Callback):
    """One bar for the whole run, where Lightning's starts again with each short epoch."""

    bar: tqdm

    def on_train_start(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        self.bar = tqdm(
            desc="  training",
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 5,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_end(self, *args: Any) -> None:  # type: ignore[override]
        self.bar.close()
        del self.bar
