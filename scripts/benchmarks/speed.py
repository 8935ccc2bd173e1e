"""Run the speed benchmarks, each in a process of its own, and keep their page current.

The page lists them: what `NAME.py` prints stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
PAGE = FOLDER.parents[1] / "docs/speed.md"
SECTION = re.compile(r"^<!-- (?!end )(\w+) -->\n.*?^<!-- end -->", re.MULTILINE | re.DOTALL)


def run(name: str) -> str | None:
    """The tables that a benchmark printed, which are shown as they come; None if it failed."""
    print(f"\n## {name}", flush=True)
    start, lines = time.perf_counter(), []
    command = [sys.executable, str(FOLDER / f"{name}.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if line.startswith(("|", "\n")):  # and not a library's own messages
                lines.append(line)
    print(f"\n({name} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
    return None if process.returncode else "".join(lines).strip()


def save(name: str, tables: str) -> None:
    section = f"<!-- {name} -->\n\n{tables}\n\n<!-- end -->"
    page = SECTION.sub(lambda old: section if old[1] == name else old[0], PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")


def main() -> None:
    listed = SECTION.findall(PAGE.read_text("utf-8"))
    on_cpu = [name for name in listed if name != "gpu"]
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("names", nargs="*", default=on_cpu, help=f"of {', '.join(listed)}")
    parser.add_argument("--save", action="store_true", help="write the tables into docs/speed.md")
    options, failed = parser.parse_args(), []
    if options.save and (unlisted := set(options.names) - set(listed)):
        parser.error(f"docs/speed.md has no place for {', '.join(unlisted)}")
    for name in options.names:
        if (tables := run(name)) is None:
            failed.append(name)
        elif options.save:
            save(name, tables)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
