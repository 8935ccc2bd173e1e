"""Reading ahead in a stream of batches that may give each of them only once."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

# What may wait in memory for its training step: about 1,800 images of 224 pixels a side.
_MAX_WAITING_BYTES = 2**30


class ReadAhead:
    """A loader whose coming batches can be looked at, and still reach the training loop."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        self._source = iter(self.loader)
        self._waiting: deque[Any] = deque()
        self._current: list[Any] = []  # Lightning fetches one batch before training starts
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        while self._waiting or self._fetch():
            self._current = [self._waiting.popleft()]
            yield self._current[0]

    def _fetch(self) -> bool:
        for batch in self._source:
            self._waiting.append(batch)
            return True
        return False

    def preview(self) -> Iterator[Any]:
        """Copies of the current batch and the coming ones, as many as may wait in memory."""
        yield from copy.deepcopy([*self._current, *self._waiting])
        size = 0
        while size < _MAX_WAITING_BYTES and self._fetch():
            batch = self._waiting[-1]
            size += sum(leaf.nbytes for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
            yield copy.deepcopy(batch)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # asked of a blank copy
            raise AttributeError(name)
        return getattr(self.loader, name)


def read_streams_ahead(trainer: Trainer) -> None:
    """Let `sample_labels` read a training stream without using it up.

    Call this from the `setup` of your own LightningModule if its data can be read only once; the
    modules of this package do so themselves.
    """
    trainer.strategy.process_dataloader = partial(_process, trainer)  # type: ignore[method-assign]


def _process(trainer: Trainer, loader: Iterable[Any]) -> object:
    processed = type(trainer.strategy).process_dataloader(trainer.strategy, loader)
    return ReadAhead(processed) if trainer.training and _may_run_dry(loader) else processed


def _may_run_dry(loader: Any) -> bool:
    # Workers read their own copies of a data set, and a loader with a state can start again.
    if getattr(loader, "num_workers", 0) or hasattr(loader, "state_dict"):
        return False
    return isinstance(getattr(loader, "dataset", loader), IterableDataset | Iterator)
