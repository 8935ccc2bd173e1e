"""The steps of a kernel test: lay out the rows, regress both sides, weight, and calibrate."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.embedding.ridge import has_classes
from circe_torch.inputs import Data, class_codes
from circe_torch.kernels import Kernel
from circe_torch.precision import full_precision
from circe_torch.sampling import subsample
from circe_torch.testing import nulls
from circe_torch.testing.cache import cached
from circe_torch.testing.default_side import default_side
from circe_torch.testing.embedded_side import Embeddings, embedded_side
from circe_torch.testing.layout import Layout, make_layout
from circe_torch.testing.question import Question, progress
from circe_torch.testing.result import IndependenceResult
from circe_torch.testing.sides import Sample, Side, View
from circe_torch.testing.statistic import make_terms, shared_bias
from circe_torch.testing.weights import candidate_weights, chosen_weight, default_weights

Null = Literal["wild_bootstrap", "permutation", "gamma", "hoeffding"]
Share = float | Literal["auto"] | None
Weight = Kernel | Literal["tuned"] | None

# Beyond these the bootstrap is as accurate as permuting, and far faster.
PERMUTATION_ROWS, PERMUTATION_PRODUCTS = 2000, 1_000_000
LONG_ROWS = 20_000
SHARES = (0.5, 0.4, 0.3, 0.2, 0.1)
RESPLITS = 20


@dataclass(frozen=True)
class Protocol:
    """The settings of a kernel test. `split_kci` documents them."""

    halves: bool
    null: Null | None = None
    test_share: Share = None
    weight_kernel: Weight = None
    embeddings: tuple[Embeddings | None, Embeddings | None] = (None, None)
    extras: tuple[Data, Data] = (None, None)

    def __post_init__(self) -> None:
        if self.null is not None and self.null not in get_args(Null):
            raise ValueError(f"null must be one of {get_args(Null)}, got {self.null!r}")
        share = self.test_share
        if share not in (None, "auto") and (
            isinstance(share, str) or not share or not 0 < share <= 1
        ):
            raise ValueError(f'test_share must be "auto" or lie in (0, 1], got {share!r}')
        if not isinstance(self.weight_kernel, Kernel | None) and self.weight_kernel != "tuned":
            raise ValueError(f'weight_kernel must be a Kernel or "tuned": {self.weight_kernel!r}')

    @full_precision()
    def run(self, method: str, question: Question) -> IndependenceResult:
        # The user's own kernels and extra rows go by the columns as they were passed.
        if all(part is None for part in (self.weight_kernel, *self.embeddings, *self.extras)):
            question = question.without_constant_columns()
        null, share = self._null(question), self._share(question)
        layout = self._layout(question, share, question.seed)
        sides = self._sides(question, layout)
        a, b = (side.views for side in sides)
        if not a or not b:
            return question.answer(method, layout, sides, [], None, null=null)
        weights, bound = self._weights(question, layout, a, b)
        terms = make_terms(a, b, weights, layout.tested)
        if self.halves and share is None:
            # The bias that the regressions leave shows in proportion to the rows tested.
            layout = layout.thinned(1 / (1 + shared_bias(terms[0].a, terms[0].b, layout)))
        if null == "wild_bootstrap":
            outcome = nulls.wild_bootstrap(terms, layout, question.draws, question.seed)
        elif null == "permutation":
            classes = class_codes(question.given.values)
            outcome = nulls.permutation(terms, classes, question.draws, question.seed)
        elif null == "gamma":
            outcome = nulls.gamma(terms[0])
        else:
            outcome = nulls.hoeffding(terms[0], bound * sides[0].bound * sides[1].bound)
        settings = {"null": null, "test_share": share, "weights": [view.name for view in weights]}
        return question.answer(method, layout, sides, terms, outcome, **settings)

    @property
    def _analytic(self) -> bool:
        """These nulls are formulas for one statistic with one kernel on each variable."""
        return self.null in ("gamma", "hoeffding")

    def _null(self, question: Question) -> Null:
        if self._analytic and question.groups is not None:
            raise ValueError(f'null="{self.null}" needs independent rows, so no groups')
        plain = replace(self, null=None, weight_kernel=None, extras=(None, None)) == Protocol(False)
        exchangeable = (
            plain
            and self.weight_kernel != "tuned"
            and question.groups is None
            and has_classes(question.given)
        )
        if self.null == "permutation" and not exchangeable:
            raise ValueError(
                'null="permutation" needs class labels or nothing as given (in several columns, '
                "8 rows a combination), and no split, groups, embeddings or tuned weight: it is "
                "for kci and hsic"
            )
        products = question.features.values.numel() * question.nuisance.schema.width
        small = len(question.features) <= PERMUTATION_ROWS and products <= PERMUTATION_PRODUCTS
        return self.null or ("permutation" if exchangeable and small else "wild_bootstrap")

    def _share(self, question: Question) -> float | None:
        if has_classes(question.given) and self.embeddings == (None, None) and not self._analytic:
            return None  # class means are exact in sample, and only get worse for held-out rows
        if isinstance(self.test_share, str):
            return self._largest_safe_share(question)
        needs_held_out = self.weight_kernel == "tuned" or (self._analytic and self.halves)
        return self.test_share or (0.5 if needs_held_out else None)

    def _layout(self, question: Question, share: float | None, seed: int) -> Layout:
        like = question.features.values
        return make_layout(like, question.groups, seed, halves=self.halves, test_share=share)

    def _sides(self, question: Question, layout: Layout) -> list[Side]:
        own_rows = not layout.held_out or self.weight_kernel == "tuned"
        variables = question.features, question.nuisance
        jobs = list(zip(variables, self.embeddings, self.extras, strict=True))
        sides = []
        for variable, embedding, extra in progress(
            jobs, "regressing", len(variables[0]) > LONG_ROWS
        ):
            sample = Sample.gather(variable, question.given, layout, extra)
            if embedding is None and self._analytic:
                embedding = ConditionalMeanEmbedding()
            if embedding is None:
                sides.append(cached(default_side, sample))
                continue
            # A sampler may well draw from the global generator.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(question.seed)
                sides.append(embedded_side(sample, embedding, own_rows))
        return sides

    def _weights(
        self, question: Question, layout: Layout, a: list[View], b: list[View]
    ) -> tuple[list[View], float]:
        kernel = self.weight_kernel
        if (kernel is None and not self._analytic) or (kernel == "tuned" and not layout.held_out):
            return cached(default_weights, question.given), 1.0
        if isinstance(kernel, str):
            kernel = _most_powerful_weight(question, layout, a, b)
        weight, bound = chosen_weight(kernel, question.given)
        return [weight], bound

    def _largest_safe_share(self, question: Question) -> float:
        """The paper's rule: test fewer rows until regression error rarely shows on both sides."""
        for share in SHARES:
            if share * len(question.features) < 10 and share < SHARES[0]:
                return round(share + 0.1, 1)
            failures = 0
            for resplit in progress(range(RESPLITS), f"test share {share}"):
                layout = self._layout(question, share, question.seed + 1 + resplit)
                sides = self._sides(question, layout)
                failures += all(_misfits(side, question, layout) for side in sides)
                if failures > question.alpha * RESPLITS:
                    break
            else:
                return share
        return SHARES[-1]


