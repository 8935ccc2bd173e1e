"""Reading batches, running a network on them, and pooling their rows.

A batch is a tuple `(inputs, target, nuisance)`, or a dict with those keys.
"""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from circe_torch.containers import Declared

OUTPUT = "output"
"""The layer name that stands for what the network returns."""

Layers = str | int | Sequence[str | int] | None


class Batch(NamedTuple):
    """What the network sees, what it should predict, and what it must not depend on."""

    inputs: Any
    target: Any
    nuisance: Any


def is_batch(batch: Any) -> bool:
    """Whether `batch` holds inputs, a target and a nuisance."""
    if isinstance(batch, Mapping):
        return all(field in batch for field in Batch._fields)
    return isinstance(batch, tuple | list) and len(batch) == len(Batch._fields)


def read_batch(batch: Any) -> Batch:
    """Name the parts of a tuple or dict batch.

    A nuisance may be a tensor, a sequence of strings, or a dict or tuple of such columns.

    Example:
        >>> read_batch({"inputs": torch.ones(2), "target": torch.ones(2), "nuisance": ["a", "b"]})
        Batch(inputs=tensor([1., 1.]), target=tensor([1., 1.]), nuisance=['a', 'b'])
    """
    if not is_batch(batch):
        raise ValueError(
            "batch must be a tuple (inputs, target, nuisance) or a dict with those keys, "
            f"got {_describe(batch)}"
        )
    if isinstance(batch, Mapping):
        batch = [batch[field] for field in Batch._fields]
    inputs, target, nuisance = batch
    return Batch(inputs, _name_columns(target), _name_columns(nuisance))


def _describe(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a dict with keys {list(batch)}"
    if isinstance(batch, tuple | list):
        return f"a {type(batch).__name__} of {len(batch)} items"
    return f"a {type(batch).__name__}"


def _name_columns(values: Any) -> Any:
    # A loader collates per-row tuples into a list of columns, which would pass for a list of rows.
    first = values[0] if isinstance(values, tuple | list) and values else None
    if isinstance(first, tuple | list) or getattr(first, "ndim", 0) > 0:
        return {str(index): column for index, column in enumerate(values)}
    return values


def layer_names(layer: Layers) -> list[str]:
    """The names that a `layer` argument selects; `None` selects the output."""
    if layer is None:
        return [OUTPUT]
    listed = [layer] if isinstance(layer, str | int | nn.Module) else list(layer)
    if any(isinstance(name, nn.Module) for name in listed):
        raise TypeError("layer must be a name from network.named_modules(), not the module itself")
    names = list(map(str, listed))
    if not names:
        raise ValueError("layer is empty: name at least one layer, or pass None for the output")
    return names


def find_layer(network: nn.Module, name: str) -> nn.Module:
    """The submodule called `name`, also where a Lightning module holds it under `network`."""
    if name == OUTPUT:
        return network
    modules = dict(network.named_modules(remove_duplicate=False))
    for candidate in (name, f"network.{name}"):
        if candidate in modules:
            return modules[candidate]
    own = [key.removeprefix("network.") for key in modules if key.startswith("network.")]
    nearest = difflib.get_close_matches(name, own or filter(None, modules), n=3, cutoff=0)
    raise ValueError(f"layer {name!r} is not in the network; the nearest names are {nearest}")


def run_network(
    network: nn.Module, inputs: Any, layer: Layers = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Run `network` once; return its output and the named layers' features, each (n, d).

    A layer that runs several times in a pass gives the features of its last call.

    Example:
        >>> network = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
        >>> output, features = run_network(network, torch.ones(5, 3), ["1", "output"])
        >>> {name: tuple(values.shape) for name, values in features.items()}
        {'1': (5, 8), 'output': (5, 1)}
    """
    names = layer_names(layer)
    captured: dict[str, Tensor] = {}

    def capture(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        # The copy survives a following in-place activation.
        captured[name] = _main_tensor(output, f"layer {name!r}").clone()

    with ExitStack() as hooks:
        for name in names:
            if name != OUTPUT:
                module = find_layer(network, name)
                hooks.enter_context(module.register_forward_hook(partial(capture, name)))
        output = captured[OUTPUT] = _main_tensor(network(inputs), "the network")
    if unused := [name for name in names if name not in captured]:
        raise ValueError(f"layer {unused[0]!r} did not run in the network's forward pass")
    return output, {name: captured[name].reshape(len(captured[name]), -1) for name in names}


def _main_tensor(output: Any, source: str) -> Tensor:
    """Recurrent layers, Inception and transformers return their main result first."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError(f"{source} must return a tensor, got {_describe(output)}")
    return output


def to_host(values: Any) -> Any:
    """A copy of a batch's rows that holds on to no device, graph or loader worker's memory."""
    if isinstance(values, Mapping):
        return {name: to_host(column) for name, column in values.items()}
    if isinstance(values, Declared):
        return replace(values, data=to_host(values.data))
    if isinstance(values, Tensor):
        return values.detach().to("cpu", copy=True)
    return values


def concatenate(parts: Sequence[Any]) -> Any:
    """Join batches of tensors, arrays, frames, sequences, or dicts of these, row after row."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: concatenate([part[name] for part in parts]) for name in first}
    if isinstance(first, Declared):
        return replace(first, data=concatenate([part.data for part in parts]))
    if hasattr(first, "iloc"):
        import pandas as pd

        # Batches with different categories would lose the dtype that marks them as labels.
        categories = pd.DataFrame(first).select_dtypes("category")
        return pd.concat(map(pd.DataFrame, parts)).astype(dict.fromkeys(categories, "category"))
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    return list(chain.from_iterable(parts))


def pool(parts: Iterable[Any], limit: int | None = None) -> Any:
    """Join the batches of all ranks, each giving its first `limit` rows; `None` if none has any.

    Every rank must call it, and all get the same rows.
    """
    parts = list(parts)
    shards = [_first_rows(concatenate(parts), limit) if parts else None]
    if dist.is_available() and dist.is_initialized():
        local, shards = shards[0], [None] * dist.get_world_size()
        dist.all_gather_object(shards, local)
    shards = [shard for shard in shards if shard is not None]
    return concatenate(shards) if shards else None


def _first_rows(values: Any, count: int | None) -> Any:
    if isinstance(values, Mapping):
        return {name: _first_rows(column, count) for name, column in values.items()}
    if isinstance(values, Declared):
        return replace(values, data=_first_rows(values.data, count))
    # Pickling a slice of a tensor would send its whole storage.
    return values if values is None or count is None else to_host(values[:count])


def unpadded_length(loader: Any) -> int | None:
    """How many of this rank's rows come before the repeats with which a sampler evens out ranks."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, torch.utils.data.DistributedSampler):
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
