import json
import random
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import e2am_track as e2am
from e2am_track.backends import registry
from e2am_track.records.ledger import Ledger
from e2am_track.run import courier
from e2am_track.run.delivery import Delivery
from e2am_track.run.sink import Rejected
from tests.backends.driving import command, month_of_records, patient_and_fresh_couriers, settle  # noqa: F401
from tests.servers import wait_until
from tests.workloads import burn

QUIET = {"reports": False, "silent": True}


class Recording(e2am.Sink):
    """A third party's sink. `trouble` is called first in every method, and may raise or block."""

    name = "recording"

    def __init__(self, trouble=lambda *arguments: None):
        self.trouble, self.points, self.documents, self.threads = trouble, [], [], set()

    def address(self):
        return {}

    def open(self, document):
        self.trouble("open", document)

    def write(self, points, summary):
        self.trouble("write", points)
        self.points += points
        self.threads.add(threading.current_thread())

    def finish(self, document):
        self.trouble("finish", document)
        self.documents.append(document)

    def values(self, key):
        return [point.value for point in self.points if point.key == key]


def down(*arguments):
    raise ConnectionError("https://user:hunter2@tracker.test is down")


def deliver(records, sink, advance_after=lambda: True):
    ledger = Ledger(next(records))
    delivery = Delivery(sink, ledger, None)
    for record in records:
        ledger.add(record)
        if advance_after():
            with suppress(ConnectionError):
                delivery.advance()
    delivery.close(ledger.document())
    while not delivery.done:
        with suppress(ConnectionError):
            delivery.advance()
    return sink


@pytest.fixture
def waits(monkeypatch):
    """For each time that the end of a run waited, whether it used up all its time."""
    monkeypatch.setattr(courier, "WAIT_S", 0.3)
    timed_out, wait_for = [], threading.Condition.wait_for

    def counted(condition, predicate, timeout=None):
        result = wait_for(condition, predicate, timeout)
        timed_out.append(not result)
        return result

    monkeypatch.setattr(threading.Condition, "wait_for", counted)
    return timed_out


def test_a_month_is_a_few_thousand_points_a_series_and_ends_on_the_total():
    sink = deliver(month_of_records(), Recording(), lambda: False)
    counts = Counter(point.key for point in sink.points)
    assert 1000 < counts["e2am/energy_wh"] < 3000 and max(counts.values()) < 3000
    assert sink.values("e2am/energy_wh")[-1] == 300 * 24 * 30
    assert sink.values("e2am/loss")[-1] == 1 / (30 * 86400)


@given(st.integers(0, 2**32), st.floats(0, 0.8))
def test_whatever_fails_and_whenever_each_point_arrives_once(seed, failure_rate):
    chance = random.Random(seed).random
    flaky = Recording(lambda *_: chance() < failure_rate and down())
    deliver(month_of_records(400), flaky, lambda: chance() < 0.01)
    assert sorted(flaky.points) == sorted(deliver(month_of_records(400), Recording(), lambda: False).points)
    assert len(flaky.documents) == 1


def test_a_hanging_sink_stalls_neither_training_nor_another_sink():
    class Other(Recording):
        pass

    released, other = threading.Event(), Other()
    stuck = Recording(lambda *_: released.wait())
    with e2am.monitor(sinks=[stuck, other], interval_s=0.01, **QUIET) as run:
        for step in range(50):
            run.log({"loss": step}, step)
        wait_until(lambda: run.outbox.hurry() or len(other.values("e2am/loss")) == 50)
        assert not stuck.points
        released.set()
    assert sorted(stuck.points) == sorted(other.points) and threading.current_thread() not in stuck.threads


