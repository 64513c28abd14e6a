"""What delivery costs: per step, at the end of a run, in a sweep, in an outage, and over a month.

Name some of `steps ends sweep outage exit month` to run only those; the outage alone takes over two minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import tests.conftest  # noqa: F401  (keeps every tracker off the network)

# isort: split
import mlflow
import wandb
from tensorboardX import SummaryWriter

import e2am_track as e2am
from e2am_track.records.ledger import Ledger
from e2am_track.run.delivery import Delivery
from e2am_track.run.sink import Rejected
from tests.backends.driving import month_of_records
from tests.backends.services import WandbService, Webhook
from tests.backends.stores import tensorboard_series
from tests.servers import MlflowServer, free_port

QUIET = {"reports": False, "silent": True}
EXIT = """
import sys, time, e2am_track as e2am
url = sys.argv[2]
sinks = {"mlflow": lambda: e2am.MLflowSink(url), "wandb": e2am.WandbSink, "slack": lambda: e2am.SlackSink(url)}
sink = sinks[sys.argv[1]]()
for trial in range(5):
    with e2am.monitor(sinks=[sink], reports=False, silent=True):
        if not trial:
            print(time.time(), flush=True)
"""


class Picky(e2am.Sink):
    def write(self, points, summary):
        if any(point.key == "e2am/power_w" for point in points):
            raise Rejected("invalid key")


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


@contextmanager
def tracker_run(name):
    """Gives the tracker's way to log one number."""
    if name == "MLflow":
        with mlflow.start_run():
            yield lambda step: mlflow.log_metric("loss", 0.5, step)
    elif name == "W&B":
        with wandb.init():
            yield lambda step: wandb.log({"loss": 0.5})
    else:
        with SummaryWriter(f"runs/{os.urandom(4).hex()}") as writer:
            yield lambda step: writer.add_scalar("loss", 0.5, step)


def cpu_us_per_call(call, count):
    """On the calling thread."""
    start = time.thread_time()
    for step in range(count):
        call(step)
    return (time.thread_time() - start) / count * 1e6


def steps():
    for name, count in (("MLflow", 50), ("W&B", 500), ("TensorBoard", 1000)):
        costs = {True: [], False: []}
        for disable in (True, False) * 4:
            e2am.autolog(disable=disable, **QUIET)
            with tracker_run(name) as log:
                costs[disable].append(cpu_us_per_call(log, count))
        e2am.autolog(disable=True)
        row(
            f"{name}'s own log call, without and with autolog", f"{min(costs[True]):.0f} and {min(costs[False]):.0f} µs"
        )
    webhook, costs = Webhook(), []
    for sinks in ([], ["mlflow", "wandb", "tensorboard", e2am.SlackSink(webhook.url), e2am.DiscordSink(webhook.url)]):
        with e2am.monitor(sinks=sinks, **QUIET) as run:
            costs.append(min(cpu_us_per_call(lambda step: run.log({"loss": 0.5}, step), 5000) for _ in range(3)))
    row("`run.log`, with no sink and with all five", "{:.1f} and {:.1f} µs".format(*costs))


def ends():
    def end_ms(sink):
        run = e2am.monitor(sinks=sink, **QUIET).start()
        time.sleep(0.3)
        start = time.perf_counter()
        run.finish()
        return (time.perf_counter() - start) * 1e3

    times = {"no sink": min(end_ms([]) for _ in range(3))}
    for name in ("MLflow", "W&B", "TensorBoard"):
        with tracker_run(name):
            times[name] = min(end_ms(None) for _ in range(3))
    for name, kind in (("Slack", e2am.SlackSink), ("Discord", e2am.DiscordSink)):
        times[name] = min(end_ms([kind(Webhook().url)]) for _ in range(3))
    times["a tracker that rejects one key"] = min(end_ms([Picky()]) for _ in range(3))
    row("End of a run", ", ".join(f"{name} {ms:.0f} ms" for name, ms in times.items()))


