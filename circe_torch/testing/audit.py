"""Testing a trained model on the rows of a loader."""

import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, IterableDataset

from circe_torch.batches import (
    OUTPUT,
    Layers,
    concatenate,
    layer_names,
    read_batch,
    run_network,
    to_host,
)
from circe_torch.state import evaluating
from circe_torch.testing.kernel_tests import split_kci
from circe_torch.testing.result import IndependenceResult


def audit(
    model: Callable[..., Any],
    loader: Iterable[Any],
    *,
    layer: Layers = None,
    conditional: bool = True,
    method: Callable[..., IndependenceResult] = split_kci,
    seed: int = 0,
    **options: Any,
) -> IndependenceResult:
    """Test whether a model's output is independent of the nuisance, given the target.

    Use rows that the model was neither trained nor selected on. The model runs in evaluation mode
    on its own device; its mode and the global random state are left as they were.

    Args:
        model: A network, a Lightning module that holds one, or any function of a batch's inputs.
            A dict of inputs goes by keyword to one that names its keys, as Hugging Face's do.
        loader: Gives batches `(inputs, target, nuisance)`, or dicts with those keys, or dicts with
            `labels` and `nuisance` beside the model's arguments. A dict may also hold `groups`,
            the person or place of each row, where these repeat.
        layer: The name of a layer, or several, to test instead of the output.
        conditional: `False` tests plain independence. So does a module that was trained for it.
        method: The test; by default `split_kci` (Pogodin et al., arXiv 2402.13196).
        seed: Of the test, and of the loader's shuffling.
        **options: For the test, such as `alpha`.

    Example:
        >>> noise = torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
        >>> target, nuisance = noise[:, 0], noise.sum(1)
        >>> batches = [(nuisance[:, None], target, nuisance)]  # the shortcut is the only input
        >>> audit(nn.Identity(), batches).rejected
        True
    """
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise TypeError("loader must give batches, but is a Dataset: wrap it in a DataLoader")
    check_options(method, **options)
    mode = evaluating(model) if isinstance(model, nn.Module) else nullcontext()
    with mode, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        parts = [extract_rows(model, batch, layer) for batch in loader]
    if not parts:
        raise ValueError("loader gave no batches")
    return audit_rows(
        model,
        concatenate(parts),
        layer=layer,
        conditional=conditional,
        method=method,
        seed=seed,
        **options,
    )


def check_options(
    method: Callable[..., IndependenceResult] = split_kci, conditional: bool = True, **options: Any
) -> None:
    """Refuse options that the test would refuse, before any time is spent on the rows."""
    if "groups" in options:
        raise ValueError("groups must be a key of dict batches, since a loader may shuffle")
    inspect.signature(method).bind_partial(**options)


def extract_rows(model: Any, batch: Any, layer: Layers) -> dict[str, Any]:
    """One batch's `features`, `target`, `nuisance` and `groups`, on the host."""
    inputs, target, nuisance = read_batch(batch)
    weights = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    weight = next((weight for weight in weights if weight.is_floating_point()), None)
    if weight is not None:
        if isinstance(inputs, UserDict):  # a tokenizer's output, which tree_map would not enter
            inputs = dict(inputs)
        inputs = tree_map_only(Tensor, lambda part: _like(weight, part), inputs)
    with torch.no_grad():
        features = torch.cat(list(run_network(model, inputs, layer)[1].values()), dim=1)
    groups = batch.get("groups") if isinstance(batch, Mapping) else None
    return to_host({"features": features, "target": target, "nuisance": nuisance, "groups": groups})


def audit_rows(
    model: Any,
    rows: dict[str, Any],
    *,
    layer: Layers,
    conditional: bool = True,
    method: Callable[..., IndependenceResult] = split_kci,
    **options: Any,
) -> IndependenceResult:
    """Run the test on what `extract_rows` gave."""
    nuisance, given = declare_roles(model, rows, conditional)
    if given is not None:
        options["given"] = given
    if rows["groups"] is not None:
        options["groups"] = rows["groups"]
    result = method(rows["features"], nuisance, **options)
    layers = [name if name == OUTPUT else f"layer {name!r}" for name in layer_names(layer)]
    names = {"features": f"the model's {' with '.join(layers)}"}
    if given is not None:
        names["given"] = "the target"
    if result.names.get("nuisance", "nuisance") == "nuisance":
        names["nuisance"] = "the nuisance"
    return replace(result, names=result.names | names)


def declare_roles(model: Any, rows: dict[str, Any], conditional: bool) -> tuple[Any, Any]:
    """The nuisance and `given` of what `extract_rows` gave."""
    given, nuisance = rows["target"] if conditional else None, rows["nuisance"]
    # This package's Lightning modules know how to read both, and whether the target counts.
    if conditional and callable(getattr(model, "given", None)):
        given = model.given(given)
    if callable(getattr(model, "declare_nuisance", None)):
        nuisance = model.declare_nuisance(nuisance)
    return nuisance, given


def _like(weight: Tensor, inputs: Tensor) -> Tensor:
    return inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else None)
