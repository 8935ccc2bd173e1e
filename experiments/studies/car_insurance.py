"""Are premiums independent of a zip code's minority status, given its risk? (ProPublica's data)"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from circe_torch import testing

from ..data.observational import car_insurance
from ..data.task import check_choice
from .charts import bars, panels, with_legend
from .problems import Sample
from .trials import ALPHA, Findings, data_seeds, named_tests, p_values, rate

RISK_BINS = 20
TESTS_WITH_GROUPS = ["split_kci", "kci", "gcm", "weighted_gcm"]


def simulated_nulls(quotes: pd.DataFrame, seeds: range) -> Iterator[Sample]:
    """Each company's rows, once for each seed, with premiums shuffled among similar risks."""
    for number, (_, own) in enumerate(quotes.groupby("companies_name")):
        risk, minority = own["state_risk"].to_numpy(), own["minority"].to_numpy()
        for seed in seeds:
            rng, premium = (
                np.random.default_rng([seed, number]),
                own["combined_premium"].to_numpy(float, copy=True),
            )
            for rows in np.array_split(risk.argsort(), RISK_BINS):
                premium[rows] = rng.permutation(premium[rows])
            yield Sample(premium, minority, risk)


def run(seed: int, shuffles: int, states: Sequence[str], tests: Sequence[str]) -> Findings:
    """By state: the p-value on all real rows, and how often the simulated null is rejected."""
    for name in tests:
        check_choice("tests", name, TESTS_WITH_GROUPS)
    table = []
    for state in states:
        quotes = car_insurance(state)
        nulls = p_values(named_tests(tests), simulated_nulls(quotes, data_seeds(seed, shuffles)))
        for name in tests:
            # A zip code recurs across companies, so it counts as one observation.
            real = getattr(testing, name)(
                quotes["combined_premium"],
                quotes["minority"],
                given=quotes["state_risk"],
                groups=quotes["zipcode"],
                seed=seed,
            )
            table.append(
                {"state": state.upper(), "test": name, "rows": real.n, "p_value": real.p_value}
                | {"effect_size": real.effect_size}
                | rate(nulls[name])
            )
    figure, (null, found) = panels("Simulated null, company by company", "Real premiums, all rows")
    bars(null, table, "state")
    null.set_ylim(0, 0.4)
    bars(found, table, "state", "p_value")
    found.axhline(ALPHA, color="black", linestyle=":", linewidth=1)
    found.set(yscale="log", ylim=(5e-4, 1), ylabel="p-value")
    return table, {"car_insurance": with_legend(figure)}
