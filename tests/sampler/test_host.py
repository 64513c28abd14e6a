import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import e2am_track as e2am
from e2am_track.sampler import host, rapl
from e2am_track.sampler.host import W_PER_BUSY_CPU, W_PER_GB, Host
from e2am_track.sampler.process_tree import ProcessTree
from tests.servers import wait_until
from tests.workloads import burn

BURN = "from tests.workloads import burn; burn({})"
RANGE_J = 262_143


class Machine:
    """A powercap folder, a clock and a count of busy CPU seconds, all of which the test moves."""

    def __init__(self, root, monkeypatch, zones):
        self.root, self.now, self.busy_s, self.job_s = root, 0.0, 0.0, 0.0
        monkeypatch.setattr(rapl, "POWERCAP", root)
        for module in (rapl, host):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(host, "_machine_busy_s", lambda: self.busy_s)
        for folder, (name, counter_j) in zones.items():
            (root / folder).mkdir()
            (root / folder / "name").write_text(f"{name}\n")
            (root / folder / "max_energy_range_uj").write_text(f"{RANGE_J * 10**6}\n")
            (root / folder / "energy_uj").write_text(f"{counter_j * 10**6}\n")
        self.host = Host(0.0, 0)

    def second(self, counters_j, job_s=1.0, busy_s=1.0):
        self.now, self.job_s, self.busy_s = self.now + 1, self.job_s + job_s, self.busy_s + busy_s
        for folder, counter_j in counters_j.items():
            (self.root / folder / "energy_uj").write_text(f"{counter_j * 10**6}\n")
        readings = self.host.read(self.now, self.job_s, 0)
        return {r.kind: (round(r.counter_j, 2), r.counter_method.measured) for r in readings}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return lambda zones: Machine(tmp_path, monkeypatch, zones)


def test_rapl_counts_each_package_once_and_dram_as_ram(machine):
    zones = {
        "intel-rapl:0": ("package-0", 1000), "intel-rapl:0:0": ("core", 500), "intel-rapl:0:1": ("dram", 50),
        "intel-rapl:1": ("psys", 9000), "intel-rapl-mmio:0": ("package-0", 1000),
        "intel-rapl:2": ("package-1-die-0", 3000), "intel-rapl:3": ("package-1-die-1", 3000),
        "intel-rapl:4": ("package-1-die-2", 7000),
    }  # fmt: skip
    rig = machine(zones)
    assert rig.second({folder: joules + 10 for folder, (_, joules) in zones.items()}) == {
        "cpu": (30, True),
        "ram": (10, True),
    }


def test_rapl_is_apportioned_by_busy_time_with_the_machines_figure_beside_it(machine):
    rig = machine({"intel-rapl:0": ("package-0", 0)})
    assert rig.second({"intel-rapl:0": 200}, job_s=2, busy_s=8)["cpu"] == (50, True)
    assert rig.second({"intel-rapl:0": 400}, job_s=0, busy_s=8)["cpu"] == (50, True)
    assert rig.host.machine_cpu_j == 400


def test_a_wrap_is_followed_but_a_reset_or_a_frozen_counter_is_estimated(machine):
    rig = machine({"intel-rapl:0": ("package-0", RANGE_J - 40)})
    assert rig.second({"intel-rapl:0": 60})["cpu"] == (100, True)
    assert rig.second({"intel-rapl:0": 5})["cpu"] == (100 + W_PER_BUSY_CPU, False)
    assert rig.second({})["cpu"] == (100 + 2 * W_PER_BUSY_CPU, False)
    assert rig.second({"intel-rapl:0": 105})["cpu"] == (200 + 2 * W_PER_BUSY_CPU, True)


def test_apple_silicon_gives_cpu_ram_and_gpu(machine, monkeypatch):
    totals = SimpleNamespace(cpu_total_mj=1000, dram_mj=None, gpu_mj=0, gpu_sram_mj=None, ane_mj=0)
    monitor = SimpleNamespace(get_cumulative_energy=lambda: totals)
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", SimpleNamespace(AppleEnergyMonitor=lambda: monitor))
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    rig = machine({})
    totals.cpu_total_mj, totals.gpu_mj, totals.ane_mj = 9000, 5000, 1000
    assert rig.second({}, job_s=1, busy_s=2) == {"cpu": (4, True), "ram": (0, False), "gpu": (6, True)}


@pytest.fixture
def without_rapl(gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(rapl, "POWERCAP", tmp_path)


def cpu_s(run):
    return run.result.cpu_energy_j / W_PER_BUSY_CPU


def test_a_run_shorter_than_the_interval(without_rapl):
    with e2am.monitor(reports=False, interval_s=60) as run:
        burn(0.2)
    result = run.result
    assert cpu_s(run) == pytest.approx(0.2, abs=0.04) and result.measured_share == 0
    assert result.ram_energy_j == pytest.approx(W_PER_GB * result.peak_memory_bytes / 1e9 * result.duration_s, rel=0.1)


def test_a_run_that_holds_the_gil(without_rapl):
    with e2am.monitor(reports=False, interval_s=0.05) as run:
        before_s = time.process_time()
        sum(range(40_000_000))
        used_s = time.process_time() - before_s
    assert cpu_s(run) == pytest.approx(used_s, abs=0.04)


def test_exited_and_living_descendants_count_once(without_rapl):
    wait = "; print(flush=True); input()"
    with e2am.monitor(reports=False, interval_s=0.05) as run:
        before_s = sum(os.times()[:4])
        subprocess.run(["sh", "-c", f"{sys.executable} -c '{BURN.format(0.3)}'; true"], check=True)
        living = subprocess.Popen([sys.executable, "-c", BURN.format(0.3) + wait], stdin=-1, stdout=-1)
        living.stdout.readline()
    living.communicate(b"\n")
    assert cpu_s(run) == pytest.approx(sum(os.times()[:4]) - before_s, abs=0.12)


def test_an_orphans_time_is_kept_after_it_ends(tmp_path):
    tree = ProcessTree()
    before_s, _ = tree.read(exact=True)
    work = f"{BURN.format(0.4)}; import os; print(os.getpid(), flush=True); input()"
    script = f"exec 3<&0; {sys.executable} -c '{work}' <&3 & wait"
    with subprocess.Popen(["sh", "-c", script], stdin=-1, stdout=-1) as shell:
        orphan = int(shell.stdout.readline())
        tree.read(exact=True)
        shell.kill()
        shell.stdin.write(b"\n")
    wait_until(lambda: tree.read(exact=True) and orphan not in tree._children)
    burn(0.2)
    assert tree.read(exact=True)[0] - before_s > 0.58


def test_forked_workers_do_not_multiply_the_memory(script):
    script("""
        import multiprocessing, time
        from e2am_track.sampler.process_tree import ProcessTree
        data = b"x" * 200_000_000
        tree = ProcessTree()
        alone = tree.read(exact=True)[1]
        with multiprocessing.get_context("fork").Pool(4):
            assert tree.read(exact=True)[1] < 1.2 * alone
    """)


def test_a_sleeping_job_beside_a_busy_stranger_is_charged_almost_nothing(spawn, script):
    spawn("while True: pass")
    done = script("""
        import time, e2am_track as e2am
        with e2am.monitor(reports=False) as run:
            time.sleep(1)
        print(run.result.avg_power_w)
    """)
    assert float(done.stdout) < 0.05 * W_PER_BUSY_CPU
