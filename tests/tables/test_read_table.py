import csv
import gzip
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from circe_torch.tables import files, read_chunks, read_table

CLEAN = """\
score,emb_0,income,région,label
0.25,-1.234,52000,Île-de-France,1
0.5,0.118,1200.5,NA,0
0.125,2.5,38000,"Bretagne, nord",1
0.9,1e-05,1250000,Île-de-France,0
"""
EXPECTED = [
    [0.25, 0.5, 0.125, 0.9],
    [-1.234, 0.118, 2.5, 1e-5],
    [52000, 1200.5, 38000, 1250000],
    ["Île-de-France", "NA", "Bretagne, nord", "Île-de-France"],
    [1, 0, 1, 0],
]
NAMES = ["score", "emb_*", "income", "région", "label"]
SEMICOLONS = CLEAN.replace(",", ";").replace("; nord", ", nord")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
BODY = "".join(ROWS)


def values(path, names=NAMES, labels=(), drop_missing=False, **options):
    table = read_table(path, **options)
    frame = table.select(table.pick(names), labels=labels, drop_missing=drop_missing)
    return list(frame.to_dict("list").values())


@pytest.fixture
def saved(tmp_path):
    def save(text, name="scores [final].CSV", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "mark before a quote": '\ufeff"score"' + CLEAN.removeprefix("score"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("52000", "52.000"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1250000", "1\u00a0250\u00a0000"),
    "thousands commas": CLEAN.replace("52000", '"52,000"'),
    "title": "Scores, March\n\n" + CLEAN,
    "padded title": "Scores,,,,\n,,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "empty rows": HEADER + "\n" + ROWS[0] + "  \n,,,,\n" + "".join(ROWS[1:]) + ",,,,\n\n",
    "header style": " Score ,Emb 0,INCOME,Région,Label \n" + BODY,
    "spaces after commas": CLEAN.replace(",", ", ").replace(",  nord", ", nord"),
    "decomposed accents": unicodedata.normalize("NFD", HEADER + ROWS[0]) + "".join(ROWS[1:]),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "R's row names": HEADER + "".join(f'"{i}",{row}' for i, row in enumerate(ROWS)),
    "space after a quote": CLEAN.replace('nord"', 'nord" '),
    "apostrophes as quotes": CLEAN.replace('"', "'").replace("Île-de-France", "'Île-de-France'"),
    "index column": "," + HEADER + "".join(f"{i},{row}" for i, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_gives_the_clean_values(saved, text):
    assert values(saved(text)) == EXPECTED


REFUSED = {
    "stray word": (CLEAN.replace("0.125", "low"), "column 'score' has 'low' in row 4"),
    "row after a title": ("Title\n\n" + CLEAN.replace("0.125", "#DIV/0!"), "in row 6"),
    "infinity": (CLEAN.replace("0.125", "1e999"), "'1e999' in row 4, which is not finite"),
    "missing": (
        CLEAN.replace("0.125", "NA").replace(",NA,", ",,"),
        "2 of 4 rows have a missing value, the first in row 3, column 'région'",
    ),
    "letter case": (
        CLEAN + "0.1,1,1,île-de-france,0\n",
        "row 6, where others have 'Île-de-France'",
    ),
    "totals": (CLEAN + "Total,1,2,,2\n", "row 6 looks like a summary"),
    "unquoted comma": (CLEAN.replace('"', ""), "row 4 has more cells than the 5 names"),
    "late long row": (
        CLEAN + BODY * 20 + "1,2,3,a,b,0\n",
        "row 86 has more cells than the 5 names",
    ),
    "very late long row": (CLEAN + BODY * 2499 + "1,2,3,a,b,0\n", "row 10002 has more cells"),
    "too wide": ("a," * 25_000 + "\n" + "1," * 25_000, "more than 20,000 columns"),
    "no header": (BODY, "not with a header"),
    "no rows": (HEADER, "no rows of data"),
    "empty": ("", "the file is empty"),
    "misspelt name": (CLEAN.replace("income", "incomes"), "the nearest is 'incomes'"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_a_fault_is_one_line_that_names_the_cause(saved, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        values(saved(text))
    assert "\n" not in str(caught.value)
    assert str(caught.value).startswith("scores [final].CSV")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12%", "7.5 %"], [12, 7.5]),
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["1970-01-02", "1970-02-01T12:00"], [1, 31.5]),
        (["2 Jan 1970", "1 Feb 1970"], [1, 31]),
        (["None", "Some"], ["None", "Some"]),
    ],
)
def test_units_dates_and_words(saved, cells, expected):
    text = "id\tx\n" + "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells))
    assert values(saved(text), ["x"]) == [expected]


def test_a_number_that_reads_two_ways_is_settled_by_the_file_or_the_user(saved):
    assert values(saved("a;b\n1.200;0,5\n900;1\n"), ["a"]) == [[1200, 900]]
    assert values(saved("a,b\n1.200,2\n900,1\n"), ["a"]) == [[1.2, 900]]
    doubtful = saved("a;b\n1.200;2\n900;1\n")
    with pytest.raises(ValueError, match=r"'1\.200' in row 2.*decimal option"):
        values(doubtful, ["a"])
    assert values(doubtful, ["a"], decimal=",") == [[1200, 900]]


def test_a_repeated_name_is_fine_only_where_the_columns_agree(saved):
    path = saved("a,b,a,b\n1,2,1,3\n4,5,4,6\n")
    assert values(path, ["a"]) == [[1, 4]]
    with pytest.raises(ValueError, match="2 different columns named 'b'"):
        values(path, ["b"])


def test_labels_are_taken_as_written_and_free_text_is_refused(saved):
    path = saved("zip,note\n" + "".join(f"{i % 2 * '0'}7,note {i}\n" for i in range(30)))
    assert values(path, ["zip"], labels=["zip"]) == [["7", "07"] * 15]
    with pytest.raises(ValueError, match="30 different texts in 30 rows"):
        values(path, ["note"])


def test_missing_rows_are_dropped_on_request_and_only_for_selected_columns(saved):
    path = saved(CLEAN.replace("0.125", ""))
    assert values(path, ["score", "label"], drop_missing=True) == [[0.25, 0.5, 0.9], [1, 0, 0]]
    assert values(path, ["label"]) == [EXPECTED[-1]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named_not_guessed(saved, encoding):
    path = saved(CLEAN, encoding=encoding)
    with pytest.raises(ValueError, match=r"not utf-8 text.*encoding option"):
        values(path)
    assert values(path, encoding=encoding) == EXPECTED


def test_gzip_parquet_and_excel_give_the_same_values(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    names = HEADER.strip().split(",")
    pd.DataFrame(dict(zip(names, EXPECTED, strict=True))).to_parquet(tmp_path / "t.parquet")
    book = openpyxl.Workbook()
    for row in [[], ["Scores"], names, *zip(*EXPECTED, strict=True)]:
        book.active.append(row)
    book.active["H5"] = "a note in the margin"
    book.create_sheet("Other").append(["x"])
    book["Other"].append([3])
    book.save(tmp_path / "t.xlsx")
    for name in ("t.csv.gz", "t.parquet", "t.xlsx"):
        assert values(tmp_path / name) == EXPECTED
    assert values(tmp_path / "t.xlsx", ["x"], sheet="Other") == [[3]]
    with pytest.raises(ValueError, match=r"no column 'x'.*sheet option picks one of \['Other'\]"):
        values(tmp_path / "t.xlsx", ["x"])
    with pytest.raises(ValueError, match=r"the sheets are \['Sheet', 'Other'\]"):
        read_table(tmp_path / "t.xlsx", sheet="Third")


def test_an_array_is_a_block_of_columns(tmp_path):
    block, words = np.array([[0.5, 1.5], [2.5, 3.5]]), ["a", "b"]
    np.savez(tmp_path / "t.npz", emb=block, group=words)
    torch.save({"emb": torch.tensor(block).bfloat16(), "group": words}, tmp_path / "t.pt")
    pd.DataFrame({"emb": list(block), "group": words}).to_parquet(tmp_path / "t.parquet")
    for name in ("t.npz", "t.pt", "t.parquet"):
        assert values(tmp_path / name, ["emb", "group"]) == [*block.T.tolist(), words]


def test_python_objects_are_never_unpickled(tmp_path):
    np.save(tmp_path / "t.npy", np.array([{"a": 1}]), allow_pickle=True)
    torch.save(torch.nn.Linear(1, 1), tmp_path / "t.pt")
    for name in ("t.npy", "t.pt"):
        with pytest.raises(ValueError, match="never unpickled"):
            read_table(tmp_path / name)


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".npy", ".npz", ".pt", ".csv.gz"])
def test_a_file_of_another_format_than_its_suffix_is_refused(saved, suffix):
    with pytest.raises(ValueError, match=f"^scores{suffix}"):
        read_table(saved(CLEAN, name="scores" + suffix))


def test_a_file_over_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="over the limit"):
        read_table(saved(CLEAN))


@pytest.mark.parametrize("seed", range(10))
def test_random_frames_survive_a_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    separator, decimal = [(",", "."), (";", ","), ("\t", ","), ("|", ".")][seed % 4]
    words = ["O'Neil", 'say "hi"', "a;b", "c,d", "two\nlines", "NA", "赌凹"]
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=80) * 10.0 ** rng.integers(-8, 8),
            "word": rng.choice(words, 80),
            "count": rng.integers(-5000, 5000, 80),
        }
    )
    frame.to_csv(tmp_path / "t.csv", sep=separator, decimal=decimal, index=seed % 3 == 0)
    assert values(tmp_path / "t.csv", frame.columns) == list(frame.to_dict("list").values())


