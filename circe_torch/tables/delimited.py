"""Splitting delimited text into rows of cells, such that no guess about quotes can lose a row."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

MAX_COLUMNS = 20_000
"""Above a spreadsheet's 16,384. Wider data belongs in an array, which is read as one block."""

NUMBER_LIKE = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?")

_SEPARATORS = "\t;|,"  # the less usual in text, the earlier: the first wins a tie
_SAMPLE_LINES = 50
_MAX_CELL = 2**26  # characters; the csv module's own limit is less than a long document


def split_text(lines: Iterable[str]) -> tuple[str, Iterator[list[str]]]:
    r"""The separator, and the rows. The separator is the one that gives the most rows one width.

    Example:
        >>> list(split_text(['size\tnote\n', '1\t"big\n', '2\tsmall"\n'])[1])
        [['size', 'note'], ['1', '"big'], ['2', 'small"']]
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    lines = iter(lines)
    sample = [next(lines, "").removeprefix("\ufeff")]
    if max(map(sample[0].count, _SEPARATORS)) >= MAX_COLUMNS:
        raise ValueError(
            f"it has more than {MAX_COLUMNS:,} columns; save wide data as an array in a .npy file"
        )
    sample += islice(lines, _SAMPLE_LINES)
    quote = _find_quote(sample)

    def regularity(separator: str) -> tuple[int, int]:
        widths = Counter(map(len, _split_rows(iter(sample), separator, quote)))
        return max(((n, width) for width, n in widths.items() if width > 1), default=(0, 0))

    separator = max(_SEPARATORS, key=regularity)
    # A lone column has no separator, though its decimal commas would pass for one.
    if separator not in sample[0] and all(NUMBER_LIKE.fullmatch(s.strip()) for s in sample[1:]):
        separator = "\t"
    return separator, _split_rows(chain(sample, lines), separator, quote)


def _find_quote(sample: list[str]) -> str:
    """Apostrophes are quotes only in a file that wraps cells in them on most of its lines."""
    wrapped = re.compile(rf"(?:^|[{_SEPARATORS}]) *'[^']*'(?:[{_SEPARATORS}]|$)")
    usual = 2 * sum(bool(wrapped.search(line)) for line in sample) > len(sample)
    return "'" if usual and not any('"' in line for line in sample) else '"'


def _split_rows(source: Iterator[str], separator: str, quote: str) -> Iterator[list[str]]:
    ahead: deque[str] = deque()  # lines that a quoted cell was tried on
    row: list[str] = []
    while line := (ahead.popleft() if ahead else next(source, "")):
        if quote not in line:
            row = line.rstrip("\n").split(separator)
        else:
            row, extra_lines = _split_quoted(line, ahead, source, separator, quote, len(row))
            for _ in range(extra_lines):
                ahead.popleft()
        yield row


def _split_quoted(
    line: str, ahead: deque[str], source: Iterator[str], separator: str, quote: str, width: int
) -> tuple[list[str], int]:
    r"""The row that starts on `line`, and how many of the lines ahead belong to it.

    A quote within a cell is doubled (RFC 4180) or written `\"` (Spark). Where both read, the one
    that gives the `width` of the row before wins. Where neither does, the quote is plain text.
    """

    def lines() -> Iterator[str]:
        yield line
        yield from ahead
        for later in source:
            ahead.append(later)
            yield later

    dialect: dict[str, Any] = {"delimiter": separator, "quotechar": quote, "skipinitialspace": True}
    readings = []
    for escape in (None, "\\"):
        reader = csv.reader(lines(), strict=True, escapechar=escape, **dialect)
        try:
            row = next(reader)
        except csv.Error:
            row = []
        spanned = [line, *islice(ahead, reader.line_num - 1)]
        if row and not _are_rows(spanned, separator, width):
            readings.append((row, len(spanned) - 1))
        if not any("\\" + quote in text for text in spanned):
            break
    if readings:
        return min(readings, key=lambda reading: (len(reading[0]) != width, reading[1]))
    row = next(csv.reader([line.rstrip("\n") + "\n"], **dialect))  # as in "a" ,b
    unclosed = row[-1].endswith("\n")
    return line.rstrip("\n").split(separator) if unclosed else row, 0


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether lines that lie between two quotes are rows of their own, not the text of one cell.

    They are if most have the table's width, and a number where the first line has one. Text holds
    no tabs, so with tabs the width is enough.
    """
    if len(lines) == 1:
        return False
    first, *others = (line.split(separator) for line in lines)
    numeric = [j for j, cell in enumerate(first[:width]) if NUMBER_LIKE.fullmatch(cell.strip())]
    alike = sum(
        len(cells) == width
        and (separator == "\t" or any(NUMBER_LIKE.fullmatch(cells[j].strip()) for j in numeric))
        for cells in others
    )
    return len(first) >= width and 2 * alike >= len(others)
