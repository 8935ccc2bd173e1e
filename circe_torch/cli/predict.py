"""The `circe-predict` command. Whatever is slow to import is imported when needed."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from circe_torch import __version__

_DESCRIPTION = """\
Score new rows with the model of a circe-run job on a table. The output has the file's own columns,
then `prediction` in the target's labels or units, and a classifier's scores. Columns go by name;
the target and the nuisance need not be there."""

_EPILOG = """\
example:
  circe-predict outputs/loans applications.csv --output scored.csv

exit status: 0 if every row was scored, 2 for bad input"""


def build_parser() -> argparse.ArgumentParser:
    """The command's arguments."""
    parser = argparse.ArgumentParser(
        prog="circe-predict",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("job", metavar="JOB", help="the folder that circe-run printed")
    add("source", metavar="FILE", help="a CSV, TSV or Parquet file of any size, or a spreadsheet")
    add("-o", "--output", required=True, metavar="FILE", help="a .csv, .tsv or .parquet file")
    add("--embeddings", metavar="FILE.npy", help="row for row, if the job had data.embeddings")
    add("--prefix", default="", metavar="TEXT", help="for the names of the added columns")
    add("--network", metavar="MODULE.NAME", help="the job's model._target_, if it was your own")
    add = parser.add_argument_group("reading the file").add_argument
    add("--sheet", metavar="NAME", help="of a spreadsheet (the first)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', where 1,234 is in doubt")
    add("--encoding", default="utf-8", metavar="NAME", help="of a text file (utf-8)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = build_parser()
    options = vars(parser.parse_args(argv))
    try:
        if name := options["network"]:
            try:
                options["network"] = pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise ValueError(f"--network {name} cannot be imported: {error}") from error
        from circe_torch.experiments.scoring import predict_file

        notes = predict_file(**options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")
    for note in notes:
        print(f"{parser.prog}: {note}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
