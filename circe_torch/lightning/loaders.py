"""The names of a trainer's evaluation loaders."""

from collections.abc import Iterable, Mapping
from typing import Any


def name_loaders(loaders: Any, stage: str) -> list[tuple[str, Iterable[Any]]]:
    """Each loader with its metrics' prefix: its key in a dict, else `stage`, `stage_1`, ..."""
    if isinstance(loaders, Mapping):
        return [(str(name), loader) for name, loader in loaders.items()]
    if not isinstance(loaders, tuple | list):
        loaders = [loaders]
    return [(f"{stage}_{i}" if i else stage, loader) for i, loader in enumerate(loaders)]
