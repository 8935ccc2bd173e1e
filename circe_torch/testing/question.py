"""The checked inputs of one test, and the result that answers them."""

import numbers
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from circe_torch.checks import check_alpha, check_seed
from circe_torch.inputs import Data, Variable, read_variables
from circe_torch.testing.effects import alignment, profile
from circe_torch.testing.layout import Layout, read_groups
from circe_torch.testing.nulls import Outcome
from circe_torch.testing.result import IndependenceResult, describe_variables
from circe_torch.testing.sides import Side
from circe_torch.testing.statistic import Term

T = TypeVar("T")

MAX_ROWS = 5_000_000
MAX_COLUMNS = {"features": 20_000, "nuisance": 20_000, "given": 2_000}
MAX_DRAWS = 1_000_000


@dataclass(frozen=True)
class Question:
    """Are ``features`` and ``nuisance`` independent, given ``given``?"""

    features: Variable
    nuisance: Variable
    given: Variable
    groups: Tensor | None
    alpha: float
    seed: int
    draws: int

    @staticmethod
    def read(
        features: Data,
        nuisance: Data,
        given: Data,
        groups: Data,
        alpha: float,
        seed: int,
        draws: int | None,
    ) -> "Question":
        check_alpha(alpha)
        check_seed(seed)
        if draws is None and (draws := enough_draws(alpha)) > MAX_DRAWS:
            raise ValueError(f"alpha must be at least {5 / MAX_DRAWS:g}, got {alpha:g}")
        if not isinstance(draws, numbers.Integral) or not 1 <= draws <= MAX_DRAWS:
            raise ValueError(f"draws must be an integer from 1 to {MAX_DRAWS:,}, got {draws!r}")
        if alpha * (draws + 1) < 1 - 1e-9:
            warnings.warn(f"with {draws} draws, p can never reach alpha={alpha:g}", stacklevel=3)
        variables = read_variables(features, nuisance, given)
        for variable, (role, limit) in zip(variables, MAX_COLUMNS.items(), strict=True):
            rows, columns = variable.values.shape
            if rows > MAX_ROWS or columns > limit:
                raise ValueError(
                    f"{role} has {rows:,} rows and {columns:,} columns, but a test takes at most "
                    f"{MAX_ROWS:,} and {limit:,}"
                )
        return Question(
            *variables, read_groups(groups, variables[0].values), alpha, int(seed), int(draws)
        )

    def without_constant_columns(self) -> "Question":
        """Dead columns must not sway the defaults, some of which go by the number of columns."""
        a, b, c = (v.without_constant_columns() for v in (self.features, self.nuisance, self.given))
        return replace(self, features=a, nuisance=b, given=c)

    def answer(
        self,
        method: str,
        layout: Layout,
        sides: list[Side],
        terms: list[Term],
        outcome: Outcome | None,
        **settings: Any,
    ) -> IndependenceResult:
        """Assemble the result. With no ``outcome``, a side held nothing to depend on."""
        roles = dict(zip(("features", "nuisance"), sides, strict=True))
        settings |= {
            "seed": self.seed,
            "rows_tested": layout.active_rows,
            "compared": outcome is not None,
        }
        if self.groups is not None:
            settings["groups"] = int(self.groups.max()) + 1
        conditional = not self.given.is_constant
        quality = {}
        if conditional:
            settings |= {role: side.settings for role, side in roles.items()}
            quality = {role: s.quality for role, s in roles.items() if s.quality is not None}
        found: dict[str, Any] = {"p_value": 1.0, "statistic": 0.0, "effect_size": 0.0}
        if outcome is not None:
            strongest = terms[outcome.strongest]
            settings["strongest_term"] = strongest.name
            found = {
                "p_value": outcome.p_value,
                "statistic": outcome.statistic,
                "effect_size": max(map(alignment, terms, outcome.means.tolist())),
                "null_draws": None if outcome.draws is None else outcome.draws.cpu().numpy(),
                "profile": profile(strongest, self.given[layout.tested]),
            }
        return IndependenceResult(
            method,
            alpha=self.alpha,
            n=len(self.features),
            regression_quality=quality,
            settings=settings,
            **found,
            **describe_variables(self.features.schema, self.nuisance.schema, self.given.schema),
        )


def enough_draws(alpha: float) -> int:
    """So many draws that the smallest p-value is well below ``alpha``."""
    return max(999, round(5 / alpha) - 1)


def progress(steps: Iterable[T], description: str, long: bool = True) -> Iterable[T]:
    """Show a bar for a ``long`` job, if standard error is a terminal."""
    if not long:
        return steps
    from tqdm.auto import tqdm

    return tqdm(steps, description, leave=False, disable=None)
