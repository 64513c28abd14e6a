"""Runs every benchmark, or those named, each in a process of its own: `make bench ONLY=peers`."""

import os
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.tools import PEERS_PYTHON, ROOT

names = sys.argv[1:] or sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
offline = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
for name in names:
    print(f"\n## {name}\n", flush=True)
    # FLOPpy must share a process with us, and is installed only beside the peers.
    python = PEERS_PYTHON if name == "flops" else sys.executable
    subprocess.run([python, "-m", f"tests.benchmarks.bench_{name}"], check=True, cwd=ROOT, env=os.environ | offline)
