"""Known answers, through the real NVML binding and on a clock of our own."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import e2am_track as e2am
from e2am_track.sampler.meter import Meter
from e2am_track.sampler.nvidia import Nvidia
from e2am_track.sampler.process_tree import ProcessTree
from e2am_track.sampler.reading import Sample
from tests.fake_nvml import Card

US, STRANGER, HOST_PID = os.getpid(), 1, 2**22 + 77


class Bench:
    def __init__(self, gpus, cards, start_s=1000.0):
        self.now = start_s
        gpus(*cards, clock=lambda: self.now)
        self.sensor = Nvidia(ProcessTree())
        self.meter = Meter(self.sample())

    def sample(self):
        return Sample(self.now, self.sensor.read(), 0.0, 0, None)

    def run(self, *gaps_s):
        for gap_s in gaps_s:
            self.now += gap_s
            self.meter.advance(self.sample())
        return {device.id: (round(device.energy_j, 2), device.scope) for device in self.meter.devices()}


@pytest.fixture
def bench(gpus, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr("e2am_track.sampler.nvidia.DRIVER_FILE", "/absent")
    return lambda *cards, **options: Bench(gpus, cards, **options)


def fake_torch(monkeypatch, uuids, used=(), synchronize=None):
    cuda = SimpleNamespace(
        is_initialized=lambda: bool(used),
        device_count=lambda: len(uuids),
        max_memory_reserved=lambda index: 2**20 * (index in used),
        get_device_properties=lambda index: SimpleNamespace(uuid=uuids[index].removeprefix("GPU-")),
        synchronize=synchronize,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda="13", hip=None)))


def eight_cards(**options):
    return [Card(f"GPU-{index}{index}ab", 100 + index, **options) for index in range(8)]


@pytest.mark.parametrize(
    ("unsupported", "energy_j", "method", "is_measured"),
    [
        ((), 300, "NVML energy counter", True),
        (("PowerUsage", "UtilizationRates", "MemoryInfo", "Temperature", "Name"), 300, "NVML energy counter", True),
        (("TotalEnergyConsumption",), 300, "NVML power, integrated", True),
        (("TotalEnergyConsumption", "PowerUsage"), 450, "power limit × utilisation estimate", False),
    ],
)
def test_the_best_method_that_the_card_has(bench, unsupported, energy_j, method, is_measured):
    rig = bench(Card("GPU-a", unsupported=unsupported))
    assert rig.run(1, 1, 1) == {"GPU-a": (energy_j, "device")}
    (device,) = rig.meter.devices()
    assert (device.method, device.measured_j) == (method, device.energy_j * is_measured)


def test_a_card_with_no_sensor_makes_the_total_partial_not_zero(bench):
    rig = bench(Card("GPU-a", unsupported=("TotalEnergyConsumption", "PowerUsage", "UtilizationRates")))
    assert rig.run(1) == {} and rig.meter.partial


def test_a_counter_that_resets_or_fails_for_a_while(bench):
    card = Card("GPU-a")
    rig = bench(card)
    rig.run(1, 1)
    card.counter_offset_j = -card.power_w * rig.now
    assert rig.run(1, 1) == {"GPU-a": (400, "device")}
    card.unsupported = ("TotalEnergyConsumption",)
    rig.run(1, 1)
    card.unsupported = ()
    assert rig.run(1, 1) == {"GPU-a": (800, "device")}
    card.counter_offset_j += 1e9
    assert rig.run(1, 1) == {"GPU-a": (1000, "device")}


@pytest.mark.parametrize("start_s", [1000.01, 1000.08])
def test_a_window_shorter_than_the_counters_refresh(bench, start_s):
    assert bench(Card("GPU-a", refresh_s=0.1), start_s=start_s).run(0.04) == {"GPU-a": (4, "device")}


def test_a_burst_between_two_idle_readings_is_taken_from_the_counter(bench):
    card = Card("GPU-a", power_w=50)
    rig = bench(card)
    card.counter_offset_j += 100
    assert rig.run(0.5) == {"GPU-a": (125, "device")}


@pytest.mark.parametrize(
    ("mask", "charged"),
    [
        ("2", [2]), ("3, 1", [1, 3]), ("GPU-55ab", [5]), ("GPU-6", [6]), ("", []), ("-1", []), ("1,9,2", [1]),
        ("1,1", []), ("NoDevFiles", []), (None, range(8)),
    ],
)  # fmt: skip
def test_where_nothing_can_tell_the_visible_cards_are_charged_and_labelled(bench, monkeypatch, mask, charged):
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert bench(*eight_cards(pids=None)).run(2) == {f"GPU-{i}{i}ab": (2 * (100 + i), "assumed") for i in charged}


def test_of_eight_unmasked_cards_only_the_one_in_use_is_charged_and_from_then_on(bench):
    cards = eight_cards(pids=[STRANGER])
    cards[3].pids, cards[3].busy_percent = [], 0
    rig = bench(*cards)
    assert rig.run(1, 1, 1) == {}
    cards[3].pids = [US]
    assert rig.run(1, 1) == {"GPU-33ab": (206, "device")}
    cards[3].pids = [US, STRANGER]
    assert rig.run(1) == {"GPU-33ab": (309, "shared")}


def test_a_childs_card_is_charged_until_it_leaves(bench):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        card = Card("GPU-a", pids=[child.pid])
        rig = bench(card)
        rig.run(1)
    card.pids = []
    assert rig.run(1, 1, 1) == {"GPU-a": (200, "device")}


def test_in_a_container_torch_says_which_card(bench, monkeypatch):
    cards = eight_cards(pids=[HOST_PID])
    fake_torch(monkeypatch, [card.uuid for card in cards])
    rig = bench(*cards)
    assert rig.run(1) == {}
    fake_torch(monkeypatch, [card.uuid for card in cards], used={4})
    assert rig.run(1) == {"GPU-44ab": (104, "device")}


def test_in_a_container_a_job_that_has_not_opened_the_driver_pays_for_no_card(bench, monkeypatch, tmp_path):
    (driver := tmp_path / "nvidia-uvm").touch()
    monkeypatch.setattr("e2am_track.sampler.nvidia.DRIVER_FILE", str(driver))
    rig = bench(Card("GPU-a", pids=[HOST_PID]))
    assert rig.run(1) == {}
    with driver.open():
        assert rig.run(1) == {"GPU-a": (100, "assumed")}


@pytest.mark.parametrize(("order", "charged"), [(None, "GPU-new"), ("PCI_BUS_ID", "GPU-old")])
def test_cuda_numbers_the_fastest_card_first(bench, monkeypatch, order, charged):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    if order:
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    old, new = Card("GPU-old", pids=None, name="T4", capability=(7, 5)), Card("GPU-new", pids=None, capability=(9, 0))
    assert list(bench(old, new).run(1)) == [charged]


@pytest.mark.parametrize("mask", ["MIG-slice1", "MIG-GPU-b/1/0"])
def test_a_mig_slice_is_charged_its_card_and_labelled_shared(bench, monkeypatch, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    split = Card("GPU-b", pids=None, slices=("MIG-slice1",), unsupported=("UtilizationRates",))
    assert bench(Card("GPU-a", pids=None), split).run(1) == {"GPU-b": (100, "shared")}


def test_a_run_reports_energy_and_gauges(gpus):
    gpus(Card("GPU-a", power_w=250), Card("GPU-b", pids=[STRANGER]))
    with e2am.monitor(reports=False, interval_s=0.05) as run:
        time.sleep(1.2)
    result = run.result
    assert result.gpu_energy_j == pytest.approx(250 * result.duration_s, rel=0.05)
    assert result.measured_share > 0.9 and not result.shared and result.hardware.startswith("1 × Stand-in A100")
    assert result.peak_gpu_memory_bytes == 2**30
    assert {value for _, value in run.series("gpu_percent") + run.series("gpu_temperature_c")} == {50, 61}


def test_work_still_queued_at_the_end_belongs_to_the_run(gpus, monkeypatch):
    card = Card("GPU-a")
    gpus(card)

    def finish_kernels(index):
        card.counter_offset_j += 1000

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with e2am.monitor(reports=False, log_flops=False) as run:
        fake_torch(monkeypatch, ["GPU-a"], used={0}, synchronize=finish_kernels)
    assert run.result.gpu_energy_j >= 1000


def test_on_a_real_gpu_a_run_agrees_with_the_counter():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    import pynvml

    matrix = torch.randn(8192, 8192, device="cuda")
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    with e2am.monitor(reports=False) as run:
        before_mj, until = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle), time.monotonic() + 10
        while time.monotonic() < until:
            (matrix @ matrix).sum().item()
        used_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) - before_mj
    assert run.result.gpu_energy_j == pytest.approx(used_mj / 1000, rel=0.03)
