"""From a table job's folder to scored rows, by the command and in Python."""

import csv
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from circe_torch.experiments import scoring
from circe_torch.experiments.data.preprocessing import Preprocessing, Target
from circe_torch.experiments.data.table import table
from circe_torch.experiments.models import mlp
from circe_torch.experiments.run import main as run_main
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from circe_torch import predict
from circe_torch.cli.main import main as audit_main
from circe_torch.cli.predict import main


def loans(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    income, job = rng.normal(50_000, 10_000, rows).round(), rng.choice(["cook", "NA", "vet"], rows)
    return pd.DataFrame(
        {
            "person": [f"{number:05}" for number in rng.integers(0, rows // 2, rows)],
            "Net Income": income,
            "job": job,
            "zip": rng.choice(["007", "120"], rows),
            "sex": rng.choice(["F", "M"], rows),
            "repaid": np.where(income + 8_000 * (job == "vet") > 53_000, "yes", "no"),
        }
    )


def train(folder, frame, *arguments):
    frame.to_csv(folder / "train.csv", index=False)
    command = ["circe-run", "experiment=table", f"data.path={folder / 'train.csv'}", "method=erm"]
    command += ["data.nuisance=sex", "data.labels=zip", "data.groups=person", "wandb.mode=disabled"]
    command += ["trainer.max_steps=100", f"hydra.run.dir={folder / 'job'}", *arguments]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", command)
        run_main()
    return folder / "job"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return train(tmp_path_factory.mktemp("loans"), loans(), "data.target=repaid")


@pytest.fixture
def score(job, tmp_path):
    def score(text, *options, job=job):
        text = text if isinstance(text, str) else text.to_csv(index=False)
        (tmp_path / "new.csv").write_text(text, encoding="utf-8")
        main([str(job), str(tmp_path / "new.csv"), "-o", str(tmp_path / "out.csv"), *options])
        with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return score


def scores(rows):
    return pytest.approx([float(row["score"]) for row in rows], abs=1e-6)


def test_new_rows_get_the_targets_own_labels_by_column_name(job, score):
    new = loans(200, seed=1)
    rows = score(new[["zip", "job", "Net Income"]].rename(columns={"Net Income": "net_income"}))
    assert list(rows[0]) == ["zip", "job", "net_income", "prediction", "score"]
    assert (new["repaid"] == [row["prediction"] for row in rows]).mean() > 0.93
    assert predict(job, new)["score"].tolist() == scores(rows)
    assert predict(job, new.to_dict("list"))["score"].tolist() == scores(rows)


def test_the_test_predictions_are_the_models_and_go_to_the_audit(job, capsys):
    path, results = job / "test_predictions.csv", json.loads((job / "results.json").read_text())
    held = pd.read_csv(path, dtype={"person": str})
    assert list(held) == ["row", "person", "sex", "repaid", "prediction", "score"]
    accuracy = (held["prediction"] == held["repaid"]).mean()
    assert accuracy == pytest.approx(results["metrics"]["test/accuracy"])
    again = predict(job, loans().iloc[held["row"] - 2])
    np.testing.assert_allclose(again["score"], held["score"], atol=1e-6)
    assert not set(held["person"]) & set(loans().drop(index=again.index)["person"])
    question = "--features score --nuisance sex --given repaid --groups person --json"
    assert audit_main([str(path), *question.split()]) == 0


def test_text_stays_text(score, tmp_path, capsys):
    notes = ['a, "b"\nc', "NA", "-5", "@ann", "1e5", "=1+1", "+cmd|' /C calc'!A0", "@SUM(A1)"]
    new = loans(len(notes)).assign(note=notes)
    rows = score(new)
    assert [row["note"] for row in rows] == notes[:5] + [f"'{note}" for note in notes[5:]]
    assert [(row["person"], row["zip"]) for row in rows] == list(
        zip(new.person, new.zip, strict=True)
    )
    assert "3 cells that a spreadsheet would run" in capsys.readouterr().err


def test_chunks_change_nothing(job, score, tmp_path, monkeypatch):
    new = loans(7)
    new.loc[2:3, "Net Income"] = None  # a whole chunk
    whole = score(new)
    monkeypatch.setattr(scoring, "_CHUNK_ROWS", 2)
    assert [float(row["score"]) for row in score(new)] == scores(whole)
    scoring.predict_file(job, tmp_path / "new.csv", tmp_path / "out.parquet")
    stored = pd.read_parquet(tmp_path / "out.parquet")
    assert (stored["score"].tolist(), list(stored["zip"])) == (scores(whole), list(new["zip"]))


def test_a_file_saved_by_a_spreadsheet_scores_the_same(score):
    clean = score("Net Income,job,zip\n52000.5,vet,007\n54000,cook,120\n")
    saved = score("\ufeffzip;JOB;Net Income\r\n7; Vet;52.000,5\r\n120.0;cook;54000\r\n")
    assert [float(row["score"]) for row in saved] == scores(clean)


def test_an_unseen_category_is_named(job, score, capsys):
    new = loans(3).assign(job=["pilot", "pilot", "vet"])
    score(new)
    assert "'job' has categories that training never saw in 2 rows" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="such as 'pilot'"):
        predict(job, new)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("job,sex\nvet,F\n", "lacks 2 of the model's 3 input columns: 'Net Income', 'zip'"),
        ("Net Income,job,zip\n5,vet,7\nhigh,vet,7\n", "has 'high' in row 3"),
        ("Net Income,job,zip\n2024-01-01,vet,7\n", "held numbers in training, not dates"),
        ("Net Income,job,zip\n1e300,vet,7\n", "row 2 holds a number too large"),
        ("Net Income,job,zip,score\n5,vet,7,1\n", "already has a column 'score'"),
    ],
)
def test_bad_rows_are_named_and_the_old_output_stays(score, tmp_path, capsys, text, message):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(SystemExit, match="2"):
        score(text)
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "old"


