"""What reports cost: a short run, a million samples, and leaderboards of many runs."""

import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tests.benchmarks import tools
from tests.reports.documents import store, training

E2AM = ("-m", "e2am_track")
SHORT_RUN = """
import time
import e2am_track as e2am
with e2am.monitor(silent=True) as run:
    for step in range(4):
        time.sleep(0.05)
        run.count(samples=32)
        run.log({"loss": 1 / (1 + step), "val_accuracy": step / 5})
"""
MLFLOW_SEARCH = """
import mlflow
client = mlflow.MlflowClient()
ids = [client.get_experiment_by_name("many").experiment_id]
page = client.search_runs(ids)
while page.token:
    page = client.search_runs(ids, page_token=page.token)
"""


def timed(*arguments, repeats=3):
    return tools.timed(*([sys.executable, *each] for each in arguments), repeats=repeats)


def short_run():
    (bare_s, _), (run_s, _) = timed(("-c", "import time; time.sleep(0.2)"), ("-c", SHORT_RUN), repeats=5)
    yield "Short `monitor()` run with all reports, added to a process", f"{run_s - bare_s:.2f} s"


def light_page():
    folder = store(training(epochs=50))
    read = f"from e2am_track.records.folder import *; folder = Path({str(folder)!r}); document = read_document(folder)"
    write = "from e2am_track.reports.files import *; write_reports(document, folder, full=False)"
    (read_s, _), (write_s, _) = timed(("-c", read), ("-c", f"{read}; {write}"), repeats=5)
    yield "`report.html` alone, as under autolog, for 50 epochs", f"{1000 * (write_s - read_s):.0f} ms"


def record_a_million_samples():
    """Eleven days of a sample and a logged loss a second, with one spike, through the real recorder and journal."""
    import psutil

    from e2am_track.config import Settings
    from e2am_track.profiler.tally import Tally
    from e2am_track.records.folder import JOURNAL
    from e2am_track.records.journal import Journal
    from e2am_track.records.ledger import Ledger
    from e2am_track.run.opening import Place, start_record
    from e2am_track.run.recorder import Recorder
    from e2am_track.run.sink import stored_files
    from e2am_track.sampler.reading import Method, Reading, Sample

    def sample(second, counter_j):
        gpu = Reading(
            "0", "gpu", "GPU", "device", counter_j, Method("counter", True), busy_percent=90, memory_bytes=1e9
        )
        return Sample(second, [gpu], second, 10**9, None)

    ledger, tally, counter_j = Ledger(start_record(Settings(), Place("0" * 32, "long", None, Path()), 0)), Tally(), 0
    recorder = Recorder(ledger, sample(0, 0), tally, Settings(), False)
    recorder.write_to(Journal("long" / JOURNAL))
    before = psutil.Process().memory_info().rss
    for second in range(1, 1_000_001):
        counter_j += 700 if second == 765_432 else 250 + second % 50
        tally.steps += 5
        recorder.notes.add("log", ({"loss": 1000 / second + second % 7 / 100}, tally.steps, True), at=second)
        recorder.on_sample(sample(second, counter_j))
    recorder.end("completed", None)
    grown, document = psutil.Process().memory_info().rss - before, ledger.document()
    assert document.summary.peak_power_w == 700
    print(grown / 1e6, sum(len(content.encode()) for content in stored_files(document).values()) / 1e6)


def million_samples():
    program = f"from {__spec__.name} import *; record_a_million_samples()"
    grown_mb, stored_mb = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    ((render_s, render_mb),) = timed((*E2AM, "report", "long", "--out", "rendered"), repeats=1)
    yield "A million samples: growth of the training process", f"{grown_mb:.1f} MB"
    yield "A million samples: files stored in the tracker, peak kept", f"{stored_mb:.2f} MB"
    yield "A million samples: `e2am report`, from the journal", f"{render_s:.2f} s, {render_mb:.0f} MB"


def varied(count):
    chance, template = random.Random(count), replace(training(epochs=1), series={}, metrics={}, spans=[])
    for index in range(count):
        quality = chance.random()
        figures = {"energy_j": chance.uniform(1, 1e6), "quality": quality, "quality_value": quality}
        names = {"run_id": f"{chance.getrandbits(128):032x}", "run_name": f"run-{index}"}
        yield replace(template, summary=replace(template.summary, **figures, **names))


def local_runs():
    from e2am_track.reports.files import refresh_leaderboard

    for count in (10, 10_000):
        folder, times_s = Path(f"runs-{count}").absolute(), []
        for document in varied(count):
            store(document, folder)
        ((board_s, _),) = timed((*E2AM, "leaderboard", folder))
        for document in varied(5):
            run_dir, start = store(document, folder), time.perf_counter()
            refresh_leaderboard(folder, run_dir)
            times_s.append(time.perf_counter() - start)
        yield f"`e2am leaderboard` of {count:,} local runs", f"{board_s:.2f} s"
        yield f"Adding a finished run to the leaderboard of {count:,}", f"{1000 * min(times_s):.1f} ms"


def mlflow_runs():
    os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{Path.cwd()}/mlflow.db", MLFLOW_DISABLE_TELEMETRY="true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    from e2am_track.backends.mlflow.layout import SUMMARY_TAG

    client = MlflowClient()
    experiment_id = client.create_experiment("many")
    for document in varied(2000):
        run = client.create_run(experiment_id, tags={SUMMARY_TAG: document.summary.to_json()})
        client.log_batch(run.info.run_id, [Metric(f"e2am/figure_{index}", 1.0, 0, 0) for index in range(10)])
    (search_s, _), (board_s, _) = timed(("-c", MLFLOW_SEARCH), (*E2AM, "leaderboard", "mlflow:many"))
    yield "`e2am leaderboard` of 2,000 MLflow runs (SQLite)", f"{board_s:.2f} s"
    yield "MLflow's own paged search of them", f"{search_s:.2f} s"


def main():
    os.environ["PYTHONPATH"] = str(tools.ROOT)
    sys.path.insert(0, str(tools.ROOT))
    print("| What | Cost |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in (short_run, light_page, million_samples, local_runs, mlflow_runs):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                for what, cost in part():
                    print(f"| {what} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
