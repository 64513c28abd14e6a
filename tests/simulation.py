"""A run's real recorder and journal, fed by a sensor and a clock that the caller moves."""

from e2am_track.config import Settings
from e2am_track.profiler.tally import Tally
from e2am_track.records.folder import JOURNAL
from e2am_track.records.journal import Journal
from e2am_track.records.ledger import Ledger
from e2am_track.run.notes import Stretch
from e2am_track.run.opening import Place, start_record
from e2am_track.run.recorder import Recorder
from e2am_track.sampler.reading import Method, Reading, Sample


class Simulation:
    def __init__(self, run_dir, settings=None):
        settings = settings or Settings(interval_s=0.5)
        self.now, self.counter_j = 1.0, 0.0
        self.ledger = Ledger(start_record(settings, Place("0" * 32, "simulated", None, run_dir), self.now))
        self.recorder = Recorder(self.ledger, self._sample(), Tally(count_flops=False), settings, to_last_step=False)
        if run_dir is not None:
            self.recorder.write_to(Journal(run_dir / JOURNAL))

    def _sample(self):
        reading = Reading("GPU-a", "gpu", "Stand-in", "device", self.counter_j, Method("counter", True))
        return Sample(self.now, [reading], 0.0, 2**30, None)

    def advance(self, seconds, power_w):
        self.now, self.counter_j = self.now + seconds, self.counter_j + seconds * power_w
        self.recorder.on_sample(self._sample())

    def log(self, numbers):
        self.recorder.notes.add("log", (numbers, None, True), self.now)

    def stretch(self, phase):
        """A phase, or with None an epoch."""
        return Stretch(lambda kind, stretch: self.recorder.notes.add(kind, stretch, self.now), phase, phase is None)

    def end(self):
        self.advance(1e-6, 0)
        self.recorder.end("completed", None)
        return self.ledger.document()
