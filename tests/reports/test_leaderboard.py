import csv
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2am_track.green.pareto import pareto_front
from e2am_track.reports import sheet
from e2am_track.reports.files import refresh_leaderboard
from tests.reports.documents import HOSTILE, brief, hostile, store

RESULTS = Path("results")
SHEET = RESULTS / "leaderboard.csv"


def finish(document):
    run_dir = store(document)
    refresh_leaderboard(RESULTS, run_dir)
    return run_dir


def rows():
    return list(csv.DictReader(SHEET.read_text().splitlines()))


def front():
    return {row["run_name"] for row in rows() if row["pareto"] == "yes"}


small = st.none() | st.integers(0, 4)


@given(st.lists(st.tuples(st.booleans(), small, small)))
def test_the_front_is_what_nothing_beats(points):
    known = {index: point for index, point in enumerate(points) if None not in point}

    def beaten(p):
        return any(q != p and q[0] == p[0] and q[1] <= p[1] and q[2] >= p[2] for q in known.values())

    assert pareto_front(points) == {index for index, point in known.items() if not beaten(point)}


def test_scores_losses_and_projects_have_their_own_fronts(e2am):
    for document in (
        brief("cheap", 10, [0.7]),
        brief("best", 50, [90.0]),
        brief("beaten", 60, [0.8]),
        brief("too-low", 1, [0.99], partial=True),
        brief("low-loss", 70, [0.1], metric="val_loss"),
        brief("high-loss", 80, [0.5], metric="val_loss"),
        brief("elsewhere", 99, [0.1], project="other"),
        brief("silent", 5),
    ):
        store(document)
    printed = e2am("leaderboard").out
    assert front() == {"cheap", "best", "low-loss", "elsewhere"}
    order = ["too-low", "best", "beaten", "cheap", "low-loss", "high-loss", "silent", "elsewhere"]
    assert [row["run_name"] for row in rows()] == order
    assert "The quality metric differs" in printed
    assert "*  best" in printed


@pytest.mark.parametrize("target", ["0.9", "90"])
def test_a_target_ranks_by_the_energy_to_reach_it(e2am, target):
    store(brief("early", 400, [0.9, 0.91, 0.91, 0.92]))
    store(brief("late", 200, [0.5, 0.6, 0.7, 0.95]))
    (store(brief("never", 1, [0.89])) / "run.json").write_text("not needed")
    listed = json.loads(e2am("leaderboard", "results", "--target", target, "--json").out)
    assert [(row["run_name"], row["energy_to_target_j"]) for row in listed] == [
        ("early", 100),
        ("late", 200),
        ("never", None),
    ]


def test_totals_never_add_a_parent_to_its_children(e2am):
    resumed = replace(brief("sweep", 36_000, sessions=2), system={"session_ids": "id-sweep second"})
    for document in (
        resumed,
        brief("trial", 7200, parent_id="id-sweep"),
        brief("later", 7200, parent_id="second"),
        brief("orphan", 3600, parent_id="gone"),
    ):
        store(document)
    assert "default: 4 runs, 11 Wh" in e2am("leaderboard").out


def test_the_file_kept_current_equals_the_one_derived_afresh(e2am):
    chance, folders = random.Random(0), []
    for index in range(70):
        metric, project = chance.choice(("val_acc", "val_loss")), chance.choice("ab")
        folders.append(finish(brief(f"r{index}", chance.uniform(1, 9), [chance.random()], metric, project=project)))
        if index % 4 == 3:
            shutil.rmtree(folders.pop(chance.randrange(len(folders))))
    kept = SHEET.read_text()
    e2am("leaderboard")
    assert kept == SHEET.read_text()
    assert len(rows()) == len(folders)


def test_a_deleted_leader_gives_its_place_back():
    finish(brief("second", 20, [0.8]))
    shutil.rmtree(finish(brief("leader", 10, [0.9])))
    assert front() == {"leader"}
    finish(brief("third", 30, [0.1]))
    assert front() == {"second"}


def test_finishing_reads_only_the_new_run(monkeypatch):
    for index in range(5):
        finish(brief(f"r{index}", 10, [0.5]))
    read, real = [], sheet.read_summary
    monkeypatch.setattr(sheet, "read_summary", lambda folder: read.append(folder.name) or real(folder))
    assert [finish(brief("new", 10, [0.5])).name] == read


@pytest.mark.parametrize(
    "edit", [lambda data: data[:-9], lambda data: b"\xff\xfe", lambda data: data.replace(b",0.9,", b",x,")]
)
def test_a_damaged_file_is_derived_again(edit):
    finish(brief("old", 10, [0.9]))
    SHEET.write_bytes(edit(SHEET.read_bytes()))
    finish(brief("new", 10, [0.5]))
    assert [(row["run_name"], row["quality"]) for row in rows()] == [("old", "0.9"), ("new", "0.5")]


def test_another_programs_leaderboard_is_kept():
    RESULTS.mkdir()
    SHEET.write_text("model,score\nmine,1\n")
    finish(brief("first", 10))
    finish(brief("second", 10))
    assert (RESULTS / "leaderboard.previous.csv").read_text() == "model,score\nmine,1\n"


def test_a_writer_that_overwrites_another_restores_its_row(monkeypatch):
    real = sheet.write_file

    def let_another_finish_first(path, content):
        monkeypatch.setattr(sheet, "write_file", real)
        finish(brief("other", 10, [0.9]))
        real(path, content)

    monkeypatch.setattr(sheet, "write_file", let_another_finish_first)
    finish(brief("slow", 20, [0.5]))
    assert [(row["run_name"], row["pareto"]) for row in rows()] == [("other", "yes"), ("slow", "no")]


def test_concurrent_processes_lose_nothing(spawn):
    source = """
        import sys
        from pathlib import Path
        from e2am_track.reports.files import refresh_leaderboard
        from tests.reports.documents import brief, store

        print(flush=True), input()
        for index in range(10):
            refresh_leaderboard(Path("results"), store(brief(f"{sys.argv[1]}-{index}", 1 + index, [0.5])))
    """
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    writers = [spawn(source, index, env=env, stdin=-1) for index in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len({row["run_name"] for row in rows()}) == len(rows()) == 40


def test_a_strangers_text_is_no_formula_and_no_escape_sequence(e2am):
    finish(hostile())
    finish(brief("negative", 10, [-0.5], metric="r2"))
    kept = rows()
    assert "\x1b" not in e2am("leaderboard").out
    for listed in (kept, rows()):
        theirs, ours = sorted(listed, key=lambda row: row["run_name"])
        assert theirs["run_name"].startswith(f"'{HOSTILE[:30]}")
        assert not any(cell.startswith("=") for cell in theirs.values())
        assert ours["quality_value"] == "-0.5"
