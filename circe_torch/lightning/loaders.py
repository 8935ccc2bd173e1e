"""A trainer's loaders: their names, and their rows on all ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from circe_torch.batches import pool, unpadded_length


def name_loaders(loaders: Any, stage: str) -> list[tuple[str, Iterable[Any]]]:
    """Each loader with its metrics' prefix, in the order of Lightning's `dataloader_idx`.

    A dict names its loaders by their keys, and a list numbers them from the second on.

    Example:
        >>> [name for name, _ in name_loaders({"in": ["a", "b"], "out": {"far": "c"}}, "test")]
        ['in', 'in_1', 'out/far']
    """

    def walk(item: Any, name: str, parent: str) -> list[tuple[str, Iterable[Any]]]:
        if isinstance(item, Mapping):
            children = [(child, f"{parent}{key}") for key, child in item.items()]
        elif isinstance(item, tuple | list):
            children = [(child, f"{name}_{i}" if i else name) for i, child in enumerate(item)]
        else:
            return [(name, item)]
        return [
            named
            for child, path in children
            for named in walk(child, path, parent if path == stage else f"{path}/")
        ]

    return walk(loaders, stage, "")


def pool_rows(trainer: Trainer, loader: Any, parts: Iterable[Any]) -> Any:
    """Join what the trainer's ranks made of `loader`'s batches, so that each row counts once."""
    # A process group outlives a DDP fit, so its existence says nothing about this trainer.
    return pool(parts, unpadded_length(loader), across_ranks=trainer.world_size > 1)
