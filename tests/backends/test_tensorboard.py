import json
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import e2am_track as e2am
from e2am_track.backends.tensorboard import events
from tests.backends.driving import command
from tests.backends.stores import tensorboard_events, tensorboard_series
from tests.servers import answers, free_port, wait_until
from tests.workloads import burn, local_runs, train


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def Writer(request):
    """Makes writers, and closes after the test those that it left open."""
    kind, made = pytest.importorskip(request.param).SummaryWriter, []
    yield lambda *arguments: made.append(kind(*arguments)) or made[-1]
    e2am.autolog(disable=True)
    for writer in made:
        writer.close()


def steps_by_folder():
    return {run.source: run.steps for run in e2am.load("runs")}


@given(st.text(min_size=1), st.floats(allow_nan=False, allow_infinity=False), st.integers(-(2**63), 2**63 - 1))
def test_events_are_what_tensorboard_would_have_written(tag, value, step):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    record = events.event(1.5, step, events.scalar(tag, value), events.json_text("doc", tag))
    event = Event.FromString(record[12:-4])
    number, text = event.summary.value
    assert (event.wall_time, event.step, number.tag, text.tensor.string_val[0].decode()) == (1.5, step, tag, tag)
    assert number.simple_value == pytest.approx(max(-3.4e38, min(value, 3.4e38)), rel=1e-6, abs=1e-37)
    assert int.from_bytes(record[-4:], "little") == masked_crc32c(record[12:-4])


def test_it_writes_beside_the_writer_and_sees_its_scalars(Writer):
    e2am.autolog(silent=True)
    with Writer("runs/baseline") as writer:
        train(steps=2)
        writer.add_scalars("accuracy", {"train": 0.99, "val": 0.75}, 2)
        writer.add_scalar(tag="loss", scalar_value=0.5, global_step=2)
        writer.add_hparams({"lr": 0.1, "net": "mlp", "bias": True}, {"hparam/loss": 0.5})

    (local,) = local_runs()
    assert (local["run_name"], local["quality"], local["params"]["lr"]) == ("baseline", 0.75, "0.1")
    assert len(list(Path("runs/baseline").glob("*tfevents*"))) == 1
    assert tensorboard_series("runs/baseline") == {"loss": [(2, 0.5)]}
    assert Path("runs/baseline/e2am/report.html").exists()

    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    (content,) = tensorboard_events("runs/baseline/e2am").PluginTagToContent("hparams").values()
    row = parse_session_start_info_plugin_data(content).hparams
    assert (row["lr"].number_value, row["net"].string_value, row["bias"].bool_value) == (0.1, "mlp", True)


@pytest.mark.parametrize("made", ["before autolog", "together", "the second late"])
def test_train_and_val_writers_are_one_run(Writer, made):
    if made != "before autolog":
        e2am.autolog(silent=True)
    training = Writer("runs/a/train")
    validation = None if made == "the second late" else Writer("runs/a/val")
    e2am.autolog(silent=True)
    train(steps=2)
    training.add_scalar("accuracy", 0.99, 2)
    validation = validation or Writer("runs/a/val")
    validation.add_scalar("accuracy", 0.5, 2)
    training.close()
    train(steps=1)
    validation.close()
    assert steps_by_folder() == {"runs/a/e2am": 3}
    assert [run["quality"] for run in local_runs()] == [0.5]


def test_a_sweep_that_never_closes_its_writers(Writer):
    e2am.autolog(silent=True)
    for steps in (1, 2, 3):
        writer = Writer(f"runs/lr{steps}")
        train(steps=steps)
        writer.add_scalar("loss", 1.0, 0)
    e2am.autolog(disable=True)
    assert steps_by_folder() == {f"runs/lr{steps}/e2am": steps for steps in (1, 2, 3)}
    assert {run["parent_id"] for run in local_runs()} == {None}


def test_a_side_writer_does_not_cut_the_training_short(Writer):
    e2am.autolog(silent=True)
    main = Writer("runs/main")
    main.add_scalar("loss", 1.0, 0)
    side = Writer("runs/pictures")
    for step in range(3):
        side.add_scalar("sharpness", 1.0, step)
        main.add_scalar("loss", 1.0, step)
        train(steps=1)
    main.close()
    side.close()
    assert e2am.active_run() is None and len(local_runs()) == 3
    assert steps_by_folder()["runs/main/e2am"] == 3


def test_writers_inside_mlflow_runs_end_with_them(Writer, mlflow):
    e2am.autolog(silent=True)
    for steps in (2, 3):
        with mlflow.start_run():
            train(steps=1)
            Writer(f"runs/{steps}").add_scalar("loss", 1.0, 0)
            train(steps=steps - 1)
    assert e2am.active_run() is None
    assert steps_by_folder() == {"runs/2/e2am": 2, "runs/3/e2am": 3} and len(local_runs()) == 2


