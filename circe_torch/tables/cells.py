"""Turning a column's cells into numbers or labels. Errors name the row, the value and the fix."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pandas as pd

_TEXT = "string[pyarrow]"
# These mean "missing" only among numbers: NA is also Namibia, and North America.
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")
_SPACES = " \u00a0\u202f'’"
_GROUPERS = {".": "," + _SPACES, ",": "." + _SPACES}
_NUMBER = {
    mark: rf"[-+−]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{groupers}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    for mark, groupers in _GROUPERS.items()
}
_PLAIN_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_UNITS = "%$€£¥"
_ISO_DATE = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}(?:[ T][0-9].*)?"
_NAMED_DATE = r"(?:[0-9]{1,2}[ -][A-Za-z]{3,9}[ -]|[A-Za-z]{3,9} [0-9]{1,2}, )[0-9]{4}"
_OTHER_DATE = r"[0-9]{1,2}[-./][0-9]{1,2}[-./][0-9]{4}(?: [0-9].*)?"
_UNSEEN = re.compile(r"\x1b\[[0-9;]*m|[\s\x00-\x1f\u200b\ufeff]")  # colour codes, spaces, controls
_AS_LABELS = "or name the column in the labels option"


def decimal_marks(cells: pd.Series) -> set[str]:
    """The decimal marks that some cell proves, as 0,5 does and 1,234 does not."""
    point, comma = (cells.str.fullmatch(_NUMBER[mark]) for mark in ".,")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def read_labels(cells: pd.Series) -> pd.Series:
    """The cells as a categorical, missing where they are blank."""
    codes, spellings = _as_text(cells).factorize()
    # macOS and Windows store one accented letter in two ways.
    labels = pd.Categorical([unicodedata.normalize("NFC", s) or None for s in spellings.tolist()])
    return pd.Series(labels[codes], index=cells.index)


def read_identifiers(cells: pd.Series) -> pd.Series:
    """The cells as labels, where NA and the like mean missing: no one is called that."""
    return read_labels(cells).mask(_as_text(cells).str.lower().isin(_MISSING).to_numpy(bool))


def read_column(cells: pd.Series, settle_mark: Callable[[str], str | None]) -> pd.Series:
    """The cells as float64 numbers, or as a categorical where they are words; NaN where missing.

    Args:
        cells: Text, or values of a typed file, indexed by row.
        settle_mark: Given a cell such as 1,234, which reads two ways, the file's decimal mark.
    """
    if cells.dtype.kind == "M":
        return _days(cells)
    if cells.dtype.kind in "iufb":
        return _finite(cells.astype("float64"), cells)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return read_labels(cells)

    text = _as_text(cells)
    if _is_plain(text):
        return _finite(text.astype("float64[pyarrow]").astype("float64"), text)  # in one pass
    present = _strip_unit(text[~text.str.lower().isin(_MISSING)])
    marks = [mark for mark in ".," if _all_match(present, _NUMBER[mark])]
    if marks:
        mark = marks[0] if len(marks) == 1 else _choose_mark(present, settle_mark)
        return _finite(_parse(present, mark).reindex(cells.index), text)
    for pattern, form in ((_ISO_DATE, "ISO8601"), (_NAMED_DATE, "mixed")):
        if _all_match(present, pattern):
            dates = pd.to_datetime(present, format=form, utc=True, errors="coerce")
            _refuse(dates.isna(), present, "which is not a date")
            return _days(dates).reindex(cells.index)
    if _all_match(present, _OTHER_DATE):
        return _days(_settle_date_order(present)).reindex(cells.index)

    numeric = max((present.str.fullmatch(_NUMBER[mark]) for mark in ".,"), key=pd.Series.sum)
    if numeric.mean() > 0.5:
        _refuse(~numeric, present, f"unlike the numbers in the other rows; fix it, {_AS_LABELS}")
    labels = read_labels(text)
    _refuse_misread_labels(labels)
    return labels


def _as_text(cells: pd.Series) -> pd.Series:
    return cells.astype(_TEXT).fillna("").str.strip()


def _all_match(cells: pd.Series, pattern: str) -> bool:
    # The head settles most columns at a fraction of the cost.
    return all(part.str.fullmatch(pattern).all() for part in (cells.head(100), cells))


def _is_plain(cells: pd.Series) -> bool:
    """Whether all are numbers as a program writes them, with no point that may group thousands."""
    return _all_match(cells, "-?[0-9]+") or (
        _all_match(cells, _PLAIN_NUMBER) and not _all_match(cells, _NUMBER[","])
    )


def _strip_unit(cells: pd.Series) -> pd.Series:
    """A percent or currency sign that every cell has is no part of the number."""
    for unit in _UNITS:
        if len(cells) and unit in cells.iloc[0] and cells.str.contains(unit, regex=False).all():
            return cells.str.replace(unit, "", regex=False).str.strip()
    return cells


def _choose_mark(cells: pd.Series, settle_mark: Callable[[str], str | None]) -> str:
    doubtful = cells.str.contains("[.,]")
    mark = settle_mark(cells[doubtful].iloc[0]) if doubtful.any() else "."
    if mark is None:
        _refuse(
            doubtful,
            cells,
            "which could be a decimal or thousands; set the decimal option to '.' or ','",
        )
    return str(mark)


def _parse(cells: pd.Series, mark: str) -> pd.Series:
    cells = cells.str.replace(f"[+{_GROUPERS[mark]}]", "", regex=True)
    cells = cells.str.replace(",", ".", regex=False).str.replace("−", "-", regex=False)
    return cells.astype("float64[pyarrow]").astype("float64")


def _settle_date_order(cells: pd.Series) -> pd.Series:
    """Day first or month first, where the column can be read in only one way."""
    parts = r"^([0-9]+)[-./]([0-9]+)[-./]([0-9]+)"
    texts = (cells.str.replace(parts, iso, regex=True) for iso in (r"\3-\1-\2", r"\3-\2-\1"))
    readings = (pd.to_datetime(t, format="ISO8601", utc=True, errors="coerce") for t in texts)
    best, other = sorted(readings, key=lambda dates: dates.isna().sum())
    _refuse(best.isna(), cells, "which is not a date like the others; write it as 2024-01-31")
    if other.notna().all():
        _refuse(best != other, cells, "a date in an ambiguous order; write it as 2024-01-31")
    return best


def _days(dates: pd.Series) -> pd.Series:
    days = (pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    days.attrs["dates"] = True
    return days


def _finite(numbers: pd.Series, cells: pd.Series) -> pd.Series:
    _refuse(np.isinf(numbers), cells, "which is not finite")
    return numbers


def _refuse_misread_labels(labels: pd.Series) -> None:
    """Words that would silently split one group in two, or make every row a group of its own."""
    counts = labels.value_counts()
    if len(counts) > max(20, len(labels) / 2):
        raise ValueError(
            f"has {len(counts):,} different texts in {len(labels):,} rows, such as "
            f"{counts.index[0]!r}; it must hold numbers, or labels that repeat"
        )
    commonest: dict[str, str] = {}
    for label in counts.index:
        key = _UNSEEN.sub("", unicodedata.normalize("NFKC", label)).casefold().rstrip(".")
        if (twin := commonest.setdefault(key, label)) != label:
            problem = f"where others have {twin!r}; spell them alike, {_AS_LABELS}"
            _refuse(labels == label, labels, problem)


def _refuse(faulty: pd.Series, cells: pd.Series, problem: str) -> None:
    if faulty.any():
        row = faulty.idxmax()
        raise ValueError(f"has {str(cells[row])[:60]!r} in row {row}, {problem}")
