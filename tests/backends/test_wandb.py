import json
import shutil
import signal
import threading
from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.backends.wandb import places
from e2am_track.backends.wandb.rows import riders
from e2am_track.records.document import Summary
from tests.backends.driving import command, settle
from tests.backends.stores import wandb_folders, wandb_records, wandb_rows, wandb_summary
from tests.servers import wait_until
from tests.workloads import burn, local_runs, train

STYLES = {
    "plain": lambda log, i: log({"loss": i}),
    "step": lambda log, i: log({"loss": i}, step=10 * i),
    "step and commit": lambda log, i: log({"loss": i}, step=2 * i, commit=True),
    "in two parts": lambda log, i: (log({"loss": i}, commit=False), log({"acc": i})),
    "never committed": lambda log, i: log({f"loss{i}": i}, commit=False),
    "backwards": lambda log, i: log({"loss": i}, step=(5, 7, 3, 2)[i], commit=i == 1),
}


def let_values_arrive(run):
    before = dict(getattr(riders.get(run), "_waiting", {}))
    burn(0.002)

    def have_arrived():
        e2am.active_run().outbox.hurry()
        return run in riders and riders[run]._waiting not in ({}, before)

    wait_until(have_arrived)


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_the_users_rows_are_as_without_us_and_the_summary_has_the_total(wandb, style):
    with wandb.init(dir="control"):
        for i in range(4):
            style(wandb.log, i)
    with wandb.init() as run:
        e2am.autolog(interval_s=0.01, silent=True)  # after `wandb.log` has been bound
        for i in range(4):
            let_values_arrive(run)
            style(wandb.log, i)
        burn(0.02)
    wandb.teardown()  # older releases write the log's end only now

    rows = wandb_rows(wandb_folders()[0])
    assert [{k: v for k, v in row.items() if not k.startswith("e2am/")} for row in rows] == wandb_rows(
        next(Path("control/wandb").glob("offline-run-*"))
    )
    energies = [row["e2am/energy_wh"] for row in rows]
    assert energies == sorted(energies)
    final = {item.key: json.loads(item.value_json) for item in run._final_summary.item}
    assert final["e2am/energy_wh"] == pytest.approx(local_runs()[0]["energy_j"] / 3600)


def test_config_quality_and_files(wandb):
    e2am.autolog(silent=True)
    run = wandb.init(name="baseline", config={"optim": {"lr": 0.1}, "api_key": "hush"})
    wandb.config.update({"late": 1})
    run.log({"val": {"acc": 0.9}, "note": "text", "table": wandb.Table(["a"], [[1]]), "train/global_step": 40})
    wandb.finish()

    (stored,) = e2am.load("wandb")
    assert (stored.run_name, stored.quality_metric, stored.quality) == ("baseline", "val/acc", 0.9)
    assert stored.params == {"optim.lr": "0.1", "api_key": "***", "late": "1"}
    assert stored.document.metrics["val/acc"].step == [40]
    saved = {file.path for record in wandb_records(wandb_folders()[0], "files") for file in record.files}
    assert {"e2am/run.json", "e2am/metrics.json", "e2am/report.html"} <= saved


def test_our_keys_do_not_push_the_users_out_of_the_closing_lines(script):
    source = """
        import wandb, e2am_track as e2am
        with wandb.init() as run, e2am.monitor(reports=False):
            run.log({"zebra": 1})
    """
    assert "zebra 1" in script(source, env={"WANDB_SILENT": "false"}).stderr


def test_disable_removes_every_hook(wandb):
    before = dict(vars(wandb.Run)), wandb.teardown
    e2am.autolog()
    e2am.autolog(disable=True)
    assert (dict(vars(wandb.Run)), wandb.teardown) == before


def test_our_own_run_is_never_the_users(wandb):
    e2am.autolog(silent=True)
    sink = e2am.WandbSink(project="ours", run_name="own", tags=["green"])
    with e2am.monitor(sinks=[sink], reports=False, silent=True) as block:
        wait_until(lambda: block.outbox.sinks[0].link)
        assert wandb.run is None
        with wandb.init(project="theirs") as users:
            users.log({"loss": 1.0})
    assert [run["parent_id"] for run in local_runs()] == [block.run_id, None]
    runs = [wandb_records(folder, "run")[0] for folder in wandb_folders()]
    assert {(run.project, run.run_id == users.id, *run.tags) for run in runs} == {
        ("ours", False, "green"),
        ("theirs", True),
    }


