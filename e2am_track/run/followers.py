"""Adds what the other ranks have measured to the first rank's totals, each device once."""

from dataclasses import replace

from e2am_track.records.document import Device, add_devices
from e2am_track.run.mailbox import Message
from e2am_track.run.recorder import Totals


class Follower:
    """One rank's messages. Its figures are cumulative, so the latest says all, and the one before gives its power."""

    def __init__(self, message: Message, since_s: float, taken: Message | None) -> None:
        """A rank under autolog measures without a break. We take its energy from `since_s`, when our run began, and
        its counts from `taken`, the last message that an earlier run of ours used."""
        self.previous = taken or {"sampled_s": message["started_s"], "devices": [], "counts": {}}
        self.latest = message
        self.counts_before: dict[str, int] = self.previous["counts"]
        self._before_j: dict[str, float] = {}
        self._charged_j: dict[str, float] = {}
        if message["is_continuous"] and message["started_s"] < since_s:
            self._before_j = {device.id: self._energy_j(device, since_s) for device in self._devices(message)}

    def update(self, message: Message) -> None:
        if message["sampled_s"] - self.previous["sampled_s"] > 2 * message["interval_s"] > 0:
            self.previous = self.latest if self.latest["sampled_s"] < message["sampled_s"] else self.previous
        self.latest = message

    def devices(self, now_s: float) -> list[Device]:
        latest = self.latest
        # Carry on at the same power until its next message is due, but not for a rank that has ended or died.
        until_s = latest["sampled_s"] if latest["ended"] else min(now_s, latest["sampled_s"] + 2 * latest["interval_s"])
        devices = []
        for device in self._devices(latest):
            energy_j = self._energy_j(device, max(until_s, latest["sampled_s"])) - self._before_j.get(device.id, 0.0)
            energy_j = self._charged_j[device.id] = max(energy_j, self._charged_j.get(device.id, 0.0))
            measured_share = device.measured_j / device.energy_j if device.energy_j else 0.0
            devices.append(replace(device, energy_j=energy_j, measured_j=energy_j * measured_share))
        return devices

    def _energy_j(self, device: Device, at_s: float) -> float:
        """On the line through its last two messages."""
        before_j = next((each["energy_j"] for each in self.previous["devices"] if each["id"] == device.id), 0.0)
        elapsed_s = self.latest["sampled_s"] - self.previous["sampled_s"]
        power_w = (device.energy_j - before_j) / elapsed_s if elapsed_s > 0 else 0.0
        return max(0.0, device.energy_j + power_w * (at_s - self.latest["sampled_s"]))

    @staticmethod
    def _devices(message: Message) -> list[Device]:
        return [Device(**device) for device in message["devices"]]


def add_followers(totals: Totals, followers: list[Follower], own_process: str, now_s: float) -> None:
    processes = {own_process, *(follower.latest["process"] for follower in followers)}
    gpus = {device.id: device for device in totals.devices if device.kind == "gpu"}
    others = [device for device in totals.devices if device.kind != "gpu"]
    machines_j = {own_process.rpartition("/")[0]: totals.machine_cpu_energy_j}
    for follower in followers:
        message = follower.latest
        # Lightning starts ranks as children of the first, whose process tree then includes them.
        is_covered = not processes.isdisjoint(message["ancestors"])
        for device in follower.devices(now_s):
            if device.kind == "gpu":  # ranks that see the same card each report all of it
                gpus[device.id] = max(gpus.get(device.id, device), device, key=lambda each: each.energy_j)
            elif not is_covered:
                others.append(device)
        for name, count in message["counts"].items():
            if name != "steps":  # ranks take each step together
                totals.counts[name] = totals.counts.get(name, 0) + count - follower.counts_before.get(name, 0)
        machines_j.setdefault(message["process"].rpartition("/")[0], message["machine_cpu_energy_j"])
        totals.partial |= message["partial"]
    totals.devices = [*gpus.values(), *add_devices(others)]
    totals.machine_cpu_energy_j = sum(filter(None, machines_j.values())) or None
