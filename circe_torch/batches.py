"""Reading batches, running a network on them, and pooling their rows.

A batch is a tuple `(inputs, target, nuisance)`, or a dict with those keys. In a flat dict, as
Hugging Face's collators make, the target is `labels` and all keys without a role are the inputs.
"""

import difflib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from circe_torch.inputs import Declared

OUTPUT = "output"
"""The layer name that stands for what the network returns."""

Layers = str | int | Sequence[str | int] | None

_ROLES = ("target", "labels", "nuisance", "groups")
# In Hugging Face's outputs: a classifier's, then an encoder's summary of a row, then its tokens.
_MAIN_OUTPUTS = ("logits", "pooler_output", "last_hidden_state")


class Batch(NamedTuple):
    """What the network sees, what it should predict, and what it must not depend on."""

    inputs: Any
    target: Any
    nuisance: Any


def is_batch(batch: Any) -> bool:
    """Whether `batch` holds inputs, a target and a nuisance."""
    if isinstance(batch, Mapping):
        has_inputs = any(key not in _ROLES for key in batch)
        return has_inputs and "nuisance" in batch and ("target" in batch or "labels" in batch)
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
            "batch must be a tuple (inputs, target, nuisance) or a dict with those keys "
            "(or with `labels` and `nuisance` beside the network's arguments), "
            f"got {_describe(batch)}"
        )
    if isinstance(batch, Mapping):
        target = batch["target" if "target" in batch else "labels"]
        batch = read_inputs(batch), target, batch["nuisance"]
    inputs, target, nuisance = batch
    return Batch(inputs, _name_columns(target), _name_columns(nuisance))


def read_inputs(batch: Any) -> Any:
    """What the network takes, of a whole batch or of one without a target or a nuisance."""
    if isinstance(batch, Mapping):
        if "inputs" in batch:
            return batch["inputs"]
        return {key: value for key, value in batch.items() if key not in _ROLES}
    return batch[0] if isinstance(batch, tuple | list) else batch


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


def find_layer(network: Any, name: str) -> nn.Module:
    """The submodule called `name`, also in a compiled network or a Lightning module's `network`."""
    if name == OUTPUT:
        return network
    if not isinstance(network, nn.Module):
        raise TypeError(f"layer {name!r} needs an nn.Module; of a function only the output is seen")
    modules = {
        _uncompiled(key): module for key, module in network.named_modules(remove_duplicate=False)
    }
    for candidate in (_uncompiled(name), _uncompiled(f"network.{name}")):
        if candidate in modules:
            return modules[candidate]
    own = [key.removeprefix("network.") for key in modules if key.startswith("network.")]
    nearest = difflib.get_close_matches(name, own or filter(None, modules), n=3, cutoff=0)
    raise ValueError(f"layer {name!r} is not in the network; the nearest names are {nearest}")


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def call_network(network: Callable[..., Any], inputs: Any) -> Any:
    """`network(**inputs)` if `inputs` is a dict of its arguments, else `network(inputs)`."""
    if isinstance(inputs, Mapping) and _takes_keywords(network, inputs):
        return network(**inputs)
    return network(inputs)


def _takes_keywords(network: Any, inputs: Mapping[Any, Any]) -> bool:
    if hasattr(network, "main_input_name"):  # a Hugging Face model, also behind a wrapper
        return True
    network = getattr(network, "_orig_mod", network)
    parameters = inspect.signature(getattr(network, "forward", network)).parameters
    if len(parameters) == 1:
        return next(iter(parameters.values())).kind is inspect.Parameter.VAR_KEYWORD
    return next(iter(parameters), None) in inputs or inputs.keys() <= parameters.keys()