def sweep():
    for name in ("MLflow", "TensorBoard"):
        spent_s = Counter()
        for disable in (True, False) * 4:
            e2am.autolog(disable=disable, silent=True)
            start = time.perf_counter()
            for _ in range(50):
                with tracker_run(name) as log:
                    log(0)
            spent_s[disable] += time.perf_counter() - start
        e2am.autolog(disable=True)
        added_ms = (spent_s[False] - spent_s[True]) * 5
        figures = f"{spent_s[True]:.1f} and {spent_s[False]:.1f} s ({added_ms:.0f} ms more a trial)"
        row(f"200 empty trials on {name}, without and with autolog", figures)


def outage():
    server, step, slowest_ms = MlflowServer(Path(tempfile.mkdtemp(dir="."))).start(), 0, {}
    with e2am.monitor(sinks=[e2am.MLflowSink(server.uri, "outage")], **QUIET) as run:
        for phase, seconds in (("up", 60), ("down", 60), ("starting", 0)):
            if phase == "down":
                server.stop()
            starting, until = threading.Thread(target=server.start), time.monotonic() + seconds
            if phase == "starting":
                starting.start()
            while time.monotonic() < until or starting.is_alive():
                start = time.perf_counter()
                time.sleep(0.01)
                if (step := step + 1) % 20 == 0:
                    run.log({"loss": step}, step)
                slowest_ms[phase] = max(slowest_ms.get(phase, 0), (time.perf_counter() - start) * 1e3)
    client, run_id = mlflow.MlflowClient(server.uri), run.outbox.sinks[0].address()["run_id"]
    arrived = [
        sorted(p.step for p in client.get_metric_history(run_id, f"e2am/{key}")) for key in ("loss", "energy_wh")
    ]
    server.stop()
    assert arrived == [list(range(20, step + 1, 20)), run.document.series["power_readings"]]
    row("Slowest 10 ms step, MLflow server up and stopped for 60 s", "{up:.1f} and {down:.1f} ms".format(**slowest_ms))
    row("Points checked after that outage", f"{sum(map(len, arrived))}, none lost or doubled")


def exits():
    hanging, failing, limiting = WandbService(), Webhook(), Webhook()
    hanging.hangs, failing.script, limiting.script = True, [500] * 99, [(429, {"Retry-After": 600})]
    cases = {
        "MLflow never answers": ("mlflow", hanging.uri),
        "MLflow refuses": ("mlflow", f"http://127.0.0.1:{free_port()}"),
        "W&B never answers": ("wandb", ""),
        "a webhook never answers": ("slack", hanging.uri),
        "a webhook answers 500": ("slack", failing.url),
        "a webhook answers 429": ("slack", limiting.url),
    }
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"} | hanging.environment
    for name, arguments in cases.items():
        done = subprocess.run(
            [sys.executable, "-c", EXIT, *arguments], capture_output=True, env=environment, check=True
        )
        row(f"Five trials and the exit when {name}", f"{time.time() - json.loads(done.stdout):.1f} s")


def month():
    records = month_of_records()
    ledger = Ledger(next(records))
    for record in records:
        ledger.add(record)
    delivery, start = Delivery(e2am.TensorBoardSink(run_dir="month").bind(), ledger, None), time.perf_counter()
    delivery.close(ledger.document())
    delivery.advance()
    spent_s, longest = time.perf_counter() - start, max(map(len, tensorboard_series("month/e2am").values()))
    row("A simulated month", f"at most {longest:,} points a series, sent to TensorBoard in {spent_s:.2f} s")


if __name__ == "__main__":
    parts = {"steps": steps, "ends": ends, "sweep": sweep, "outage": outage, "exit": exits, "month": month}
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        row("What", "Measured")
        row("---", "---")
        for name in sys.argv[1:] or parts:
            parts[name]()
        wandb.teardown()
