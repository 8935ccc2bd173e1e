"""Auditing a model as part of its evaluation."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from circe_torch.batches import Layers, find_layer, layer_names
from circe_torch.lightning.loaders import name_loaders, pool_rows
from circe_torch.testing import Gaps, gaps, split_kci
from circe_torch.testing.audit import audit_rows, check_options, declare_roles, extract_rows
from circe_torch.testing.gaps.arguments import check_settings
from circe_torch.testing.result import IndependenceResult

_TRIAL_ROWS = 200  # enough for any test, and over in a moment


class AuditCallback(Callback):
    """Runs SplitKCI on the rows of `Trainer.test`'s first loader, and bounds the largest gap.

    It logs `audit/p_value`, `audit/effect_size`, `audit/rejected` and `audit/inconclusive`. Where
    the output is a score, or a score for each class, it also logs `audit/gap`, `audit/gap_lower`
    and `audit/gap_upper`, from `circe_torch.testing.gaps`. It works with any LightningModule whose
    `forward` takes a batch's inputs, and sees the rows of all ranks, each once.

    Args:
        layer: The name of a layer, or several, to test instead of the output.
        every_n_epochs: Also audit the first validation loader this often, under `val_audit/`.
            Those p-values are for watching: once they have chosen a model, they prove nothing.
        threshold: Of the gaps, in the output's own units: 0 for a logit. By default, the worst one.
        **options: As for `circe_torch.testing.audit`, such as `alpha` and `conditional`.

    Attributes:
        result: The audit of the test rows, once `Trainer.test` has run.
        gaps: Their gaps; None for a `layer`, or for an output that is no score.

    Example:
        >>> AuditCallback(alpha=0.01).result is None  # until Trainer.test
        True
    """

    def __init__(
        self,
        layer: Layers = None,
        *,
        every_n_epochs: int | None = None,
        threshold: float | None = None,
        **options: Any,
    ) -> None:
        if every_n_epochs is not None and every_n_epochs < 1:
            raise ValueError(f"every_n_epochs must be positive or None, got {every_n_epochs}")
        if threshold is not None and layer is not None:
            raise ValueError("threshold applies to the model's output, so leave out layer")
        check_options(**options)
        check_settings(threshold, None, None, options.get("alpha", 0.05))
        _try_options(**options)
        self.threshold = threshold
        self.layer = layer
        self.every_n_epochs = every_n_epochs
        self.options = options
        self.result: IndependenceResult | None = None
        self.gaps: Gaps | None = None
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
        self.result, self.gaps = self._audit(pl_module, trainer.test_dataloaders, "audit")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer):
            self._audit(pl_module, trainer.val_dataloaders, "val_audit")

    def _is_due(self, trainer: Trainer) -> bool:
        if trainer.testing:
            return True
        if self.every_n_epochs is None or trainer.sanity_checking:
            return False
        return trainer.state.fn != "fit" or (trainer.current_epoch + 1) % self.every_n_epochs == 0

    def _audit(
        self, module: LightningModule, loaders: Any, prefix: str
    ) -> tuple[IndependenceResult, Gaps | None]:
        parts, self._parts = self._parts, []
        _, loader = name_loaders(loaders, prefix)[0]
        rows = pool_rows(module.trainer, loader, parts)
        # All ranks run the same seeded test, so bad input fails on each and none is left waiting.
        result = audit_rows(module, rows, layer=self.layer, **self.options)
        names = ("p_value", "effect_size", "rejected", "inconclusive")
        logs = {name: float(getattr(result, name)) for name in names}
        if found := self._measure_gaps(module, rows, result.alpha):
            logs |= {"gap": found.estimate, "gap_lower": found.lower, "gap_upper": found.upper}
        module.log_dict({f"{prefix}/{name}": value for name, value in logs.items()}, sync_dist=True)
        return result, found

    def _measure_gaps(
        self, module: LightningModule, rows: dict[str, Any], alpha: float
    ) -> Gaps | None:
        if self.layer is not None:
            return None
        nuisance, given = declare_roles(module, rows, self.options.get("conditional", True))
        settings = {"threshold": self.threshold, "groups": rows["groups"], "alpha": alpha}
        try:
            return gaps(rows["features"], nuisance, given=given, **settings)
        except ValueError:  # an embedding has no gaps
            if self.threshold is None:
                return None
            raise


def _try_options(
    method: Callable[..., IndependenceResult] = split_kci, conditional: bool = True, **options: Any
) -> None:
    """Run the test on a few made-up rows, so that it refuses a bad setting before any training.

    A setting may suit only classes or only numbers as the target, so it must fail with both.
    """
    plain = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
    if not plain.keys() - {"alpha", "seed"}:
        return
    generator = torch.Generator().manual_seed(0)
    features, nuisance, target = torch.randn(3, _TRIAL_ROWS, generator=generator)
    errors = []
    for given in [{"given": target}, {"given": target > 0}] if conditional else [{}]:
        try:
            method(features, nuisance, **given, **plain)
        except ValueError as error:
            errors.append(error)
        else:
            return
    if any(name in str(errors[0]) for name in plain):  # else these rows are at fault
        raise errors[0]
