"""What the benchmarks share."""

import os
import subprocess
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PEERS_PYTHON = str(ROOT / ".venv-peers" / "bin" / "python")


def timed(*commands, repeats=3):
    """The least seconds and megabytes of each command, run in turn."""
    best = [(float("inf"), float("inf"))] * len(commands)
    for _ in range(repeats):
        for index, command in enumerate(commands):
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, command
            best[index] = min(best[index][0], time.perf_counter() - start), min(best[index][1], usage.ru_maxrss / 1000)
    return best


def figure(python, source):
    """The number that a script prints last."""
    done = subprocess.run([python, "-c", textwrap.dedent(source)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))
