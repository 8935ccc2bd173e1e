"""The command's arguments and exit codes. Whatever is slow to import is imported when needed."""

import argparse
import atexit
import gc
import io
import json
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from circe_torch import __version__

METHODS = ("split_kci", "kci", "gcm", "weighted_gcm", "hsic", "ccit", "sequential")

PASSED, FAILED, NOT_RUN, UNDECIDED = 0, 1, 2, 3

_OBJECTS_PER_COLLECTION = 1_000_000

_DESCRIPTION = """\
Measure how far a model's error rates differ between groups, and test whether its output depends on
them at all, once the true outcome is accounted for. Use rows that the model was not trained on."""

_EPILOG = """\
COL is a column's name, or a pattern such as 'emb_*'. For --features it may also be a .npy, .npz
or .pt file whose rows match the table's, or one array in it, as in 'arrays.npz:embedding'.

example:
  circe-audit scores.csv --features score --nuisance race sex --given outcome \\
      --threshold 0.5 --tolerance 0.05 --report audit.html

exit status:
  0  the audit ran, and any gate that was asked for is passed
  1  a gap exceeds --tolerance, or there is dependence under --fail-on-dependence
  2  bad input, or the audit could not run
  3  the rows cannot tell whether a gate is passed"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(NOT_RUN, f"{self.prog}: {' '.join(message.splitlines())}\n")


def build_parser() -> argparse.ArgumentParser:
    """The command's arguments."""
    parser = _Parser(
        prog="circe-audit",
        usage="%(prog)s FILE --features COL... --nuisance COL... [--given COL...] [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument(
        "file", metavar="FILE", help="a CSV, TSV, Parquet, Excel, .npz or .pt file of up to 2 GiB"
    )
    question = parser.add_argument_group("the question")
    gaps = parser.add_argument_group("the gaps")
    reading = parser.add_argument_group("reading the file")
    output = parser.add_argument_group("output")
    for group, flag, meaning in (
        (question, "--features", "what the model computes: scores, decisions or an embedding"),
        (question, "--nuisance", "what they must not depend on, such as race or a shortcut"),
        (question, "--given", "what is accounted for, usually the true outcome"),
        (gaps, "--compare", "other models' scores, to show beside those of --features"),
        (reading, "--labels", "take these columns as labels, just as they are written"),
        (reading, "--numbers", "take these columns as quantities, however few their values"),
    ):
        required = flag in ("--features", "--nuisance")
        group.add_argument(
            flag,
            nargs="+",
            action="extend",
            default=[],
            required=required,
            metavar="COL",
            help=meaning,
        )

    add = question.add_argument
    add("--groups", metavar="COL", help="the person or place of each row, where these repeat")
    add("--test", choices=METHODS, default="split_kci", metavar="NAME", help=_choices(METHODS))
    add("--alpha", type=float, default=0.05, help="the accepted rate of false alarms (0.05)")
    add("--seed", type=int, default=0, help="of the test's random choices (0)")
    add = gaps.add_argument
    add("--threshold", type=float, metavar="T", help="scores from T up are selected (the worst T)")
    add("--tolerance", type=float, metavar="G", help="gate on the largest gap: 0.05 is 5 points")
    add("--min-rows", type=int, metavar="N", help="the smallest group that counts for the gate")
    add("--weights", metavar="COL", help="each row's sampling weight")
    add(
        "--positive", metavar="LABEL", help="the outcome's positive class (that with higher scores)"
    )
    add = reading.add_argument
    add("--drop-missing", action="store_true", help="leave out rows with a missing value")
    add("--sheet", metavar="NAME", help="of a spreadsheet (the first visible)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', where 1,234 is in doubt")
    add("--encoding", default="utf-8", metavar="NAME", help="of a text file (utf-8)")
    add = output.add_argument
    add("--json", action="store_true", help="print one JSON object instead of the verdict")
    add("--report", type=_page_path, metavar="FILE.html", help="write a self-contained page")
    add("--fail-on-dependence", action="store_true", help="exit with 1 if dependence is found")
    return parser


def _choices(names: Sequence[str]) -> str:
    return f"{names[0]} (the default), {', '.join(names[1:])}"


def _page_path(text: str) -> Path:
    # A slip of the hand must not overwrite the data.
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .html")
    return Path(text)


def _check_report(report: Path, audited: Path) -> None:
    """Refuse a place that cannot take the page, before any time is spent."""
    existed = report.exists()
    if existed and audited.exists() and report.samefile(audited):
        raise ValueError(f"--report {report} is the file to be audited; name another")
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.open("a").close()
    except OSError as error:
        raise ValueError(f"--report {report} cannot be written: {error.strerror}") from error
    if not existed:
        report.unlink()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = build_parser()
    if argv is None:  # the process is the command's own
        argv = sys.argv[1:]
        # Searching the libraries' objects for cycles, as they load and at exit, would take a
        # fifth of a small audit's time.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a name's letters
    try:
        return _run(options, shlex.join([parser.prog, *argv]))
    except (ValueError, OSError) as error:
        parser.error(str(error))
    except MemoryError:
        parser.error("out of memory; audit a random sample of the rows, or fewer columns")
    except Exception as error:  # left alone, Python would exit with the status of a failed gate
        traceback.print_exc()
        parser.error(f"the audit did not finish: {error}")


def _run(options: argparse.Namespace, command: str) -> int:
    if options.report:
        _check_report(options.report, Path(options.file))

    from circe_torch.cli.question import read_question

    question = read_question(options)  # before torch loads, so that a typo is answered at once

    from circe_torch.cli.findings import investigate
    from circe_torch.cli.wording import summary

    findings = investigate(question, options)
    print(json.dumps(findings.to_dict(), allow_nan=False) if options.json else summary(findings))
    if options.report:
        from circe_torch.cli.report import build_report

        build_report(findings, command).write(options.report)
        if not options.json:
            print(f"\nReport written to {options.report}")

    decision = findings.models.gaps and findings.models.gaps.decision
    if decision == "exceeds" or (options.fail_on_dependence and findings.rejected):
        return FAILED
    if decision == "undecided" or (options.fail_on_dependence and findings.inconclusive):
        return UNDECIDED
    return PASSED


if __name__ == "__main__":
    sys.exit(main())
