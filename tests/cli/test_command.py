import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from circe_torch import testing
from circe_torch.cli.main import METHODS, main
from circe_torch.testing import gaps, gcm, split_kci

ROWS = 400


@pytest.fixture(scope="module")
def frame():
    """`fair` follows the outcome alone, which race predicts; `biased` adds 1 for one race."""
    rng = np.random.default_rng(0)
    race = rng.choice(["NA", "EU", "<b>$x$</b>"], ROWS)
    outcome = (rng.random(ROWS) < np.where(race == "NA", 0.75, 0.3)).astype(int)
    fair = 2 * outcome + rng.normal(size=ROWS)
    columns = {"race": race, "outcome": outcome, "fair": fair, "biased": fair + (race == "NA")}
    columns |= {"age": rng.integers(18, 80, ROWS), "person": np.arange(ROWS) // 2}
    return pd.DataFrame(columns | {f"emb_{i}": rng.normal(size=ROWS) for i in range(3)})


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_table(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("t.csv", index=False)


@pytest.fixture
def run(capsys):
    def command(line, file="t.csv"):
        try:
            status = main([file, *line.split()])
        except SystemExit as stop:
            status = stop.code
        captured = capsys.readouterr()
        return status, captured.out, captured.err

    return command


@pytest.fixture
def result_of(run):
    return lambda line, **options: json.loads(run(line + " --json", **options)[1])


def test_json_is_the_librarys_split_kci(result_of, frame):
    printed = result_of("--features fair --nuisance race --given outcome --seed 3")
    expected = split_kci(frame["fair"], frame["race"], given=frame["outcome"], seed=3)
    assert (printed["p_value"], printed["rejected"], printed["n"]) == (
        expected.p_value,
        False,
        ROWS,
    )


def test_only_dependence_under_the_flag_exits_1(run):
    question = "--nuisance race --given outcome --features"
    assert run(f"{question} biased")[0] == 0
    assert run(f"{question} biased --fail-on-dependence")[0] == 1
    assert run(f"{question} fair --fail-on-dependence")[0] == 0


def test_the_verdicts_say_what_was_and_was_not_shown(run):
    found, clear = (
        " ".join(run(f"--features {name} --nuisance race --given outcome")[1].split())
        for name in ("biased", "fair")
    )
    assert found.startswith(
        "Dependence found: biased is related to race, even among rows with the same outcome."
    )
    assert re.search(r"the worst one, the \w+ positive rate is \S+ for NA \(of \d+ rows\)", found)
    assert clear.startswith("No dependence found")
    assert "no proof of independence" in clear


def test_a_verdict_says_when_there_was_nothing_to_compare(run, frame):
    frame.assign(site="north", twin=frame["outcome"]).to_csv("t.csv", index=False)
    printed = " ".join(run("--features fair --nuisance site twin --given outcome")[1].split())
    assert "every row has the same site" in printed
    assert "twin hardly varies among rows with the same outcome" in printed
    assert "could be compared" not in run("--features fair --nuisance race --given outcome")[1]


def test_several_nuisances_are_tested_together_and_alone_with_a_correction(result_of):
    printed = result_of("--features biased --nuisance race age --given outcome")
    tests = printed["tests"]
    assert [(test["nuisance"], test["rejected"]) for test in tests] == [
        (["race", "age"], True),
        (["race"], True),
        (["age"], False),
    ]
    smallest = min(test["uncorrected_p_value"] for test in tests)
    assert printed["p_value"] == pytest.approx(3 * smallest)


def test_a_strict_level_can_still_be_reached(result_of):
    line = "--features biased --nuisance race age --given outcome --alpha 0.001"
    assert result_of(line)["rejected"]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_bias(result_of, method):
    given = "" if method == "hsic" else "--given outcome"
    assert result_of(f"--features biased --nuisance race {given} --test {method}")["rejected"]


def test_groups_reach_the_test(result_of, frame):
    printed = result_of(
        "--features fair --nuisance race --given outcome --test gcm --groups person"
    )
    variables = frame["fair"], frame["race"]
    expected = gcm(*variables, given=frame["outcome"], groups=frame["person"].astype(str))
    assert printed["p_value"] == expected.p_value != gcm(*variables, given=frame["outcome"]).p_value


def test_features_may_come_from_array_files(result_of, frame):
    block = frame.filter(like="emb_").to_numpy()
    np.save("emb.npy", block)
    np.savez("all.npz", emb=block, race=frame["race"].to_numpy(str), outcome=frame["outcome"])
    torch.save(torch.tensor(block), "vectors.pt")
    rest = "--nuisance race --given outcome --test gcm"
    expected = result_of(f"--features emb_* {rest}")["p_value"]
    for features in ("emb.npy", "all.npz:emb", "vectors.pt"):
        assert result_of(f"--features {features} {rest}")["p_value"] == expected
    assert result_of(f"--features emb {rest}", file="all.npz")["p_value"] == expected


def test_dropped_rows_leave_the_array_beside_the_table_in_step(run, result_of, frame):
    np.save("score.npy", frame["fair"].to_numpy())
    frame.assign(race=frame["race"].mask(frame.index < 7)).to_csv("t.csv", index=False)
    rest = "--nuisance race --given outcome --test gcm"
    assert "7 of 400 rows have a missing value" in run(f"--features fair {rest}")[2]
    beside = result_of(f"--features score.npy {rest} --drop-missing")
    assert (beside["n"], beside["dropped_rows"]) == (ROWS - 7, 7)
    assert beside["p_value"] == result_of(f"--features fair {rest} --drop-missing")["p_value"]


@pytest.mark.parametrize("features", ["fair", "stars"])
def test_a_file_and_an_array_of_the_same_rows_get_one_answer(result_of, frame, features):
    site = np.random.default_rng(1).integers(101, 121, ROWS)
    rows = frame.assign(site=site, stars=frame["fair"].clip(0, 4).round())
    rows.to_csv("t.csv", index=False)
    printed = result_of(f"--features {features} --nuisance site --given outcome")
    arrays, given = (rows[features].to_numpy(), site), rows["outcome"].to_numpy()
    expected = split_kci(*arrays, given=given)
    assert (printed["p_value"], printed["columns"]) == (expected.p_value, expected.columns)
    assert printed["gap"]["upper"] == pytest.approx(gaps(*arrays, given=given).upper)


def test_the_reading_of_a_column_can_be_overridden(result_of):
    line = "--features fair --nuisance age --given outcome --test gcm"
    assert result_of(line)["columns"] == {
        "features": "numbers",
        "nuisance": "numbers or labels",
        "given": "labels",
    }
    swapped = result_of(f"{line} --labels age --numbers outcome")["columns"]
    assert (swapped["nuisance"], swapped["given"]) == ("labels", "numbers")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--features biassed --nuisance race", "no column 'biassed'; the nearest is 'biased'"),
        ("--features fair", "required: --nuisance"),
        ("--features * --nuisance race", "'race' is in both --features and --nuisance"),
        ("--features fair --nuisance race --groups race", "in both --nuisance and --groups"),
        ("--features fair --nuisance race --alpha 5", "alpha must lie"),
        ("--features fair --nuisance race --alpha 1e-9", "--alpha must be at least"),
        ("--features fair --nuisance race --given outcome --test hsic", "takes no --given"),
        ("--features fair --nuisance race --numbers race", "--numbers names 'race'"),
        ("--features fair --nuisance race --report t.csv", "must end in .html"),
        ("--features fair --nuisance race --report t.csv/a.html", "cannot be written"),
        ("--features fair --nuisance race --sheet one", "not a spreadsheet"),
        ("--features fair --nuisance race --tolerance 5", "must be a fraction"),
        ("--features fair --nuisance race --threshold 50", "treats all rows alike"),
        ("--features fair --nuisance age --weights race", "--weights names 'race'"),
        ("--features fair --nuisance race --weights emb_0", "none negative"),
        ("--features fair biased emb_* --nuisance race --tolerance .1", "has 5 columns"),
        ("--features short.npy --nuisance race", "short.npy has 3 rows, but t.csv has 400"),
        ("--features two.npz --nuisance race", "pick one, as in two.npz:a"),
        ("--features absent.npy --nuisance race", "absent.npy: no such file"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, line, cause):
    np.save("short.npy", np.ones(3))
    np.savez("two.npz", a=np.ones(ROWS), b=np.ones(ROWS))
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_report_has_every_section_and_keeps_labels_as_text(run):
    run("--features biased emb_* --nuisance race age --given outcome --report out/audit.html")
    html = Path("out/audit.html").read_text(encoding="utf-8")
    for part in (
        "Dependence found",
        "Effect size",
        "The models side by side",
        "Rates by race",
        "Rates by age",
        "Crossed cells: race × age",
        "Calibration by group",
        "SHA-256 of t.csv",
        "Where the dependence sits",
        "The regressions",
        "How each column was read",
        "&lt;b&gt;$x$&lt;/b&gt;",
    ):
        assert part in html
    assert "<b>" not in html


@pytest.mark.parametrize("classes", [(0, 1), (1, 2), ("no", "yes")])
def test_the_report_of_decisions_gives_the_odds_gap(run, frame, classes):
    decision = (frame["biased"] > 1).astype(int)
    outcome = np.array(classes)[frame["outcome"]]
    frame.assign(decision=decision, outcome=outcome).to_csv("t.csv", index=False)
    run("--features decision --nuisance race --given outcome --report a.html")
    rates = decision.groupby([frame["race"], frame["outcome"]]).mean().unstack()
    gap = 100 * (rates.max() - rates.min()).sum()
    html = Path("a.html").read_text(encoding="utf-8")
    assert f"{gap:.1f} points (odds gap)" in html
    assert f"With {classes[1]} as the positive class" in html


def test_help_loads_nothing_slow():
    script = (
        "import sys; from circe_torch.cli.main import build_parser; build_parser().format_help(); "
        "sys.exit(' '.join({'torch', 'numpy', 'pandas'} & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_manual_shows_what_the_compas_file_gives(run):
    path = Path(os.environ.get("CIRCE_DATA_DIR", "."), "compas", "compas-scores-two-years.csv")
    if not path.exists():
        pytest.skip("needs the COMPAS file under CIRCE_DATA_DIR")
    manual = (Path(__file__).parents[2] / "docs/audit-a-model.md").read_text(encoding="utf-8")
    sessions = re.findall(r"\$ circe-audit \S+ (.*\n.*)\n([^`]*)```", manual)
    statuses = []
    for line, shown in sessions:
        status, printed, _ = run(line.replace("\\", ""), file=str(path))
        assert shown.replace("...\n", "") in printed
        assert "Dependence found" in printed
        statuses.append(status)
    assert statuses == [1, 0, 3, 0]


def test_dates_decisions_and_missing_identifiers_read_naturally(run, tmp_path):
    rows = np.arange(400)
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=400), "id": rows // 2})
    frame["hired"] = np.where(rows % 10 < 1 + rows // 50, "yes", "no")
    frame.assign(id=frame["id"].astype(str).mask(rows < 20, "NA")).to_csv(tmp_path / "d.csv")
    line = "--features hired --nuisance day --groups id --drop-missing"
    printed = " ".join(run(line, file=str(tmp_path / "d.csv"))[1].split())
    assert "that get the decision yes" in printed
    assert "2024-01-21 to 2024-04-24" in printed
    assert "20 more were left out" in printed


GATE = "--nuisance race --given outcome --threshold 1 --features"


@pytest.mark.parametrize(
    ("line", "status", "decision", "opening"),
    [
        ("fair --tolerance 0.6", 0, "within", "Within tolerance"),
        ("biased --tolerance 0.05", 1, "exceeds", "Tolerance exceeded"),
        ("fair --tolerance 0.05", 3, "undecided", "Undecided"),
        ("fair biased --tolerance 0.01", 1, "exceeds", "Tolerance exceeded"),
        ("fair --compare biased --tolerance 0.05", 3, "undecided", "Undecided"),
        ("biased --tolerance 0.9 --fail-on-dependence", 1, "within", "Within tolerance"),
    ],
)
def test_the_gate_has_three_outcomes(run, result_of, line, status, decision, opening):
    code, printed, _ = run(f"{GATE} {line}")
    assert (code, result_of(f"{GATE} {line}")["decision"]) == (status, decision)
    assert printed.startswith(opening)
    assert ("more rows would decide" in printed) == (status == 3)


def test_json_holds_the_librarys_gaps_for_each_model(result_of, frame):
    printed = result_of(f"{GATE} biased --compare fair --weights age --groups person")
    options = {"given": frame["outcome"], "weights": frame["age"], "groups": frame["person"]}
    for name, figures in [("biased", printed), ("fair", printed["models"]["fair"])]:
        expected = gaps(frame[name], frame["race"], threshold=1, **options)
        gap = figures["gap"]
        assert [gap["estimate"], gap["lower"], gap["upper"], figures["accuracy"]] == pytest.approx(
            [expected.estimate, expected.lower, expected.upper, expected.accuracy]
        )
        assert (gap["rate"], *gap["groups"]) == (expected.largest.rate, *expected.largest.groups)
        rates = [group["precision"]["estimate"] for group in figures["groups"]]
        assert rates == pytest.approx(expected.by_group["precision"].tolist())


def test_a_small_group_holds_the_gate_until_the_smallest_size_is_named(run, frame):
    frame.assign(race=frame["race"].mask(frame.index < 2, "?")).to_csv("t.csv", index=False)
    assert run(f"{GATE} fair --tolerance 0.6")[0] == 3
    assert run(f"{GATE} fair --tolerance 0.6 --min-rows 30")[0] == 0


def test_a_constant_score_cannot_pass(run, frame):
    frame.assign(fair=0).to_csv("t.csv", index=False)
    status, _, error = run("--features fair --nuisance race --tolerance 0.5")
    assert (status, "same in every row" in error) == (2, True)


def test_models_side_by_side_get_the_same_groups(result_of):
    rng = np.random.default_rng(0)
    age, fair = rng.random((2, 8000))
    pd.DataFrame({"age": age, "fair": fair, "biased": fair - (age > 0.95)}).to_csv("t.csv")
    for features, other, count in [("biased", "fair", 20), ("fair", "biased", 4)]:
        line = f"--features {features} --compare {other} --nuisance age --threshold .5 --test gcm"
        assert [len(model["groups"]) for model in result_of(line)["models"].values()] == [count] * 2


def test_two_probabilities_may_come_in_either_order(result_of, frame):
    chance = 1 / (1 + np.exp(1 - frame["fair"]))
    frame.assign(hit=chance, miss=1 - chance).to_csv("t.csv", index=False)
    expected = result_of(f"{GATE} fair")["groups"]
    for features in ("hit miss", "miss hit"):
        line = f"--features {features} --nuisance race --given outcome"
        assert result_of(line)["groups"] == expected


def test_a_score_for_each_class_is_one_model(result_of, frame):
    frame.assign(p_0=-frame["fair"], p_1=frame["fair"] - 2).to_csv("t.csv", index=False)
    by_class = result_of("--features p_* --nuisance race --given outcome")
    assert by_class["groups"] == result_of(f"{GATE} fair")["groups"]


def test_an_embedding_is_tested_and_has_no_gaps(run, result_of):
    line = "--features fair biased emb_* --nuisance race --given outcome"
    assert (result_of(line)["rejected"], result_of(line)["gap"]) == (True, None)
    assert "No gaps were measured" in run(f"{line} --report a.html")[1]
    assert "No gaps were measured" in Path("a.html").read_text(encoding="utf-8")


def test_an_inconclusive_test_is_no_pass(run, monkeypatch):
    def unsure(features, nuisance, *, given, alpha, seed):
        return replace(gcm(features, nuisance, given=given), p_value=0.3, inconclusive=True)

    monkeypatch.setattr(testing, "split_kci", unsure)
    line = "--features biased --nuisance race --given outcome"
    status, printed, _ = run(f"{line} --fail-on-dependence")
    assert (status, printed.split(":")[0], run(line)[0]) == (3, "Inconclusive", 0)


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_a_crash_is_never_taken_for_a_failed_gate(run, monkeypatch, error):
    def crash(features, nuisance, alpha, seed):
        raise error

    monkeypatch.setattr(testing, "split_kci", crash)
    assert run("--features fair --nuisance race --fail-on-dependence")[0] == 2


def test_the_report_never_overwrites_the_input(run):
    Path("t.csv").rename("t.html")
    before = Path("t.html").read_bytes()
    assert run("--features fair --nuisance race --report ./t.html", file="t.html")[0] == 2
    assert Path("t.html").read_bytes() == before


def test_a_large_p_value_is_put_in_plain_words(run, frame):
    frame.assign(score=frame["outcome"]).to_csv("t.csv", index=False)
    printed = " ".join(run("--features score --nuisance race --given outcome")[1].split())
    assert "evidence this strong often (p = 1)" in printed
