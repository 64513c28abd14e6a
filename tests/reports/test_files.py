import csv
import io
import json
import random
import re
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from e2am_track.records.document import Curve, RunDocument, Summary
from e2am_track.reports.charts import Axis, Chart, Line, charts_of
from e2am_track.reports.content import report_of
from e2am_track.reports.drawing import HEIGHT, WIDTH, Label, Stroke, lay_out
from e2am_track.reports.files import write_reports
from e2am_track.reports.page import render_page
from e2am_track.reports.plots import overview_png
from e2am_track.reports.readme import render_readme
from tests.reports.documents import brief, hostile, store, training

PLOTS = (
    "accuracy", "loss", "energy", "power", "gpu_usage", "cpu_usage", "memory", "carbon", "latency", "throughput",
    "quality_vs_energy", "eag",
)  # fmt: skip


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def chart(document, name):
    return next(each for each in charts_of(document) if each.name == name)


def test_full_reports_hold_every_file(tmp_path):
    document = training(price_per_kwh=0.25)
    write_reports(document, tmp_path, full=True)
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "README.md", "compute.csv"} | {
        f"{name}.png" for name in PLOTS
    }
    assert re.findall(r"\]\((\w+)\.png\)", Path("README.md").read_text()) == [each.name for each in charts_of(document)]
    rows = {row["part"]: int(row["flops"]) for row in csv.DictReader(Path("compute.csv").read_text().splitlines())}
    assert rows["forward"] + rows["backward"] == rows["total"] == document.summary.flops
    with Image.open("carbon.png") as picture:
        assert (0x00, 0x72, 0xB2) in {colour for _, colour in picture.getcolors(10_000)}


def test_only_what_has_data_is_drawn(tmp_path):
    write_reports(brief("small", 3600, [2.0, 1.0], metric="loss"), tmp_path, full=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        "report.html",
        "README.md",
        "loss.png",
        "quality_vs_energy.png",
    }


def test_a_run_that_knows_nothing_still_renders(tmp_path):
    empty = RunDocument(Summary("id"))
    write_reports(empty, tmp_path, full=True, pdf=True)
    assert "No energy was recorded" in Path("report.html").read_text()
    assert Image.open(io.BytesIO(overview_png(empty))).format == "PNG"


def test_light_reports_load_no_drawing_library_and_full_ones_no_pyplot(script):
    folder = store(training(epochs=2))
    done = script(
        """
        import atexit, sys
        from pathlib import Path
        from e2am_track.records.folder import read_document
        from e2am_track.reports.files import write_reports

        def write():
            for name in ("light", "full"):
                write_reports(read_document(Path(sys.argv[1])), Path(name), full=name == "full")
                print(sorted({"PIL", "matplotlib", "numpy", "reportlab", "rich"} & set(sys.modules)))

        atexit.register(write)
        """,
        folder,
    )
    assert done.stdout.splitlines() == ["[]", "['PIL']"]
    assert [path.name for path in Path("light").iterdir()] == ["report.html"]


def test_the_page_leads_with_the_answer_and_needs_nothing_else():
    page = Parsed(render_page(brief("demo", 7200, [0.5, 0.9], price_per_kwh=500)))
    lead = page.text[: page.text.index("Where the energy went")]
    assert all(figure in lead for figure in ("Energy2 Wh", "CO₂e916 mg", "Cost1.00", "Quality90.00%", "Measured100%"))
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}


def test_the_model_card_block_is_yaml_in_grams():
    for energy_j in (3.6e6, 0.36):
        block = re.search(r"```yaml\n(.*?)```", render_readme(report_of(brief("demo", energy_j))), re.DOTALL)[1]
        assert yaml.safe_load(block)["co2_eq_emissions"]["emissions"] == pytest.approx(458 * energy_j / 3.6e6)


