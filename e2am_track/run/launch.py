"""This process's place in a distributed job, from the variables that its launcher set."""

import os
import zlib
from contextlib import suppress
from typing import NamedTuple

from e2am_track.run.ancestry import ancestors_notes
from e2am_track.sampler.system import node_name

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class Launch(NamedTuple):
    job: str  # the same on every rank
    rank: str
    size: int
    is_certain: bool  # a SLURM batch script has the variables too, though it may start no other task

    @property
    def place(self) -> str:
        return f"{self.job}/{self.rank}"

    @property
    def is_first(self) -> bool:
        return self.rank == "0"


def find_launch() -> Launch | None:
    """None for a job of one process, and for a rank's own subprocess, which only inherited its variables."""
    launch = _from_variables()
    return None if launch and any(note.rank == launch.place for note in ancestors_notes()) else launch


def _from_variables() -> Launch | None:
    variables = os.environ
    with suppress(KeyError, ValueError):
        # Scripts under srun often set torch's variables themselves, but later, and the job must keep its name.
        under_srun = int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "TORCHELASTIC_RUN_ID" not in variables
        if not under_srun and "WORLD_SIZE" in variables and ("RANK" in variables or "LOCAL_RANK" in variables):
            # torchrun and Accelerate number their ranks. Lightning's own launcher numbers nodes, and ranks on each.
            local = f"{int(variables.get('NODE_RANK', 0))}x{int(variables.get('LOCAL_RANK', 0))}".removeprefix("0x")
            rank, size = str(int(variables["RANK"])) if "RANK" in variables else local, int(variables["WORLD_SIZE"])
            parts = [variables.get(name, "") for name in _JOB_VARIABLES]
            if parts[0] in ("", "localhost", "127.0.0.1", "::1"):  # says nothing about which machine
                parts.append(node_name())
            is_certain = True
        else:
            rank = str(int(variables["SLURM_PROCID"]))
            size = int(variables.get("SLURM_STEP_NUM_TASKS") or variables["SLURM_NTASKS"])
            parts = [variables.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
            is_certain = "SLURM_STEP_NUM_TASKS" in variables
        if size > 1:
            return Launch(f"{zlib.crc32(' '.join(parts).encode()):08x}", rank, size, is_certain)
    return None
