"""Reading the labels that a penalty is fitted on, without a trace on the training run."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, IterableDataset

from circe_torch.batches import pool, read_batch, to_host, unpadded_length

# Bounds the indices drawn from a sampler, which may be endless.
_MAX_BATCHES = 200_000


def sample_labels(source: Trainer | Iterable[Any], rows: int = 20_000) -> tuple[Any, Any]:
    """The nuisance and the target of about `rows` training rows, the same on every rank.

    `source` is a loader, or a trainer, whose training batches pass through its hooks as usual.
    Batches are picked at random among those that the loader's sampler would give, so a subset or
    a reweighting is respected, and only they are loaded. The global random state, and that of a
    `DataLoader` and its sampler, are left as they were.

    Example:
        >>> import torch
        >>> from torch.utils.data import TensorDataset
        >>> data = TensorDataset(torch.ones(1000, 8), torch.ones(1000), torch.ones(1000, 2))
        >>> nuisance, target = sample_labels(DataLoader(data, batch_size=50), rows=200)
        >>> tuple(nuisance.shape), tuple(target.shape)
        ((200, 2), (200,))
    """
    loader: Any = source.train_dataloader if isinstance(source, Trainer) else source
    if isinstance(loader, Iterator | Mapping):
        raise ValueError(
            f"cannot fit the penalty from a {type(loader).__name__}: it takes one loader that can "
            "be read twice; call penalty.fit(nuisance, given=target) before training"
        )
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    share = -(-rows // ranks)
    parts, count = [], 0
    with isolate_rng():
        for batch in _twin(loader, share) if isinstance(loader, DataLoader) else loader:
            if isinstance(source, Trainer):
                batch = _as_in_training(source, batch)
            _, target, nuisance = read_batch(batch)
            parts.append(to_host({"nuisance": nuisance, "target": target}))
            count += len(next(iter(target.values())) if isinstance(target, Mapping) else target)
            if count >= share:
                break
    labels = pool(parts, unpadded_length(loader))
    if labels is None:
        raise ValueError("cannot fit the penalty: the training loader gave no batches")
    return labels["nuisance"], labels["target"]


def _as_in_training(trainer: Trainer, batch: Any) -> Any:
    """The user's hooks may rescale or recode the labels on their way to the training step."""
    owner: Any = getattr(trainer, "datamodule", None)
    if not is_overridden("on_before_batch_transfer", owner):
        owner = trainer.lightning_module
    batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch)


def _twin(loader: DataLoader, rows: int) -> DataLoader:
    """A loader of the same data with its own workers and generators, over enough random batches."""
    dataset = loader.dataset
    shared: dict[str, Any] = {
        "collate_fn": loader.collate_fn,
        "num_workers": loader.num_workers,
        "worker_init_fn": loader.worker_init_fn,
        "multiprocessing_context": loader.multiprocessing_context,
    }
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, batch_size=loader.batch_size, **shared)

    collates = loader.batch_sampler is not None
    sampler = loader.batch_sampler if collates else loader.sampler
    sampler = copy.deepcopy(sampler, memo={id(dataset): dataset})
    batches = list(islice(sampler, _MAX_BATCHES))  # type: ignore[arg-type]
    if not collates:  # the dataset gives whole batches, of sizes that only loading reveals
        random.Random(0).shuffle(batches)
        return DataLoader(dataset, batch_size=None, sampler=batches, **shared)
    needed = -(-rows * len(batches) // max(1, sum(map(len, batches))))
    if needed < len(batches):
        batches = random.Random(0).sample(batches, needed)
    return DataLoader(dataset, batch_sampler=batches, **shared)
