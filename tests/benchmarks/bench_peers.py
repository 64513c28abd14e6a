"""Us beside CodeCarbon (offline), Zeus, the PyPI e2am and MLflow's system metrics, each with its defaults."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.tools import PEERS_PYTHON, ROOT, figure, print_head, print_row, timed

# Each tool's interpreter, imports, start and stop. `REPORTS` says whether a run writes its reports.
TOOLS = {
    "e2am-track": (
        sys.executable,
        "import e2am_track as e2am",
        "t = e2am.monitor(reports=REPORTS); t.__enter__()",
        "t.__exit__(None, None, None)",
    ),
    "CodeCarbon": (
        PEERS_PYTHON,
        "from codecarbon import OfflineEmissionsTracker",
        "t = OfflineEmissionsTracker(country_iso_code='FRA', measure_power_secs=1, log_level='error'); t.start()",
        "t.stop()",
    ),
    "Zeus": (
        PEERS_PYTHON,
        "from zeus.monitor import ZeusMonitor; t = ZeusMonitor()",
        "t.begin_window('w')",
        "t.end_window('w')",
    ),
    "PyPI e2am": (
        PEERS_PYTHON,
        "import e2am",
        "t = e2am.monitor(save=REPORTS); t.__enter__()",
        "t.__exit__(None, None, None)",
    ),
    "MLflow system metrics": (
        PEERS_PYTHON,
        "import mlflow; mlflow.set_system_metrics_sampling_interval(1); mlflow.set_experiment('bench')",
        "mlflow.start_run(log_system_metrics=True)",
        "mlflow.end_run()",
    ),
}
OURS, E2AM = "e2am-track", "PyPI e2am"
MEASURERS = list(TOOLS)[:4]
TRAINING = """
import torch
def get_model():
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
def get_loaders():
    data = torch.utils.data.TensorDataset(torch.randn(2048, 64), torch.randint(10, (2048,)))
    return torch.utils.data.DataLoader(data, 32), torch.utils.data.DataLoader(data, 256)
"""


def source(tool, body, reports=False):
    _, imports, start, stop = TOOLS[tool]
    return f"import time\nREPORTS = {reports}\n{imports}\n" + body.replace("START", start).replace("STOP", stop)


def report(line, unit, figures):
    best = min((value for tool, value in figures.items() if tool != OURS), default=None)
    cells = (f"{figures[tool]:.3g} {unit}" if tool in figures else "" for tool in TOOLS)
    print_row(line, *cells, f"{best / figures[OURS]:.1f}×" if best else "")


def figures_of(tools, body, reports=False):
    return {tool: figure(TOOLS[tool][0], source(tool, body, reports)) for tool in tools}


def whole_process():
    for tools, reports, line in (
        (MEASURERS, False, "import, start and stop"),
        ((OURS, E2AM), True, "the same with reports"),
    ):
        scripts = [[TOOLS[tool][0], "-c", source(tool, "START\ntime.sleep(0.2)\nSTOP", reports)] for tool in tools]
        (bare_s, bare_mb), *costs = timed([sys.executable, "-c", "import time; time.sleep(0.2)"], *scripts, repeats=5)
        report(f"Time added: {line}", "s", {tool: s - bare_s for tool, (s, _) in zip(tools, costs, strict=True)})
        report(f"Memory added: {line}", "MB", {tool: mb - bare_mb for tool, (_, mb) in zip(tools, costs, strict=True)})


def sampler():
    body = """
START
time.sleep(3)
before_s = time.process_time()
time.sleep(20)
used_s = time.process_time() - before_s
STOP
print(1000 * used_s / 20)
"""
    report("Sampler CPU a second", "ms", figures_of([tool for tool in TOOLS if tool != "Zeus"], body))
    crowd = [subprocess.Popen(["sleep", "200"]) for _ in range(1000)]
    try:
        report("The same among 1,000 other processes", "ms", figures_of((OURS, "CodeCarbon", E2AM), body))
    finally:
        for process in crowd:
            process.kill()
            process.wait()


def step():
    body = """
import torch, timeit
class Idle(torch.optim.Optimizer):
    def step(self): pass
optimizer = Idle([torch.zeros(1, requires_grad=True)], {})
def cost(): return min(timeit.repeat(optimizer.step, number=2000, repeat=25)) / 2000
before = cost()
START
print(1e6 * (cost() - before))
"""
    report("Noting an optimizer step", "µs", figures_of([OURS], body))


def runs():
    end = """
times_s = []
for _ in range(4):
    START
    time.sleep(1.1)
    at = time.perf_counter()
    STOP
    times_s.append(time.perf_counter() - at)
print(1000 * min(times_s))
"""
    report("End of a run, no reports", "ms", figures_of((OURS, "CodeCarbon", E2AM), end))
    report("End of a run, with reports", "ms", figures_of((OURS, E2AM), end, reports=True))
    sweep = "at = time.perf_counter()\nfor _ in range(200):\n    START\n    STOP\nprint(time.perf_counter() - at)"
    report("200 empty trials, no reports", "s", figures_of((OURS, "CodeCarbon", E2AM), sweep))
    report("200 empty trials, with reports", "s", figures_of((OURS, E2AM), sweep, reports=True))


def commands():
    """Each tool reads runs that it made itself. Ten times the size is ten times the epochs, and the runs."""
    Path("model.py").write_text(TRAINING)
    command = {OURS: [sys.executable, "-m", "e2am_track"], E2AM: [str(Path(PEERS_PYTHON).with_name("e2am"))]}

    def compare(line, arguments, repeats=3):
        lines = [["env", "-C", tool, *command[tool], *map(str, arguments(tool))] for tool in command]
        report(line, "s", {tool: s for tool, (s, _) in zip(command, timed(*lines, repeats=repeats), strict=True)})

    def run_dirs(tool):
        return sorted((path.parent.absolute() for path in Path(tool).rglob("metrics.json")), key=os.path.getmtime)

    for tool in command:
        Path(tool).mkdir()
    compare("`e2am hardware`", lambda tool: ["hardware"])
    for epochs in (5, 50):
        compare(f"`e2am train`, {epochs} epochs", lambda tool, n=epochs: ["train", "../model.py", "--epochs", n])
        compare(f"`e2am report`, {epochs} epochs", lambda tool: ["report", run_dirs(tool)[-1]])
        compare(f"`e2am optimize`, {epochs} epochs", lambda tool: ["optimize", run_dirs(tool)[-1]])
        compare(f"`e2am compare`, {epochs} epochs", lambda tool: ["compare", *run_dirs(tool)[-2:]])
    for added, total in ((14, 20), (180, 200)):
        for tool in command:
            script = source(tool, f"for _ in range({added}):\n    START\n    STOP", reports=True)
            subprocess.run([TOOLS[tool][0], "-c", script], cwd=tool, capture_output=True, check=True)
        compare(
            f"`e2am dashboard`, {total} runs", lambda tool: ["dashboard", "results", *["--no-open"] * (tool == E2AM)]
        )


if __name__ == "__main__":
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", PYTHONPATH=str(ROOT))
    print_head("", *TOOLS, "Best peer ÷ ours")
    for part in (whole_process, sampler, step, runs, commands):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                part()
