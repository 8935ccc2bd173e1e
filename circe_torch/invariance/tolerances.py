"""Accuracy against the gap between groups, over tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from circe_torch import metrics
from circe_torch.inputs import Data, as_labels, as_numbers
from circe_torch.invariance.head import MIN_ROWS, Fitter, Rows, check_tolerance
from circe_torch.invariance.linear import stratified_folds
from circe_torch.precision import full_precision
from circe_torch.tasks import find_task

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

TOLERANCES = (0.0, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 1.0)
_FOLDS = 3


@dataclass(frozen=True)
class TradeOff:
    """What each tolerance buys, on rows that the head was not fitted on.

    Attributes:
        table: A row for each tolerance: the `gap`, and the task's metrics beside a constant's.
        gap: What the gap is: `odds_gap`, `parity_gap` or `nuisance_r2` of `circe_torch.metrics`.
    """

    table: "DataFrame"
    gap: str

    def __str__(self) -> str:
        return self.table.rename(columns={"gap": self.gap}).to_string(float_format="{:.3f}".format)

    def plot(self) -> "Figure":
        """Accuracy, or R², against the gap. Each point is labelled with its tolerance."""
        from matplotlib.figure import Figure

        table, figure = self.table, Figure(figsize=(6, 3.6), layout="constrained")
        quality = "accuracy" if "accuracy" in table else "r2"
        constant = table["constant_accuracy"].iloc[0] if quality == "accuracy" else 0.0
        axes = figure.subplots()
        axes.plot(table["gap"], table[quality], marker="o")
        for tolerance, row in table.drop_duplicates(["gap", quality]).iterrows():
            place = row["gap"], row[quality]
            axes.annotate(f"{tolerance:g}", place, (5, -11), textcoords="offset points")
        axes.set(xlabel=self.gap.replace("_", " "), ylabel=quality.replace("r2", "R²"))
        axes.set_title(f"By tolerance. A constant scores {constant:.3f}", loc="left")
        axes.set_xlim(left=0)
        axes.margins(0.12)
        axes.spines[["top", "right"]].set_visible(False)
        return figure


def trade_off(
    features: Data,
    nuisance: Data,
    *,
    given: Data,
    task: str,
    scores: Data = None,
    tolerances: Sequence[float] = TOLERANCES,
    conditional: bool = True,
) -> TradeOff:
    """Measure `InvariantHead` at each tolerance by three-fold cross-validation.

    A tolerance of 1 corrects nothing. The other arguments are those of `InvariantHead` and its
    `fit`. For a network, pass its last hidden layer as `features` and its output as `scores`, both
    on rows that it was not trained on.

    Example:
        >>> target, blur, noise = torch.randn(3, 3000, generator=torch.Generator().manual_seed(0))
        >>> features = torch.stack([target + blur, target + noise], 1)
        >>> curve = trade_off(features, features[:, 1], given=target, task="regression")
        >>> curve.table.loc[[0, 1], ["gap", "r2"]].round(1).values.tolist()
        [[0.0, 0.5], [0.4, 0.7]]
    """
    from pandas import DataFrame

    kind, tolerances = find_task(task), sorted({*map(check_tolerance, tolerances)})
    if not tolerances:
        raise ValueError("tolerances is empty")
    with torch.inference_mode(False), full_precision():
        rows = Rows.read(kind, features, nuisance, given, scores, min_rows=_FOLDS * MIN_ROWS)
        fold = stratified_folds(rows.target, _FOLDS)
        outputs = torch.empty(len(tolerances), len(fold), rows.outputs)
        for index in range(_FOLDS):
            fitter, measured = Fitter(kind, rows[fold != index], conditional), rows[fold == index]
            for output, tolerance in zip(outputs, tolerances, strict=True):
                output[fold == index] = fitter.solve(tolerance)[0](
                    measured.features, measured.scores
                )

    gap = "nuisance_r2" if not kind.classifies else "odds_gap" if conditional else "parity_gap"
    declare = as_labels if kind.classifies else as_numbers
    condition = {"given": declare(rows.target[rows.known])} if conditional else {}
    table = [
        {
            "gap": getattr(metrics, gap)(
                declare(kind.predictions(output[rows.known])), rows.nuisance, **condition
            ),
            **kind.score(output, rows.target),
        }
        for output in outputs
    ]
    return TradeOff(DataFrame(table, tolerances).rename_axis("tolerance"), gap)
