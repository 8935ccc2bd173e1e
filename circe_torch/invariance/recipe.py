"""Training a network so that its invariance holds on new rows, in any framework."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from circe_torch.inputs import Data, as_numbers, read_known
from circe_torch.invariance.last_layer import (
    NetworkRows,
    read_rows,
)
from circe_torch.invariance.linear import Losses
from circe_torch.invariance.shortcut import Shortcut
from circe_torch.invariance.validation import UNCORRECTED, Validation
from circe_torch.losses import CIRCE, AutoWeight
from circe_torch.losses.distributed import world_size
from circe_torch.precision import full_precision
from circe_torch.state import Fitted, record
from circe_torch.tasks import describe_collapse, find_task, widen

TRAINING_ROWS = 10_000
"""How many training rows `Recipe.finish` reads, to learn the correction's directions."""

_VALIDATION_ROWS = 50_000  # these measure a correlation to 0.005
_SLACK = 0.15  # memorising puts a correlation of about this size into the training rows
# Of a numeric target, by the nuisance. Below, the shifted loss's estimate is blind to the shortcut;
# above, it extrapolates far beyond the rows. Either way it would favour steps that take it.
_EXPLAINED = (0.02, 0.9)


@record
class RecipePlan:
    """What `Recipe.fit` learnt, and which steps it settled on.

    Attributes:
        slack: The dependence that the penalty leaves to the offset and the correction.
        fresh_rows: How many training rows the network has yet to see; until then there is no slack.
    """

    shortcut: Shortcut
    offset: bool
    keep_best: bool
    correct: bool
    slack: float
    fresh_rows: int