def test_a_block_joins_a_writer_made_inside_it(Writer):
    with e2am.monitor(reports=False, silent=True) as run, Writer("runs/a") as writer:
        writer.add_scalar("val_acc", 0.5)
    assert e2am.load("runs")[0].document == run.document and run.result.quality == 0.5


def test_a_block_prefers_its_own_writer_to_one_left_open(Writer):
    for steps in (1, 2, 3):
        with e2am.monitor(reports=False, silent=True):
            writer = Writer(f"runs/lr{steps}")
            train(steps=steps)
            writer.add_scalar("loss", 1.0, 0)
    assert steps_by_folder() == {f"runs/lr{steps}/e2am": steps for steps in (1, 2, 3)}


def test_nested_blocks_beside_one_writer_count_once(Writer):
    with Writer("runs/a"), e2am.monitor(reports=False, silent=True) as outer:
        train(steps=1)
        with e2am.monitor(reports=False, silent=True):
            train(steps=2)
    assert e2am.load("runs")[0].document == outer.document and outer.result.steps == 3


def test_disable_removes_every_hook(Writer):
    with Writer("runs/a") as writer:
        before = dict(vars(type(writer)))
        e2am.autolog(silent=True)
        e2am.autolog(disable=True)
        assert dict(vars(type(writer))) == before


def test_a_reused_sink_gives_each_run_a_folder_and_leaves_a_deleted_one_deleted():
    sink = e2am.TensorBoardSink(log_dir=Path("runs"))
    for name in ("deleted", "a", "../b"):
        with e2am.monitor(run_name=name, sinks=[sink], interval_s=600, reports=False, silent=True):
            if name == "deleted":
                wait_until(lambda: list(Path().glob("runs/*")))
                shutil.rmtree("runs")
    assert [run.run_name for run in e2am.load("runs")] == ["a", "../b"]
    assert all("e2am/energy_wh" in tensorboard_series(folder) for folder in Path("runs").iterdir())
    with pytest.raises(ValueError, match="local folders"):
        e2am.TensorBoardSink("s3://bucket/logs")


def test_the_sink_loads_no_framework(script):
    script("""
        import sys, e2am_track as e2am
        with e2am.monitor(sinks=["tensorboard"], reports=False):
            pass
        assert not {"torch", "tensorflow", "tensorboard"} & set(sys.modules)
    """)
    assert len(e2am.load("runs")) == 1


def test_a_killed_run_is_read_continued_and_not_overwritten(spawn):
    job = spawn("""
        import e2am_track as e2am
        e2am.autolog(interval_s=0.05)
        from tensorboardX import SummaryWriter
        writer = SummaryWriter("runs/a")
        while True:
            sum(range(10000))
    """)
    wait_until(lambda: Path("runs/a/e2am").exists() and any(run.energy_j for run in e2am.load("runs")))
    job.send_signal(signal.SIGKILL)
    job.wait()
    (path,) = Path("runs/a/e2am").iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    (before,) = e2am.load("runs")
    with e2am.monitor(sinks=[e2am.TensorBoardSink(run_dir="runs/a")], reports=False, silent=True) as run:
        burn(0.02)
    assert "left as it is" in command("sync")
    (whole,) = e2am.load("runs")
    assert (whole.sessions, whole.energy_j) == (2, pytest.approx(before.energy_j + run.result.energy_j))


@pytest.mark.parametrize("load_fast", ["auto", "false"])
def test_a_running_tensorboard_shows_both_curves_growing(load_fast):
    from tensorboardX import SummaryWriter

    def get(path):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/{path}") as response:
            return json.load(response)

    def count(run, tag):
        e2am.active_run().outbox.hurry()
        known = tag in get("scalars/tags").get(run, ())
        return len(get(f"scalars/scalars?run={run}&tag={tag}")) if known else 0

    port = free_port()
    options = f"--logdir runs --host 127.0.0.1 --port {port} --reload_interval 1 --load_fast {load_fast}"
    e2am.autolog(interval_s=0.1, silent=True)
    with SummaryWriter("runs/a", flush_secs=0.1) as writer:
        server = subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", *options.split()], stderr=subprocess.DEVNULL
        )
        try:
            wait_until(lambda: answers(f"http://127.0.0.1:{port}/data/runs"))
            for step in (1, 2):
                ours = count("a/e2am", "e2am/energy_wh")
                writer.add_scalar("loss", 1 / step, step)
                wait_until(lambda: count("a", "loss") == step and count("a/e2am", "e2am/energy_wh") > ours)  # noqa: B023
        finally:
            server.terminate()
            server.wait()
