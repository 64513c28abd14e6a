import asyncio
import json
import signal
import threading
import time
from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.records.folder import read_document, read_ledger
from tests.workloads import burn, local_runs, train


def test_a_block_leaves_its_files_and_a_summary(capsys):
    with e2am.monitor("vision", "first", pue=1.5, price_per_kwh=0.2) as run:
        assert e2am.active_run() is run
        burn(0.05)
        so_far = run.snapshot()
        burn(0.05)
        run.count(samples=10, tokens=40)
        run.log({"val_accuracy": 91, "loss": float("nan"), "note": None}, step=3)
    result = run.result
    assert so_far.status == "running" and 0 < so_far.energy_j < result.energy_j
    assert result.energy_j == pytest.approx(result.cpu_energy_j + result.ram_energy_j + (result.gpu_energy_j or 0))
    assert result.co2_g == pytest.approx(result.energy_j / 3.6e6 * 1.5 * 458)
    assert result.cost == pytest.approx(result.energy_j / 3.6e6 * 1.5 * 0.2)
    assert (result.quality, result.energy_per_token_j) == (0.91, pytest.approx(result.energy_j / 40))
    assert (result.steps, result.flops) == (None, None)
    assert run.series("energy_j")[-1] == (result.duration_s, result.energy_j)
    assert {"metrics.json", "config.yaml", "report.html"} <= {path.name for path in run.run_dir.iterdir()}
    assert json.loads((run.run_dir / "metrics.json").read_text(), parse_constant=pytest.fail)["status"] == "completed"
    assert read_document(run.run_dir) == read_ledger(run.run_dir).document() == run.document
    printed = capsys.readouterr()
    assert str(run.run_dir) in printed.err and "world average" in printed.err and not printed.out


def test_the_decorator_measures_each_call_of_any_kind_of_function():
    @e2am.monitor(reports=False)
    def plain(value):
        return value, e2am.active_run().name

    @e2am.monitor(reports=False)
    def generator():
        yield e2am.active_run().name

    @e2am.monitor(reports=False)
    async def coroutine():
        return e2am.active_run().name

    assert [plain(1), plain(2), *generator(), asyncio.run(coroutine())] == [
        (1, "plain"),
        (2, "plain"),
        "generator",
        "coroutine",
    ]
    assert len(local_runs()) == 4


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (SystemExit(0), "completed"),
        (SystemExit(2), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (OSError(), "failed"),
    ],
)
def test_status_follows_the_exception_that_passes_through(error, status):
    with pytest.raises(type(error)) as caught, e2am.monitor(reports=False) as run:
        raise error
    assert caught.value is error and run.result.status == status


