"""Why CIRCE and a gamma-approximated KCI reject true nulls where SplitKCI does not.

Regression error shifts each statistic by an amount that falls with the regression's rows, while the
rejection threshold falls with the test rows. For CIRCE the shift has one regression's error as a
factor, and for KCI two. SplitKCI also cancels the part that is sampling noise.
"""

from collections.abc import Sequence
from functools import partial

from sklearn.dummy import DummyRegressor

from circe_torch.embedding import ConditionalMeanEmbedding
from circe_torch.kernels import Gaussian
from circe_torch.testing import kci, split_kci

from .charts import curves, panels, where, with_legend
from .problems import draw
from .trials import Findings, PValue, as_published, data_seeds, p_value, rejection_rows


def run(
    seed: int,
    trials: int,
    problem: str,
    regression_rows: Sequence[int],
    tested_rows: Sequence[int],
    fixed_regression_rows: int,
    fixed_tested_rows: int,
) -> Findings:
    """False rejections as one of the two sizes changes and the other is fixed."""
    sizes = {(own, fixed_tested_rows) for own in regression_rows}
    sizes |= {(fixed_regression_rows, own) for own in tested_rows}
    table = []
    for fitting, tested in sorted(sizes):
        samples = (draw(problem, fitting + tested, False, own) for own in data_seeds(seed, trials))
        tests = _tests(tested / (fitting + tested))
        table += rejection_rows(tests, samples, regression_rows=fitting, tested_rows=tested)
    figure, axes = panels(
        f"False rejections with {fixed_tested_rows} tested rows",
        f"False rejections with {fixed_regression_rows} regression rows",
    )
    curves(axes[0], where(table, tested_rows=fixed_tested_rows), "regression_rows")
    curves(axes[1], where(table, regression_rows=fixed_regression_rows), "tested_rows")
    return table, {"regression_bias": with_legend(figure)}


def _tests(share: float) -> dict[str, PValue]:
    """The papers' tests with the same kernels, regression and split; then the default test."""
    ridge = ConditionalMeanEmbedding(Gaussian(), given_kernel=Gaussian())
    only_centred = ConditionalMeanEmbedding(Gaussian(), regressor=DummyRegressor())
    test = partial(
        partial, as_published, test_share=share, weight_kernel=Gaussian(), nuisance_embedding=ridge
    )
    return {
        "CIRCE": test(kci, feature_embedding=only_centred),
        "KCI, gamma": test(kci, feature_embedding=ridge, null="gamma"),
        "SplitKCI": test(split_kci, feature_embedding=ridge),
        "split_kci, defaults": partial(p_value, split_kci),
    }
