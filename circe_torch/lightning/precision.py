"""Keeping the target and the nuisance out of Lightning's half-precision cast."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision

from circe_torch.batches import Batch, is_batch


def keep_labels_exact(trainer: Trainer) -> None:
    """Make `bf16-true` and `16-true` cast only a batch's inputs.

    Lightning casts the whole batch before any hook sees it, and in bfloat16 the years 2001, 2002
    and 2003 all become 2000. Call this from the `setup` of your own LightningModule; the modules
    of this package do so themselves.
    """
    plugin = trainer.precision_plugin
    if plugin.precision in ("bf16-true", "16-true"):
        plugin.convert_input = partial(_convert_inputs, plugin)  # type: ignore[method-assign]


def _convert_inputs(plugin: Precision, batch: Any) -> Any:
    convert = partial(type(plugin).convert_input, plugin)
    if not is_batch(batch):
        return convert(batch)
    if isinstance(batch, Mapping):
        return {**batch, "inputs": convert(batch["inputs"])}
    rebuild = getattr(batch, "_make", Batch._make)  # a named tuple keeps its own field names
    return rebuild([convert(batch[0]), *batch[1:]])
