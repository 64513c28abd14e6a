"""The pages, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from e2am_track.records.stored import StoredRun
from e2am_track.reports.dashboard import render_dashboard
from e2am_track.reports.page import render_page
from tests.reports.documents import HOSTILE, brief, hostile, store, training


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a file offline. Any request for something else, script error or refusal by the page's policy fails."""
    page, problems = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request))

    def open_file(path):
        page.goto(Path(path).absolute().as_uri())
        return page

    yield open_file
    page.context.close()
    assert not problems


def names(page):
    return page.locator("#runs tbody td:nth-child(2)").all_inner_texts()


def traces(page, plot):
    return page.evaluate("id => document.getElementById(id).data.map(t => [t.name, t.x, t.y])", plot)


def test_exploring_five_hundred_runs(e2am, visit):
    for index in range(497):
        store(brief(f"filler-{index}", 36_000 + index, [0.1, 0.5], params={"lr": "0.125"}))
    store(brief("cheap", 3600, [0.4, 0.6], params={"lr": "0.1"}))
    store(brief("best", 7200, [0.5, 0.9]))
    store(training("other", epochs=2))
    assert e2am("dashboard", "results", "--out", "site").out == "site/dashboard.html\n"
    page = visit("site/dashboard.html")

    assert page.locator(".tile").last.inner_text().split() == ["Runs", "500"]
    assert "499" in page.locator("#projects tr").nth(1).inner_text()
    assert traces(page, "scatter")[1] == ["Pareto front", [1, 2], [60, 90]]
    assert page.locator("#scatter .scatterlayer .point").count() == 499
    assert names(page)[:2] == ["best", "cheap"]
    page.click("#more")
    assert len(names(page)) == 200

    page.click("#runs th >> text=Energy")
    assert names(page)[:2] == ["cheap", "best"]
    page.click("#runs th >> text=Energy")
    assert names(page)[0] == "filler-496"
    page.check("#front")
    assert names(page) == ["best", "cheap"]
    page.uncheck("#front")
    page.fill("#filter", "LR=0.1")
    assert names(page) == ["cheap"]

    assert ["cheap", [0.5, 1], [40, 60]] in traces(page, "curves")
    page.uncheck("#runs tbody input")
    assert "cheap" not in [name for name, *_ in traces(page, "curves")]
    page.locator("#scatter .scatterlayer .point").click(force=True)
    page.wait_for_selector("#runs tbody input:checked")

    page.fill("#filter", "")
    page.select_option("#project", "cifar")
    page.select_option("#curve", "power")
    ((name, _, watts),) = traces(page, "curves")
    assert (name, max(watts)) == ("other", pytest.approx(max(training(epochs=2).series["power_w"]), rel=1e-4))
    with page.expect_download() as download:
        page.locator("#curves .modebar-btn").first.click()
    assert Path(download.value.path()).read_bytes().startswith(b"\x89PNG")


def test_a_strangers_text_and_links_stay_harmless(visit):
    document = hostile()
    linked = [
        StoredRun(document.summary, "x", lambda: document, document.params, "javascript:window.hit=1"),
        *(
            StoredRun(each.summary, "y", lambda each=each: each, url="https://me:secret@tracker.example/run")
            for each in [brief("<a href='//x'>b</a>", 5, [1], document.summary.quality_metric, project=HOSTILE)]
        ),
    ]
    Path("dashboard.html").write_text(render_dashboard(linked, curves=2))
    page = visit("dashboard.html")
    assert "secret@" not in page.content()
    assert [link.get_attribute("href") for link in page.locator("main a[href]").all()] == [
        "https://tracker.example/run"
    ]
    assert names(page)[1].startswith(HOSTILE[:40])
    assert "<a href='//x'>b</a>" in page.locator("#curves .legendtext").all_text_contents()
    assert page.evaluate("[window.hit, document.images.length]") == [None, 0]


def test_the_report_shows_in_a_sandboxed_frame_and_fits_a_phone(visit):
    Path("report.html").write_text(render_page(training(epochs=2)))
    Path("viewer.html").write_text('<iframe sandbox src="report.html" width="375" height="600"></iframe>')
    frame = visit("viewer.html").frame_locator("iframe")
    assert frame.locator("h1").inner_text() == "resnet50"
    assert 200 < frame.locator("svg#power").bounding_box()["width"] < 375
