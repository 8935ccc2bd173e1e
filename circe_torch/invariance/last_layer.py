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
    """

    output: Tensor
    target: Tensor
    nuisance: Any
    features: Tensor | None = None
    layer: nn.Linear | None = None


def read_rows(
    network: nn.Module, batches: Iterable[Any], limit: int, across_ranks: bool = False
) -> NetworkRows | None:
    """Run the network, in evaluation mode, on about `limit` rows; `None` if there are none."""
    parts, count, layer = [], 0, None
    device = device_of(network)
    with evaluating(network), torch.no_grad(), _last_call(network) as call:
        for batch in batches:
            inputs, target, nuisance = read_batch(batch)
            output, _ = run_network(network, tree_map_only(Tensor, lambda x: x.to(device), inputs))
            ends = bool(call) and _gives(*call, output)
            layer, features = (call[0], widen(call[1])) if ends else (None, None)
            rows = NetworkRows(widen(output), target, nuisance, features)
            parts.append(to_host(rows._asdict()))
            if (count := count + len(output)) >= limit:
                break
    if layer is None or any(part["features"] is None for part in parts):
        layer, parts = None, [part | {"features": None} for part in parts]
    pooled = pool(parts, unpadded_length(batches), across_ranks=across_ranks)
    return None if pooled is None else NetworkRows(**pooled | {"layer": layer})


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


@contextmanager
def _last_call(network: nn.Module) -> Iterator[list[Any]]:
    """A list that holds the linear layer that ran last, its input and its output."""
    call: list[Any] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call[:] = [layer, inputs[0], output.clone()] if inputs else []

    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for layer in network.modules():
            if type(layer) is nn.Linear:  # a subclass, such as a quantised one, has other weights
                stack.enter_context(layer.register_forward_hook(note))
        yield call


def _gives(layer: nn.Linear, features: Tensor, result: Tensor, output: Tensor) -> bool:
    """Whether the network's `output` is this layer's `result`, and the layer may be changed."""
    trainable = layer.bias is not None and layer.bias.requires_grad and layer.weight.requires_grad
    fits = features.shape == (len(output), layer.in_features) and layer.in_features <= _MAX_WIDTH
    return trainable and fits and torch.equal(result.flatten().to(output), output.flatten())