def test_the_input_is_never_overwritten(job):
    with pytest.raises(ValueError, match="is the input"):
        scoring.predict_file(job, job.parent / "train.csv", job / "../train.csv")


def test_a_folder_cannot_name_code_to_run(job, tmp_path):
    shutil.copy(job / "model.safetensors", tmp_path)
    about = json.loads((job / "model.json").read_text())
    about["model"]["_target_"] = "mine.network"
    (tmp_path / "model.json").write_text(json.dumps(about))
    with pytest.raises(ValueError, match=r"built by mine\.network, which is not run unasked"):
        predict(tmp_path, loans(5))
    assert predict(tmp_path, loans(5), network=mlp).equals(predict(job, loans(5)))


def test_regression_from_embeddings_comes_back_in_the_targets_units(tmp_path, score):
    frame = loans()
    vectors = np.random.default_rng(1).normal(size=(600, 4)).astype("float16")
    frame["score"] = 700 + 50 * vectors[:, 2].astype(float)
    frame.loc[:9, "sex"] = None  # the embeddings must lose the same rows
    np.save(file := tmp_path / "vectors.npy", vectors)
    options = "data.target=score", "data.drop='*'", "data.drop_missing=true"
    job = train(tmp_path, frame, *options, f"data.embeddings={file}")
    rows = score(frame, "--embeddings", str(file), job=job)
    assert (frame["score"] - [float(row["prediction"]) for row in rows]).abs().mean() < 5
    with pytest.raises(ValueError, match="embeddings have 600 rows, but the table has 5"):
        predict(job, frame.head(), embeddings=vectors)
    with pytest.raises(ValueError, match="takes embeddings of 4 columns"):
        predict(job, frame)


def test_several_classes_get_a_score_each():
    decoded = Target("y", ["a", "b", "c"]).decode(np.log([[0.2, 0.5, 0.3]]))
    expected = {"prediction": "b", "score_a": 0.2, "score_b": 0.5, "score_c": 0.3}
    assert decoded.iloc[0].to_dict() == pytest.approx(expected)


def test_preprocessing_equals_scikit_learns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.lognormal(size=900), "same": 0.1})
    frame.loc[::7, "x"] = None
    frame["few"], frame["many"] = (rng.integers(0, k, 900).astype(str) for k in (5, 300))
    frame.loc[899, "few"] = "unseen"
    oracle = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ["x", "same"]),
        (OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=100), ["few", "many"]),
        sparse_threshold=0,
    ).fit(frame[:600])
    inputs, _ = Preprocessing.fit(frame[:600], Target("y")).encode(frame, 900)
    np.testing.assert_allclose(inputs, oracle.transform(frame), atol=1e-5)


def test_too_few_groups_are_refused(job):
    with pytest.raises(ValueError, match="there are 2 groups"):
        table(str(job.parent / "train.csv"), "repaid", "sex", groups="zip")


def test_all_unclear_columns_are_named_at_once_in_the_commands_own_words(tmp_path, capsys):
    codes = ["V57", *map(str, range(599))]
    with pytest.raises(SystemExit):
        train(tmp_path, loans().assign(first=codes, second=codes), "data.target=repaid")
    message = capsys.readouterr().err
    assert "'V57' in row 2" in message
    assert "name the column in data.labels. Also unclear: 'second'" in message
    assert "ValueError" not in message


def test_a_job_reads_the_named_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        for name, rows in {"old": 200, "2024": 300}.items():
            loans(rows).to_excel(book, sheet_name=name, index=False)
    assert len(table(tmp_path / "book.xlsx", "repaid", "sex", sheet=2024).train) == 180


def test_a_row_of_units_is_named_as_blank(score, capsys):
    score("Net Income,job,zip\n-,-,-\n51000,vet,007\n")
    assert "never blank in training, but is in 1 rows, such as row 2" in capsys.readouterr().err
