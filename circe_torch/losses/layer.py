"""The push on one layer of features.

On a model's output it is one `Multiplier`'s. A hidden layer is wider than the target, and the next
layer can combine whatever traces of a shortcut its units keep. So most of its push goes along the
*read-out*: the r directions A that the task's gradient g lies in, found by Oja's rule,

    A ← A + (I − AAᵀ) gᵀg A / (2 ‖g‖²)

Under a linear head, x A is the model's output up to a linear map.
"""

import math

import torch
from torch import Tensor

from circe_torch.losses.distributed import global_products
from circe_torch.losses.multiplier import MAX_PUSH, Multiplier, Setting
from circe_torch.losses.probes import ProbeRows
from circe_torch.losses.unit import Unit
from circe_torch.state import record

_READ_OUT_SHARE = 0.75  # of a hidden layer's push; the rest acts on each unit
_MAX_DIRECTIONS = 32


@record
class ReadOut:
    """The (d, r) orthonormal directions A, and what is remembered of x A.

    Attributes:
        share: Of the layer's push; none until a backward pass has shown the task's gradient here.
    """

    directions: Tensor
    share: Tensor
    multiplier: Multiplier

    def step(self, x: Tensor, batch: ProbeRows, setting: Setting) -> Tensor:
        """As `Multiplier.step`. The task's gradient on r directions is √(d / r) times a unit's."""
        width, count = self.directions.shape
        gradient = self.multiplier.step(self.directions.T @ x, batch, setting)
        return self.directions @ gradient.mul_(math.sqrt(width / count))

    def follow(self, task: Tensor) -> None:
        """Turn towards the task's gradient, if that is on features of this width."""
        a = self.directions
        if math.prod(task.shape[1:]) != len(a):
            return
        g = task.reshape(-1, len(a)).to(a.dtype)
        pull, size = (global_products(x) for x in (g.T @ (g @ a), g.square().sum()))
        a.add_(pull.addmm_(a, a.T @ pull, alpha=-1).div_(2 * size).nan_to_num_(0, 0, 0))
        self.share.fill_(_READ_OUT_SHARE)


@record
class Layer:
    """What `AutoWeight` remembers of a layer.

    Attributes:
        columns: Holds each column's moments at zero.
        read_out: Of a hidden layer.
        push: Of the last step.
    """

    columns: Multiplier
    read_out: ReadOut | None
    unit: Unit
    push: Tensor

    @staticmethod
    def start(x: Tensor, setting: Setting, outputs: int) -> "Layer":
        """The state before any evidence, for (n, d) features of a model with so many outputs."""
        width, read_out = x.shape[1], None
        if 0 < outputs < width:
            # Logits count only by their differences.
            count = min(outputs - setting.probes.has_classes, _MAX_DIRECTIONS)
            places = torch.arange(width).to(x) + 0.5  # any orthonormal start will do: cosines
            directions = (places.outer(places[:count]) * math.pi / width).cos() * (2 / width) ** 0.5
            read_out = ReadOut(directions, x.new_zeros(()), Multiplier.start(directions, setting))
        return Layer(Multiplier.start(x, setting), read_out, Unit.start(x), x.new_zeros(()))

    @property
    def multipliers(self) -> list[Multiplier]:
        return [self.columns, self.read_out.multiplier] if self.read_out else [self.columns]

    def step(self, x: Tensor, batch: ProbeRows, setting: Setting) -> Tensor:
        """Take in (n, d) features, and return their (n, d) gradient in units of the task's."""
        gradient = self.columns.step(x.T, batch, setting)
        if self.read_out:
            gradient.lerp_(self.read_out.step(x.T, batch, setting), self.read_out.share)
        push = torch.linalg.vector_norm(gradient).div_(math.sqrt(gradient.numel()))
        torch.clamp_max(push, MAX_PUSH, out=self.push)
        return gradient.mul_((MAX_PUSH / push).clamp_max_(1)).T