def test_totals_are_refused_in_whichever_column_they_are_named(tmp_path):
    (tmp_path / "t.csv").write_text("score,sex\n1.5,F\n2.5,M\n4,Total\n")
    with pytest.raises(ValueError, match="row 4 looks like a summary"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("mark", "'~\"")
@pytest.mark.parametrize("closing_row", [101, 280, None])
def test_stray_quotes_swallow_no_rows(saved, separator, mark, closing_row):
    notes = {3: f"{mark}fine{mark}", 100: f"{mark}cause", closing_row: f"dogs{mark}"}
    rows = [["x", "note", "y"]] + [[f"{i}", notes.get(i, "ok"), "ab"[i % 2]] for i in range(300)]
    path = saved("".join(separator.join(row) + "\n" for row in rows))
    assert values(path, ["x", "y"]) == [list(range(300)), ["a", "b"] * 150]


@pytest.mark.parametrize("escape", [{}, {"doublequote": False, "escapechar": "\\"}])
@pytest.mark.parametrize("order", [["x", "text"], ["text", "x"], ["x", "text", "y"]])
def test_quoted_text_comes_back_as_it_was_written(tmp_path, escape, order):
    texts = ['say "hi"', 'a ", b', "one, two\nthree, four", "a\n\nb,c", 'end"', "x" * 200_000]
    texts += [] if escape else ["C:\\dir\\", 'a\\"b']
    frame = pd.DataFrame({"x": range(len(texts)), "text": texts, "y": 0.5})[order]
    frame.to_csv(tmp_path / "t.csv", index=False, quoting=csv.QUOTE_NONNUMERIC, **escape)
    assert values(tmp_path / "t.csv", ["text"], labels=["text"]) == [texts]


def test_a_lone_column_keeps_its_decimal_commas(saved):
    assert values(saved("score\n0,5\n1,25\n"), ["score"]) == [[0.5, 1.25]]


def test_a_workbook_gives_its_first_visible_sheet_and_its_typed_numbers(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["score", "share"])
    book.active.append([9, 9])
    shown = book.create_sheet("Shown")
    for row in (["score", "share"], [1.234, "0,5"], [2.125, "0,25"]):
        shown.append(row)
    book.active.sheet_state = "hidden"
    book.save(tmp_path / "t.xlsx")
    assert values(tmp_path / "t.xlsx", ["score", "share"]) == [[1.234, 2.125], [0.5, 0.25]]


def test_only_a_spreadsheet_has_sheets(saved):
    with pytest.raises(ValueError, match="not a spreadsheet"):
        read_table(saved(CLEAN), sheet="Scores")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.npz", "t.parquet"])
def test_the_limit_is_on_the_decompressed_size(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"x": np.zeros(200_000)})
    frame.to_csv(tmp_path / "t.csv.gz", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    np.savez_compressed(tmp_path / "t.npz", x=frame["x"])
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    assert (tmp_path / name).stat().st_size < 10_000
    with pytest.raises(ValueError, match="over the limit"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_chunks_add_up_to_the_table_and_keep_text(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"zip": ["007", "NA", " x"] * 3, "x": ["0,5"] * 4 + ["1,250"] * 5})
    frame.to_csv(tmp_path / "t.csv", sep=";", index=False)
    frame.assign(x=[0.5] * 4 + [1.25] * 5).to_parquet(tmp_path / "t.parquet")
    whole = read_table(tmp_path / name)
    monkeypatch.setattr(files, "MAX_BYTES", 10)
    chunks = list(read_chunks(tmp_path / name, rows=4))
    assert list(map(len, chunks)) == [4, 4, 1]
    assert pd.concat(chunk.cells for chunk in chunks).equals(whole.cells)
    assert whole.cells[0].tolist() == frame["zip"].tolist()
    assert chunks[-1].select(["x"])["x"].tolist() == [1.25]


def test_long_identifiers_stay_apart(saved):
    rows = "".join(f"{2**60 + row % 100},{10**18 + row * 10**9}\n" for row in range(400))
    frame = read_table(saved("site,time\n" + rows)).select(["site", "time"])
    assert (frame["site"].nunique(), frame["time"].dtype) == (100, "float64")


@pytest.mark.parametrize(
    "days", ["01/02/2024 14/02/2024", "2/1/2024 2/14/2024", "01.02.2024 14.02.2024"]
)
def test_one_day_past_the_twelfth_settles_the_order_of_dates(saved, days):
    frame = read_table(saved("day,x\n" + "".join(f"{d},1\n" for d in days.split()))).select(["day"])
    assert pd.to_datetime(frame["day"], unit="D").astype(str).tolist() == [
        "2024-02-01",
        "2024-02-14",
    ]
