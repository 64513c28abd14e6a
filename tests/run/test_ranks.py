"""Real launchers, with stand-in cards whose power is known."""

import json
import os
import sys
from pathlib import Path

import pytest

from e2am_track.records.document import Summary
from e2am_track.run.launch import find_launch
from tests.servers import free_port
from tests.workloads import local_runs

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
CARDS = """
    import os, sys, time
    from tests.fake_nvml import Card, FakeNvml
    node = os.environ.get("GROUP_RANK", "0")
    FakeNvml([Card(f"GPU-{node}a", 100, pids=None), Card(f"GPU-{node}b", 200, pids=None)]).install()
    import e2am_track as e2am
"""
DDP = (
    CARDS
    + """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def train(steps):
        for _ in range(steps):
            model(torch.randn(16, 8)).sum().backward()
            time.sleep(0.05)
            optimizer.step()
"""
)
FORWARD_FLOPS = 2 * 16 * 8 * 4


@pytest.fixture(autouse=True)
def plain_launch(monkeypatch):
    monkeypatch.setenv("E2AM_REPORTS", "false")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_two_torchrun_ranks_give_one_run_for_each_block_and_stop_together(script):
    blocks = """
    with e2am.monitor(output_dir="warm-up"):  # so that imports do not set the ranks' starts apart
        train(2)
    dist.barrier()
    with e2am.monitor(run_name="whole"):
        train(80)
    try:
        with e2am.monitor(run_name="budget", budget_wh=900 / 3600) as run:
            train(1000)
    except e2am.BudgetExceeded:
        open(f"stopped-{rank}", "w").write(str(run.tally.steps))
    dist.barrier()
    dist.destroy_process_group()
    """
    script(
        DDP + blocks,
        launcher=(*TORCHRUN, "--master-addr", "127.0.0.1", "--master-port", str(free_port()), "--nproc-per-node", "2"),
    )

    whole, budget = local_runs()
    assert whole["gpu_energy_j"] == pytest.approx(300 * whole["duration_s"], rel=0.02)
    assert (whole["ranks"], whole["partial"], whole["steps"], whole["samples"]) == (2, False, 80, 2 * 80 * 16)
    assert whole["forward_flops"] == 2 * 80 * FORWARD_FLOPS
    assert budget["status"] == "stopped" and budget["energy_j"] == pytest.approx(900, rel=0.25)
    assert Path("stopped-0").read_text() == Path("stopped-1").read_text() == str(budget["steps"])
    assert sorted(os.listdir("results")) == ["default"] and len(os.listdir("results/default")) == 2


def test_two_nodes_without_shared_storage_give_one_tracker_run(spawn, mlflow_server, tmp_path):
    import mlflow

    job = f"""
    import mlflow
    e2am.autolog()
    if rank == 0:
        mlflow.set_experiment("{tmp_path.name}")
    for steps in (100, 20):
        time.sleep(0.5)
        dist.barrier()
        if rank == 0:
            mlflow.start_run()
        train(steps)
        if rank == 0:
            mlflow.end_run()
    dist.barrier()
    dist.destroy_process_group()
    """
    agents, port = [], str(free_port())
    for node in "01":
        (tmp_path / node).mkdir()
        launcher = (
            *TORCHRUN,
            "--nnodes",
            "2",
            "--node-rank",
            node,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        )
        env = {"MLFLOW_TRACKING_URI": mlflow_server.uri}
        agents.append(spawn(DDP + job, launcher=launcher, cwd=tmp_path / node, env=env))
    for agent in agents:
        assert (agent.communicate(timeout=240)[1], agent.returncode)[1] == 0

    client = mlflow.MlflowClient(mlflow_server.uri)
    runs = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
    second, first = (Summary.from_json(run.data.tags["e2am.summary"]) for run in runs)
    assert first.gpu_energy_j == pytest.approx(600 * first.duration_s, rel=0.02)
    assert second.gpu_energy_j == pytest.approx(600 * second.duration_s, rel=0.05)
    assert [(run.ranks, run.partial, run.samples) for run in (first, second)] == [(2, False, 3200), (2, False, 640)]
    assert {"GPU-0a", "GPU-0b", "GPU-1a", "GPU-1b"} < {device["id"] for device in local_runs("0/results")[0]["devices"]}
    assert not local_runs("1/results")


SRUN_TASK = (
    CARDS
    + """
    rank = int(os.environ["SLURM_PROCID"])
    open(f"ready-{rank}", "w")
    while not all(os.path.exists(f"ready-{other}") for other in range(3)):
        time.sleep(0.01)
    with e2am.monitor(interval_s=0.1) as run:
        run.count(samples=10)
        time.sleep(1.5)
        if rank == 2 and sys.argv[1] == "dies":
            os.kill(os.getpid(), 9)
"""
)


@pytest.mark.parametrize("fate", ["lives", "dies"])
def test_srun_tasks_give_one_run_which_a_dead_rank_leaves_partial(spawn, fate):
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "3", "SLURM_STEP_NUM_TASKS": "3"}
    tasks = [spawn(SRUN_TASK, fate, env=slurm | {"SLURM_PROCID": str(rank)}) for rank in range(3)]
    printed = [task.communicate(timeout=120)[1] for task in tasks]
    (run,) = local_runs()
    assert (run["ranks"], run["samples"], run["partial"]) == (3, 30, fate == "dies")
    assert run["duration_s"] < 3.5 and run["gpu_energy_j"] == pytest.approx(300 * run["duration_s"], rel=0.1)
    assert [bool(text) for text in printed] == [True, False, False]


def test_ranks_that_the_first_one_starts_are_not_charged_twice(script):
    done = script("""
        import os, subprocess, sys, e2am_track as e2am
        from tests.workloads import burn
        with e2am.monitor() as run:
            before_s = sum(os.times()[:4])
            run.count(samples=1)
            if "LOCAL_RANK" in os.environ:
                burn(1)
            else:
                os.environ.update(WORLD_SIZE="2", NODE_RANK="0", LOCAL_RANK="0", MASTER_PORT="1")
                subprocess.run([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"}, check=True)
                print(sum(os.times()[:4]) - before_s)
    """)
    (run,) = local_runs()
    assert (run["ranks"], run["samples"], run["partial"]) == (2, 2, False)
    if not run["measured_share"]:
        assert run["cpu_energy_j"] == pytest.approx(3.46 * json.loads(done.stdout), rel=0.1)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}, ("3", 4, True)),
        ({"NODE_RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}, ("1x0", 4, True)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, ("0", 8, False)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"RANK": "first", "WORLD_SIZE": "2"}, None),
    ],
)
def test_launchers_variables(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    launch = find_launch()
    assert (launch and launch[1:]) == expected


def test_a_ranks_own_subprocess_does_not_pose_as_that_rank(spawn):
    source = """
        import os, subprocess, sys, time, e2am_track as e2am
        with e2am.monitor(run_name=sys.argv[1], interval_s=0.1) as run:
            run.count(samples=100 if sys.argv[1] == "train" else 1)
            if sys.argv[1] == "train" and os.environ["RANK"] == "0":
                time.sleep(0.5)
                subprocess.run([sys.executable, __file__, "evaluate"], check=True)
                open("done", "w")
            while sys.argv[1] == "train" and not os.path.exists("done"):
                time.sleep(0.01)
    """
    for rank in [spawn(source, "train", env={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]:
        assert rank.wait(120) == 0
    assert [(run["samples"], run["ranks"], run["partial"]) for run in local_runs()] == [(1, 1, False), (200, 2, False)]
