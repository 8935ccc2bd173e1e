"""Draw docs/shortcut.svg: the two runs of the manual's example on coloured digits."""

from pathlib import Path
from typing import Any

import torch
from circe_torch.experiments.data.digits import coloured_digits
from circe_torch.experiments.models import convnet
from lightning.pytorch import Callback, Trainer
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

from circe_torch import DomainShiftModule

DIGITS = coloured_digits(seed=7000)
LINES = {
    "true": ("loss on shifted images", "#c0392b", "-"),
    "val/shifted_loss": ("val/shifted_loss, its estimate", "#c0392b", ":"),
    "val/loss": ("val/loss", "#555555", "-"),
}


class Curves(Callback):
    """Notes the logged metrics after each epoch, and the true loss on the shifted images."""

    def __init__(self) -> None:
        self.epochs: list[dict[str, Any]] = []

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        assert DIGITS.shifted is not None
        images, classes, _ = DIGITS.shifted[:]
        true = module.task_losses(module(images), classes).mean().item()
        self.epochs.append({**trainer.callback_metrics, "true": true})


def main() -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for weight, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        torch.manual_seed(0)
        network, curves = convnet((3, 8, 8), 10), Curves()
        Trainer(max_epochs=40, callbacks=curves, logger=False, enable_checkpointing=False).fit(
            DomainShiftModule(network, task="multiclass", weight=weight, learning_rate=3e-3),
            DataLoader(TensorDataset(*DIGITS.train[:]), 128, shuffle=True),
            DataLoader(TensorDataset(*DIGITS.validation[:]), 256),
        )
        for name, (label, colour, style) in LINES.items():
            if name in curves.epochs[0]:
                axes.plot([epoch[name] for epoch in curves.epochs], style, c=colour, label=label)
        axes.set(xlabel="epoch", ylabel="" if weight else "cross-entropy")
        axes.set_title("The default" if weight else "Plain training", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    axes.set_ylim(bottom=0)
    figure.savefig(Path(__file__).parents[2] / "docs/shortcut.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
