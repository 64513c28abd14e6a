"""Every test runs strict, offline and in a folder of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from tests.backends.services import WandbService, Webhook
from tests.servers import MlflowServer, Proxy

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
    PYTHONPATH=str(Path(__file__).parents[1]),  # so that scripts can import from tests
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    import e2am_track
    from e2am_track import safety

    monkeypatch.chdir(tmp_path)
    safety._warned.clear()
    yield
    e2am_track.autolog(disable=True)
    assert e2am_track.active_run() is None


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


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow_server")).start()
    yield server
    server.stop()


@pytest.fixture
def mlflow_proxy(mlflow_server):
    proxy = Proxy(mlflow_server.port)
    yield proxy
    proxy.close()


@pytest.fixture(scope="session")
def sqlite_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow_store')}/mlflow.db"


@pytest.fixture
def mlflow(sqlite_uri, tmp_path):
    """The mlflow module, set to a fresh experiment in an embedded store. Scripts that the test starts inherit both."""
    import mlflow

    mlflow.set_tracking_uri(sqlite_uri)
    mlflow.set_experiment(
        experiment_id=mlflow.create_experiment(os.urandom(6).hex(), (tmp_path / "artifacts").as_uri())
    )
    experiment_id = mlflow.tracking.fluent._active_experiment_id
    os.environ.update(MLFLOW_TRACKING_URI=sqlite_uri, MLFLOW_EXPERIMENT_ID=experiment_id)  # MLflow 2 sets neither
    yield mlflow
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.set_tracking_uri(None)
    mlflow.tracking.fluent._active_experiment_id = None
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACKING_URI"):
        os.environ.pop(name, None)


@pytest.fixture
def gpus(monkeypatch):
    """Call it with stand-in cards, and this process has those GPUs."""
    import pynvml

    from e2am_track.run import active
    from tests.fake_nvml import FakeNvml

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(active.process, "sampler", None)
    return lambda *cards, **options: FakeNvml(list(cards), **options).install()


@pytest.fixture
def wandb():
    """The wandb module, with no process and no settings left from another test."""
    import wandb

    hooks, environment = (sys.exit, sys.excepthook), set(os.environ)
    wandb.teardown()
    yield wandb
    wandb.finish()
    wandb.teardown()
    sys.exit, sys.excepthook = hooks
    for name in set(os.environ) - environment:
        if name.startswith("WANDB_"):
            del os.environ[name]


@pytest.fixture
def wandb_service(monkeypatch):
    """Name it before `wandb`, so that it outlives the client."""
    service = WandbService()
    for name, value in service.environment.items():
        monkeypatch.setenv(name, value)
    yield service
    service.close()


@pytest.fixture
def webhook():
    service = Webhook()
    yield service
    service.close()
