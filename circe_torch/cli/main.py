"""The command's arguments and exit codes. Whatever is slow to import is imported when needed."""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from circe_torch import __version__

METHODS = ("split_kci", "kci", "gcm", "weighted_gcm", "hsic", "ccit", "sequential")

_DESCRIPTION = """\
Test whether a model's predictions or features depend on something they should not, once the true
outcome is accounted for. Use rows that the model was not trained on."""

_EPILOG = """\
COL is a column's name, or a pattern such as 'emb_*'. For --features it may also be a .npy, .npz
or .pt file whose rows match the table's, or one array in it, as in 'arrays.npz:embedding'.

example:
  circe-audit scores.csv --features score --nuisance race sex --given outcome --report audit.html

exit status: 0 if the audit ran, 1 for dependence under --fail-on-dependence, 2 for bad input"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.splitlines())}\n")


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
    reading = parser.add_argument_group("reading the file")
    output = parser.add_argument_group("output")
    for group, flag, meaning in (
        (question, "--features", "what the model computes: scores, decisions or an embedding"),
        (question, "--nuisance", "what they must not depend on, such as race or a shortcut"),
        (question, "--given", "what is accounted for, usually the true outcome"),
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
    add = reading.add_argument
    add("--drop-missing", action="store_true", help="leave out rows with a missing value")
    add("--sheet", metavar="NAME", help="of a spreadsheet (the first)")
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


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = build_parser()
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a name's letters
    try:
        rejected = _run(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return int(rejected and options.fail_on_dependence)


def _run(options: argparse.Namespace) -> bool:
    from circe_torch.cli.question import read_question

    question = read_question(options)  # before torch loads, so that a typo is answered at once

    from circe_torch.cli.findings import investigate
    from circe_torch.cli.wording import summary

    findings = investigate(question, options.test, options.alpha, options.seed)
    if options.report:
        from circe_torch.cli.report import build_report

        build_report(findings).write(options.report)
    print(json.dumps(findings.to_dict(), allow_nan=False) if options.json else summary(findings))
    if options.report and not options.json:
        print(f"\nReport written to {options.report}")
    return findings.rejected


if __name__ == "__main__":
    sys.exit(main())
