"""A measured stretch of work, from its start to its files."""

import operator
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from e2am_track import text
from e2am_track.config import Settings
from e2am_track.green.forecast import Forecast
from e2am_track.profiler.tally import Tally
from e2am_track.records.document import RunDocument, Scalar, Summary
from e2am_track.records.journal import Journal
from e2am_track.records.ledger import Ledger
from e2am_track.run import active, closing, courier
from e2am_track.run.budget import Budget, BudgetExceeded
from e2am_track.run.guests import Guests
from e2am_track.run.notes import MAX_NAME_CHARACTERS, MAX_NAMES, Stretch, as_numbers
from e2am_track.run.opening import Origin, Place, find_place, start_record
from e2am_track.run.outbox import Outbox
from e2am_track.run.ranks import Ranks
from e2am_track.run.recorder import Recorder
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded
from e2am_track.sampler.reading import Sample
from e2am_track.sampler.system import library_versions
from e2am_track.sampler.torch_devices import finish_queued_work

_MAX_QUEUED_NOTES = 2000


class Run:
    """Made by `monitor`, `autolog` and the Trainer. Safe on any thread. Once it has ended, it takes no more notes."""

    settings: Settings
    origin: Origin
    recorder: Recorder

    def __init__(
        self,
        settings: Settings,
        sinks: Sequence[Sink] = (),
        origin: Origin = Origin.BLOCK,
        tally: Tally | None = None,
        since: Sample | None = None,
        thread_id: int | None = None,
        beside: bool = False,
    ) -> None:
        """Starts measuring. `sinks` are bound. A run made late counts from the sample `since`, for `thread_id`.

        Runs made `beside` are never nested in one another.
        """
        active.sigterm.halt_if_dying()
        if (parent := active.enclosing_run()) is not None and parent.origin is Origin.LOOP:
            parent.finish()
        around = active.lineage(active.enclosing_run())
        self.parent: Run | None = next((run for run in around if not (beside and run._is_beside)), None)
        self._is_beside: bool = beside
        self.task: Any = active.current_task()
        self.settings, self.origin, self.thread_id = settings, origin, thread_id or threading.get_ident()
        self.place: Place = find_place(settings, origin, self.parent.place if self.parent else None)
        self.run_id, self.name = self.place.run_id, self.place.name
        self.tally = tally or Tally(settings.log_flops)
        self.tally.parent = self.parent.tally if self.parent else None
        self.document: RunDocument | None = None  # once it has ended
        self.at_end: list[Callable[[], object]] = []
        self._finishing = threading.RLock()
        self._is_open, self._is_stopped, self._stop_handlers = False, False, 0
        self._ticks = 0
        self._sigterms = active.sigterm.count()
        self.sampler = active.sampler()
        with suppress(RuntimeError):  # a CUDA error is the user's to see
            finish_queued_work()
        with self.ended_if_interrupted():
            active.profiler_hooks.hold(self)
            with self.sampler.lock:
                self._begin(sinks, since or self.sampler.sample())

    def _begin(self, sinks: Sequence[Sink], first: Sample) -> None:
        settings, origin, parent = self.settings, self.origin, self.parent
        own_sinks = [sink for sink in sinks if sink.target is None or publisher_of(sink.target) is None]
        # A block inside a run that autolog made, or that publishes to its tracker run, reports to that run as well.
        self._audience: list[Run] = [self]
        if parent and origin is not Origin.TRACKER and (parent.origin is not Origin.BLOCK or own_sinks != list(sinks)):
            self._audience += parent._audience
        also_in_parent = ["counts"] * bool(parent) + ["notes"] * (len(self._audience) > 1)
        ledger = Ledger(start_record(settings, self.place, first.at, also_in_parent))
        self.recorder = recorder = Recorder(ledger, first, self.tally, settings, origin is Origin.LOOP)
        self.budget = Budget(settings, recorder, self._notify) if settings.budget_wh or settings.budget_co2_g else None
        if self.budget and self.budget.stops:
            self.tally.on_step = self._raise_at_budget
        self.ranks: Ranks = Ranks(self)
        if origin is Origin.COMMAND:
            recorder.contributors.append(Guests(self.place.run_dir, recorder).contribute)
        recorder.after_tick.append(self._after_tick)
        self.outbox = Outbox(ledger)
        for sink in own_sinks:
            self.outbox.add(sink)
        if not self.ranks.is_follower:
            recorder.write_to(Journal(self.place.journal))
        self._is_open = True
        self.sampler.add(recorder)
        self.ranks.look_for_launch()
        if not self.ranks.is_follower:
            self.outbox.start(self.place.journal)
        active.enter(self)

    @contextmanager
    def ended_if_interrupted(self) -> Iterator[None]:
        """Around the start, before the user's `with` takes over. In a notebook the run would stay open for good."""
        try:
            yield
        except BaseException as error:
            self.finish(error=error)
            active.profiler_hooks.release(self)
            raise

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(error=error)

    # What users call.

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers, and pass them on to the sinks. NaN, infinity and None are left out."""
        if not isinstance(metrics, Mapping):
            raise TypeError(f"log takes a mapping such as {{'val_accuracy': 0.9}}, not a {type(metrics).__name__}.")
        step = self.tally.steps or None if step is None else operator.index(step)
        self._note("log", (as_numbers(metrics, complain=True), step, True))
        if not self._is_stopped:  # the code that handles BudgetExceeded may well log its last results
            self._stop_stepless_loop()

    def count(self, samples: int = 0, tokens: int = 0) -> None:
        """Add samples and tokens that cannot be seen at a model's input."""
        samples, tokens = operator.index(samples), operator.index(tokens)
        if samples < 0 or tokens < 0:
            raise ValueError(f"count takes no negative amounts, but got samples={samples}, tokens={tokens}.")
        if self._is_open:
            self.tally.count(samples, tokens)
            self._stop_stepless_loop()

    def phase(self, name: str) -> Stretch:
        """A context manager that adds its time and energy to the named phase."""
        return Stretch(self._note_edge, str(name)[:MAX_NAME_CHARACTERS], is_epoch=False)

    def epoch(self, number: int | None = None) -> Stretch:
        """A context manager for one epoch. They are numbered from 1 unless told."""
        return Stretch(self._note_edge, None if number is None else str(number), is_epoch=True)

    def wrap_tokenizer(self, tokenizer: Any) -> Any:
        """A stand-in for the tokenizer whose work is counted as `preprocessing_ops`, apart from FLOPs."""
        return self.tally.wrap_tokenizer(tokenizer)

    def snapshot(self) -> Summary:
        """The totals so far, from a fresh reading."""
        return (self.document or self._document_so_far(brief=True)).summary

    @property
    def result(self) -> Summary:
        """The final totals, or those so far."""
        return self.snapshot()

    @property
    def run_dir(self) -> Path:
        if self.ranks.is_follower:  # writes nothing there itself, but the same script runs on every rank
            with suppress(OSError):
                self.place.run_dir.mkdir(parents=True, exist_ok=True)
        return self.place.run_dir

    def series(self, name: str) -> list[tuple[float, float]]:
        """(seconds since the start, value) for a column such as `power_w`, `co2_g`, `eag` or a logged metric."""
        return (self.document or self._document_so_far()).points(name)

    # What adapters and the Trainer call.

    def observe(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers that are on their way to a tracker already."""
        if numbers := as_numbers(metrics, complain=False):
            self._note("log", (numbers, self.tally.steps or None if step is None else int(step), False))

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Record hyperparameters, for comparing runs."""
        clean = {str(name)[:MAX_NAME_CHARACTERS]: text.parameter(str(name), value) for name, value in params.items()}
        if len(self.recorder.ledger.head.params) < MAX_NAMES:
            self._note("record", {"type": "facts", "params": dict(list(clean.items())[:MAX_NAMES])})

    def add_settings(self, settings: Mapping[str, Scalar]) -> None:
        """Record further settings for `config.yaml`."""
        self._note("record", {"type": "facts", "settings": dict(settings)})

    def plan(self, remaining_steps: int) -> None:
        """Say how many more optimizer steps there will be, which starts the forecast."""
        for run in self._audience:
            with self.sampler.lock:
                run.recorder.total_steps = run.settings.total_steps or run.tally.steps + remaining_steps
                run.recorder.due_at = min(run.recorder.due_at, time.monotonic() + 0.05)
        self.sampler.reschedule()

    def progress(self) -> tuple[float | None, float, Forecast | None]:
        """Watts, joules so far and the forecast, as of the latest sample. Cheap enough for a progress bar."""
        return self.recorder.power_w, self.recorder.timeline.latest[1], self.recorder.forecast

    @contextmanager
    def stopping_gracefully(self) -> Iterator[None]:
        """While this is held no `BudgetExceeded` is raised. The holder asks `should_stop` after each optimizer step."""
        runs = list(active.lineage(self))
        for run in runs:
            run._stop_handlers += 1
        try:
            yield
        finally:
            for run in runs:
                run._stop_handlers -= 1

    def should_stop(self) -> bool:
        """Whether this run, or one around it, has used its budget. All ranks get the same answer at the same step."""
        budget = self.budget
        if budget and budget.stops and self._is_open and self.ranks.is_last_step(budget.reached_at):
            self._is_stopped = True
            budget.tell_reached()
        elif self.parent is not None and self.parent._is_open and self.parent.should_stop():
            self._is_stopped = True
        return self._is_stopped

    def release(self, target: str, status: str | None = None, error: BaseException | None = None) -> None:
        """Give one tracker run its totals, because it is about to end, and go on measuring."""
        document = self._document_so_far(self._status(status, error))
        courier.wait_for(self.outbox.close(document, target))

    def finish(self, status: str | None = None, error: BaseException | None = None) -> None:
        """End the run. The status follows from `error` unless given. A second call waits for the first."""
        with self._finishing, guarded("closing the run"):
            if self._is_open:
                status = self._status(status, error)
                self._end(status, closing.describe_error(error) if error and status == "failed" else None)
        active.sigterm.halt_if_dying()

    def disown(self) -> None:
        """In a forked child: the run is the parent's."""
        self._is_open, self._finishing, self.tally.on_step = False, threading.RLock(), None
        self.sampler.lock, self.recorder.ledger.lock = threading.RLock(), threading.RLock()  # may have been held

    def _status(self, status: str | None, error: BaseException | None) -> str:
        if active.sigterm.count() > self._sigterms:
            return "interrupted"
        status = status or closing.status_after(error)
        return "stopped" if status == "completed" and self._is_stopped else status

    def _end(self, status: str, error: str | None) -> None:
        with ExitStack() as stages:  # last first; Ctrl-C cuts one of them short, and not those after it
            stages.callback(self._publish)
            stages.callback(self._record_end, status, error)
            stages.callback(self.ranks.wait_for_followers, patient=status in ("completed", "stopped"))
            stages.callback(self._stop_measuring)
            if status != "interrupted":  # Ctrl-C must not wait for a stuck kernel
                with suppress(RuntimeError):  # a CUDA error is the user's to see
                    finish_queued_work()

    def _stop_measuring(self) -> None:
        with self.sampler.lock:
            try:
                self._is_open, self.tally.on_step = False, None
                self._sample()
                self.ranks.look_for_launch()
            finally:
                self.sampler.remove(self.recorder)
                active.leave(self)

    def _record_end(self, status: str, error: str | None) -> None:
        active.profiler_hooks.release(self)
        for action in self.at_end:
            action()
        with self.sampler.lock:
            self.recorder.end(status, error)
        self.ranks.close()

    def _publish(self) -> None:
        with self.sampler.lock:
            self.document = document = self.recorder.ledger.document()
        deliveries = self.outbox.close(document)
        has_folder = not self.ranks.is_follower and not self.place.is_guest
        if has_folder:
            full = self.origin in (Origin.BLOCK, Origin.COMMAND) and not active.process.exiting
            closing.write_files(document, self.place.run_dir, self.settings, full)
        if not active.process.exiting:  # which waits once for all runs
            courier.wait_for(deliveries)
        if has_folder and not self.settings.silent:
            closing.print_summary(document, self.place.run_dir, self.outbox.sinks)

    def _after_tick(self) -> None:
        self._ticks += 1
        if self._ticks % 4 == 0 and self.ranks.look_for_launch():  # not every sample need pay for the look
            active.tell_descendants()
        active.sigterm.arm()
        if self.budget and not self.ranks.is_follower:
            self.budget.update(self.outbox.earlier)

    def _document_so_far(self, status: str = "running", brief: bool = False) -> RunDocument:
        with self.sampler.lock:
            if self._is_open:
                self._sample()
                self.recorder.flush()
            # Under this lock too, or a signal handler that cut in would take the two locks in the wrong order.
            return self.recorder.ledger.document(status, brief)

    def _sample(self) -> None:
        with guarded("reading the sensors"):
            self.sampler.sample()
            self.recorder.describe("system", library_versions() | self.sampler.gpu_facts())

    def _note(self, kind: str, payload: Any) -> None:
        for run in self._audience:
            if run._is_open:
                run.recorder.notes.add(kind, payload)
                if len(run.recorder.notes.queue) > _MAX_QUEUED_NOTES:  # a loop that does little but log
                    with guarded("reading the sensors"):
                        self.sampler.sample(exact=False)

    def _note_edge(self, kind: str, stretch: Stretch) -> None:
        self._note(kind, stretch)
        self.sampler.sample_soon()

    def _notify(self, message: str) -> None:
        if not self.ranks.is_follower:
            closing.say(f"e2am: {self.name} {message}.")
            self.recorder.ledger.events.append(f"{self.name} {message}.")
            self.outbox.hurry()

    def _stop_stepless_loop(self) -> None:
        """Without an optimizer, a call from the user's loop is the only step boundary there is."""
        run: Run | None = self
        while run is not None:
            if run.tally.on_step is not None and not run.tally.steps and self.should_stop():
                run._raise_at_budget()
            run = run.parent

    def _raise_at_budget(self) -> None:
        if not self._stop_handlers and self.budget and self.should_stop():
            raise BudgetExceeded(f"{self.name} has reached its budget of {self.budget.name}.")


def publisher_of(target: str) -> Run | None:
    """The open run that publishes to this tracker run."""
    return next((run for run in active.process.runs if any(s.target == target for s in run.outbox.open_sinks)), None)
