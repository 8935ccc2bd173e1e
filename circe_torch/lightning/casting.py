"""Keeping the target and the nuisance out of Lightning's half-precision cast."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import FSDPStrategy

from circe_torch.batches import Batch, is_batch, read_inputs


def keep_labels_exact(trainer: Trainer) -> None:
    """Make half precision cast only a batch's inputs.

    Under `bf16-true` and `16-true`, and under DeepSpeed's mixed precision, Lightning casts the
    whole batch before any hook sees it. In bfloat16 the years 2001, 2002 and 2003 all become 2000.
    Call this from the `setup` of your own LightningModule; the modules of this package do so
    themselves.
    """
    plugin, strategy = trainer.precision_plugin, trainer.strategy
    casts = type(plugin).convert_input is not Precision.convert_input
    if casts and plugin.precision != "64-true":
        plugin.convert_input = partial(_convert_inputs, plugin)  # type: ignore[method-assign]
    if isinstance(strategy, FSDPStrategy) and (config := strategy.mixed_precision_config):
        strategy.mixed_precision = replace(config, cast_root_forward_inputs=False)  # a second cast


def _convert_inputs(plugin: Precision, batch: Any) -> Any:
    convert = partial(type(plugin).convert_input, plugin)
    if not is_batch(batch):
        return convert(batch)
    if isinstance(batch, Mapping):
        inputs = convert(read_inputs(batch))
        return {**batch, **({"inputs": inputs} if "inputs" in batch else inputs)}
    rebuild = getattr(batch, "_make", Batch._make)  # a named tuple keeps its own field names
    return rebuild([convert(batch[0]), *batch[1:]])
