"""Every test runs strict, offline and in a folder of its own."""

import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("E2AM_", "MLFLOW_", "WANDB_", "SLURM_"))]:
    del os.environ[name]
os.environ.update(
    E2AM_STRICT="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_SILENT="true",
    OMP_NUM_THREADS="1",
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    from e2am_track import safety

    monkeypatch.chdir(tmp_path)
    safety._warned.clear()


@pytest.fixture
def spawn(tmp_path):
    """Starts a script in a new interpreter, with pipes. What is still running after the test is killed."""
    started = []

    def start(source, *arguments, env=None, launcher=(sys.executable,), **options):
        script = tmp_path / f"script_{len(started)}.py"
        script.write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [*launcher, str(script), *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            **options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def script(spawn):
    """Runs a script to its end and checks its exit code."""

    def run(source, *arguments, returncode=0, timeout_s=240, **options):
        process = spawn(source, *arguments, **options)
        stdout, stderr = process.communicate(timeout=timeout_s)
        assert process.returncode == returncode, stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def e2am_command():
    """Runs the `e2am` command and checks its exit code."""

    def run(*arguments, returncode=0, env=None):
        command = [sys.executable, "-m", "e2am_track", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=240)
        assert done.returncode == returncode, done.stderr
        return done

    return run
