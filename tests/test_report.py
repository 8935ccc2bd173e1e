import base64
import re
from xml.etree import ElementTree

from matplotlib.figure import Figure

from circe_torch.report import Page, Ranged, plain_text

MARKUP = '<b title="x">{{ 1 + 1 }} & co</b>'


def test_markup_in_any_place_stays_text():
    page = Page(MARKUP, MARKUP)
    page.verdict(MARKUP, [MARKUP], tone="bad")
    page.heading(MARKUP)
    page.text(MARKUP)
    page.note(MARKUP)
    page.table([{"a": Ranged(MARKUP, MARKUP)}])
    page.table([{MARKUP: MARKUP}])
    page.figure(Figure(), MARKUP)
    html = page.render()
    assert "<b " not in html
    assert html.count("&lt;b title=&#34;x&#34;&gt;{{ 1 + 1 }} &amp; co&lt;/b&gt;") == 14


def test_a_figure_draws_names_as_written_and_needs_no_other_file():
    names = ["$10-$20", r"$\oops$", "_other", "赌凹", MARKUP]
    figure = Figure()
    axes = figure.subplots()
    for name in names:
        axes.plot([0, 1], label=plain_text(name))
    axes.legend()
    page = Page("title")
    page.figure(figure, "caption")
    [source] = re.findall(r'(?:src|href)="([^"]*)"', page.render())
    svg = ElementTree.fromstring(
        base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
    )
    assert set(names) <= {text.lstrip("\u200b") for text in svg.itertext()}


def test_a_table_rounds_numbers_and_leaves_gaps_blank():
    page = Page("title")
    page.table([{"a": 0.123456, "b": 12345, "c": True}, {"a": float("nan"), "d": "x"}])
    cells = re.findall(r"<td[^>]*>(.*?)</td>", page.render())
    assert cells == ["0.123", "12,345", "yes", "", "", "", "", "x"]


def test_a_columns_decimals_line_up_but_no_small_number_becomes_zero():
    page = Page("title")
    page.table([{"a": value} for value in (6.287, 4.4, -0.672, 3e-5)])
    assert re.findall(r"<td[^>]*>(.*?)</td>", page.render()) == ["6.29", "4.40", "-0.67", "3e-05"]