def test_a_strangers_text_stays_text(tmp_path):
    write_reports(hostile(), tmp_path / "out", full=True, pdf=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    markdown = MarkdownIt("commonmark").enable("table").render(Path("out/README.md").read_text())
    pdf = subprocess.run(["pdftotext", "out/report.pdf", "-"], capture_output=True, text=True, check=True).stdout
    for html in (Path("out/report.html").read_text(), markdown):
        parsed = Parsed(html)
        assert not parsed.tags & {"script", "a"}
        assert "onerror" not in parsed.attributes
        assert "<script>window.hit=1</script>" in parsed.text
        assert "\x1b" not in html
    assert markdown.count("<h1>") == 1
    assert "<script>window.hit=1</script>" in pdf


def test_huge_text_and_tables_are_cut(tmp_path):
    document = replace(brief("n" * 10**6, 10), params={f"p{index}": "v" * 5000 for index in range(3000)})
    write_reports(document, tmp_path, full=True, pdf=True)
    page = Path("report.html").read_text()
    assert "and 2,800 more" in page
    assert len(page) < 200_000


def test_a_long_curve_keeps_its_spike():
    values = [1.0] * 50_000
    values[31_337] = 9.0
    (line,) = chart(brief("spiky", 10, values, metric="loss"), "loss").lines
    assert len(line.points) < 700
    assert max(value for _, value in line.points) == 9.0


def test_step_latency_leaves_validation_out():
    latency = chart(training(epochs=3), "latency")
    assert {round(value, 3) for _, value in latency.lines[0].points} == {round(2 / 15, 3), 2 / 16}
    assert latency.bands == {"validation": [(50, 60), (110, 120), (170, 180)]}


def test_a_step_that_outlasts_the_readings_has_its_true_latency():
    series = {"time_s": list(range(1, 13)), "steps": [time_s // 4 for time_s in range(1, 13)]}
    assert {value for _, value in chart(RunDocument(Summary("id"), series=series), "latency").lines[0].points} == {4}


def test_scores_in_percent_and_in_fractions_share_a_scale():
    document = brief("demo", 10, [0.5, 0.9])
    document.metrics["train_acc"] = Curve([1, 2], [0, 1], [60, 95], [1, 2])
    assert {line.label: line.points[-1][1] for line in chart(document, "accuracy").lines} == {
        "val_accuracy": 90,
        "train_acc": 95,
    }


figures = st.floats(-1e99, 1e99) | st.floats(-2, 2) | st.sampled_from([0, 100, 5e-324])


@given(st.lists(st.tuples(figures, figures), min_size=1, max_size=5), st.booleans())
def test_any_figures_stay_on_the_canvas(points, from_zero):
    axis = Axis("", ((1, "s"), (60, "min")), from_zero)
    shapes = list(lay_out(Chart("", "", axis, axis, [Line("", points)], {"phase": points})))
    assert len([shape for shape in shapes if isinstance(shape, Label)]) < 25
    (stroke,) = (shape for shape in shapes if isinstance(shape, Stroke))
    assert all(0 <= x <= WIDTH and 0 <= y <= HEIGHT for x, y in stroke.points)


def test_a_point_lies_at_its_ticks():
    energy = Axis("Energy", ((3600, "Wh"), (3.6e6, "kWh")))
    shapes = list(
        lay_out(Chart("", "", Axis("Step"), energy, [Line("", [(0, 0), (4, 30 * 3600), (5, 50 * 3600)])], {}))
    )
    labels = {shape.text: shape for shape in shapes if isinstance(shape, Label)}
    assert "Energy (Wh)" in labels
    assert shapes[-1].points[1] == pytest.approx((labels["4"].x, labels["30"].y - 4))


def leaves(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data[:3]):
        yield from leaves(value) if isinstance(value, dict | list) else [(data, key)]


STORED = training(epochs=6, busy=40, price_per_kwh=0.2).to_json()


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_document_with_absurd_figures_still_renders(seed):
    chance, data = random.Random(seed), json.loads(STORED)
    for holder, key in leaves(data):
        if type(holder[key]) in (int, float) and key != "format_version" and chance.random() < 0.3:
            holder[key] = chance.choice((0, -1, 1e99, -1e99, 5e-324, 1e-99))
    document = RunDocument.from_json(json.dumps(data))
    assert not re.search(r"\b(nan|inf)\b", "".join(re.findall("<svg.*?</svg>", render_page(document))))
    assert overview_png(document).startswith(b"\x89PNG")
