"""One HTML file with its styles and figures inside, in which every string stays text."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Ranged(NamedTuple):
    """A table's cell: a figure that is already written out, with its interval under it."""

    text: str
    interval: str = ""


class Page:
    """A page that is built from top to bottom.

    Example:
        >>> page = Page("Sweep of <script>")
        >>> page.heading("Results")
        >>> page.table([{"method": "erm", "error": 0.31234}, {"method": "circe", "error": 0.05}])
        >>> "&lt;script&gt;" in page.render(), "0.312" in page.render()
        (True, True)
    """

    def __init__(self, title: str, subtitle: str = "") -> None:
        self._title = title
        self._subtitle = subtitle
        self._blocks: list[dict[str, Any]] = []

    def verdict(
        self,
        headline: str,
        details: Sequence[str],
        tone: Literal["neutral", "good", "doubtful", "bad"] = "neutral",
    ) -> None:
        """Add a box that stands out, in the colour of its tone."""
        self._add("verdict", headline=headline, details=details, tone=tone)

    def heading(self, text: str) -> None:
        """Start a section."""
        self._add("heading", text=text)

    def text(self, text: str) -> None:
        """Add a paragraph."""
        self._add("text", text=text)

    def note(self, text: str) -> None:
        """Add a paragraph of small print."""
        self._add("note", text=text)

    def table(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add a table with a column for each key. Numbers are rounded and aligned right."""
        names = list(dict.fromkeys(name for row in rows for name in row))
        columns = [[row.get(name) for row in rows] for name in names]
        numeric = [any(_is_number(v) or isinstance(v, Ranged) for v in cells) for cells in columns]
        cells = list(zip(*map(_format_column, columns), strict=True))
        self._add("table", names=names, numeric=numeric, rows=cells)

    def figure(self, figure: "Figure", caption: str) -> None:
        """Add a Matplotlib figure. Pass the user's text in it through `plain_text`."""
        import matplotlib

        svg = io.BytesIO()
        # The browser draws the text, so it need not be in a script that Matplotlib's font covers.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "circe"}
        with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
        self._add("figure", svg=base64.b64encode(svg.getvalue()).decode(), caption=caption)

    def render(self) -> str:
        """The page's HTML."""
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        template = environment.get_template("page.html")
        return template.render(title=self._title, subtitle=self._subtitle, blocks=self._blocks)

    def write(self, path: str | PathLike[str]) -> None:
        """Save the page, making its folder if need be."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.render(), encoding="utf-8", errors="replace")

    def _add(self, kind: str, **content: Any) -> None:
        self._blocks.append({"kind": kind, **content})


def plain_text(text: object, width: int = 40) -> str:
    r"""`text`, cut to `width`, in the form that Matplotlib draws as it is written.

    Matplotlib would take `$10-$20` for a formula, and leave `_other` out of a legend.

    Example:
        >>> print(plain_text("$10-$20"))
        \$10-\$20
    """
    text = "".join(letter if letter.isprintable() else " " for letter in str(text))
    if len(text) > width:
        text = text[: width - 1] + "…"
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _format_column(values: Sequence[Any]) -> list[Ranged]:
    """Every fraction gets the decimals that show three digits of the largest, so they line up."""
    sizes = [abs(value) for value in values if _is_number(value) and 0 < abs(value) < math.inf]
    decimals = min(3, max(0, 2 - math.floor(math.log10(max(sizes, default=1)))))
    return [v if isinstance(v, Ranged) else Ranged(_format(v, decimals)) for v in values]


def _format(value: Any, decimals: int) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not _is_number(value):
        return str(value)
    if isinstance(value, Integral):
        return f"{value:,}"
    return f"{value:.2g}" if 0 < abs(value) < 0.99 * 10**-decimals else f"{value:,.{decimals}f}"
