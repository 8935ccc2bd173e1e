"""Auditing a model as part of its evaluation."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from circe_torch.batches import Layers, find_layer, layer_names
from circe_torch.lightning.loaders import name_loaders, pool_rows
from circe_torch.testing.audit import audit_rows, check_options, extract_rows
from circe_torch.testing.result import IndependenceResult


class AuditCallback(Callback):
    """Runs SplitKCI on the rows of `Trainer.test`'s first loader, and logs the result.

    It logs `audit/p_value`, `audit/effect_size` and `audit/rejected`, and works with any
    LightningModule whose `forward` takes a batch's inputs. The test sees the rows of all ranks,
    without the repeats that a distributed sampler adds.

    Args:
        layer: The name of a layer, or several, to test instead of the output.
        every_n_epochs: Also audit the first validation loader this often, under `val_audit/`.
            Those p-values are for watching: once they have chosen a model, they prove nothing.
        **options: As for `circe_torch.testing.audit`, such as `alpha` and `conditional`.

    Attributes:
        result: The audit of the test rows, once `Trainer.test` has run.

    Example:
        >>> AuditCallback(alpha=0.01).result is None  # until Trainer.test
        True
    """

    def __init__(
        self, layer: Layers = None, *, every_n_epochs: int | None = None, **options: Any
    ) -> None:
        if every_n_epochs is not None and every_n_epochs < 1:
            raise ValueError(f"every_n_epochs must be positive or None, got {every_n_epochs}")
        check_options(**options)
        self.layer = layer
        self.every_n_epochs = every_n_epochs
        self.options = options
        self.result: IndependenceResult | None = None
        self._parts: list[dict[str, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name in layer_names(self.layer):  # now, not after hours of training
            find_layer(pl_module, name)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0 and self._is_due(trainer):
            with trainer.precision_plugin.forward_context():
                self._parts.append(extract_rows(pl_module, batch, self.layer))

    on_validation_batch_end = on_test_batch_end

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.result = self._audit(pl_module, trainer.test_dataloaders, "audit")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer):
            self._audit(pl_module, trainer.val_dataloaders, "val_audit")

    def _is_due(self, trainer: Trainer) -> bool:
        if trainer.testing:
            return True
        if self.every_n_epochs is None or trainer.sanity_checking:
            return False
        return trainer.state.fn != "fit" or (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _audit(self, module: LightningModule, loaders: Any, prefix: str) -> IndependenceResult:
        parts, self._parts = self._parts, []
        _, loader = name_loaders(loaders, prefix)[0]
        rows = pool_rows(module.trainer, loader, parts)
        # All ranks run the same seeded test, so bad input fails on each and none is left waiting.
        result = audit_rows(module, rows, layer=self.layer, **self.options)
        logs = {
            name: float(getattr(result, name)) for name in ("p_value", "effect_size", "rejected")
        }
        module.log_dict({f"{prefix}/{name}": value for name, value in logs.items()}, sync_dist=True)
        return result
