"""A Hugging Face `Trainer` that makes its model ignore a column of the data."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import Trainer, TrainerCallback
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from circe_torch.batches import (
    Batch,
    Layers,
    capturing,
    find_layer,
    layer_features,
    layer_names,
    main_tensor,
    pool,
    to_host,
)
from circe_torch.integrations.transformers.collator import NuisanceCollator
from circe_torch.invariance import Recipe
from circe_torch.invariance.linear import Losses
from circe_torch.state import evaluating
from circe_torch.streams import ReadAhead, may_run_dry
from circe_torch.tasks import TASKS

STATE_FILE = "invariance.pt"
"""Where in a checkpoint the fitted recipe and its best step lie, beside the model's own files."""


class InvariantTrainer(Trainer):
    """A `Trainer` whose model's output is independent of a column, given the labels.

    It trains by the `Recipe` of the Lightning modules, and leaves an ordinary model, which needs
    neither the column nor this package. If there is an `eval_dataset` (of several, the first), its
    rows choose the step to keep and correct the last layer when `train` ends. So call `save_model`
    after `train`, and test on other rows.

    It logs the `dependence` and the `push`, and for each evaluation the `shifted_loss` and the
    `dependence`.

    Args:
        *args: As for `Trainer`. The model must give one row of logits for each row of data.
        nuisance: The name of the data's column, or several. They may hold numbers or text, with
            None or NaN where a row's value is unknown.
        task: `"regression"`, `"binary"` (one logit) or `"multiclass"` (a logit for each class). By
            default it follows the model's `config`.
        layer: The name of the layer to penalise, or several; by default the logits.
        fit_rows: How many training rows are loaded to fit the penalty.
        penalty: As for `Recipe`, like `weight`, `conditional`, `offset`, `keep_best` and `correct`.
        **kwargs: As for `Trainer`. A `compute_loss_func` is given outputs that hold only `logits`.

    Attributes:
        recipe: The penalty with all that was fitted. Checkpoints hold it; a saved model does not.
    """

    model: nn.Module
    train_dataset: Any
    _signature_columns: Any

    def __init__(
        self,
        *args: Any,
        nuisance: str | Sequence[str],
        task: str | None = None,
        layer: Layers = None,
        fit_rows: int = 20_000,
        penalty: nn.Module | None = None,
        weight: float = 1.0,
        conditional: bool = True,
        offset: bool | None = None,
        keep_best: bool | None = None,
        correct: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.nuisance = [nuisance] if isinstance(nuisance, str) else list(nuisance)
        if not self.nuisance or not all(isinstance(name, str) for name in self.nuisance):
            raise TypeError("nuisance must be the name of a column of the data, or several names")
        if fit_rows < 1:
            raise ValueError(f"fit_rows must be positive, got {fit_rows}")
        self.layers, self.fit_rows = layer_names(layer), fit_rows
        for name in self.layers:
            find_layer(self.model, name)
        if self.args.load_best_model_at_end:
            if keep_best:
                raise ValueError("keep_best and load_best_model_at_end both choose a step: set one")
            keep_best = False
        if (self.is_fsdp_enabled or self.is_deepspeed_enabled) and {keep_best, correct} != {False}:
            raise ValueError("sharded weights need keep_best=False and correct=False")
        self.recipe = Recipe(
            task=task or _task_of(self.model),
            penalty=penalty,
            weight=weight,
            conditional=conditional,
            offset=offset,
            keep_best=keep_best,
            correct=correct,
            losses=_losses_of(self.compute_loss_func, self.args.label_smoothing_factor),
        )
        self._untrained_recipe = copy.deepcopy(self.recipe)
        self._label_name = next(iter(self.label_names), "labels")
        self._checkpoint: str | None = None
        self._previewed: list[Any] = []  # of a stream, which may be used up when training ends
        self._evaluated: list[dict[str, Any]] | None = None
        self._has_trained = self._is_validating = self._was_penalised = False

        self._set_signature_columns_if_needed()
        arguments = list(self._signature_columns)
        self._signature_columns = list(dict.fromkeys([*arguments, *self.nuisance]))
        self.data_collator = NuisanceCollator(self.data_collator, self.nuisance, arguments)
        # Accelerate would send a stream's batches from one process, which takes only tensors.
        if self.accelerator.dispatch_batches:
            raise ValueError("dispatch_batches cannot carry the nuisance: leave it out")
        self.accelerator.dataloader_config.dispatch_batches = False
        self.model_accepts_loss_kwargs = False  # the loss is a batch's mean, not a share of a sum
        # First, so that a callback which uploads the final model sees it corrected.
        self.callback_handler.callbacks.insert(0, _StartAndFinish(self))

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `Trainer.train`. Afterwards `model` is the one to use."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._checkpoint = checkpoint or None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        # A stream with a state, such as one of `datasets`, can start again.
        restarts = hasattr(self.train_dataset, "state_dict") or not may_run_dry(loader)
        return loader if restarts or self._checkpoint else ReadAhead(loader)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._was_penalised = False
        loss = super().training_step(*args, **kwargs)
        if not self._was_penalised:
            raise TypeError(
                f"{type(self).__name__}.compute_loss leaves out the penalty: pass your loss as "
                "compute_loss_func, or add to what super().compute_loss returns"
            )
        return loss

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """In training the recipe's loss; in evaluation the model's own."""
        if not model.training:
            loss, outputs = super().compute_loss(
                model, _for_model(inputs), True, num_items_in_batch
            )
            if self._evaluated is not None and "nuisance" in inputs:
                _, target, nuisance = self._read(inputs)
                rows = {"output": _logits(outputs), "target": target, "nuisance": nuisance}
                self._evaluated.append(to_host(self._without_padding(rows, len(target))))
            return (loss, outputs) if return_outputs else loss

        arguments, target, nuisance = self._read(inputs)
        with capturing(self.model, self.layers) as captured:
            outputs = model(**arguments)
        logits = _logits(outputs)
        features = layer_features(self.layers, captured, logits)
        penalised = features if len(features) > 1 else next(iter(features.values()))
        loss = self.recipe(logits, target, nuisance, penalised)
        if self.compute_loss_func is not None:  # `Trainer` leaves the division to such a function
            loss = loss / self.current_gradient_accumulation_steps
        self._was_penalised = True
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if inputs.get(self._label_name) is None or not self.label_names:  # no loss is computed
            inputs = _for_model(inputs)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """As `Trainer.evaluate`; rows with a nuisance add `shifted_loss` and `dependence`."""
        own = eval_dataset is None or (
            isinstance(eval_dataset, str) and eval_dataset == self._validation_name()
        )
        self._is_validating = own and self.is_in_train
        try:
            return super().evaluate(eval_dataset, *args, **kwargs)
        finally:
            self._is_validating = False

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        parts = self._evaluated = [] if self.recipe.is_fitted else None
        try:
            output: Any = super().evaluation_loop(*args, **kwargs)
        finally:
            self._evaluated = None
        if parts and (rows := pool(parts, across_ranks=self.args.world_size > 1)):
            found = self.recipe.observe(self.model, **rows, keep=self._is_validating)
            prefix = kwargs.get("metric_key_prefix", "eval")
            output.metrics.update({f"{prefix}_{k}": v for k, v in found.items()})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            shown = self.recipe.logs().items()
            logs = logs | {name: float(value) for name, value in shown if name != "task_loss"}
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model alone; into a checkpoint, the recipe too."""
        super().save_model(output_dir, _internal_call)
        folder = Path(output_dir or "")
        is_checkpoint = _internal_call and folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-")
        if is_checkpoint and self.args.should_save and not self.args.save_only_model:
            state = {"recipe": self.recipe.state_dict(), "best": self.recipe.best}
            torch.save(state, folder / STATE_FILE)

    def _start(self, loader: Any) -> None:
        """Restore or fit the recipe, once the model and the training loader are ready."""
        if self._has_trained:
            self.recipe = copy.deepcopy(self._untrained_recipe)
        self._has_trained = True
        if self._checkpoint and (path := Path(self._checkpoint, STATE_FILE)).exists():
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.recipe.load_state_dict(state["recipe"])
            self.recipe.best = state["best"]
        elif self._checkpoint:
            warnings.warn(f"{path} is missing, so the penalty starts afresh", stacklevel=2)
        if isinstance(loader, ReadAhead):
            batches = islice(loader.preview(), self.fit_rows // self.args.train_batch_size + 1)
            self._previewed = [to_host(batch) for batch in batches]
            self._fit(self._previewed)
        else:
            with torch.random.fork_rng(devices=[]):
                self._fit(self.get_train_dataloader())
        if self.eval_dataset is not None and self.recipe.is_fitted:
            with torch.random.fork_rng(
                devices=[]
            ):  # a missing column is named now, not when training ends
                next(iter(self._validation()), None)
        self.recipe.to(self.args.device).train()

    def _fit(self, loader: Iterable[Any]) -> None:
        parts: list[Any] = []
        count, ranks = 0, self.args.world_size
        for batch in map(self._read, loader):
            if not parts:
                self._check_model(batch)
            parts.append(to_host({"nuisance": batch.nuisance, "target": batch.target}))
            count += len(batch.target) * ranks
            if count >= self.fit_rows or not self.recipe.needs_fit:
                break
        if (labels := pool(parts, across_ranks=ranks > 1)) is None:
            raise ValueError("cannot fit the penalty: train_dataset gave no batches")
        if self.recipe.needs_fit:
            rows = len(self.train_dataset) if hasattr(self.train_dataset, "__len__") else None
            nuisance, target = labels["nuisance"], labels["target"]
            self.recipe.fit(nuisance, given=target, network=self.model, rows=rows)

    def _check_model(self, batch: Batch) -> None:
        """Refuse a model with a loss of its own, which training would leave out."""
        if self.compute_loss_func is not None or not self.label_names:
            return
        with evaluating(self.model), torch.no_grad():
            inputs = self._prepare_inputs({**batch.inputs, self._label_name: batch.target})
            outputs = self.model(**inputs)
        if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
            return
        usual = TASKS[self.recipe.task].losses(_logits(outputs), inputs[self._label_name]).mean()
        if not torch.isclose(outputs["loss"].float().mean(), usual, rtol=0.02):  # of bfloat16
            raise ValueError(
                f"the model's own loss is not the usual one of task={self.recipe.task!r}: name "
                "the right task, or pass that loss as compute_loss_func"
            )

    def _finish(self) -> None:
        """Go back to the best step and correct it, if there are rows to do so by."""
        if self.eval_dataset is None:
            return
        training = _Batches(self, self._previewed or self.get_train_dataloader())
        across_ranks = self.args.world_size > 1
        with torch.random.fork_rng(devices=[]):
            metrics = self.recipe.finish(self.model, training, self._validation(), across_ranks)
        if metrics:
            self.log({f"final_{name}": value for name, value in metrics.items()})

    def _validation_name(self) -> str | None:
        return next(iter(self.eval_dataset)) if isinstance(self.eval_dataset, dict) else None

    def _validation(self) -> "_Batches":
        return _Batches(self, self.get_eval_dataloader(self._validation_name()), "eval_dataset")

    def _read(self, batch: Mapping[str, Any], source: str = "train_dataset") -> Batch:
        for key, columns in (("nuisance", self.nuisance), (self._label_name, [self._label_name])):
            if key not in batch:
                raise ValueError(
                    f"{source} must have the column {' and '.join(map(repr, columns))}"
                )
        inputs = _for_model(batch)
        return Batch(inputs, inputs.pop(self._label_name), batch["nuisance"])

    def _without_padding(self, rows: Any, count: int) -> Any:
        """Without the repeats that even out the last batch of several processes."""
        state = self.accelerator.gradient_state
        if self.args.world_size == 1 or not state.end_of_dataloader or state.remainder <= 0:
            return rows
        real = max(0, state.remainder - self.args.process_index * count)
        return tree_map(lambda column: column[:real], rows)


class _StartAndFinish(TrainerCallback):
    def __init__(self, trainer: InvariantTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._start(kwargs["train_dataloader"])

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._finish()


class _Batches:
    """A loader's batches as `(inputs, target, nuisance)`, each row once, as often as is asked."""

    def __init__(
        self, trainer: InvariantTrainer, loader: Any, source: str = "train_dataset"
    ) -> None:
        self.trainer, self.loader, self.source = trainer, loader, source

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            batch = self.trainer._read(batch, self.source)
            batch = self.trainer._without_padding(batch, len(batch.target))
            if len(batch.target):
                yield batch


def _task_of(model: nn.Module) -> str:
    """The task whose loss a model for sequence or image classification computes."""
    config = getattr(model, "config", None)
    if (labels := getattr(config, "num_labels", None)) is None:
        raise ValueError("the model has no config.num_labels, so task must be named")
    problem = getattr(config, "problem_type", None)
    if problem == "multi_label_classification":
        if labels > 1:
            raise ValueError("multi-label classification is not supported: train one label a time")
        return "binary"
    return "regression" if problem == "regression" or labels == 1 else "multiclass"


def _losses_of(function: Any, smoothing: float) -> Losses | None:
    """Each row's loss as a `Trainer`'s arguments ask for it; `None` if that is the usual one."""

    def by_function(output: Tensor, target: Tensor) -> Tensor:
        outputs = SequenceClassifierOutput(logits=output)
        return function(outputs, target, num_items_in_batch=len(target)).expand(len(target))

    if function is not None:
        return by_function
    if smoothing:
        return partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
    return None


def _for_model(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key != "nuisance"}


def _logits(outputs: Any) -> Tensor:
    logits = main_tensor(outputs)
    if logits.ndim > 2:
        raise ValueError(
            "InvariantTrainer needs one prediction for each row, as of a model for sequence or "
            f"image classification, but the logits have shape {tuple(logits.shape)}"
        )
    return logits
