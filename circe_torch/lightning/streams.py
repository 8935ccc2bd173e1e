"""Letting the penalty's fit read a training stream without using it up."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from circe_torch.streams import ReadAhead, may_run_dry


def read_streams_ahead(trainer: Trainer) -> None:
    """Let `sample_labels` read a training stream without using it up.

    Call this from the `setup` of your own LightningModule if its data can be read only once; the
    modules of this package do so themselves.
    """
    trainer.strategy.process_dataloader = partial(_process, trainer)  # type: ignore[method-assign]


def _process(trainer: Trainer, loader: Iterable[Any]) -> object:
    processed = type(trainer.strategy).process_dataloader(trainer.strategy, loader)
    # A loader with a state can start again, and Lightning must see it to save that state.
    wrap = trainer.training and may_run_dry(loader) and not hasattr(loader, "state_dict")
    return ReadAhead(processed) if wrap else processed
