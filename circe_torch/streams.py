"""Reading ahead in a stream of batches that may give each of them only once."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

# What may wait in memory for its training step: about 1,800 images of 224 pixels a side.
_MAX_WAITING_BYTES = 2**30


def may_run_dry(loader: Any) -> bool:
    """Whether a second pass over `loader` might lack the batches that a first one took."""
    if getattr(loader, "num_workers", 0):  # each reads its own copy of the data set
        return False
    return isinstance(getattr(loader, "dataset", loader), IterableDataset | Iterator)


class ReadAhead:
    """A loader whose coming batches can be looked at, and still reach the training loop."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._source: Iterator[Any] | None = None
        self._waiting: deque[Any] = deque()
        self._current: list[Any] = []  # Lightning fetches one batch before training starts

    def __iter__(self) -> Iterator[Any]:
        if self._current:  # a new pass, not one that only a preview has begun
            self._source, self._waiting, self._current = None, deque(), []
        while self._waiting or self._fetch():
            self._current = [self._waiting.popleft()]
            yield self._current[0]

    def _fetch(self) -> bool:
        if self._source is None:
            self._source = iter(self.loader)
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
