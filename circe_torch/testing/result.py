"""The result of an independence test."""

import textwrap
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from circe_torch.inputs import Schema
from circe_torch.testing.kernel.effects import Profile

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class IndependenceResult:
    """What a test found. Print it for the verdict in words.

    Attributes:
        method: The test's name.
        p_value: The chance of a statistic this large if the hypothesis is true.
        statistic: The test statistic; larger means more dependence.
        alpha: The level at which the test rejects.
        n: The number of rows passed in.
        effect_size: The residuals' alignment: near 0 under independence and at most 1. For two
            jointly normal columns it is the squared partial correlation.
        names: What to call ``features``, ``nuisance`` and, if there is one, ``given``.
        columns: How each variable was read: as numbers or as labels.
        regression_quality: The share of each variable's variance that ``given`` predicts on
            held-out rows (R²).
        settings: What the test chose or was told, including the rows that it tested.
        null_draws: Draws of the statistic under the hypothesis.
        profile: Where along ``given`` the dependence sits.
        inconclusive: The evidence is beyond chance, but within what the regressions' error could
            explain. ``rejected`` is then false, and this is no sign of independence.
        chance_p_value: For the kernel tests, the p-value if the regressions had missed nothing.
    """

    method: str
    p_value: float
    statistic: float
    alpha: float
    n: int
    effect_size: float | None = None
    names: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    regression_quality: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    null_draws: np.ndarray | None = None
    profile: Profile | None = None
    inconclusive: bool = False
    chance_p_value: float | None = None

    @property
    def rejected(self) -> bool:
        """Whether the test found dependence at level ``alpha``."""
        return self.p_value <= self.alpha

    @property
    def hypothesis(self) -> str:
        """The null hypothesis, in words."""
        features, nuisance, given = self._words()
        return f"{features} and {nuisance} are independent{given}."

    @property
    def verdict(self) -> str:
        """The outcome, in words."""
        features, nuisance, given = self._words()
        evidence = f"p = {self.p_value:.3g}, level {self.alpha:g}"
        if self.rejected:
            return f"Dependence found ({evidence}): {features} and {nuisance} are related{given}."
        if self.inconclusive and "doubt" in self.settings:
            return f"Inconclusive ({evidence}): {self.settings['doubt']}"
        if self.inconclusive:
            return (
                f"Inconclusive ({evidence}): {features} and {nuisance} move together beyond "
                f"chance{given}, but by no more than the regressions' error could explain. More "
                "rows would help, or a regressor that suits the data."
            )
        if not self.settings.get("compared", True):
            return (
                f"No dependence found ({evidence}), but that does not prove independence: there "
                f"was nothing to compare, as {features} or {nuisance} does not vary{given}."
            )
        return (
            f"No dependence found ({evidence}). That does not prove independence: a weak "
            f"dependence could need more than {self.n:,} rows to show."
        )

    def to_dict(self) -> dict[str, Any]:
        """Everything but the null draws, as plain data for JSON."""
        plain = {item.name: getattr(self, item.name) for item in fields(self)}
        del plain["null_draws"]
        plain["profile"] = self.profile and vars(self.profile)
        words = {"hypothesis": self.hypothesis, "verdict": self.verdict}
        return plain | {"rejected": self.rejected} | words

    def plot(self) -> "Figure":
        """Draw the null distribution, and where along ``given`` the dependence sits."""
        from circe_torch.testing.plots import plot_result

        title = f"{self.method}: p = {self.p_value:.3g}"
        return plot_result(title, self.statistic, self.null_draws, self.profile)

    def _words(self) -> tuple[str, str, str]:
        names = {"features": "features", "nuisance": "nuisance"} | self.names
        verb = "are" if ", " in names.get("given", "") else "is"
        given = f", once {names['given']} {verb} accounted for" if "given" in names else ""
        return names["features"], names["nuisance"], given

    def __repr__(self) -> str:
        lines = {"Hypothesis": self.hypothesis, "Verdict": self.verdict}
        if self.effect_size is not None:
            lines["Effect size"] = f"{self.effect_size:z.3f} (0 is none, 1 is the most)"
        if self.columns:
            lines["Read as"] = "; ".join(f"{role}: {kind}" for role, kind in self.columns.items())
        if self.regression_quality:
            qualities = self.regression_quality.items()
            lines["Regressions"] = "; ".join(f"{role}: R^2 = {r2:z.2f}" for role, r2 in qualities)
        tested = self.settings.get("rows_tested", self.n)
        rest = f", {tested:,} of them tested and the rest regressed on" if tested != self.n else ""
        body = (
            textwrap.fill(text, 100, initial_indent=f"  {key + ':':13}", subsequent_indent=" " * 15)
            for key, text in lines.items()
        )
        return "\n".join([f"{self.method} on {self.n:,} rows{rest}", *body])


def describe_variables(*schemas: Schema) -> dict[str, Any]:
    """A result's ``names`` and ``columns``, from the schemas of features, nuisance and given."""
    roles = zip(("features", "nuisance", "given"), schemas, strict=False)
    present = {role: schema for role, schema in roles if schema.width}
    names = {role: schema.title for role, schema in present.items()}
    if names.get("given") == "given":
        names["given"] = "the given variable"
    return {
        "names": names,
        "columns": {role: schema.describe() for role, schema in present.items()},
    }
