"""report.pdf, with the charts as vector drawings."""

import io
from collections.abc import Iterator
from html import escape
from typing import Any

from reportlab import platypus
from reportlab.graphics import shapes
from reportlab.lib.colors import HexColor
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont

from e2am_track.reports.advice import Suggestion
from e2am_track.reports.charts import Chart
from e2am_track.reports.content import Code, Part, Report, Table
from e2am_track.reports.drawing import DOT_RADIUS, HEIGHT, WIDTH, Box, Dots, Shape, Stroke, font_file, lay_out
from e2am_track.text import printable

_PLAIN, _BOLD = "e2am-sans", "e2am-sans-bold"
registerFont(TTFont(_PLAIN, font_file()))
registerFont(TTFont(_BOLD, font_file(bold=True)))

_MARGIN = 40
_TEXT_WIDTH = A4[0] - 2 * _MARGIN - 12  # a frame pads each side by 6
_BODY = ParagraphStyle("body", fontName=_PLAIN, fontSize=8.5, leading=12, spaceAfter=4)
_CELL = ParagraphStyle("cell", _BODY, fontSize=7.5, leading=10)
_QUIET = ParagraphStyle("quiet", _CELL, textColor="#59636b")
_STRONG = ParagraphStyle("strong", _BODY, fontName=_BOLD, spaceAfter=1, keepWithNext=True)
_TILE = ParagraphStyle("tile", _STRONG, fontSize=11, leading=15)
_HEADING = ParagraphStyle("heading", _TILE, spaceBefore=12, spaceAfter=4)
_TITLE = ParagraphStyle("title", _STRONG, fontSize=18, leading=23, spaceAfter=3)
_CAUTION = ParagraphStyle("caution", _BODY, backColor="#fdf3dc", borderPadding=4, spaceBefore=10)


def render_pdf(report: Report) -> bytes:
    tiles = [[_text(t.label, _QUIET), _text(t.value, _TILE), _text(t.note, _QUIET)] for t in report.tiles]
    story = [
        _text(report.title, _TITLE),
        _text(report.subtitle, _QUIET),
        platypus.Spacer(0, 6),
        _grid([tiles], [1] * len(tiles), ("BACKGROUND", (0, 0), (-1, -1), "#e8f3f9")),
        *(_text(caution, _CAUTION) for caution in report.cautions),
    ]
    for title, parts in report.sections.items():
        story += [_text(title, _HEADING), *(flowable for part in parts for flowable in _part(part))]
    buffer = io.BytesIO()
    margins = {f"{side}Margin": _MARGIN for side in ("left", "right", "top", "bottom")}
    # `invariant` leaves the date out, so the same run gives the same file.
    platypus.SimpleDocTemplate(buffer, pagesize=A4, title=report.title, author="", invariant=True, **margins).build(
        story
    )
    return buffer.getvalue()


def _text(words: str, style: ParagraphStyle = _BODY) -> platypus.Paragraph:
    return platypus.Paragraph(escape(printable(words)), style)


def _grid(rows: list[list[Any]], weights: list[float], *style: tuple[Any, ...]) -> platypus.Table:
    widths = [_TEXT_WIDTH * weight / sum(weights) for weight in weights]
    return platypus.Table(rows, widths, style=[("VALIGN", (0, 0), (-1, -1), "TOP"), *style], spaceAfter=6)


def _part(part: Part) -> Iterator[platypus.Flowable]:
    if isinstance(part, str):
        yield _text(part)
    elif isinstance(part, Code):
        yield platypus.Preformatted(part.yaml, _CELL, maxLineLength=110, newLineChars="    ")
    elif isinstance(part, Table):
        yield _table(part)
    elif isinstance(part, Suggestion):
        yield _text(part.title, _STRONG)
        yield _text(f"{part.evidence} {part.stake()} {part.change}".replace("`", ""))
    else:
        for start in range(0, len(part), 2):
            yield _grid(
                [[*map(_drawing, part[start : start + 2]), ""][:2]], [1, 1], ("LEFTPADDING", (0, 0), (-1, -1), 0)
            )


def _table(table: Table) -> platypus.Table:
    rule = ("LINEBELOW", (0, 0), (-1, -1), 0.4, "#e0e4e7")
    if not table.header:  # two pairs a row
        cells = [cell for name, value in table.rows for cell in (_text(name, _QUIET), _text(value, _CELL))]
        return _grid([[*cells[at : at + 4], "", ""][:4] for at in range(0, len(cells), 4)], [1] * 4, rule)
    columns = range(len(table.header))
    rows = [
        [_text(row[c], ParagraphStyle("aligned", style, alignment=2 if c in table.figures else 0)) for c in columns]
        for row, style in ((table.header, _QUIET), *((row, _CELL) for row in table.rows))
    ]
    return _grid(rows, [1 if column in table.figures else 2 for column in columns], rule)


def _drawing(chart: Chart) -> shapes.Drawing:
    zoom = _TEXT_WIDTH / 2 / WIDTH
    flipped = shapes.Group(*map(_shape, lay_out(chart)), transform=(zoom, 0, 0, -zoom, 0, HEIGHT * zoom))
    return shapes.Drawing(WIDTH * zoom, HEIGHT * zoom, flipped)


def _shape(shape: Shape) -> shapes.Shape:
    colour = HexColor(shape.colour)
    if isinstance(shape, Box):
        width, height = shape.right - shape.left, shape.bottom - shape.top
        return shapes.Rect(shape.left, shape.top, width, height, fillColor=colour, strokeColor=None)
    if isinstance(shape, Stroke):
        return shapes.PolyLine(shape.points, strokeColor=colour, strokeWidth=shape.width, strokeLineJoin=1)
    if isinstance(shape, Dots):
        return shapes.Group(
            *(shapes.Circle(x, y, DOT_RADIUS, fillColor=colour, strokeColor=None) for x, y in shape.points)
        )
    font = _BOLD if shape.bold else _PLAIN
    words = shapes.String(
        0, 0, shape.text, fontName=font, fontSize=shape.size, fillColor=colour, textAnchor=shape.anchor
    )
    turn = (0, -1, -1, 0) if shape.upright else (1, 0, 0, -1)  # both undo the flip
    return shapes.Group(words, transform=(*turn, shape.x, shape.y))
