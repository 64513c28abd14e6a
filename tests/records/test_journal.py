"""The stored form, on a clock of our own."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2am_track.config import Settings
from e2am_track.records.document import RunDocument
from e2am_track.records.folder import JOURNAL, read_document, read_ledger, save_document
from e2am_track.records.journal import MAX_RECORD_BYTES
from e2am_track.records.resume import continued
from e2am_track.records.schema import MAX_DOCUMENT_BYTES, UnreadableRun
from tests.simulation import Simulation

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def small_run(run_dir):
    run = Simulation(run_dir)
    for accuracy in (0.5, 0.9, 0.8):
        with run.stretch("train"), run.stretch(None):
            run.advance(1, 100)
        run.log({"val_acc": accuracy})
    return run.end()


def with_one_value_replaced(data, choices, value):
    if not choices or not isinstance(data, dict | list) or not data:
        return value
    key = list(data)[choices[0] % len(data)] if isinstance(data, dict) else choices[0] % len(data)
    data[key] = with_one_value_replaced(data[key], choices[1:], value)
    return data


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("stored")
    document = small_run(run_dir)
    return run_dir, (run_dir / JOURNAL).read_bytes(), document


def test_a_journal_cut_at_any_byte_gives_all_that_was_whole(stored):
    run_dir, whole, _ = stored
    for size in range(len(whole) + 1):
        (run_dir / JOURNAL).write_bytes(whole[:size])
        records = [json.loads(line) for line in whole[:size].split(b"\n")[:-1]]
        if not records:
            with pytest.raises(UnreadableRun):
                read_ledger(run_dir)
            continue
        summary = read_ledger(run_dir).document("killed").summary
        assert (summary.energy_j or 0) == max(r["energy_j"] if r["type"] == "sample" else 0 for r in records)
        assert summary.status == ("completed" if size == len(whole) else "killed")


@given(st.lists(st.integers(0, 200), min_size=2, max_size=5), JSON)
def test_a_damaged_journal_reads_or_is_refused(stored, choices, value):
    run_dir, whole, _ = stored
    records = with_one_value_replaced([json.loads(line) for line in whole.splitlines()], choices, value)
    (run_dir / JOURNAL).write_text("".join(json.dumps(record) + "\n" for record in records))
    with suppress(UnreadableRun):
        document = read_document(run_dir)
        assert RunDocument.from_json(document.to_json()).summary == document.summary


@given(st.lists(st.integers(0, 200), min_size=1, max_size=4), JSON)
def test_a_damaged_document_reads_or_is_refused(stored, choices, value):
    with suppress(UnreadableRun):
        document = RunDocument.from_json(
            json.dumps(with_one_value_replaced(json.loads(stored[2].to_json()), choices, value))
        )
        assert (
            RunDocument.from_json(continued(document, stored[2]).to_json()).summary.sessions
            == document.summary.sessions + 1
        )


def test_a_newer_format_and_an_oversized_file_are_refused_with_the_reason(stored, tmp_path):
    with pytest.raises(UnreadableRun, match="format 2 is newer"):
        RunDocument.from_json(stored[2].to_json().replace('"format_version":1', '"format_version":2'))
    (tmp_path / "journal").mkdir()
    for name, size in ((JOURNAL, MAX_RECORD_BYTES), ("run.json", MAX_DOCUMENT_BYTES)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size + 1)
        with pytest.raises(UnreadableRun, match="limit"):
            read_document(tmp_path)


@given(st.lists(st.tuples(st.floats(0.001, 5), st.floats(0, 1000)), min_size=1, max_size=30))
def test_energy_is_the_integral_of_power_and_epochs_add_up_to_it(stretches):
    run = Simulation(None)
    for seconds, power_w in stretches:
        with run.stretch(None):
            run.advance(seconds, power_w)
    document = run.end()
    energy_j = sum(seconds * power_w for seconds, power_w in stretches)
    assert document.summary.energy_j == pytest.approx(energy_j, abs=1e-6)
    assert sum(epoch.energy_j for epoch in document.epochs) == pytest.approx(energy_j, abs=1e-6)
    assert document.series["energy_j"] == sorted(document.series["energy_j"])


def test_a_long_run_stays_small_keeps_its_peak_and_loses_little_to_a_kill(tmp_path):
    run, worst_loss = Simulation(tmp_path, Settings(interval_s=1)), 0.0
    for second in range(1, 60_001):
        run.advance(1, 900 if second == 51_234 else 100)
        if second > 1000:
            worst_loss = max(worst_loss, 1 - run.ledger.sample["time_s"] / second)
    document = run.end()
    save_document(document, tmp_path)
    assert worst_loss <= 0.001 and document.summary.peak_power_w == 900
    assert document.summary.energy_j == pytest.approx(60_000 * 100 + 800)
    assert len(run.ledger.columns["time_s"]) < 6000 and Path(tmp_path, "run.json").stat().st_size < 300_000