def run_network(
    network: Callable[..., Any], inputs: Any, layer: Layers = None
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
    with capturing(network, names) as captured:
        output = main_tensor(call_network(network, inputs))
    return output, layer_features(names, captured, output)


@contextmanager
def capturing(network: Any, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """A dict that takes the outputs of the named inner layers while the network runs."""
    captured: dict[str, Tensor] = {}
    trains = torch.is_grad_enabled()

    def capture(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if trains and not torch.is_grad_enabled():
            raise ValueError(
                f"layer {name!r} runs without a gradient, so a penalty on it would train nothing: "
                "it is under torch.no_grad(), or in a checkpoint that needs use_reentrant=False"
            )
        # The copy survives a following in-place activation.
        captured[name] = main_tensor(output, f"layer {name!r}").clone()

    inner = [name for name in names if name != OUTPUT]
    with ExitStack() as stack:
        for name in inner:
            module = find_layer(network, name)
            stack.enter_context(module.register_forward_hook(partial(capture, name)))
        if inner and not trains and not torch.compiler.is_compiling():
            stack.enter_context(eagerly())
        yield captured


def eagerly() -> Any:
    """A context that turns compiling off: a graph ignores hooks added after it was traced."""
    may_be_compiled = "torch._dynamo" in sys.modules  # importing it takes seconds
    return torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()


def layer_features(
    names: Sequence[str], captured: Mapping[str, Tensor], output: Tensor
) -> dict[str, Tensor]:
    """The named layers' features, each (n, d), out of what `capturing` took and the output."""
    found = {**captured, OUTPUT: output}
    if unused := [name for name in names if name not in found]:
        raise ValueError(
            f"layer {unused[0]!r} did not run in the network's forward pass. If the network is "
            "compiled and has trained without that layer being read, call torch.compiler.reset()"
        )
    return {name: found[name].reshape(len(found[name]), -1) for name in names}


def main_tensor(output: Any, source: str = "the network") -> Tensor:
    """The main result among several: recurrent layers and Inception return theirs first."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in _MAIN_OUTPUTS if key in output), output)
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, np.ndarray):
        output = torch.tensor(output)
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
        if other := next((p.shape for p in parts if p.shape[1:] != first.shape[1:]), None):
            raise ValueError(
                f"rows of shape {tuple(first.shape[1:])} and {tuple(other[1:])} cannot be joined: "
                "if a layer's width follows the number of tokens, take one after the pooling"
            )
        return torch.cat(list(parts))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    return list(chain.from_iterable(parts))


def pool(parts: Iterable[Any], limit: int | None = None, *, across_ranks: bool = False) -> Any:
    """Join batches, and keep the first `limit` rows; `None` if there are none.

    With `across_ranks` every rank must call it, and all get the rows of all. Where no distributed
    sampler gave a `limit`, ranks may have read the same rows, and these count once.
    """
    parts = list(parts)
    local = _first_rows(concatenate(parts), limit) if parts else None
    if not across_ranks:
        return local
    shards = [shard for shard in gather(local) if shard is not None]
    if limit is None:
        shards[1:] = [shard for shard in shards[1:] if not _same_rows(shard, shards[0])]
    return concatenate(shards) if shards else None


def gather(value: Any) -> list[Any]:
    """Each rank's `value`, which may be anything that pickles."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _same_rows(one: Any, other: Any) -> bool:
    """Whether each column holds the same values in any order, to half precision's rounding."""
    if isinstance(one, Mapping):
        return all(_same_rows(one[name], other[name]) for name in one)
    if isinstance(one, Declared):
        return _same_rows(one.data, other.data)
    if one is None or len(one) != len(other):
        return one is other
    if isinstance(one, Tensor) and one.is_floating_point():
        one, other = (column.nan_to_num().sort(dim=0).values for column in (one, other))
        return bool((one - other).abs().max() <= torch.finfo(torch.bfloat16).eps * one.abs().max())
    counts = [Counter(map(str, np.asarray(rows, dtype=object).tolist())) for rows in (one, other)]
    return counts[0] == counts[1]


def _first_rows(values: Any, count: int | None) -> Any:
    if isinstance(values, Mapping):
        return {name: _first_rows(column, count) for name, column in values.items()}
    if isinstance(values, Declared):
        return replace(values, data=_first_rows(values.data, count))
    # Pickling a slice of a tensor would send its whole storage.
    return values if values is None or count is None else to_host(values[:count])


def unpadded_length(loader: Any) -> int | None:
    """How many of this rank's rows come before the repeats with which a sampler evens out ranks."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
    if not isinstance(sampler, torch.utils.data.DistributedSampler):
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
