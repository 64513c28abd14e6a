"""The background threads that advance deliveries, one for each service, and the only waits for them."""

import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from e2am_track.patches import after_fork
from e2am_track.run.delivery import Delivery
from e2am_track.safety import start_thread, warn_once
from e2am_track.text import printable, without_secrets

WAIT_S = 4.0
_QUICK_FAILURE_S = 0.5
_MAX_RETRY_GAP_S = 5.0


class Courier:
    def __init__(self) -> None:
        # Oldest first. Both lists are replaced, never changed, so that they can be read without the lock.
        self.deliveries: list[Delivery] = []
        self.unflushed: list[Delivery] = []
        # Once a service has used up our patience, a sweep's later trials do not wait again: for a "slow" one not at
        # all, and for a "refusing" one only until its next refusal.
        self.health = "well"
        self.progressed = False  # since it was last waited for in vain
        self.exiting = False
        self._changed = threading.Condition()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failures = 0
        self._fails_quickly = False

    def add(self, delivery: Delivery) -> None:
        with self._changed:
            self.deliveries = [*self.deliveries, delivery]
            self._thread = self._thread or start_thread("delivery", self._serve)
            if self._thread is None:
                self.health = "slow"  # not worth waiting for
        self.hurry()

    def hurry(self) -> None:
        self._wakeups.put(None)

    def wait(self, has_arrived: Callable[[], bool], deadline_at: float) -> None:
        with self._changed:
            failures = self._failures

            def is_over() -> bool:
                return has_arrived() or (self.health == "refusing" and self._failures > failures)

            self.hurry()
            patience_s = deadline_at - time.monotonic()
            if self.health == "refusing":  # it may have begun to hang instead
                patience_s = min(patience_s, WAIT_S if self.exiting and not _waited_in_vain() else 2 * _QUICK_FAILURE_S)
            in_time = self._changed.wait_for(is_over, max(0.0, patience_s))
            if not has_arrived():
                refuses = self._fails_quickly and self._failures > failures and (in_time or self.health == "well")
                if self.health == "well":
                    _in_vain_at[:] = [time.monotonic()]
                self.health, self.progressed = "refusing" if refuses else "slow", False

    def _serve(self) -> None:
        failed_rounds, started_at = 0, time.monotonic()
        while True:
            with self._changed:
                if not self.deliveries and not self.unflushed:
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
        for delivery in self.deliveries:
            # Sessions of one tracker run go in order, each continuing the one before.
            if delivery.sink.target not in busy_targets and not self._attempt(self._advance, delivery):
                failures += 1
                if failures == 2:  # the service's fault, not one run's
                    return False
            if delivery.done:
                self._attempt(self._flush, delivery)
            elif delivery.sink.target is not None:
                busy_targets.add(delivery.sink.target)
        return all(self._attempt(self._flush, delivery) for delivery in self.unflushed) and not failures

    def _advance(self, delivery: Delivery) -> None:
        delivery.advance()
        with self._changed:
            if delivery.done:
                self.unflushed = [*self.unflushed, delivery]
                self.deliveries = [each for each in self.deliveries if each is not delivery]
                self.progressed = True
                if time.monotonic() - delivery.closed_at < WAIT_S:
                    self.health = "well"

    def _flush(self, delivery: Delivery) -> None:
        if delivery.flush(self.exiting):
            self.unflushed = [each for each in self.unflushed if each is not delivery]

    def _attempt(self, action: Callable[[Delivery], None], delivery: Delivery) -> bool:
        started_at, sink, failed = time.monotonic(), delivery.sink, False
        try:
            action(delivery)
        except (Exception, SystemExit) as error:
            reason, failed = printable(without_secrets(f"{type(error).__name__}: {error}"))[:200], True
            warn_once(delivery.service, f"cannot deliver to {sink.name} ({reason}); trying again in the background.")
        with self._changed:
            if failed:
                self._failures += 1
                self._fails_quickly = time.monotonic() - started_at < _QUICK_FAILURE_S
                # To the back, so that runs which a service will never take cannot hold up the others.
                self.deliveries = sorted(
                    self.deliveries, key=lambda each: each is delivery or each.sink.target == (sink.target or "")
                )
            self._changed.notify_all()
        return not failed


_couriers: dict[str, Courier] = {}
_in_vain_at: list[float] = []  # when a whole wait last came to nothing
after_fork(_couriers.clear)


def _waited_in_vain() -> bool:
    """Whether that was just now, so that another wait would add to the same delay."""
    return any(time.monotonic() - at < WAIT_S for at in _in_vain_at)


def courier_of(delivery: Delivery) -> Courier:
    return _couriers.get(delivery.service) or _couriers.setdefault(delivery.service, Courier())


def wait_for(deliveries: Iterable[Delivery]) -> None:
    """Give closed deliveries `WAIT_S` in all to arrive."""
    deadline_at = time.monotonic() + WAIT_S
    for delivery in deliveries:
        if (courier := courier_of(delivery)).health != "slow":
            courier.wait(lambda each=delivery: each.done, deadline_at)  # type: ignore[misc]


def wait_at_exit() -> None:
    """One last wait for services that may be back, and one line on what is left."""
    couriers = list(_couriers.values())
    deadline_at = time.monotonic() + (_QUICK_FAILURE_S if _waited_in_vain() else WAIT_S)
    for courier in couriers:
        courier.exiting = True
        courier.hurry()
    for courier in couriers:
        if courier.health != "slow" or courier.progressed:
            courier.wait(lambda each=courier: not each.deliveries and not each.unflushed, deadline_at)  # type: ignore[misc]
        courier.exiting = False  # a SIGTERM handler may let the process live on
    unsent = [each for courier in couriers for each in (*courier.deliveries, *courier.unflushed)]
    if kept := [each for each in unsent if each.is_saved]:
        folder = shlex.quote(os.path.commonpath([each.path.parents[1] for each in kept if each.path]))
        advice = f"it is kept in the journal. Send it with: e2am sync {folder}"
        warn_once("unsent", f"{_names(kept)} did not get everything; {advice}")
    if lost := [each for each in unsent if not each.is_saved]:
        warn_once("lost", f"{_names(lost)} did not answer in time, and may not have heard how the run ended.")


def _names(deliveries: list[Delivery]) -> str:
    return " and ".join(sorted({each.sink.name for each in deliveries}))
