"""Carrying the global random state through a checkpoint, which Lightning does not."""

import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from circe_torch.batches import gather
from circe_torch.lightning.loaders import name_loaders

_KEY = "random_states"


class RandomStates:
    """Makes a resumed run shuffle and drop out as an unbroken one. Methods are named for hooks."""

    def __init__(self) -> None:
        self._restored: dict[str, Any] | None = None

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Add every rank's state to a checkpoint that training can resume from."""
        if "optimizer_states" in checkpoint:
            state = get_random_state(trainer.strategy.root_device)
            checkpoint[_KEY] = gather(state) if trainer.world_size > 1 else [state]

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Take this rank's state, if training resumes on as many ranks as before."""
        states = checkpoint.get(_KEY, [])
        if trainer.state.fn == "fit" and len(states) == trainer.world_size:
            self._restored = states[trainer.global_rank]
            self.on_fit_start(trainer)  # FSDP and DeepSpeed load after that hook

    def on_fit_start(self, trainer: Trainer) -> None:
        """Set the state, just before Lightning starts the first pass over the training loader."""
        if self._restored is not None:
            set_random_state(self._restored, trainer.strategy.root_device)

    def on_train_start(self, trainer: Trainer) -> None:
        """Undo the random draw with which a loader seeds its workers, where these persist.

        An unbroken run made that draw once, long ago; a resumed one has to start workers again.
        """
        if self._restored is None:
            return
        with isolate_rng():
            for loader in _with_persistent_workers(trainer.val_dataloaders):
                iter(loader)
        if loaders := _with_persistent_workers(trainer.train_dataloader):
            self.on_fit_start(trainer)
            for loader in loaders:
                iter(loader)  # restarts the very iterator that Lightning holds
        self._restored = None


def _with_persistent_workers(loaders: Any) -> list[Any]:
    return [
        loader
        for _, loader in name_loaders(loaders, "")
        if getattr(loader, "persistent_workers", False)
        and not isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)
        and not hasattr(loader, "state_dict")  # Lightning has restored its position
    ]


def get_random_state(device: torch.device) -> dict[str, Any]:
    """The state of Python's, NumPy's, PyTorch's and `device`'s generators, as plain data."""
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "cpu": torch.get_rng_state(),
    }
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore what `get_random_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
