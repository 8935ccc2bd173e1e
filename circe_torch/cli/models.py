"""Measuring the gaps of each model whose output is in the file."""

from argparse import Namespace
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from circe_torch.cli.question import Question
from circe_torch.inputs import Variable
from circe_torch.testing.gaps import Gaps
from circe_torch.testing.gaps.arguments import read_audit
from circe_torch.testing.gaps.grouping import by_range, by_value
from circe_torch.testing.gaps.measure import Audit

MAX_SIDE_BY_SIDE = 4
"""More feature columns than this are an embedding, unless each is the score of a class."""

GAP_OPTIONS = ("threshold", "tolerance", "min_rows", "positive", "weights", "compare")
_WORST_LAST = (None, "within", "undecided", "exceeds")


@dataclass(frozen=True)
class Models:
    """The gaps of the audited features, and of the models that they are compared with, by name.

    Attributes:
        unmeasured: Why there are no gaps, if there are none.
    """

    audited: dict[str, Gaps] = field(default_factory=dict)
    compared: dict[str, Gaps] = field(default_factory=dict)
    unmeasured: str = ""

    @property
    def all(self) -> dict[str, Gaps]:
        return self.audited | self.compared

    @property
    def worst(self) -> str | None:
        """The name of the audited model that sets the decision."""

        def rank(name: str) -> tuple[int, float]:
            result = self.audited[name]
            return _WORST_LAST.index(result.decision), np.nan_to_num(result.estimate)

        return max(self.audited, key=rank, default=None)

    @property
    def gaps(self) -> Gaps | None:
        return None if self.worst is None else self.audited[self.worst]

    def to_dict(self) -> dict[str, Any]:
        if self.gaps is None:
            return {"decision": None, "gap": None, "groups": []}
        each = {name: result.to_dict() for name, result in self.all.items()}
        return each[str(self.worst)] | ({"models": each} if len(each) > 1 else {})


def measure_models(question: Question, options: Namespace) -> Models:
    """That an embedding has no gaps is an error only if they were asked for."""
    try:
        outputs = _split_features(question, options.threshold)
        # The worst of several is reported, so they share the level.
        alpha = options.alpha / len(outputs)
        audited = {name: _read(question, options, names, alpha) for name, names in outputs.items()}
        compared = {n: _read(question, options, [n], alpha) for n in question.roles["compare"]}
        # To be comparable, all get the same groups: the finest that an audited model calls for.
        choices = zip(*(audit.choose_groups() for audit in audited.values()), strict=True)
        groupings = [max(choice, key=len) for choice in choices]
        return Models(
            {name: audit.run(groupings) for name, audit in audited.items()},
            {name: audit.run(groupings) for name, audit in compared.items()},
        )
    except ValueError as error:
        if any(getattr(options, name) not in (None, []) for name in GAP_OPTIONS):
            raise
        return Models(unmeasured=str(error))


def _split_features(question: Question, threshold: float | None) -> dict[str, list[str]]:
    """Several columns are one model's scores for each class, or else a score each."""
    names, given = question.roles["features"], question.read("given")
    if len(names) > 1 and threshold is None and given.schema.width == 1:
        classes, values = by_value(given).names, question.read("features").values.numpy()
        # Two columns beside two classes may as well be two models.
        named = all(any(name.endswith(label) for name in names) for label in classes)
        one_model = len(names) > 2 or named or np.allclose(values.sum(1), 1, atol=0.02)
        if len(classes) == len(names) and one_model:
            return {f"{names[0]} to {names[-1]}": names}
    if len(names) > MAX_SIDE_BY_SIDE:
        raise ValueError(
            f"gaps need a score, a decision or a score for each class, but --features has "
            f"{len(names):,} columns"
        )
    return {name: [name] for name in names}


def _read(question: Question, options: Namespace, names: list[str], alpha: float) -> Audit:
    scores = question.read("features", names)
    # In either case every group would have the same rates, and a broken export would pass.
    if options.tolerance is not None and scores.is_constant:
        raise ValueError(f"{names[0]} is the same in every row, so there is nothing to gate")
    if options.threshold is not None and not scores.schema.tables:
        low, high = scores.values.min().item(), scores.values.max().item()
        if not low < options.threshold <= high:
            raise ValueError(
                f"--threshold {options.threshold:g} treats all rows alike, since {names[0]} runs "
                f"from {low:.6g} to {high:.6g}"
            )
    return read_audit(
        scores,
        _with_named_dates(question),
        given=question.read("given"),
        threshold=options.threshold,
        tolerance=options.tolerance,
        groups=question.subjects,
        weights=question.read("weights") if question.roles["weights"] else None,
        positive=options.positive,
        min_rows=options.min_rows,
        alpha=alpha,
    )


def _with_named_dates(question: Question) -> Variable:
    """The nuisance, with each column of dates as labels: a day, or a quarter's first and last."""
    variable = question.read("nuisance")
    values, fields = variable.values.clone(), list(variable.schema.fields)
    for j, name in enumerate(variable.schema.columns):
        if name in question.frame.attrs.get("dates", ()):
            codes = (by_value if fields[j].kind == "label" else by_range)(variable, j).codes
            ends = question.frame[name].groupby(codes).agg(["min", "max"]).to_numpy()
            days = ([f"{pd.Timestamp(day, unit='D'):%Y-%m-%d}" for day in pair] for pair in ends)
            table = tuple(" to ".join(dict.fromkeys(pair)) for pair in days)
            values[:, j] = values.new_tensor(codes)
            fields[j] = replace(fields[j], kind="label", table=table, fractional=False)
    return Variable(values, replace(variable.schema, fields=tuple(fields)))