@pytest.mark.parametrize("outage", ["hangs", "refuses"])
def test_a_sweep_waits_once_and_everything_arrives_when_it_is_back(outage, waits, caplog, monkeypatch):
    back = threading.Event()
    sink, runs = Recording(lambda *_: back.wait() if outage == "hangs" else back.is_set() or down()), []
    for _ in range(8):
        with e2am.monitor(sinks=[sink], **QUIET) as run:
            runs.append(run)
        monkeypatch.setattr(courier, "WAIT_S", 60)
        monkeypatch.setattr(courier, "_QUICK_FAILURE_S", 30)
    assert waits.count(True) == 1 and not sink.documents
    wait_until(lambda: caplog.text.count("cannot deliver") == (outage == "refuses"))
    assert "hunter2" not in caplog.text
    back.set()
    courier._couriers[sink.service].hurry()
    settle()
    assert sorted(each.summary.run_id for each in sink.documents) == sorted(run.run_id for run in runs)


def test_the_exit_does_not_wait_again_and_sync_sends_the_rest(waits, caplog, monkeypatch):
    monkeypatch.setattr(courier, "WAIT_S", 1.0)
    release, is_down = threading.Event(), threading.Event()
    first = Recording(lambda *_: is_down.is_set() and release.wait() and down())
    with e2am.monitor(sinks=[first], interval_s=0.01, **QUIET) as run:
        for step in range(20):
            run.log({"loss": step}, step)
            if step == 9:
                wait_until(lambda: run.outbox.hurry() or len(first.values("e2am/loss")) == 10)
                is_down.set()
    courier.wait_at_exit()
    assert waits == [True] and f"e2am sync {run.run_dir}" in caplog.text

    second = Recording(down)
    monkeypatch.setattr("e2am_track.backends.sync.sink_class", lambda name: lambda: second)
    assert "hunter2" not in command("sync", returncode=1)
    second.trouble = lambda *_: None
    command("sync", str(run.run_dir))
    assert first.values("e2am/loss") + second.values("e2am/loss") == list(range(20))
    assert second.documents == [run.document] and "Nothing is waiting" in command("sync")
    release.set()


def test_a_rejected_key_does_not_take_the_others_with_it(caplog):
    def refuse_bad(call, points):
        if call == "write" and any(point.key == "e2am/bad" for point in points):
            raise Rejected("invalid key")

    sink = Recording(refuse_bad)
    with e2am.monitor(sinks=[sink], **QUIET) as run:
        run.log({"bad": 1, "good": 2})
    assert (sink.values("e2am/bad"), sink.values("e2am/good"), len(sink.documents)) == ([], [2], 1)
    assert sink.values("e2am/energy_wh")[-1] == pytest.approx(run.result.energy_j / 3600)
    assert "refused (invalid key)" in caplog.text


def test_runs_that_a_service_never_takes_do_not_hold_up_the_others(monkeypatch):
    def refuse_deleted(call, document):
        if call == "open" and document.summary.run_name == "deleted":
            raise SystemExit(1)

    monkeypatch.setattr(courier, "WAIT_S", 0.05)
    sink = Recording(refuse_deleted)
    for name in ("deleted", "deleted", "deleted", "fine"):
        with e2am.monitor(run_name=name, sinks=[sink], **QUIET):
            pass
    wait_until(lambda: courier._couriers[sink.service].hurry() or sink.documents)
    assert [document.summary.run_name for document in sink.documents] == ["fine"]


def test_sync_gives_a_tracker_run_that_ended_early_the_total_it_ended_with(monkeypatch):
    monkeypatch.setattr(courier, "WAIT_S", 0.0)
    first, second = Recording(down), Recording()
    first.target = "theirs"
    with e2am.monitor(sinks=[first], **QUIET) as run:
        run.count(samples=1)
        run.release("theirs")
        run.count(samples=2)
    monkeypatch.setattr("e2am_track.backends.sync.sink_class", lambda name: lambda: second)
    command("sync")
    assert (second.documents[0].summary.samples, run.result.samples) == (1, 3)


def test_sync_adds_an_unsent_session_to_one_that_came_after_it(monkeypatch):
    sink = e2am.TensorBoardSink(run_dir="runs/a")
    with monkeypatch.context() as outage:
        outage.setattr(courier, "WAIT_S", 0.0)
        outage.setattr(e2am.TensorBoardSink, "write", down)
        with e2am.monitor(sinks=[sink], **QUIET) as first:
            (delivery,) = first.outbox._deliveries
            delivery.tried.wait(60)
        courier.courier_of(delivery).deliveries = []  # as if the process had ended
        wait_until(lambda: courier.courier_of(delivery).hurry() or courier.courier_of(delivery)._thread is None)
    courier._couriers.clear()
    with e2am.monitor(sinks=[sink], **QUIET) as second:
        burn(0.01)
    command("sync")
    assert e2am.load("runs")[0].energy_j == pytest.approx(first.result.energy_j + second.result.energy_j)


