"""The steps of a kernel test, in order: split, residuals, statistic, bias, null."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from circe_torch.kernels import Kernel, fit_kernel
from circe_torch.precision import full_precision
from circe_torch.testing.cache import cached
from circe_torch.testing.kernel import null
from circe_torch.testing.kernel.arguments import Inputs, Null, Options, require_sight
from circe_torch.testing.kernel.bias import Bias, bias_of
from circe_torch.testing.kernel.effects import effect_size, profile
from circe_torch.testing.kernel.factors import Factor, Residuals
from circe_torch.testing.kernel.residuals import Regressed, regress_out
from circe_torch.testing.kernel.split import Sample, Split, split_rows
from circe_torch.testing.kernel.statistic import Term, make_terms
from circe_torch.testing.kernel.weights import chosen_weight, default_weights, most_powerful_weight
from circe_torch.testing.result import IndependenceResult, describe_variables

T = TypeVar("T")

PERMUTATION_ROWS, PERMUTATION_PRODUCTS = 2000, 1_000_000
"""Beyond these the bootstrap is as accurate as permuting, and far faster."""

SHARES, RESPLITS = (0.5, 0.4, 0.3, 0.2, 0.1), 20
"""The test shares that the paper's rule tries, and how often it tries each."""

LONG_ROWS = 20_000
"""From here a test takes seconds, and shows its progress."""


def run(method: str, inputs: Inputs, options: Options) -> IndependenceResult:
    """Test the hypothesis, and report it under the name ``method``."""
    # Inference mode makes each small operation cheaper, but a user's regressor may need gradients.
    with torch.inference_mode(options.embeddings == (None, None)), full_precision():
        return _run(method, inputs, options)


def _run(method: str, inputs: Inputs, options: Options) -> IndependenceResult:
    # The user's own kernels and extra rows go by the columns as they were passed.
    if all(part is None for part in (options.weight_kernel, *options.embeddings, *options.extras)):
        inputs = inputs.without_constant_columns()
    calibration, share = _null_for(inputs, options), _test_share(inputs, options)
    split = split_rows(inputs.features.values, inputs.groups, inputs.seed, options.halves, share)
    a, b = _residuals(inputs, options, split)
    settings: dict[str, Any] = {"null": calibration, "test_share": share}
    if not a.factors or not b.factors:
        return report(method, inputs, split, (a, b), [], None, settings)
    weights, bound = _weights(inputs, options, split, a.factors, b.factors)
    terms = make_terms(a.factors, b.factors, weights, split)
    if calibration == "permutation" and inputs.classes is not None:  # exact, so there is no bias
        outcome = null.permutation(terms, inputs.classes, inputs.draws, inputs.seed)
    elif calibration == "wild_bootstrap":
        biases = [bias_of(term, split) for term in terms]
        outcome = null.wild_bootstrap(terms, biases, split, inputs.draws, inputs.seed)
    elif calibration == "gamma":
        outcome = null.gamma(terms[0], bias_of(terms[0], split))
    else:
        outcome = null.hoeffding(terms[0], bias_of(terms[0], split), bound * a.bound * b.bound)
    settings["weights"] = [weight.name for weight in weights]
    return report(method, inputs, split, (a, b), terms, outcome, settings)


def _null_for(inputs: Inputs, options: Options) -> Null:
    if options.analytic and inputs.groups is not None:
        raise ValueError(f'null="{options.null}" needs independent rows, so no groups')
    plain = replace(options, null=None, weight_kernel=None, extras=(None, None)) == Options(False)
    exchangeable = (
        plain
        and options.weight_kernel != "tuned"
        and inputs.groups is None
        and inputs.classes is not None
    )
    if options.null == "permutation" and not exchangeable:
        raise ValueError(
            'null="permutation" needs class labels or nothing as given (in several columns, '
            "8 rows a combination), and no split, groups, embeddings or tuned weight: it is "
            "for kci and hsic"
        )
    products = inputs.features.values.numel() * inputs.nuisance.schema.width
    small = len(inputs.features) <= PERMUTATION_ROWS and products <= PERMUTATION_PRODUCTS
    return options.null or ("permutation" if exchangeable and small else "wild_bootstrap")


def _test_share(inputs: Inputs, options: Options) -> float | None:
    """The share of the rows to hold out. ``"auto"`` lowers it until misfit rarely shows twice."""
    if not isinstance(options.test_share, str):
        needs_held_out = options.weight_kernel == "tuned" or (options.analytic and options.halves)
        return options.test_share or (0.5 if needs_held_out else None)
    like = inputs.features.values
    shares = [share for share in SHARES if share * len(like) >= 10] or [SHARES[0]]
    for share in shares[:-1]:
        failures = 0
        for seed in progress(range(inputs.seed + 1, inputs.seed + 1 + RESPLITS), f"share {share}"):
            split = split_rows(like, inputs.groups, seed, options.halves, share)
            failures += all(_misfits(x, inputs, split) for x in _residuals(inputs, options, split))
            if failures > inputs.alpha * RESPLITS:
                break
        else:
            return share
    return shares[-1]


