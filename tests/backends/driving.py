"""Driving the command line and the delivery threads from inside a test's process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from e2am_track.backends import notifier
from e2am_track.cli import main
from e2am_track.records.document import Device
from e2am_track.run import courier
from tests.servers import wait_until


@pytest.fixture(autouse=True)
def patient_and_fresh_couriers(monkeypatch):
    """A loaded machine must not pass for a slow tracker, nor one test's outage for the next one's."""
    monkeypatch.setattr(courier, "WAIT_S", 60.0)
    monkeypatch.setattr(courier, "_couriers", {})
    monkeypatch.setattr(courier, "_in_vain_at", [])
    monkeypatch.setattr(notifier, "_channels", {})
    yield
    for each in courier._couriers.values():
        each.deliveries = each.unflushed = []
        each.hurry()


def command(*arguments, returncode=0):
    """Everything that `e2am` prints."""
    output = io.StringIO()
    given = mock.patch.object(sys, "argv", ["e2am", *arguments])
    with given, redirect_stdout(output), redirect_stderr(output), pytest.raises(SystemExit) as ended:
        main()
    assert (ended.value.code or 0) == returncode, output.getvalue()
    return output.getvalue()


def settle():
    wait_until(lambda: not any(each.deliveries or each.unflushed for each in courier._couriers.values()))


def month_of_records(seconds=30 * 86400):
    """The journal of a run at 300 W that logs a loss every second, spaced as the recorder spaces a long run's."""
    yield {
        "type": "start",
        "format_version": 1,
        "started_s": 1.7e9,
        "summary": {"run_id": "month", "run_name": "month"},
    }
    yield {"type": "devices", "devices": [vars(Device("gpu", "gpu", "GPU", "node", "counter", "job"))]}
    time_s = 0
    while time_s < seconds:
        time_s = min(seconds, time_s + max(1, time_s // 1000))
        yield {"type": "log", "key": "loss", "ours": True, "points": [(time_s, time_s, 1 / time_s, 300 * time_s)]}
        row = {"time_s": time_s, "energy_j": 300 * time_s, "power_w": 300, "power_readings": time_s}
        yield {"type": "sample", "devices": {"gpu": (300 * time_s, 300 * time_s)}, **row}
    yield {"type": "end", "status": "completed"}