class Recipe(Fitted[RecipePlan]):
    """A training loss with a penalty, and three steps that make its effect hold on new rows.

    A network with more parameters than rows can satisfy any penalty by memorising the few rows
    that contradict a shortcut. Against that:

    1. *Offset.* In training, log p(y | z) − log p(y) is added to a classifier's logits, so the
       shortcut earns nothing.
    2. *Best step.* `validate` estimates the loss under shift, and keeps the step with the least.
    3. *Correction.* `finish` removes the dependence that validation rows show, by subtracting a
       prediction of the nuisance in the last linear layer.

    By default they are taken if the network has more trainable parameters than there are rows. For
    a smaller network the training rows are the better evidence, and the penalty is enough.

    Args:
        task: `"regression"`, `"binary"` (one logit per row) or `"multiclass"`.
        penalty: By default `AutoWeight(CIRCE())`. With any but an `AutoWeight`, the three steps
            are taken only if asked for.
        weight: Multiplies a bare penalty; an `AutoWeight` adapts to any positive one. With 0 the
            training is plain, and nothing is fitted.
        conditional: Whether dependence that the target explains is allowed (equalised odds).
            `False` asks for plain independence, and rules out the first two steps.
        offset: Whether to take the first step. It aims at no dependence at all, so a tolerance
            turns its default off.
        keep_best: Whether to take the second. For a numeric target its default also needs the
            nuisance to explain between 2% and 90% of the variance.
        correct: Whether to take the third.
        losses: Gives each row's loss from output and target, if not the task's usual one.

    Attributes:
        best: The step that is kept so far, as tensors and numbers; `None` before there is one.
            It is not in the state dict: save it beside the optimiser's state to resume a run.

    Example:
        >>> inputs, target = torch.randn(200, 4), torch.randint(2, (200,))
        >>> site, network = torch.randint(3, (200,)), nn.Linear(4, 1)
        >>> recipe = Recipe(task="binary").fit(site, given=target, network=network)
        >>> recipe(network(inputs), target, site).backward()
    """

    def __init__(
        self,
        *,
        task: str,
        penalty: nn.Module | None = None,
        weight: float = 1.0,
        conditional: bool = True,
        offset: bool | None = None,
        keep_best: bool | None = None,
        correct: bool | None = None,
        losses: Losses | None = None,
    ) -> None:
        super().__init__()
        self._task = find_task(task)
        if not isinstance(penalty, nn.Module | None):
            raise TypeError(f"penalty must be a module, such as CIRCE(), got {penalty!r}")
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be finite and at least 0, got {weight}")
        if (offset or keep_best) and not conditional:
            raise ValueError("offset and keep_best aim at independence given the target")
        if offset and not self._task.classifies:
            raise ValueError("offset is added to logits, so it needs a classification task")
        if (offset or keep_best or correct) and not weight:
            raise ValueError("weight=0 is plain training, without offset, keep_best or correct")
        self.task, self.weight, self.conditional = task, weight, conditional
        self.offset, self.keep_best, self.correct = offset, keep_best, correct
        self.penalty: Any = AutoWeight(CIRCE()) if penalty is None else penalty
        self.best: dict[str, Any] | None = None
        self._losses = losses or self._task.losses
        self._logs: dict[str, Any] = {}

    @property
    def needs_fit(self) -> bool:
        """Whether `fit` has anything left to learn."""
        unfitted = not getattr(self.penalty, "is_fitted", True)
        return bool(self.weight) and (unfitted or (self._takes_steps and not self.is_fitted))

    @property
    def _automatic(self) -> bool:
        return isinstance(self.penalty, AutoWeight)

    @property
    def _takes_steps(self) -> bool:
        return bool(self._automatic or self.offset or self.keep_best or self.correct)

    def fit(
        self, nuisance: Data, *, given: Tensor, network: nn.Module, rows: int | None = None
    ) -> Self:
        """Learn how nuisance and target are related. A penalty that is fitted already is kept.

        Args:
            nuisance: Of the training rows. NaN or None marks a row where it is unknown.
            given: Their target.
            network: Only its trainable parameters are counted.
            rows: The size of the training set, if these rows are a sample of it.
        """
        if not self.weight:
            return self
        declared = self._task.given(given)
        if not getattr(self.penalty, "is_fitted", True):
            self.penalty.fit(nuisance, given=declared if self.conditional else None)
        if not self._takes_steps:
            return self
        with torch.inference_mode(False), full_precision():
            target = self._task.read_target(given)
            variable, _, known = read_known(nuisance, as_numbers(target))
            shortcut = Shortcut.fit(variable, target[known.cpu()], self._task.classifies)
        trained = (part for part in network.parameters() if part.requires_grad)
        size = sum(math.inf if is_lazy(part) else part.numel() for part in trained)
        rows = rows or len(target)
        memorises = self._automatic and size > rows
        aims = memorises and self.conditional
        offset = _chosen(self.offset, aims and self._task.classifies and not self.penalty.tolerance)
        values = variable.values.cpu()
        foreseeable = self._task.classifies or (
            _EXPLAINED[0] < shortcut.explained(values, target[known.cpu()]) < _EXPLAINED[1]
        )
        keep_best = _chosen(self.keep_best, aims and foreseeable)
        correct = _chosen(self.correct, memorises)
        slack = _SLACK * min(shortcut.strength(values), 1.0) if offset else 0.0
        self.store(RecipePlan(shortcut, offset, keep_best, correct, slack, rows))
        self.best = None
        return self

    def forward(
        self,
        output: Tensor,
        target: Tensor,
        nuisance: Data,
        features: Tensor | Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """The scalar to minimise on one batch: mean loss(output + offset) + weight · penalty.

        Args:
            output: The network's logits or predicted values.
            features: What the penalty sees, if not the output.
        """
        shifted = output
        if self.training and self.is_fitted and self.fitted().offset:
            shortcut = self.fitted().shortcut
            with full_precision():
                offset = shortcut.offset(shortcut.encode(nuisance), output.shape[1:].numel())
            shifted = widen(output) + offset.to(output.device).reshape(output.shape)
        loss = self._losses(shifted, target).mean()
        self._logs = {"task_loss": loss.detach()}
        if not self.weight:
            return loss
        given = target if self.conditional else None
        with self._slackened(len(output)):
            term = self.penalty(output if features is None else features, nuisance, given=given)
        if not self._automatic:
            self._logs["penalty"] = term.detach()
        return loss + self.weight * term

    @contextmanager
    def _slackened(self, rows: int) -> Iterator[None]:
        """Under the offset, the rows that contradict the shortcut are the first to be memorised.

        Training rows then show a slight dependence of the wrong sign, and a penalty that removed
        it would put the shortcut back. But in the first pass no row has been memorised.
        """
        plan = self.fitted() if self.is_fitted and self._automatic else None
        if plan and plan.slack and plan.fresh_rows and self.training:
            left = max(plan.fresh_rows - rows * world_size(), 0)
            self._fitted = replace(plan, fresh_rows=left)
        if not plan or not plan.slack or plan.fresh_rows:
            yield
            return
        tolerance = self.penalty.tolerance
        self.penalty.tolerance = max(tolerance, plan.slack)
        try:
            yield
        finally:
            self.penalty.tolerance = tolerance

    def logs(self) -> dict[str, Any]:
        """The last batch's `task_loss`; the `dependence` and `push`, or a fixed `penalty`."""
        names = ("dependence", "push") if self.weight else ()
        found = {name: getattr(self.penalty, name, None) for name in names}
        return self._logs | {name: value for name, value in found.items() if value is not None}

    def validate(
        self, network: nn.Module, batches: Iterable[Any], across_ranks: bool = False
    ) -> dict[str, float]:
        """Run the network on validation batches `(inputs, target, nuisance)`, then `observe`.

        If every rank has its own share of the batches, pass `across_ranks` here and to `finish`.
        """
        rows = read_rows(network, batches, _VALIDATION_ROWS, across_ranks)
        if rows is None:
            raise ValueError("there are no validation batches")
        return self.observe(network, rows.output, rows.target, rows.nuisance)

    def observe(
        self, network: nn.Module, output: Tensor, target: Tensor, nuisance: Data, keep: bool = True
    ) -> dict[str, float]:
        """Judge the network by its output on all validation rows, and keep its step if best.

        The rows may be as skewed as the training rows.

        Returns:
            The `shifted_loss`, an estimate of the loss where the shortcut is useless, and the
            `dependence`, as a correlation. They are NaN if too few rows have a known nuisance, and
            left out if the recipe takes none of its three steps.
        """
        if not self.is_fitted:
            return {}
        rows = NetworkRows(output.detach().cpu(), target.cpu(), nuisance)
        found = self._validation(network).measure(rows)
        least = math.inf if self.best is None else self.best["shifted_loss"]
        if keep and self.fitted().keep_best and found["shifted_loss"] < least:
            self.best = {**found, "weights": copy_weights(network)}
        return found

    def finish(
        self,
        network: nn.Module,
        training: Iterable[Any],
        validation: Iterable[Any],
        across_ranks: bool = False,
    ) -> dict[str, float]:
        """Go back to the best step and correct its last layer, in place.

        A network that does not end in a trainable `nn.Linear` with a bias is not corrected. A
        warning says so if the final model is no better than a constant.

        Args:
            training: Batches `(inputs, target, nuisance)`, of which 10,000 rows are read.
            validation: Such batches of held-out rows; read twice if an earlier step is restored.
            across_ranks: Whether every rank calls this, each with its share of the batches.

        Returns:
            The final model's metrics on the validation rows, with those of `observe`.
        """
        if not self.is_fitted:
            return {}
        held_out = read_rows(network, validation, _VALIDATION_ROWS, across_ranks)
        before = self.best
        if held_out is not None:
            self.observe(network, *held_out[:3])
        if before is not None and self.best is before:
            network.load_state_dict(before["weights"], strict=False)
            held_out = read_rows(network, validation, _VALIDATION_ROWS, across_ranks)
        if held_out is None:
            if self.fitted().correct:
                warnings.warn(UNCORRECTED, stacklevel=2)
            return {}
        if not held_out.output.isfinite().all():
            warnings.warn(
                "the network has diverged: some of its outputs are NaN or infinite", stacklevel=2
            )
            return {}
        if self.fitted().correct and held_out.layer is not None:
            seen = read_rows(network, training, TRAINING_ROWS, across_ranks)
            held_out = self._validation(network).correct(seen, held_out)
        scores = self._task.score(held_out.output, held_out.target)
        if collapse := describe_collapse(scores):
            warnings.warn(collapse, stacklevel=2)
        return scores | self._validation(network).measure(held_out)

    def _validation(self, network: nn.Module) -> Validation:
        shortcut, tolerance = self.fitted().shortcut, getattr(self.penalty, "tolerance", 0.0)
        return Validation(network, self._task, self._losses, shortcut, self.conditional, tolerance)

    def extra_repr(self) -> str:
        steps = ("offset", "keep_best", "correct") if self.is_fitted else ()
        return ", ".join(
            [f"task={self.task!r}", *(f"{s}={getattr(self.fitted(), s)}" for s in steps)]
        )


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    """A copy, on the CPU, of all that training changes: frozen parameters are left out."""
    frozen = {name for name, part in network.named_parameters() if not part.requires_grad}
    with torch.inference_mode(False):
        return {
            name: value.detach().to("cpu", copy=True)
            for name, value in network.state_dict().items()
            if name not in frozen and type(value) is Tensor
        }


def _chosen(choice: bool | None, default: bool) -> bool:
    return bool(default if choice is None else choice)
