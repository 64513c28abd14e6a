import json
import os
import platform
from pathlib import Path

import psutil
import pytest
import yaml

from e2am_track.green.carbon import find_grid
from e2am_track.records.folder import JOURNAL
from e2am_track.records.journal import Journal
from tests.reports.documents import brief, hostile, store, training_records


def unfinished(created_s):
    """The folder of a run whose journal has no end, written by this process if it was created then."""
    start, *records, _end = training_records(epochs=1)
    writer = {"host": platform.node(), "pid": os.getpid(), "created_s": created_s}
    journal = Journal(Path("results/cifar/run", JOURNAL))
    journal.append([start | {"writer": writer}, *records])
    journal.close()
    return Path("results/cifar/run")


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_copy_has_the_same_metrics(e2am):
    folder = store(brief("run", 10, [0.5]))
    assert e2am("report", folder, "--out", "copy", "--pdf").out == "copy/report.html\n"
    assert Path("copy/metrics.json").read_bytes() == (folder / "metrics.json").read_bytes()
    assert Path("copy/report.pdf").read_bytes().startswith(b"%PDF")
    assert not (folder / "report.html").exists()


def test_a_killed_run_is_recovered_in_place(e2am):
    folder = unfinished(created_s=0)
    Path("results/leaderboard.csv").touch()
    e2am("report", folder)
    assert (metrics(folder)["status"], metrics(folder)["duration_s"]) == ("killed", 60)
    assert "was killed" in (folder / "report.html").read_text()
    assert ",killed," in Path("results/leaderboard.csv").read_text()


@pytest.mark.parametrize("options", [(), ("--out", "results/cifar/run"), ("--country", "FR")])
def test_a_running_runs_journal_is_not_masked(e2am, options):
    folder = unfinished(psutil.Process().create_time())
    e2am("report", folder, *options)
    assert "still going" in (folder / "report.html").read_text()
    assert not {"run.json", "metrics.json"} & set(os.listdir(folder))


def test_another_country_recomputes_carbon(e2am):
    folder = store(brief("run", 3.6e6))
    e2am("report", folder, "--country", "france", "--out", "fr")
    assert metrics("fr")["co2_g"] == pytest.approx(find_grid("FR").g_per_kwh)
    assert yaml.safe_load(Path("fr/config.yaml").read_text()) == {"country": "france"}
    assert metrics(folder)["co2_g"] == pytest.approx(458)
    assert "Did you mean 'France'" in e2am("report", folder, "--country", "Frence", returncode=2).err


def test_another_run_is_never_overwritten(e2am):
    first, second = store(brief("first", 1)), store(brief("second", 2))
    assert "holds another run" in e2am("report", first, "--out", second, returncode=2).err
    assert metrics(second)["run_name"] == "second"


def test_a_projects_own_readme_is_never_overwritten(e2am):
    Path("README.md").write_text("mine")
    assert "README.md" in e2am("report", store(brief("run", 1)), "--out", ".", returncode=2).err
    assert Path("README.md").read_text() == "mine"


def test_many_runs_get_folders_that_their_text_cannot_choose(e2am, caplog):
    store(hostile())
    (store(brief("broken", 1)) / "run.json").write_text("{")
    (page,) = e2am("report", "results", "--out", "out/a/b/c").out.splitlines()
    assert Path(page).resolve().parents[2] == Path("out/a/b/c").resolve()
    assert "broken" in caplog.text