def _misfits(side: Side, question: Question, layout: Layout) -> bool:
    """Whether one side's residuals alone still depend on ``given``."""
    if not side.views:
        return False
    weights = default_weights(question.given)
    terms = make_terms(side.views, weights[:1], weights, layout.tested)
    return nulls.wild_bootstrap(terms, layout, 199, question.seed).p_value <= question.alpha


def _most_powerful_weight(
    question: Question, layout: Layout, a: list[View], b: list[View]
) -> Kernel:
    """Maximise the statistic over its standard deviation, on untested rows (He et al., 2025)."""
    rows = subsample(torch.cat(layout.parts), 1500)
    if len(rows) < 10:
        raise ValueError('weight_kernel="tuned" needs 10 untested rows: lower test_share')
    grams = [[view.at(rows).gram() for view in views] for views in (a, b)]
    left, right = (sum(gram / gram.trace().clamp_min(1e-30) for gram in side) for side in grams)
    products = torch.as_tensor(left * right).fill_diagonal_(0)
    if question.groups is not None:
        products *= question.groups[rows, None] != question.groups[rows]

    def signal_to_noise(kernel: Kernel) -> float:
        summands = products * kernel(question.given.values[rows])
        means = summands.mean(1)
        # The second term is the variance under the null, without which narrow kernels always win.
        variance = 4 * means.var() + 2 * summands.square().mean() / len(rows)
        return (means.mean() / variance.sqrt()).nan_to_num(0).item()

    return max(candidate_weights(question.given[rows]), key=signal_to_noise)
