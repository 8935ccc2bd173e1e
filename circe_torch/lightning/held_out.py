"""Taking a `Recipe`'s steps at the right moments of a Lightning run."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.seed import isolate_rng

from circe_torch.invariance.recipe import TRAINING_ROWS, copy_weights
from circe_torch.lightning.labels import as_in_a_step, sample_labels, training_batches
from circe_torch.lightning.loaders import name_loaders

_KEY = "held_out_steps"

_Module = Any
"""A `PenalizedModule`, which imports this file."""


class HeldOutSteps:
    """Fits, validates and finishes a module's recipe. Methods are named for Lightning's hooks."""

    def __init__(self) -> None:
        self._unfinished: dict[str, Any] | None = None  # the weights that training ended with
        self._restored: dict[str, Any] = {}

    def on_train_start(self, module: _Module) -> None:
        """Fit the recipe, or take a resumed run back to before it was finished."""
        trainer, recipe = module.trainer, module.recipe
        # A loader that can be read only once trains with a penalty that the user has fitted.
        unreadable = isinstance(trainer.train_dataloader, Iterator | Mapping)
        if recipe.needs_fit and not (unreadable and getattr(recipe.penalty, "is_fitted", True)):
            # These are on the CPU, where the fit stays: an Apple GPU has no float64.
            nuisance, target = sample_labels(trainer, module.hparams["fit_rows"])
            data = getattr(trainer.train_dataloader, "dataset", None)
            rows = len(data) if isinstance(data, Sized) else None
            with isolate_rng():
                nuisance = module.declare_nuisance(nuisance)
                recipe.fit(nuisance, given=target, network=module.network, rows=rows)
            recipe.to(module.device)
        recipe.best = self._restored.get("best")
        if unfinished := self._restored.get("unfinished"):
            module.network.load_state_dict(unfinished, strict=False)
        self._unfinished, self._restored = None, {}

    def observe(self, module: _Module, rows: dict[str, Any]) -> dict[str, float]:
        """The recipe's estimates on the first validation loader's rows."""
        trainer = module.trainer
        trains = trainer.state.fn == "fit" and not trainer.sanity_checking
        # By now an averaging callback has swapped out the weights that gave these outputs.
        keep = trains and not _averages(trainer) and _holds_whole_weights(trainer)
        labels = rows["target"], rows["nuisance"]
        return module.recipe.observe(module.network, rows["scores"], *labels, keep=keep)

    def on_train_epoch_end(self, module: _Module) -> None:
        """Finish now if training is over, so that the last epoch's checkpoint holds the result."""
        trainer = module.trainer
        spent = (
            trainer.current_epoch + 1 == trainer.max_epochs
            or 0 <= trainer.max_steps <= trainer.global_step
        )
        stops = trainer.should_stop and not (trainer.min_epochs or trainer.min_steps)
        if (spent or stops) and not _averages(trainer):
            self.on_train_end(module)

    def on_train_end(self, module: _Module) -> None:
        """Go back to the best step, and correct it."""
        trainer = module.trainer
        able = (
            module.recipe.is_fitted and trainer.enable_validation and _holds_whole_weights(trainer)
        )
        if not able or self._unfinished is not None:
            return
        if trainer.val_dataloaders is None:  # no epoch of this run was due to be validated
            trainer.validating = True
            with isolate_rng():
                trainer.fit_loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        self._unfinished = copy_weights(module.network)
        unreadable = isinstance(trainer.train_dataloader, Iterator | Mapping)
        training = () if unreadable else training_batches(trainer, TRAINING_ROWS)
        with isolate_rng(), trainer.precision_plugin.forward_context():
            found = module.recipe.finish(
                module.network, training, _Validation(trainer), trainer.world_size > 1
            )
        for logger in trainer.loggers:
            logger.log_metrics({f"final/{k}": v for k, v in found.items()}, trainer.global_step)

    def on_save_checkpoint(self, module: _Module, checkpoint: dict[str, Any]) -> None:
        """Add what a resumed run needs to equal an unbroken one."""
        if "optimizer_states" in checkpoint:
            checkpoint[_KEY] = {"best": module.recipe.best, "unfinished": self._unfinished}

    def on_load_checkpoint(self, module: _Module, checkpoint: dict[str, Any]) -> None:
        """Hold that until training starts."""
        if module.trainer.state.fn == "fit":
            self._restored = checkpoint.get(_KEY, {})


class _Validation:
    """The batches that the first validation loader's steps get, as often as they are asked for."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.loader = trainer, name_loaders(trainer.val_dataloaders, "val")[0][1]
        self.sampler = getattr(self.loader, "sampler", None)  # tells which rows are padding

    def __iter__(self) -> Iterator[Any]:
        for index, batch in enumerate(self.loader):
            if index >= self.trainer.num_val_batches[0]:
                return
            yield as_in_a_step(self.trainer, batch)


def _averages(trainer: Any) -> bool:
    return any(
        isinstance(c, StochasticWeightAveraging | WeightAveraging) for c in trainer.callbacks
    )


def _holds_whole_weights(trainer: Trainer) -> bool:
    """Under FSDP, DeepSpeed or model parallelism a rank has only its shard."""
    whole = isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
    return whole and not isinstance(trainer.strategy, DeepSpeedStrategy)
