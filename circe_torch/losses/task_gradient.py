"""Attaching a precomputed gradient, and measuring the task's own gradient beside it.

A penalty sees only the features, but in the backward pass its gradient flows into the same node
as the task's. That is the features' own node, or one further back if the penalty was given a
function of the task's output, such as its probabilities.
"""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

_MAX_NODES = 16  # between the features and that place
_KEY = "circe_torch.gradients"
_ROUNDING = 0.02  # what adding up bfloat16 gradients can leave of them


class Observer(Protocol):
    """Takes part in the backward pass of one value."""

    def moderate(self, upstream: Tensor) -> Tensor:
        """The factor to use for the gradient that reached the value."""

    def observe(self, task: Tensor, ours: Tensor) -> None:
        """Take in the task's gradient and the penalty's, where the two meet."""


def with_gradient(
    x: Tensor, value: Tensor, gradient: Tensor, observer: Observer | None = None
) -> Tensor:
    """``value``, whose gradient in ``x`` is ``gradient``."""
    return _WithGradient.apply(x, value, gradient, observer)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, value: Tensor, gradient: Tensor, observer: Observer | None
    ) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.observer = observer
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("the penalties have no second derivative: drop create_graph=True")
        if ctx.observer is None:
            return upstream * ctx.saved_tensors[0], None, None, None
        gradient = ctx.observer.moderate(upstream) * ctx.saved_tensors[0]
        _follow(ctx.next_functions[0], gradient, ctx.observer, _MAX_NODES)
        return gradient, None, None, None


def _follow(edge: tuple[Any, int], ours: Tensor, observer: Observer, nodes: int) -> None:
    """Wait at the next node for the sum of all gradients, and go on if ours arrived alone.

    The hooks hold the node's metadata and not the node, which would keep the graph alive.
    """
    node, slot = edge
    # A pass of autograd.grad can end before the node, and leave its hooks to the next pass.
    this_pass = torch._C._current_graph_task_id()
    pushes = node.metadata.setdefault((_KEY, slot, this_pass), [])
    pushes.append(ours)
    onward = [(i, edge) for i, edge in enumerate(node.next_functions) if edge[0] is not None]
    alone = False

    def before(gradients: tuple[Tensor | None, ...]) -> None:
        nonlocal alone
        first.remove()
        total = gradients[slot] if torch._C._current_graph_task_id() == this_pass else None
        alone = total is ours and len(gradients) == 1
        if total is not None and total is not ours:
            observer.observe(_less(total, pushes), ours)

    def after(results: tuple[Tensor | None, ...], _: object) -> None:
        second.remove()
        pushes.clear()
        if alone and nodes and len(onward) == 1 and (result := results[onward[0][0]]) is not None:
            _follow(onward[0][1], result, observer, nodes - 1)

    first, second = node.register_prehook(before), node.register_hook(after)


def _less(total: Tensor, pushes: list[Tensor]) -> Tensor:
    """What the task adds. Two penalties that took each other for it would escalate."""
    task = total - pushes[0]
    if len(pushes) == 1:
        return task
    task -= sum(pushes[1:])
    norm = partial(torch.linalg.vector_norm, dtype=torch.promote_types(task.dtype, torch.float32))
    return task * (norm(task) > _ROUNDING * norm(total))
