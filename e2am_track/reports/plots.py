"""Charts as PNG files: 1440 × 900 pixels, which is 4.8 inches wide at 300 dpi."""

import io
from functools import cache

from PIL import Image, ImageDraw, ImageFont

from e2am_track.records.document import RunDocument
from e2am_track.reports.charts import Chart, charts_of
from e2am_track.reports.content import one_line
from e2am_track.reports.drawing import DOT_RADIUS, HEIGHT, WIDTH, Box, Dots, Label, Stroke, font_file, lay_out
from e2am_track.reports.terminal import clip

_SMOOTHING = 2  # Pillow draws lines with hard edges, so they are drawn this much larger and then reduced


def chart_png(chart: Chart) -> bytes:
    return _encode(_paint(chart, zoom=3))


def overview_png(document: RunDocument) -> bytes:
    """The run's headline figures above its most telling charts, in one picture."""
    charts, zoom, top = charts_of(document), 2, 60
    charts = charts[: 4 if len(charts) >= 4 else 2]
    image = Image.new("RGB", (2 * WIDTH * zoom, (top + -(-len(charts) // 2) * HEIGHT) * zoom), "white")
    _write(image, Label(16, 26, clip(document.summary.run_name, 70), size=17, bold=True), zoom)
    _write(image, Label(16, 48, clip(one_line(document.summary), 125), size=13), zoom)
    for index, chart in enumerate(charts):
        image.paste(_paint(chart, zoom), (index % 2 * WIDTH * zoom, (top + index // 2 * HEIGHT) * zoom))
    return _encode(image)


def _encode(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, dpi=(300, 300))
    return buffer.getvalue()


def _paint(chart: Chart, zoom: int) -> Image.Image:
    image = Image.new("RGB", (WIDTH * zoom, HEIGHT * zoom), "white")
    for shape in lay_out(chart):
        if isinstance(shape, Box):
            left, top = round(shape.left * zoom), round(shape.top * zoom)
            width, height = round((shape.right - shape.left) * zoom), round((shape.bottom - shape.top) * zoom)
            image.paste(shape.colour, (left, top, left + max(width, 1), top + max(height, 1)))
        elif isinstance(shape, Label):
            _write(image, shape, zoom)
        else:
            _trace(image, shape, zoom)
    return image


def _trace(image: Image.Image, shape: Stroke | Dots, zoom: int) -> None:
    xs, ys = zip(*shape.points, strict=True)
    left, top, fine = int(min(xs)) - 4, int(min(ys)) - 4, zoom * _SMOOTHING
    mask = Image.new("L", ((int(max(xs)) + 5 - left) * fine, (int(max(ys)) + 5 - top) * fine))
    pen, points = ImageDraw.Draw(mask), [((x - left) * fine, (y - top) * fine) for x, y in shape.points]
    radius = fine * (shape.width / 2 if isinstance(shape, Stroke) else DOT_RADIUS)
    if isinstance(shape, Stroke):
        pen.line(points, 255, round(2 * radius))
    for x, y in points:  # on a stroke these round the joints
        pen.ellipse((x - radius + 0.5, y - radius + 0.5, x + radius - 0.5, y + radius - 0.5), 255)
    image.paste(shape.colour, (left * zoom, top * zoom), mask.reduce(_SMOOTHING))


def _write(image: Image.Image, label: Label, zoom: int) -> None:
    font, x, y = _font(label.size * zoom, label.bold), round(label.x * zoom), round(label.y * zoom)
    if not label.upright:
        anchor = {"start": "ls", "middle": "ms", "end": "rs"}[label.anchor]
        ImageDraw.Draw(image).text((x, y), label.text, label.colour, font, anchor)
        return
    length, baseline = HEIGHT * zoom, round(label.size * zoom)
    mask = Image.new("L", (length, 2 * baseline))
    ImageDraw.Draw(mask).text((length // 2, baseline), label.text, 255, font, "ms")
    image.paste(label.colour, (x - baseline, y - length // 2), mask.rotate(90, expand=True))


@cache
def _font(size: float, bold: bool) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(font_file(bold)), size, layout_engine=ImageFont.Layout.BASIC)