def test_secrets_in_errors_and_parameters_reach_no_file():
    with pytest.raises(OSError), e2am.monitor() as run:
        run.log_params({"hub_token": "hunter2", "db": "postgresql://me:hunter2@host/db", "max_tokens": 5})
        run.log_params({"token": "hunter2", "api-key": "hunter2", "nested": {"password": "hunter2"}, "pad_token": 0})
        raise OSError("https://hooks.slack.com/services/T1/B2/hunter2 and https://host/x?token=hunter2")
    assert run.document.params["max_tokens"] == "5" and run.document.params["pad_token"] == "0"
    assert not [path for path in Path("results").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_short_epochs_each_have_energy_and_add_up_with_the_gaps():
    with e2am.monitor(reports=False) as run:
        for _ in range(4):
            with run.epoch():
                with run.phase("train"):
                    burn(0.15)
                with run.phase("wait"):
                    time.sleep(0.15)
    epochs, phases = run.document.epochs, {phase.name: phase for phase in run.document.phases}
    assert [epoch.name for epoch in epochs] == ["1", "2", "3", "4"] and all(epoch.energy_j > 0 for epoch in epochs)
    assert 0.9 * run.result.energy_j < sum(epoch.energy_j for epoch in epochs) <= run.result.energy_j
    assert phases["train"].count == 4 and phases["train"].energy_j > 2 * phases["wait"].energy_j


def test_a_flood_of_metrics_keeps_its_extremes_in_a_small_journal():
    with e2am.monitor(reports=False) as run:
        for step in range(50_000):
            run.log({"val_acc": 0.99 if step == 31_337 else 0.5, "loss": 1 / (1 + step)}, step)
    assert run.result.quality == 0.99 and run.document.metrics["loss"].step[-1] == 49_999
    assert (run.run_dir / "journal" / "main.jsonl").stat().st_size < 300_000


def test_bad_calls_raise_but_a_bad_value_only_warns(caplog):
    with e2am.monitor(reports=False) as run:
        for call in (lambda: run.log(0.9), lambda: run.count(samples=-1), lambda: run.series("powr_w")):
            with pytest.raises((TypeError, ValueError)):
                call()
        run.log({"text": "good", "eval": {"f1": 0.5}})
    assert list(run.document.metrics) == ["eval/f1"] and "'text'" in caplog.text


def test_one_sampler_thread_serves_nested_runs_and_nothing_stays_hooked():
    handler = signal.getsignal(signal.SIGTERM)
    with e2am.monitor(reports=False, country="FR") as outer, e2am.monitor(reports=False) as inner:
        assert [thread.name for thread in threading.enumerate()].count("e2am-sampler") == 1
        assert signal.getsignal(signal.SIGTERM) is handler
        train(steps=2)
    assert (inner.result.parent_id, inner.result.location) == (outer.run_id, "France")
    assert inner.result.steps == outer.result.steps == 2 and inner.result.energy_j < outer.result.energy_j
    train(steps=1)
    assert outer.tally.steps == 2


def test_a_decorated_function_and_a_child_process_fall_back_on_the_run_around_them(script):
    @e2am.monitor(reports=False)
    def trial():
        pass

    with e2am.monitor("sweep", output_dir="out", country="FR", pue=1.5, reports=False) as sweep:
        trial()
        script("import e2am_track as e2am\nwith e2am.monitor(reports=False): pass", cwd="/")
    runs = [(run["project"], run["location"], run["pue"], run["parent_id"]) for run in local_runs("out")]
    assert runs[:2] == [("sweep", "France", 1.5, sweep.run_id)] * 2


def test_coroutines_that_overlap_divide_the_energy():
    async def trial(name, turns):
        with e2am.monitor(run_name=name, reports=False):
            for _ in range(turns):
                burn(0.02)
                await asyncio.sleep(0)
                assert e2am.active_run().name == name

    async def sweep():
        with e2am.monitor(reports=False) as run:
            await asyncio.gather(trial("short", 2), trial("long", 9))
        return run.result

    whole, trials = asyncio.run(sweep()), local_runs()[:2]
    assert [(trial["parent_id"], trial["shared"]) for trial in trials] == [(whole.run_id, True)] * 2
    assert 0.8 * whole.energy_j < sum(trial["energy_j"] for trial in trials) <= whole.energy_j


def test_one_monitor_on_two_threads_ends_each_ones_own_run():
    shared, entered, left = e2am.monitor(reports=False), threading.Event(), threading.Event()

    def other():
        with shared:
            entered.set()
            left.wait(60)

    with shared as first:
        (thread := threading.Thread(target=other)).start()
        entered.wait(60)
    assert first.document is not None
    left.set()
    thread.join()


def test_a_phase_inside_itself_counts_once():
    with e2am.monitor(reports=False) as run, run.phase("work"), run.phase("work"):
        burn(0.05)
    assert 0 < run.document.phases[0].energy_j <= run.result.energy_j


@pytest.mark.parametrize("where", ["active.enter", "ranks.Ranks.wait_for_followers"])
def test_ctrl_c_inside_our_own_start_or_end_still_closes_the_run(monkeypatch, where):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"e2am_track.run.{where}", interrupt)
    with pytest.raises(KeyboardInterrupt), e2am.monitor(reports=False):
        pass
    assert e2am.active_run() is None and local_runs()[0]["energy_j"] > 0


def test_where_no_thread_can_start_a_run_still_gets_its_total(script):
    done = script("""
        import threading, e2am_track as e2am
        from tests.fake_nvml import Card, FakeNvml
        FakeNvml([Card("GPU-a")]).install()
        def refuse(self):
            raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        with e2am.monitor(reports=False, sinks=[e2am.Sink()]):
            sum(range(1_000_000))
    """)
    assert local_runs()[0]["gpu_energy_j"] > 0 and done.stderr.count("cannot start a thread") == 1


def test_importing_starts_no_thread_and_a_run_loads_nothing_heavy(script):
    script("""
        import sys, threading
        import e2am_track as e2am
        assert threading.active_count() == 1 and "psutil" not in sys.modules
        e2am.autolog()
        with e2am.monitor(reports=False):
            pass
        heavy = {"torch", "numpy", "mlflow", "wandb", "matplotlib", "rich", "typer", "jinja2", "importlib.metadata"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """)