def test_disabled_mode_is_left_alone(wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with e2am.monitor(sinks=["wandb"], reports=False, silent=True):
        pass
    assert wandb.run is None and not wandb_folders() and len(local_runs()) == 1


def test_bad_arguments_and_a_missing_package(monkeypatch):
    with pytest.raises(TypeError, match="Did you mean 'tags'"):
        e2am.WandbSink(tag=["a"])
    monkeypatch.setattr("e2am_track.safety.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install 'e2am-track\[wandb\]'"):
        e2am.WandbSink()


def test_with_no_key_it_says_so_at_once(wandb_service, wandb, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    with pytest.raises(ValueError, match="wandb login"), e2am.monitor(sinks=["wandb"]):
        pass


def test_a_key_in_the_settings_is_not_stored(wandb):
    with e2am.monitor(sinks=[e2am.WandbSink(settings=wandb.Settings(api_key="k" * 40))], silent=True):
        pass
    assert not [path for path in Path("results").rglob("*") if path.is_file() and b"k" * 40 in path.read_bytes()]


def test_with_mlflow_it_is_measured_once_and_published_to_both(wandb, mlflow):
    e2am.autolog(silent=True)
    with mlflow.start_run() as mlflow_run, wandb.init():
        train(steps=3)
    (local,), (in_wandb,) = local_runs(), e2am.load("wandb")
    in_mlflow = Summary.from_json(mlflow.get_run(mlflow_run.info.run_id).data.tags["e2am.summary"])
    assert {(each.run_id, each.steps) for each in (in_mlflow, in_wandb)} == {(local["run_id"], 3)}


def test_a_script_that_just_exits_with_sync_tensorboard(script):
    script("""
        import e2am_track as e2am
        e2am.autolog(interval_s=0.02)
        import time, wandb
        from tensorboardX import SummaryWriter
        wandb.init(sync_tensorboard=True)
        writer = SummaryWriter("runs/a")
        for step in range(3):
            writer.add_scalar("val_acc", step / 4, step)
            time.sleep(0.05)
        writer.close()
    """)
    (local,), (folder,) = local_runs(), wandb_folders()
    rows = wandb_rows(folder)
    assert [(row["_step"], row["val_acc"]) for row in rows] == [(0, 0), (1, 0.25), (2, 0.5)]
    assert not [key for row in rows for key in row if "e2am" in key]
    assert wandb_summary(folder)["e2am/quality"] == 0.5
    assert e2am.load("wandb")[0].energy_j == e2am.load("runs")[0].energy_j == local["energy_j"]


PREEMPTED = """
    import e2am_track as e2am, wandb
    e2am.autolog(interval_s=0.05)
    wandb.init(project="p", id="job", resume="allow", settings={"x_file_stream_transmit_interval": 0.1})
    while True:
        sum(range(10000))
"""


@pytest.mark.parametrize("then", ["resume", "sync"])
def test_a_killed_online_run(wandb_service, wandb, spawn, then):
    job = spawn(PREEMPTED)
    wait_until(lambda: wandb_service.runs.get("job", {}).get("summary", {}).get("e2am/energy_wh"))
    job.send_signal(signal.SIGKILL)
    job.communicate(timeout=60)  # W&B's process holds the pipes until it has gone too
    stored = wandb_service.runs["job"]
    stored["state"], stored["summary"]["users"] = "crashed", 7
    (before,) = e2am.load("wandb:team/p/job")
    assert before.status == "killed" and before.document.series["energy_j"][-1] == before.energy_j

    if then == "sync":
        command("sync")
        assert stored["state"] == "crashed" and stored["summary"]["users"] == 7 and not stored["history"]
        assert e2am.load("wandb:team/p")[0].document.series == e2am.load("results")[0].document.series
        return
    e2am.autolog(output_dir="elsewhere", silent=True)
    with wandb.init(project="p", id="job", resume="must", dir="elsewhere"):
        burn(0.02)
    (whole,) = e2am.load("wandb:team/p")
    assert whole.energy_j == pytest.approx(before.energy_j + local_runs("elsewhere")[0]["energy_j"])
    assert "left as it is" in command("sync")
    assert Summary.from_json(stored["summary"]["e2am/summary"]).energy_j == whole.energy_j


def test_sigterm_leaves_everything_for_the_job_to_resume_from(wandb_service, wandb, spawn):
    job = spawn(PREEMPTED.replace("0.1", "600"))
    wait_until(lambda: any(json.loads(path.read_text())["cursor"] for path in Path().glob("results/*/*/*/*.json")))
    job.terminate()
    job.communicate(timeout=60)
    (stored,) = e2am.load("wandb:team/p")
    assert stored.status == "interrupted" and stored.document == e2am.load("results")[0].document


def test_a_killed_offline_run_is_completed_for_wandb_sync(wandb, spawn):
    job = spawn(PREEMPTED)
    wait_until(lambda: any(json.loads(path.read_text())["cursor"] for path in Path().glob("results/*/*/*/*.json")))
    job.send_signal(signal.SIGKILL)
    job.communicate(timeout=60)
    command("sync")
    assert e2am.load("wandb")[0].document == e2am.load("results")[0].document


def test_totals_continue_when_the_earlier_file_cannot_be_had(wandb_service, wandb, monkeypatch):
    monkeypatch.setattr(places, "_DOWNLOAD_WAIT_S", 0.1)
    e2am.autolog(silent=True)
    for session in ("first", "second"):
        with wandb.init(project="p", id="job", resume="allow", dir=session):
            wandb_service.serves_files = False
            burn(0.02)
    whole = Summary.from_json(wandb_service.runs["job"]["summary"]["e2am/summary"])
    assert whole.energy_j == pytest.approx(sum(run["energy_j"] for run in local_runs()))
    wandb_service.close()


def test_each_trial_of_a_sweep_has_its_own_figure(wandb_service, wandb, monkeypatch):
    monkeypatch.setattr("wandb.agents.pyagent.Agent.HEARTBEAT_SLEEP_SECONDS", 0.1)
    wandb_service.sweep_jobs += [{"run_id": f"trial{n}", "args": {"steps": {"value": n}}} for n in (2, 3, 4)]
    threads = set()

    def trial():
        threads.add(threading.current_thread())
        run = wandb.init()
        train(steps=run.config.steps)
        assert run.config.steps != 3, "diverged"

    e2am.autolog(silent=True)
    wandb.agent("team/p/sweep", trial, count=3)
    settle()
    shutil.rmtree("results")
    trials = {run.params["steps"]: run for run in e2am.load("wandb:team/p")}
    assert threading.main_thread() not in threads and wandb_service.downloads == 0
    assert {steps: (run.steps, run.status, run.parent_id) for steps, run in trials.items()} == {
        "2": (2, "completed", None),
        "3": (3, "failed", None),
        "4": (4, "completed", None),
    }
    assert trials["3"].error.startswith("AssertionError: diverged")


def test_reading_skips_foreign_and_damaged_runs_and_names_bad_sources(wandb_service, wandb, caplog):
    for run_id in ("foreign", "damaged", "good"):
        with wandb.init(project="p", id=run_id) as run:
            if run_id == "damaged":
                run.summary["e2am/summary"] = '{"format_version": 99}'
            elif run_id == "good":
                e2am.monitor(reports=False, silent=True).start().finish()
    (stored,) = e2am.load("wandb:team/p")
    assert (stored.source, stored.url) == ("wandb:team/p/good", f"{wandb_service.uri}/team/p/runs/good")
    assert "format 99 is newer" in caplog.text
    for source, reason in (("wandb:p", "<entity>/<project>"), ("wandb:team/q", "find"), ("wandb:team/p/no", "find")):
        with pytest.raises(ValueError, match=reason):
            e2am.load(source)


def test_a_server_that_never_answers_does_not_keep_the_process(wandb_service, script):
    wandb_service.hangs = True
    done = script(
        """
        import e2am_track as e2am
        from e2am_track.run import courier
        courier.WAIT_S = 1.0
        with e2am.monitor(sinks=["wandb"], reports=False):
            pass
    """,
        timeout_s=60,
    )
    assert "e2am sync" in done.stderr and "Traceback" not in done.stderr
