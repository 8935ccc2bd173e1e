"""Reading the labels that a penalty is fitted on, without a trace on the training run."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, IterableDataset

from circe_torch.batches import pool, read_batch, to_host, unpadded_length
from circe_torch.streams import ReadAhead

# Bounds the indices drawn from a sampler, which may be endless.
_MAX_BATCHES = 200_000


def sample_labels(source: Trainer | Iterable[Any], rows: int = 20_000) -> tuple[Any, Any]:
    """The nuisance and the target of about `rows` training rows, the same on every rank.

    `source` is a loader, or a trainer, whose training batches pass through its hooks as usual.
    Batches are picked at random among those that the loader's sampler would give, so a subset or
    a reweighting is respected, and only they are loaded. The global random state, and that of a
    `DataLoader` and its sampler, are left as they were. A stream gives its first rows: see
    `read_streams_ahead` for one that can be read only once.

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
    if isinstance(source, Trainer):
        ranks = source.world_size
    else:
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    share = -(-rows // ranks)
    parts, count = [], 0
    # Batches that are read ahead get trained on, so their random numbers must not come again.
    with nullcontext() if isinstance(loader, ReadAhead) else isolate_rng():
        for batch in _preview(loader, share):
            if isinstance(source, Trainer):
                batch = as_in_a_step(source, batch)
            _, target, nuisance = read_batch(batch)
            parts.append(to_host({"nuisance": nuisance, "target": target}))
            count += len(next(iter(target.values())) if isinstance(target, Mapping) else target)
            if count >= share:
                break
    labels = pool(parts, unpadded_length(loader), across_ranks=ranks > 1)
    if labels is None:
        raise ValueError("cannot fit the penalty: the training loader gave no batches")
    return labels["nuisance"], labels["target"]


def training_batches(trainer: Trainer, rows: int) -> Iterator[Any]:
    """This rank's share of about `rows` training rows, picked as `sample_labels` picks them."""
    for batch in _preview(trainer.train_dataloader, -(-rows // trainer.world_size)):
        yield as_in_a_step(trainer, batch)


def as_in_a_step(trainer: Trainer, batch: Any) -> Any:
    """The user's hooks may rescale or recode the labels on their way to the training step."""
    owner: Any = getattr(trainer, "datamodule", None)
    if not is_overridden("on_before_batch_transfer", owner):
        owner = trainer.lightning_module
    batch = owner.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
    return trainer.strategy.batch_to_device(batch)


def _preview(loader: Any, rows: int) -> Iterable[Any]:
    """Batches like the loader's, which leave its own passes as they would have been."""
    if isinstance(loader, ReadAhead):
        return loader.preview()
    if not isinstance(loader, DataLoader):
        return loader
    # A copy keeps what a subclass does to its batches. It gets its own workers and generator.
    twin = copy.copy(loader)
    vars(twin).update(persistent_workers=False, generator=None, pin_memory=False)
    if not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = copy.deepcopy(getattr(loader, name), memo={id(loader.dataset): loader.dataset})
        batches = list(islice(sampler, _MAX_BATCHES))
        needed = len(batches)  # where the data set gives whole batches, only loading reveals sizes
        if name == "batch_sampler":
            needed = min(needed, -(-rows * needed // max(1, sum(map(len, batches)))))
        if needed < len(batches) or name == "sampler":
            batches = random.Random(0).sample(batches, needed)
        vars(twin)[name] = batches
    return twin
