"""Reuse regressions across tests that share a variable and a conditioning set."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

_active: ContextVar["RegressionCache | None"] = ContextVar("regression_cache", default=None)


class RegressionCache:
    """Remembers regressions by the content of their inputs, dropping the least recently used.

    Results are the same with it as without. It may be shared between threads, and pickles empty.

    Example:
        >>> cache = RegressionCache()
        >>> with cache.active():
        ...     pass  # any number of tests
    """

    def __init__(self, max_bytes: int = 2**28) -> None:
        self.max_bytes, self.bytes, self.hits = max_bytes, 0, 0
        self._entries: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the tests that run inside the block, in this thread, use the cache."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """``function(*arguments)``, computed only if it is not remembered."""
        digest = hashlib.sha256(function.__qualname__.encode())
        for leaf in _leaves(arguments):
            if isinstance(leaf, Tensor):
                digest.update(f"{leaf.shape}{leaf.dtype}{leaf.device}".encode())
                digest.update(leaf.cpu().numpy().tobytes())
            else:
                digest.update(f"{leaf!r},".encode())
        key = digest.digest()
        with self._lock:
            if key in self._entries:
                self.hits += 1
                self._entries.move_to_end(key)
                return self._entries[key][0]
        value = function(*arguments)
        size = 1000 + sum(leaf.nbytes for leaf in _leaves(value) if isinstance(leaf, Tensor))
        with self._lock:
            self.bytes += size - self._entries.get(key, (None, 0))[1]
            self._entries[key] = value, size
            while self.bytes > self.max_bytes:
                self.bytes -= self._entries.popitem(last=False)[1][1]
        return value

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return RegressionCache, (self.max_bytes,)


def cached(function: Callable[..., T], *arguments: object) -> T:
    """Call a pure function through the active cache, if there is one."""
    cache = _active.get()
    return function(*arguments) if cache is None else cache.call(function, *arguments)


def _leaves(value: Any) -> Iterator[object]:
    if is_dataclass(value):
        # What a variable is called does not change its regression.
        value = [item for field, item in vars(value).items() if field != "name"]
    if isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _leaves(item)
    else:
        yield value
