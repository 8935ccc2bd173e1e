"""Real tables for the testing studies."""

import pandas as pd

from .files import PublishedFile
from .task import check_choice

CAR_INSURANCE = {
    state: PublishedFile(
        f"car_insurance/{state}-per-zip.csv",
        "https://raw.githubusercontent.com/felipemaiapolo/cit/refs/heads/main/data/"
        f"car-insurance-public/data/{state}-per-zip.csv",
        sha256,
    )
    for state, sha256 in {
        "ca": "e46f51bd931983fb66e0ae64f656bfcfda5009b79fe75ef014343c7f9470258b",
        "il": "e45d5a07dd934cd554a8819f48f99f8ec3b10959e82a9b4c4d41406f80e3b966",
        "mo": "73ffe53888c1879ad2a412b1403b3511b539acb64143073c36e17089bde6f449",
        "tx": "eac1f8a2a52f1caf1cdf796715a53c59f87f55e97ef27d3b62a0a9cdd4e21043",
    }.items()
}
SACHS = PublishedFile(
    "sachs/sachs.2005.continuous.txt",
    "https://raw.githubusercontent.com/cmu-phil/example-causal-datasets/main/real/sachs/data/"
    "sachs.2005.continuous.txt",
    "a488589b0f021b2a261ff2c696a908c6823051b0d98693e0fa0e78bb12097063",
)
SACHS_OBSERVATIONAL_ROWS = 853


def car_insurance(state: str) -> pd.DataFrame:
    """ProPublica's premiums in `ca`, `il`, `mo` or `tx`: a row per zip code and company."""
    check_choice("state", state, list(CAR_INSURANCE))
    columns = ["zipcode", "companies_name", "minority", "state_risk", "combined_premium"]
    return pd.read_csv(CAR_INSURANCE[state].fetch(), usecols=columns)[columns]


def sachs(pooled: bool = True) -> pd.DataFrame:
    """Raw levels of 11 proteins and lipids in single cells (Sachs et al., Science 2005).

    Args:
        pooled: All nine experimental conditions, or only the first, which has no intervention.
    """
    rows = None if pooled else SACHS_OBSERVATIONAL_ROWS
    return pd.read_csv(SACHS.fetch(), sep="\t", nrows=rows)
