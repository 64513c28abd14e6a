import json
import signal
import sys

import psutil
import pytest

from e2am_track.sampler.host import W_PER_BUSY_CPU
from tests.workloads import local_runs

E2AM_RUN = (sys.executable, "-m", "e2am_track", "run")


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setenv("E2AM_REPORTS", "false")


def test_measures_a_program_and_returns_its_exit_code(e2am_command):
    program = "import sys; from tests.workloads import burn; burn(0.5); print(sys.argv[1]); sys.exit(3)"
    options = "--tag", "job", "--interval", 0.1, "--out_dir", "out", "--json"
    done = e2am_command("run", *options, "--", sys.executable, "-c", program, "--json", returncode=3)
    own_output, totals = done.stdout.splitlines()[0], json.loads(done.stdout.splitlines()[1])
    assert (own_output, totals["returncode"], totals["status"], totals["run_name"]) == ("--json", 3, "failed", "job")
    assert totals["avg_power_w"] == pytest.approx(totals["energy_j"] / totals["duration_s"])
    assert totals["power_readings"] > 3 and local_runs("out")[0]["energy_j"] == totals["energy_j"]
    if not totals["measured_share"]:
        assert 0.5 < totals["cpu_energy_j"] / W_PER_BUSY_CPU < 0.9


def test_a_command_as_one_string(e2am_command):
    assert e2am_command("run", "--cmd", "TOKEN=hunter2 echo 'a b' | tr a c").stdout == "c b\n"
    assert local_runs()[0]["run_name"] == "echo"


def test_a_missing_program_or_command(e2am_command):
    assert "not found" in e2am_command("run", "--", "no-such-program", returncode=127).stderr
    assert "Give one command" in e2am_command("run", returncode=2).stderr
    assert not local_runs()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGUSR1, "failed")])
def test_signals_are_forwarded(spawn, number, status):
    program = f"""
        import signal, sys, time
        signal.signal({int(number)}, lambda *_: sys.exit(42))
        print(flush=True)
        time.sleep(60)
    """
    job = spawn(program, launcher=(*E2AM_RUN, "--", sys.executable))
    job.stdout.readline()
    job.send_signal(number)
    assert job.wait(60) == 42 and local_runs()[0]["status"] == status


def test_a_budget_sends_sigterm(script):
    script("while True: pass", launcher=(*E2AM_RUN, "--budget-wh", "0.001", "--", sys.executable), returncode=143)
    (run,) = local_runs()
    assert run["status"] == "stopped" and run["energy_j"] == pytest.approx(3.6, rel=0.15)


def test_a_child_that_uses_e2am_joins_the_run(script, tmp_path):
    program = """
        import e2am_track as e2am
        from tests.workloads import burn
        for accuracy in (0.8, 0.6):
            with e2am.monitor(output_dir="elsewhere") as run, run.epoch(), e2am.monitor() as nested:
                burn(0.1)
                nested.count(samples=5)
                nested.log({"val_acc": accuracy})
    """
    script(program, launcher=(*E2AM_RUN, "--", sys.executable))
    (run,) = local_runs()
    assert (run["samples"], run["quality"], len(run["epochs"])) == (10, 0.8, 2)
    assert not (tmp_path / "elsewhere").exists()


def test_a_budget_reaches_a_program_behind_a_shell_script(e2am_command, tmp_path):
    (tmp_path / "job.sh").write_text(
        f"{sys.executable} -c 'import os; print(os.getpid(), flush=True)\nwhile True: pass'; true"
    )
    done = e2am_command("run", "--budget-wh", 0.0005, "--", "sh", "job.sh", returncode=143)
    assert not psutil.pid_exists(int(done.stdout)) or psutil.Process(int(done.stdout)).status() == "zombie"


def test_work_left_in_the_background_is_measured(e2am_command):
    work = f"{sys.executable} -c 'from tests.workloads import burn; burn(0.5)'"
    e2am_command("run", "--cmd", f"KEY=$(echo hunter2); ({work} &) | cat; sleep 0.2")
    (run,) = local_runs()
    assert run["run_name"] == "sh" and (run["measured_share"] or run["cpu_energy_j"] > 0.5 * W_PER_BUSY_CPU)


def test_hardware_says_how_each_figure_is_obtained(e2am_command):
    found, printed = json.loads(e2am_command("hardware", "--json").stdout), e2am_command("hardware").stdout
    assert {"cpu", "ram"} <= {device["kind"] for device in found["devices"]}
    assert all(device["method"] in printed for device in found["devices"])
    assert all(advice in printed for advice in found["advice"])