def test_sync_leaves_a_live_run_alone_and_names_a_damaged_one():
    with e2am.monitor(run_name="damaged", sinks=["tensorboard"], **QUIET) as damaged:
        pass
    settle()
    next(damaged.run_dir.glob("journal/*.json")).write_text("{")
    with e2am.monitor(run_name="live", sinks=[], **QUIET):
        said = command("sync", "--sink", "tensorboard", returncode=1)
    assert "damaged-" in said and "live" not in said.replace(str(Path.cwd()), "")
    assert "Did you mean 'mlflow'" in command("sync", "--sink", "mlfow", returncode=2)


def test_an_mlflow_outage_loses_and_doubles_nothing(mlflow, mlflow_proxy):
    sink = e2am.MLflowSink(mlflow_proxy.uri, experiment_name="outage")
    with e2am.monitor(sinks=[sink], interval_s=0.02, **QUIET) as run:
        serving = courier._couriers[run.outbox.sinks[0].service]
        for step in range(30):
            run.log({"loss": step}, step)
            if step == 10:
                wait_until(lambda: serving.hurry() or run.outbox._deliveries[0]._cursor)
                mlflow_proxy.mode = "refuse"
            elif step == 20:
                wait_until(lambda: serving.hurry() or serving._failures >= 2)
                mlflow_proxy.mode = "pass"
    client, run_id = mlflow.MlflowClient(mlflow_proxy.uri), run.outbox.sinks[0].address()["run_id"]
    assert sorted(point.value for point in client.get_metric_history(run_id, "e2am/loss")) == list(range(30))
    steps = sorted(point.step for point in client.get_metric_history(run_id, "e2am/energy_wh"))
    assert steps == run.document.series["power_readings"]


def test_a_run_that_is_deleted_in_mlflow_is_given_up_with_a_warning(mlflow, mlflow_server, caplog):
    client = mlflow.MlflowClient(mlflow_server.uri)
    run_id = client.create_run("0").info.run_id
    client.delete_run(run_id)
    with e2am.monitor(sinks=[e2am.MLflowSink(mlflow_server.uri, run_id=run_id)], **QUIET):
        pass
    settle()
    assert caplog.text.count("mlflow refused") == 1 and "Nothing is waiting" in command("sync")


def test_a_process_exits_though_mlflow_never_answers(mlflow, mlflow_proxy, script):
    mlflow_proxy.mode = "hang"
    source = """
        import sys, e2am_track as e2am
        from e2am_track.run import courier
        courier.WAIT_S = 0.5
        with e2am.monitor(sinks=[e2am.MLflowSink(sys.argv[1], experiment_name="hung")], reports=False) as run:
            print(run.run_id)
    """
    done = script(source, mlflow_proxy.uri)
    assert done.stderr.count("e2am sync") == 1
    mlflow_proxy.mode = "pass"
    command("sync")
    (stored,) = e2am.load("mlflow:hung", tracking_uri=mlflow_proxy.uri)
    assert (stored.run_id, stored.status) == (done.stdout.strip(), "completed")


def test_a_third_party_sink_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "csv_sink-1.dist-info").mkdir()
    (tmp_path / "csv_sink-1.dist-info/METADATA").write_text("Name: csv-sink\nVersion: 1\n")
    (tmp_path / "csv_sink-1.dist-info/entry_points.txt").write_text(
        f"[{registry.ENTRY_POINTS}]\njsonl = custom_sink:JsonLinesSink\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    with e2am.monitor(sinks=[], **QUIET) as run:
        pass
    command("sync", "--sink", "jsonl")
    last = json.loads(Path("e2am.jsonl").read_text().splitlines()[-1])
    assert (last["run_id"], last["energy_j"]) == (run.run_id, run.result.energy_j)
