"""Reading what a network's last linear layer takes in, and writing a corrected layer back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from circe_torch.batches import eagerly, pool, read_batch, run_network, to_host, unpadded_length
from circe_torch.invariance.linear import Affine
from circe_torch.state import evaluating
from circe_torch.tasks import widen

_MAX_WIDTH = 8192  # a wider layer's covariance would take minutes to decompose


class NetworkRows(NamedTuple):
    """A network's output on some rows, with their labels, on the CPU.

    Attributes:
        layer: The trainable linear layer, with a bias, that gave the output, if there is one.
        features: Its input, of shape (n, d).
        frozen: The input of the first trainable layer, if that is linear: features that training
            has not touched, such as a frozen encoder's.
    """

    output: Tensor
    target: Tensor
    nuisance: Any
    features: Tensor | None = None
    frozen: Tensor | None = None
    layer: nn.Linear | None = None


def read_rows(
    network: nn.Module, batches: Iterable[Any], limit: int, across_ranks: bool = False
) -> NetworkRows | None:
    """Run the network, in evaluation mode, on about `limit` rows; `None` if there are none."""
    parts, count, layer = [], 0, None
    device = device_of(network)
    with evaluating(network), torch.no_grad(), _linear_calls(network) as calls:
        for batch in batches:
            inputs, target, nuisance = read_batch(batch)
            calls.clear()
            output, _ = run_network(network, tree_map_only(Tensor, lambda x: x.to(device), inputs))
            ends = "last" in calls and _gives(calls["last"], output)
            layer = calls["last"].layer if ends else None
            features = _features(calls["last"], len(output)) if ends else None
            frozen = _features(calls["first"], len(output)) if "first" in calls else None
            parts.append(
                to_host(NetworkRows(widen(output), target, nuisance, features, frozen)._asdict())
            )
            if (count := count + len(output)) >= limit:
                break
    lacking = {name: None for part in parts for name in part if part[name] is None}
    pooled = pool(
        [part | lacking for part in parts], unpadded_length(batches), across_ranks=across_ranks
    )
    if pooled is None:
        return None
    return NetworkRows(**pooled | {"layer": None if pooled["features"] is None else layer})


def device_of(network: nn.Module) -> torch.device:
    """Where the network's first parameter is."""
    return next((part.device for part in network.parameters()), torch.device("cpu"))


def read_layer(layer: nn.Linear) -> Affine:
    """A copy of the layer's map, on the CPU."""
    return Affine(layer.weight.detach().cpu().double().T, layer.bias.detach().cpu().double())


def write_layer(layer: nn.Linear, affine: Affine) -> None:
    """Make the layer compute this map."""
    with torch.no_grad():
        layer.weight.copy_(affine.weight.T)
        layer.bias.copy_(affine.bias)


class _Call(NamedTuple):
    layer: nn.Linear
    features: Tensor
    result: Tensor


@contextmanager
def _linear_calls(network: nn.Module) -> Iterator[dict[str, _Call]]:
    """A dict that takes the `first` and the `last` trainable layer to run, where it is linear."""
    calls: dict[str, Any] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # A subclass, such as a quantised layer, has other weights.
        if type(layer) is nn.Linear and inputs:
            first = not calls
            calls["last"] = _Call(layer, inputs[0], output.clone())
            if first:
                calls["first"] = calls["last"]
        else:
            calls["other"] = None

    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for layer in network.modules():
            trains = any(part.requires_grad for part in layer.parameters(recurse=False))
            if trains and not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(note))
        yield calls


def _features(call: _Call, rows: int) -> Tensor | None:
    width = call.layer.in_features
    return (
        widen(call.features)
        if call.features.shape == (rows, width) and width <= _MAX_WIDTH
        else None
    )


def _gives(call: _Call, output: Tensor) -> bool:
    """Whether the network's `output` is this call's result, and its layer may be changed."""
    weight, bias = call.layer.weight, call.layer.bias
    trainable = bias is not None and bias.requires_grad and isinstance(weight, nn.Parameter)
    same = torch.equal(call.result.flatten().to(output), output.flatten())
    return trainable and weight.requires_grad and same
