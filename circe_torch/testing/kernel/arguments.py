"""The checked data and options of one test."""

import numbers
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from torch import Tensor

from circe_torch.checks import check_alpha, check_seed
from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.ridge import has_classes
from circe_torch.inputs import Data, Variable, as_labels, class_codes, read, read_variables
from circe_torch.inputs.containers import require_same_order
from circe_torch.kernels import Kernel
from circe_torch.sampling import subsample

Null = Literal["wild_bootstrap", "permutation", "gamma", "hoeffding"]
Share = float | Literal["auto"] | None
Weight = Kernel | Literal["tuned"] | None
Embeddings = (
    ConditionalMeanEmbedding
    | tuple[ConditionalMeanEmbedding, ...]
    | list[ConditionalMeanEmbedding]
    | None
)
"""The settings of a variable's kernel and regression, or a pair of them: one for each half."""

MAX_ROWS, MAX_DRAWS, MIN_GROUPS = 5_000_000, 1_000_000, 16
MAX_COLUMNS = {"features": 20_000, "nuisance": 20_000, "given": 2_000}

NARROW, WIDE = 2e-3, 1e-6
"""A kernel sees nothing if rows are less alike than this on average, or never more unlike."""


@dataclass(frozen=True)
class Inputs:
    """The three variables, each row's group numbered from 0, and the settings of every test."""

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
    ) -> "Inputs":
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
        if groups is not None:
            require_same_order({"features": features, "nuisance": nuisance, "groups": groups})
            groups = _group_codes(groups, variables[0])
        return Inputs(*variables, groups, alpha, int(seed), int(draws))

    @cached_property
    def classes(self) -> Tensor | None:
        """Each row's class, if ``given`` only sorts the rows into classes."""
        return class_codes(self.given.values) if has_classes(self.given) else None

    def without_constant_columns(self) -> "Inputs":
        """Dead columns must not sway the defaults, some of which go by the number of columns."""
        a, b, c = (v.without_constant_columns() for v in (self.features, self.nuisance, self.given))
        return replace(self, features=a, nuisance=b, given=c)


@dataclass(frozen=True)
class Options:
    """The options of `split_kci`, which regresses on ``halves``, and of `kci`, which does not.

    ``embeddings`` and ``extras`` hold those of the features, then those of the nuisance.
    """

    halves: bool
    null: Null | None = None
    test_share: Share = None
    weight_kernel: Weight = None
    embeddings: tuple[Embeddings, Embeddings] = (None, None)
    extras: tuple[Data, Data] = (None, None)

    def __post_init__(self) -> None:
        if self.null is not None and self.null not in get_args(Null):
            raise ValueError(f"null must be one of {get_args(Null)}, got {self.null!r}")
        share = self.test_share
        if share not in (None, "auto") and not (isinstance(share, numbers.Real) and 0 < share <= 1):
            raise ValueError(f'test_share must be "auto" or lie in (0, 1], got {share!r}')
        if not isinstance(self.weight_kernel, Kernel | None) and self.weight_kernel != "tuned":
            raise ValueError(f'weight_kernel must be a Kernel or "tuned": {self.weight_kernel!r}')

    @property
    def analytic(self) -> bool:
        """Whether the null is a formula, which takes one kernel on each variable."""
        return self.null in ("gamma", "hoeffding")

    def check_draws(self, draws: int | None) -> None:
        if self.analytic and draws is not None:
            raise ValueError(f'null="{self.null}" is a formula, so it takes no draws')

    def embeddings_of(self, position: int) -> list[ConditionalMeanEmbedding]:
        """One for each regression of the features (0) or the nuisance (1); none by default."""
        chosen, count = self.embeddings[position], 1 + self.halves
        if chosen is None:
            return [ConditionalMeanEmbedding()] * count * self.analytic
        each = list(chosen) if isinstance(chosen, tuple | list) else [chosen] * count
        if not all(isinstance(embedding, ConditionalMeanEmbedding) for embedding in each):
            raise TypeError(f"an embedding must be a ConditionalMeanEmbedding, got {chosen!r}")
        if len(each) != count:
            raise ValueError(f"got {len(each)} embeddings for {count} regressions")
        if each[-1].kernel is not None and repr(each[-1].kernel) != repr(each[0].kernel):
            raise ValueError("both halves regress the same features, so they need the same kernel")
        return each


def enough_draws(alpha: float) -> int:
    """So many draws that the smallest p-value is well below ``alpha``."""
    return max(999, round(5 / alpha) - 1)


def require_sight(kernel: Kernel, variable: Variable, may_be_flat: bool = False) -> None:
    """Refuse a user's fitted kernel under which the rows are all unlike, or all alike."""
    sample = replace(variable, values=subsample(variable.values, 512))
    if sample.is_constant:
        return
    gram = kernel(sample.values)
    scales = gram.diagonal().sqrt()
    likeness = (gram / scales / scales[:, None]).nan_to_num(0).abs().fill_diagonal_(0)
    narrow = likeness.mean() < NARROW and not variable.schema.all_labels
    flat = gram.max() - gram.min() <= WIDE * gram.max() and not may_be_flat
    if narrow or flat:
        raise ValueError(
            f"{kernel} sees nothing in {variable.schema.name}: its lengthscale is too "
            f"{'short' if narrow else 'long'} for these values. Leave it unset, to have it fitted"
        )


def _group_codes(groups: Data, features: Variable) -> Tensor:
    codes = class_codes(read(as_labels(groups), "groups").values).to(features.values.device)
    if len(codes) != len(features):
        raise ValueError(f"groups has {len(codes)} rows, but features has {len(features)}")
    if (count := int(codes.max()) + 1) < MIN_GROUPS:
        raise ValueError(
            f"groups holds {count} groups: too few, {MIN_GROUPS} are needed, since each group "
            "counts as one observation"
        )
    return codes
