"""Adds what the other ranks have measured to the first rank's totals, each device once."""

from dataclasses import replace

from e2am_track.records.document import Device, add_devices
from e2am_track.run.mailbox import Message
from e2am_track.run.recorder import Totals

_MIN_SLOPE_S = 0.2  # two samples closer than this say little about power


class Follower:
    """One rank's messages. Its figures are cumulative, so the latest says all, and an earlier one gives its power."""

    def __init__(self, message: Message, since_s: float, taken: Message | None) -> None:
        """A rank under autolog measures without a break. We take its energy from `since_s`, when our run began, and
        its counts from `taken`, the last message that an earlier run of ours used."""
        self.latest = self._earlier = taken or {"sampled_s": message["started_s"], "devices": [], "counts": {}}
        self.counts_before: dict[str, int] = self.latest["counts"]
        self._since_s = since_s
        self._before_j: dict[str, float] | None = None if message["is_continuous"] else {}
        self._charged_j: dict[str, float] = {}
        self.update(message)

    def update(self, message: Message) -> None:
        if message["sampled_s"] - self.latest["sampled_s"] > _MIN_SLOPE_S:
            self._earlier = self.latest
        self.latest = message
        if self._before_j is None and message["sampled_s"] >= self._since_s:
            self._before_j = {each["id"]: self._energy_j(Device(**each), self._since_s) for each in message["devices"]}

    def devices(self, now_s: float) -> list[Device]:
        latest, devices = self.latest, []
        # Carry on at the same power until its next message is due, but not for a rank that has ended or died.
        until_s = latest["sampled_s"] + (0 if latest["ended"] else 2 * latest["interval_s"])
        if latest["is_continuous"] or not latest["ended"]:
            until_s = min(until_s, now_s)
        for device in (Device(**each) for each in latest["devices"] if self._before_j is not None):
            energy_j = self._energy_j(device, until_s) - (self._before_j or {}).get(device.id, 0.0)
            energy_j = self._charged_j[device.id] = max(energy_j, self._charged_j.get(device.id, 0.0))
            measured_share = device.measured_j / device.energy_j if device.energy_j else 0.0
            devices.append(replace(device, energy_j=energy_j, measured_j=energy_j * measured_share))
        return devices

    def _energy_j(self, device: Device, at_s: float) -> float:
        """On the line through two of its messages."""
        earlier_j = next((each["energy_j"] for each in self._earlier["devices"] if each["id"] == device.id), 0.0)
        elapsed_s = self.latest["sampled_s"] - self._earlier["sampled_s"]
        power_w = (device.energy_j - earlier_j) / elapsed_s if elapsed_s > 0 else 0.0
        return max(0.0, device.energy_j + power_w * (at_s - self.latest["sampled_s"]))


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
