"""The public fairness benchmarks. The sensitive attribute is never an input."""

from pathlib import Path

import pandas as pd
import torch

from .files import PublishedFile
from .frames import frame_task
from .task import Task

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
ADULT_TRAIN = PublishedFile(
    "adult/adult.data",
    f"{UCI}/adult/adult.data",
    "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
)
ADULT_TEST = PublishedFile(
    "adult/adult.test",
    f"{UCI}/adult/adult.test",
    "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
)
COMPAS = PublishedFile(
    "compas/compas-scores-two-years.csv",
    "https://raw.githubusercontent.com/propublica/compas-analysis/master/"
    "compas-scores-two-years.csv",
    "c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
)
# No trusted checksum is known for these two, so their loaders check the shape.
COMMUNITIES = PublishedFile("communities/communities.data", f"{UCI}/communities/communities.data")
LAW_SCHOOL = PublishedFile(
    "law_school/law_data.csv", "https://www.dropbox.com/s/ca74he84aw6ed3z/law_data.csv?dl=1"
)

ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
]
COMPAS_COLUMNS = [
    *("sex", "age", "age_cat", "juv_fel_count", "juv_misd_count", "juv_other_count"),
    *("priors_count", "c_charge_degree", "race", "two_year_recid"),
]


def adult(seed: int = 0) -> Task:
    """Predict an income above $50,000, with sex as the nuisance (Becker and Kohavi, UCI).

    The test rows are the official ones; a tenth of the others are kept for validation.
    """
    train, test = (
        pd.read_csv(file.fetch(), names=ADULT_COLUMNS, skipinitialspace=True, comment="|")
        for file in (ADULT_TRAIN, ADULT_TEST)
    )
    frame = pd.concat([train, test]).drop(columns="fnlwgt")  # a survey weight, not a predictor
    frame["income"] = frame["income"].str.startswith(">")
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    cut = len(train) // 10
    split = order[cut:], order[:cut], torch.arange(len(train), len(frame))
    return frame_task(frame, "binary", "income", ["sex"], seed, split)


def compas(seed: int = 0) -> Task:
    """Predict a new offence within two years, under ProPublica's filter of its COMPAS data.

    The nuisance is whether the defendant is African-American.
    """
    frame = pd.read_csv(COMPAS.fetch())
    kept = (
        frame["days_b_screening_arrest"].between(-30, 30)
        & (frame["is_recid"] != -1)
        & (frame["c_charge_degree"] != "O")
        & frame["score_text"].notna()
    )
    frame = frame.loc[kept, COMPAS_COLUMNS]
    frame["race"] = frame["race"] == "African-American"
    return frame_task(frame, "binary", "two_year_recid", ["race"], seed)


def communities(seed: int = 0) -> Task:
    """Predict violent crime, with the Black share of residents as the nuisance (Redmond, UCI)."""
    path = COMMUNITIES.fetch()
    frame = pd.read_csv(path, header=None, na_values="?")
    _check_shape(frame, (1_994, 128), path)
    frame = frame.rename(columns={7: "racepctblack", 127: "ViolentCrimesPerPop"})
    # Five identifiers lead, and the police survey's 22 columns are missing for most places.
    frame = frame.iloc[:, 5:].dropna(axis="columns", thresh=len(frame) // 2).rename(columns=str)
    return frame_task(frame, "regression", "ViolentCrimesPerPop", ["racepctblack"], seed)


def law_school(seed: int = 0) -> Task:
    """Predict first-year grades from LSAT score and GPA, with race and sex as the nuisance.

    The data is LSAC's, as extracted by Kusner, Loftus, Russell and Silva (2017).
    """
    path = LAW_SCHOOL.fetch()
    frame = pd.read_csv(path, index_col=0, dtype={"sex": str})
    _check_shape(frame, (21_791, 8), path)
    frame = frame[["LSAT", "UGPA", "race", "sex", "ZFYA"]]
    return frame_task(frame, "regression", "ZFYA", ["race", "sex"], seed)


def _check_shape(frame: pd.DataFrame, shape: tuple[int, int], path: Path) -> None:
    if frame.shape != shape:
        raise ValueError(
            f"{path} should hold {shape[0]} rows of {shape[1]} columns, but holds "
            f"{frame.shape[0]} of {frame.shape[1]}; delete it to download it again"
        )
