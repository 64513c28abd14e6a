"""The background threads that advance deliveries, one for each service, and the only waits for them."""

import os
import shlex
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from e2am_track.patches import after_fork
from e2am_track.run.delivery import Delivery
from e2am_track.safety import warn_once
from e2am_track.text import printable, without_secrets

WAIT_S = 4.0
_QUICK_FAILURE_S = 0.5
_MAX_RETRY_GAP_S = 5.0


class Courier:
    def __init__(self) -> None:
        self.deliveries: list[Delivery] = []  # oldest first
        # Once a service has used up our patience, a sweep's later trials do not wait again: for a "slow" one not at
        # all, and for a "refusing" one only until its next refusal.
        self.health = "well"
        self.progressed = False  # since it was last waited for in vain
        self._changed = threading.Condition()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failures = 0
        self._fails_quickly = False

    def add(self, delivery: Delivery) -> None:
        with self._changed:
            self.deliveries.append(delivery)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="e2am-delivery", daemon=True)
                self._thread.start()
        self.hurry()

    def hurry(self) -> None:
        self._wakeups.put(None)

    def wait(self, deliveries: list[Delivery], deadline_at: float) -> None:
        with self._changed:
            failures = self._failures

            def is_over() -> bool:
                return all(each.done for each in deliveries) or (
                    self.health == "refusing" and self._failures > failures
                )

            self.hurry()
            in_time = self._changed.wait_for(is_over, max(0.0, deadline_at - time.monotonic()))
            if not all(each.done for each in deliveries):
                refuses = self._fails_quickly and self._failures > failures and (in_time or self.health == "well")
                self.health, self.progressed = "refusing" if refuses else "slow", False

    def _serve(self) -> None:
        failed_rounds, started_at = 0, time.monotonic()
        while True:
            with self._changed:
                if not self.deliveries:
                    self._thread = None
                    return
            # Young runs are watched live; old ones are not worth a request every few seconds.
            gap_s = min(max(2.0, (time.monotonic() - started_at) / 30), 30.0)
            with suppress(Empty):
                self._wakeups.get(timeout=min(0.2 * 2**failed_rounds, _MAX_RETRY_GAP_S) if failed_rounds else gap_s)
                while True:
                    self._wakeups.get_nowait()
            failed_rounds = 0 if self._round() else min(failed_rounds + 1, 10)

    def _round(self) -> bool:
        """Whether all went well."""
        busy_targets, failures = set(), 0
        for delivery in list(self.deliveries):
            # Sessions of one tracker run go in order, each continuing the one before.
            if delivery.sink.target not in busy_targets and not self._advance(delivery):
                failures += 1
                if failures == 2:  # the service's fault, not one run's
                    break
            if not delivery.done and delivery.sink.target is not None:
                busy_targets.add(delivery.sink.target)
        return not failures

    def _advance(self, delivery: Delivery) -> bool:
        started_at, sink, failed = time.monotonic(), delivery.sink, False
        try:
            delivery.advance()
        except Exception as error:
            reason, failed = printable(without_secrets(f"{type(error).__name__}: {error}"))[:200], True
            warn_once(sink.service, f"cannot deliver to {sink.name} ({reason}); trying again in the background.")
        with self._changed:
            if failed:
                self._failures += 1
                self._fails_quickly = time.monotonic() - started_at < _QUICK_FAILURE_S
                # To the back, so that runs which a service will never take cannot hold up the others.
                self.deliveries.sort(key=lambda each: each is delivery or each.sink.target == (sink.target or ""))
            elif delivery.done:
                self.deliveries.remove(delivery)
                self.progressed = True
                if time.monotonic() - delivery.closed_at < WAIT_S:
                    self.health = "well"
            self._changed.notify_all()
        return not failed


_couriers: dict[str, Courier] = {}
after_fork(_couriers.clear)


def courier_of(delivery: Delivery) -> Courier:
    return _couriers.setdefault(delivery.sink.service, Courier())


def wait_for(deliveries: Iterable[Delivery]) -> None:
    """Give closed deliveries `WAIT_S` in all to arrive."""
    deadline_at = time.monotonic() + WAIT_S
    for delivery in deliveries:
        if (courier := courier_of(delivery)).health != "slow":
            courier.wait([delivery], deadline_at)


def wait_at_exit() -> None:
    """One last wait for services that may be back, and one line on what is left."""
    deadline_at, unsent = time.monotonic() + WAIT_S, []
    for courier in list(_couriers.values()):
        if courier.deliveries and (courier.health != "slow" or courier.progressed):
            courier.wait(list(courier.deliveries), deadline_at)
        unsent += [each for each in list(courier.deliveries) if each.path and each.sink.address() is not None]
    if unsent:
        names = " and ".join(sorted({each.sink.name for each in unsent}))
        folder = shlex.quote(os.path.commonpath([each.path.parents[1] for each in unsent if each.path]))
        warn_once(
            "unsent", f"{names} did not get everything; it is kept in the journal. Send it with: e2am sync {folder}"
        )
