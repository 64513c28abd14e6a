import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from e2am_track.sampler import amd
from e2am_track.sampler.meter import Meter
from e2am_track.sampler.process_tree import ProcessTree
from e2am_track.sampler.reading import Sample


@pytest.fixture
def charged(monkeypatch, request):
    """Two seconds on stand-in cards, each a dict."""

    def measure(*cards):
        now = 0

        def processes(card):
            if "pids" not in card:
                raise OSError
            return [{"pid": pid} for pid in card["pids"]]

        smi = SimpleNamespace(
            __spec__=ModuleSpec("amdsmi", None),
            AmdSmiException=OSError,
            amdsmi_init=lambda: None,
            amdsmi_get_processor_handles=lambda: cards,
            amdsmi_get_gpu_enumeration_info=lambda card: {"hip_id": card.get("hip_id", cards.index(card))},
            amdsmi_get_gpu_device_uuid=lambda card: card["uuid"],
            amdsmi_get_gpu_asic_info=lambda card: {"market_name": card.get("name", "MI300X")},
            amdsmi_get_energy_count=lambda card: {
                "energy_accumulator": card.get("counted_w", card["w"]) * now * 1e6 / 15.3,
                "counter_resolution": 15.3,
            },
            amdsmi_get_power_info=lambda card: {"current_socket_power": "N/A", "average_socket_power": card["w"]},
            amdsmi_get_gpu_process_list=processes,
        )
        monkeypatch.setitem(sys.modules, "amdsmi", smi)
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.setattr(amd, "DRIVER_FILE", os.devnull)
        request.addfinalizer(open(os.devnull).close)  # noqa: SIM115  # as a job that computes has the driver open
        sensor = amd.Amd(ProcessTree())
        meter = Meter(Sample(now, sensor.read(), 0, 0, None))
        for now in (1, 2):
            meter.advance(Sample(now, sensor.read(), 0, 0, None))
        return {device.id: (round(device.energy_j), device.scope) for device in meter.devices()}

    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    return measure


@pytest.mark.parametrize("counted_w", [300, 0, 3e9], ids=["sound", "frozen", "absurd"])
def test_a_bad_accumulator_gives_way_to_power(charged, counted_w):
    cards = {"uuid": "a", "w": 300, "counted_w": counted_w, "pids": [os.getpid()]}, {"uuid": "b", "w": 90, "pids": [1]}
    assert charged(*cards) == {"GPU-a": (600, "device")}


def test_masks_apply_in_hips_order(charged, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,2")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    cards = [{"uuid": uuid, "w": 100, "hip_id": hip_id} for uuid, hip_id in (("a", 2), ("b", 0), ("c", 1))]
    assert charged(*cards) == {"GPU-a": (200, "assumed")}


def test_a_job_on_an_mi250s_silent_die_is_charged_the_package(charged):
    even = {"uuid": "a", "name": "MI250X", "w": 500, "pids": []}
    odd = {"uuid": "b", "name": "MI250X", "w": 0, "pids": [os.getpid()]}
    assert charged(even, odd) == {"GPU-a": (1000, "shared")}