def _misfits(variable: Regressed, inputs: Inputs, split: Split) -> bool:
    """Whether one variable's residuals alone still depend on ``given``."""
    if not variable.factors:
        return False
    weights = default_weights(inputs.given, inputs.classes)
    ones = replace(variable.factors[0], **vars(weights[0]))
    terms = make_terms(variable.factors, [ones], weights, split)
    outcome = null.wild_bootstrap(terms, [Bias(0, 1, 0)] * len(terms), split, 199, inputs.seed)
    return outcome.p_value <= inputs.alpha


def _residuals(inputs: Inputs, options: Options, split: Split) -> list[Regressed]:
    own_rows, both = not split.held_out or options.weight_kernel == "tuned", []
    variables = list(enumerate([inputs.features, inputs.nuisance]))
    for k, variable in progress(variables, "regressing", len(inputs.given) > LONG_ROWS):
        sample = Sample.of(variable, inputs.given, split, options.extras[k])
        if embeddings := options.embeddings_of(k):
            with torch.random.fork_rng(devices=[]):  # a sampler may draw from the global generator
                torch.default_generator.manual_seed(inputs.seed + k)
                both.append(regress_out(sample, embeddings, own_rows, options.analytic))
        else:
            both.append(cached(regress_out, sample, embeddings))
    return both


def _weights(
    inputs: Inputs, options: Options, split: Split, a: list[Residuals], b: list[Residuals]
) -> tuple[list[Factor], float]:
    """The factors K_C, and their largest value."""
    kernel = options.weight_kernel
    if kernel is None and not options.analytic:
        return cached(default_weights, inputs.given, inputs.classes), 1.0
    if kernel is not None and not inputs.given.schema.width:
        raise ValueError("weight_kernel is a kernel on given, but nothing is given")
    if isinstance(kernel, Kernel):
        require_sight(fit_kernel(kernel, inputs.given), inputs.given, may_be_flat=True)
    if isinstance(kernel, str):
        kernel = most_powerful_weight(inputs.given, split, a, b)
    weight, bound = chosen_weight(kernel, inputs.given)
    return [weight], bound


def report(
    method: str,
    inputs: Inputs,
    split: Split,
    variables: Iterable[Regressed],
    terms: list[Term],
    outcome: null.Outcome | None,
    settings: dict[str, Any],
) -> IndependenceResult:
    """Assemble the result. With no ``outcome``, a variable held nothing to depend on."""
    settings |= {"seed": inputs.seed, "rows_tested": len(split.tested), "compared": bool(outcome)}
    if inputs.groups is not None:
        settings["groups"] = int(inputs.groups.max()) + 1
    quality: dict[str, float] = {}
    for role, variable in zip(("features", "nuisance"), variables, strict=True):
        if not inputs.given.is_constant:
            missed = variable.factors[0].missed if variable.factors else 0.0
            settings[role] = variable.settings | {"missed_share": missed}
            quality |= {} if variable.quality is None else {role: variable.quality}
    found: dict[str, Any] = {"p_value": 1.0, "statistic": 0.0, "effect_size": 0.0}
    if outcome is not None:
        strongest = terms[outcome.strongest]
        settings |= {"strongest_term": strongest.name, "tail_p_value": outcome.tail_p_value}
        found = {
            "p_value": outcome.p_value,
            "chance_p_value": outcome.chance_p_value,
            "inconclusive": outcome.chance_p_value <= inputs.alpha < outcome.p_value,
            "statistic": outcome.statistic,
            "effect_size": effect_size(terms, outcome.means),
            "null_draws": None if outcome.draws is None else outcome.draws.cpu().numpy(),
            "profile": profile(strongest, inputs.given[split.tested]),
        }
    return IndependenceResult(
        method,
        alpha=inputs.alpha,
        n=len(inputs.features),
        regression_quality=quality,
        settings=settings,
        **found,
        **describe_variables(inputs.features.schema, inputs.nuisance.schema, inputs.given.schema),
    )


def progress(steps: Iterable[T], description: str, long: bool = True) -> Iterable[T]:
    """Show a bar for a ``long`` job, if standard error is a terminal."""
    if not long:
        return steps
    from tqdm.auto import tqdm

    return tqdm(steps, description, leave=False, disable=None)
