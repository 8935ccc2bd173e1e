"""The unit of `AutoWeight`'s push: n times the root mean square of the task's gradient.

For a loss that is a mean over n rows, that is the gradient of a row's loss on one of its features.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from circe_torch.losses.distributed import global_products
from circe_torch.state import record

_STEPS, _ROWS = 20, 256  # the task's gradient is averaged over the longer
_FIRST_SHARE = 1e-3  # of the assumed gradient, until a backward pass has shown the real one
_SUDDEN = 2.0  # a factor on the penalty that jumps by more than this takes effect gradually


@record
class Unit:
    """What the backward passes have shown of the task's gradient on a layer.

    Attributes:
        squares: Running means of ‖task's gradient‖², and of ‖ours‖² for a push of 1 and a unit of
            1, where the two meet. The unit is the root of their ratio.
        factor: The running mean of the square of whatever multiplies the penalty.
        warmth: The share of an assumed unit that serves while there are none.
    """

    squares: Tensor
    factor: Tensor
    warmth: Tensor

    @staticmethod
    def start(like: Tensor) -> "Unit":
        return Unit(like.new_zeros(2), like.new_zeros(()), like.new_full((), _FIRST_SHARE))

    def size(self, assumed: float, observed: bool) -> Tensor:
        """The measured unit if ``observed`` and there is one, or else the ``assumed``."""
        guess = self.warmth * assumed
        self.warmth.mul_(2).clamp_max_(1)
        if not observed:
            return guess
        task, ours = self.squares
        return torch.where(ours > 0, (task / ours).sqrt_(), guess)


@dataclass
class UnitObserver:
    """Updates a `Unit` in the backward pass of one step.

    Attributes:
        scale: The unit that this step used, over its ``rows``.
        later_pushes: Those of the layers that the pass has been through; the layers share it.
        follow: Is shown the task's gradient too.
    """

    unit: Unit
    rows: int
    scale: Tensor
    push: Tensor
    later_pushes: list[Tensor]
    follow: Callable[[Tensor], None] | None
    _factor: Tensor | None = None

    def moderate(self, upstream: Tensor) -> Tensor:
        """The unit makes up for a usual factor, so a sudden larger one would break the bound."""
        most = self.unit.factor.sqrt().mul_(_SUDDEN)
        self._factor = torch.where(most > 0, upstream.clamp(-most, most), upstream)
        return self._factor

    def observe(self, task: Tensor, ours: Tensor) -> None:
        """Take in one backward pass, unless it overflowed or one of the gradients was zero."""
        assert self._factor is not None
        if self.follow:
            self.follow(task)
        unit, rate = self.unit, min(1 / _STEPS, self.rows / _ROWS)
        theirs, own = (torch.linalg.vector_norm(x, dtype=self.push.dtype) for x in (task, ours))
        if self.later_pushes:  # which arrive as part of the task's gradient
            theirs /= torch.stack(self.later_pushes).square().sum().add(1).sqrt()
        self.later_pushes.append(self.push)
        own /= self.scale * self.push * self.rows
        squares = global_products(torch.stack([theirs, own]).square_())
        usable, factor = squares.log().sum().isfinite(), self._factor.square()
        unit.squares.copy_(torch.where(usable, unit.squares.lerp(squares, rate), unit.squares))
        factor = torch.where(unit.factor > 0, unit.factor.lerp(factor, rate), factor)
        unit.factor.copy_(torch.where(usable, factor, unit.factor))
