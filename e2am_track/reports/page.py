"""report.html: one file with no script and no outside resource, so it shows inside a tracker's sandboxed viewer."""

from e2am_track.records.document import RunDocument
from e2am_track.reports.advice import Suggestion
from e2am_track.reports.charts import Chart
from e2am_track.reports.content import Code, Part, Table, report_of
from e2am_track.reports.drawing import DOT_RADIUS, HEIGHT, WIDTH, Box, Dots, Shape, Stroke, lay_out
from e2am_track.reports.markup import Html, tag, whole_page
from e2am_track.reports.terminal import clip
from e2am_track.text import printable


def render_page(document: RunDocument) -> str:
    report = report_of(document)
    tiles = (
        tag("div", tag("small", t.label), tag("b", t.value), tag("small", t.note), class_="tile") for t in report.tiles
    )
    body = tag(
        "main",
        tag("h1", report.title),
        tag("p", report.subtitle, class_="quiet"),
        tag("div", tiles, class_="tiles"),
        (tag("p", caution, class_="caution") for caution in report.cautions),
        (tag("section", tag("h2", title), map(_part, parts)) for title, parts in report.sections.items()),
        tag("footer", f"e2am-track · run {clip(document.summary.run_id, 80)}"),
    )
    return whole_page(f"{report.title} · energy report", body)


def _part(part: Part) -> Html:
    if isinstance(part, str):
        return tag("p", part)
    if isinstance(part, Code):
        return tag("pre", part.yaml)
    if isinstance(part, Table):
        return _table(part)
    if isinstance(part, Suggestion):
        lines = tag("p", printable(part.evidence), " ", _with_code(part.stake())), tag("p", _with_code(part.change))
        return tag("div", tag("h3", part.title), lines, class_="advice")
    return tag("div", map(_svg, part), class_="charts")


def _with_code(words: str) -> list[str]:
    return [tag("code", piece) if index % 2 else piece for index, piece in enumerate(words.split("`"))]


def _table(table: Table) -> Html:
    if not table.header:
        return tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in table.rows))

    def row(cell: str, first: Html, rest: list[str]) -> Html:
        classes = ("figure" if column in table.figures else None for column in range(1, len(table.header)))
        return tag("tr", first, (tag(cell, words, class_=kind) for words, kind in zip(rest, classes, strict=True)))

    rows = [row("th", tag("th", table.header[0], class_="named"), list(table.header[1:]))]
    for index, (name, *rest) in enumerate(table.rows):
        bar = [tag("div", class_="bar", style=f"width:{share:.1%}") for share in table.shares[index : index + 1]]
        rows.append(row("td", tag("td", name, bar), rest))
    return tag("div", tag("table", rows), class_="scroll")


def _svg(chart: Chart) -> Html:
    shapes = map(_shape, lay_out(chart))
    return tag("svg", shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=chart.title, id=chart.name)


def _shape(shape: Shape) -> Html:
    if isinstance(shape, Box):
        left, top, right, bottom, colour = shape
        return Html(f'<path d="M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z" fill="{colour}"/>')
    if isinstance(shape, Stroke):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points)
        return tag(
            "polyline",
            points=points,
            fill="none",
            stroke=shape.colour,
            stroke_width=shape.width,
            stroke_linejoin="round",
        )
    if isinstance(shape, Dots):
        dots = (tag("circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=DOT_RADIUS) for x, y in shape.points)
        return tag("g", dots, fill=shape.colour)
    return tag(
        "text",
        shape.text,
        transform=f"translate({shape.x:.1f} {shape.y:.1f}){' rotate(-90)' if shape.upright else ''}",
        text_anchor=shape.anchor,
        font_size=shape.size,
        font_weight="bold" if shape.bold else None,
        fill=shape.colour,
    )
