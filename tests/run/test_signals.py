import json
import signal
import time

import pytest

from e2am_track.records.folder import find_run_dirs, read_document
from tests.workloads import local_runs

JOB = """
    import ctypes, os, signal, sys, time, e2am_track as e2am
    def handler(number, frame):
        print("handled", flush=True)
        {handler}
    stop = []
    {before}
    with e2am.monitor(reports=False, interval_s=0.05):
        {inside}
        time.sleep(0.2)
        print("ready", flush=True)
        {work}
    print("after", flush=True)
"""
WAIT = "while not stop: time.sleep(0.01)"
INSTALL = "signal.signal(signal.SIGTERM, handler)"
DEADLOCK = "lock = ctypes.create_string_buffer(64); [ctypes.{}(None).pthread_mutex_lock(lock) for _ in 'ab']"


@pytest.fixture
def terminate(spawn):
    def run(times=1, handler="pass", before="", inside="", work=WAIT):
        job = spawn(JOB.format(handler=handler, before=before, inside=inside, work=work))
        assert job.stdout.readline() == "ready\n"
        time.sleep(0.1)
        for _ in range(times):
            job.terminate()
            time.sleep(0.001)
        stdout, stderr = job.communicate(timeout=60)
        assert "Traceback" not in stderr and "Stack" not in stderr
        return job.returncode, stdout.split(), [run["status"] for run in local_runs()]

    return run


@pytest.mark.parametrize("times", [1, 2])
def test_sigterm_still_kills(terminate, times):
    assert terminate(times) == (-signal.SIGTERM, [], ["interrupted"])


def test_sigterm_ends_a_process_stuck_in_a_native_call(terminate):
    assert terminate(work=DEADLOCK.format("CDLL")) == (-signal.SIGTERM, [], ["interrupted"])


def test_even_one_that_holds_the_gil(terminate, tmp_path):
    assert terminate(work=DEADLOCK.format("PyDLL"))[0] == -signal.SIGKILL
    assert read_document(next(find_run_dirs(tmp_path))).summary.energy_j > 0


@pytest.mark.parametrize("when", ["before", "inside"])
def test_the_users_handler_decides(terminate, when):
    assert terminate(handler="sys.exit(3)", **{when: INSTALL}) == (3, ["handled"], ["interrupted"])


@pytest.mark.parametrize("when", ["before", "inside"])
def test_a_handler_that_ends_the_loop_gracefully(terminate, when):
    assert terminate(handler="stop.append(1)", **{when: INSTALL}) == (0, ["handled", "after"], ["interrupted"])


def test_an_ignored_sigterm_stays_ignored(terminate):
    ignore = "signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    assert terminate(before=ignore, work="time.sleep(1)") == (0, ["after"], ["completed"])


@pytest.mark.parametrize(("inside", "returncode"), [("pass", -signal.SIGTERM), (INSTALL, 7)])
def test_after_the_run_sigterm_is_as_the_user_left_it(script, inside, returncode):
    script(
        f"""
        import os, signal, sys, time, e2am_track as e2am
        handler = lambda *_: sys.exit(7)
        with e2am.monitor(reports=False):
            {inside}
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
    """,
        returncode=returncode,
    )
    assert [run["status"] for run in local_runs()] == ["completed"]


def test_forked_children_inherit_no_run_and_their_signals_stay_theirs(script):
    script("""
        import multiprocessing, os, sys, time, e2am_track as e2am
        with e2am.monitor(reports=False) as run:
            for _ in range(20):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -15
            if os.fork() == 0:
                run.log({"accuracy": 1.0})
                sys.exit(e2am.active_run() is not None)
            assert os.wait()[1] == 0
            assert not (run.run_dir / "metrics.json").exists()
    """)
    assert [(run["status"], run["quality"]) for run in local_runs()] == [("completed", None)]


def test_after_kill_9_the_report_command_recovers_the_run(spawn, e2am_command, tmp_path):
    work = "e2am.active_run().log({'val_acc': 0.7}); [print(time.sleep(0.1), flush=True) for _ in range(999)]"
    job = spawn(JOB.format(handler="pass", before="", inside="", work=work))
    for _ in range(10):
        job.stdout.readline()
    (run_dir,) = find_run_dirs(tmp_path)
    assert read_document(run_dir).summary.status == "running"
    job.kill()
    job.wait()
    e2am_command("report", run_dir)
    recovered = json.loads((run_dir / "metrics.json").read_text())
    assert (recovered["status"], recovered["quality"]) == ("killed", 0.7) and recovered["duration_s"] > 0.8


def test_a_section_that_blocks_sigterm_is_finished_first(terminate):
    mask = "signal.pthread_sigmask(signal.SIG_{}, [signal.SIGTERM])"
    work = f"time.sleep(1.5); print('saved', flush=True); {mask.format('UNBLOCK')}; time.sleep(30)"
    assert terminate(inside=mask.format("BLOCK"), work=work) == (-signal.SIGTERM, ["saved"], ["interrupted"])


def test_the_run_can_be_read_in_forked_children_and_signal_handlers(script):
    source = """
        import os, signal, time, e2am_track as e2am
        with e2am.monitor(reports=False, interval_s=0.001) as run:
            for _ in range(100):
                if os.fork() == 0:
                    os._exit(run.snapshot().status != "running")
                assert os.wait()[1] == 0
            signal.signal(signal.SIGALRM, lambda *_: (run.snapshot(), signal.setitimer(signal.ITIMER_REAL, 0.002)))
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            until = time.monotonic() + 1
            while time.monotonic() < until:
                run.snapshot()
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
    """
    script(source, timeout_s=60)
    assert local_runs()[0]["status"] == "completed"


def test_a_program_that_closes_every_descriptor_keeps_its_own_files_clean(script, tmp_path):
    script("""
        import os, time, e2am_track as e2am
        with e2am.monitor(reports=False, interval_s=0.02):
            os.closerange(3, 100)
            files = [open(f"mine-{number}", "w") for number in range(10)]
            time.sleep(0.3)
    """)
    assert not any(path.read_text() for path in tmp_path.glob("mine-*")) and local_runs()[0]["status"] == "completed"
