"""One run for a whole distributed job. The first rank leads: it alone keeps a journal and publishes. The others follow:
they post their totals to it, and learn from it at which step a budget ends the run.

A `monitor` block or a Trainer is matched with the other ranks' by its position in the script. Under autolog only the
first rank may have a tracker run, so the others measure all the time and the leader takes what falls within its run.
"""

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import psutil

from e2am_track.patches import after_fork
from e2am_track.run.followers import Follower, add_followers
from e2am_track.run.launch import Launch, find_launch
from e2am_track.run.mailbox import LEADER, Mailbox, Message
from e2am_track.run.opening import Origin
from e2am_track.run.recorder import Totals
from e2am_track.safety import guarded, start_thread, warn_once
from e2am_track.sampler.process_tree import ancestors_of
from e2am_track.sampler.system import node_name

if TYPE_CHECKING:
    from e2am_track.run.run import Run

CONTINUOUS = "autolog"
_SILENCE_S = 4.0  # after which a rank counts as dead
_PATIENCE_S = 30.0  # for a rank that is alive but behind
_BUDGET_GAP_S = 0.1  # between messages, where a budget may have to stop the ranks
_blocks: Counter[str] = Counter()  # how many have been opened inside each
_taken: dict[tuple[str, str], Message] = {}
_waited_in_vain: set[str] = set()
_led: dict[str, Mailbox] = {}
after_fork(_led.clear)


def tidy_up() -> None:
    """When the process ends."""
    while _led:
        _led.popitem()[1].discard("*")


class Ranks:
    """Does nothing in a job of one process."""

    def __init__(self, run: "Run") -> None:
        self._run, self._takes_part = run, run.origin is not Origin.COMMAND and run.settings.distributed
        self.block: str = run.parent.ranks.block if run.parent else "block"  # the position of the innermost one
        self.topic = CONTINUOUS
        if run.origin is Origin.BLOCK:
            _blocks[self.block] += 1
            self.topic = self.block = f"{self.block}.{_blocks[self.block]}"
        self.size = 1
        self._launch: Launch | None = None
        self._followers: dict[str, Follower] = {}
        self._ending_s: float | None = None
        self._orders: Message = {}
        self._last_step: int | None = None
        self._followers_last_step: int | None = None  # under autolog they have counted on since earlier runs
        self._closing = threading.Event()
        self._wakeup = threading.Event()
        self._thread: threading.Thread | None = None
        self.is_follower = self._takes_part and (launch := find_launch()) is not None and not launch.is_first

    @property
    def place(self) -> str | None:
        return self._launch.place if self._launch else None

    def look_for_launch(self) -> bool:
        """Whether one has just been found. Called again and again, as Lightning makes a running process a rank."""
        if self._launch or not self._takes_part or (launch := find_launch()) is None:
            return False
        self._launch, self.size = launch, launch.size if launch.is_certain else 1
        self._mailbox = Mailbox(self._run.place.run_dir.parents[1], launch)
        self._process = f"{node_name()}/{os.getpid()}"
        self._ancestors = [f"{node_name()}/{pid}" for pid in ancestors_of(os.getpid())]
        if not self.is_follower:
            self._run.recorder.contributors.append(self._contribute)
            _led[launch.job] = self._mailbox
        self._thread = start_thread("ranks", lambda: self._serve(launch))
        return True

    def is_last_step(self, due_at: float) -> bool:
        """Call at each step boundary. True from the moment `due_at`, or among several ranks from the step after it.

        The leader holds that step back until the others know, and they cannot finish it without its gradients.
        """
        if self.size == 1:
            return time.monotonic() >= due_at
        steps = self._run.tally.steps
        if self._last_step is None and not self.is_follower and steps and time.monotonic() >= due_at - _BUDGET_GAP_S:
            steps_before = max((f.counts_before.get("steps", 0) for f in list(self._followers.values())), default=0)
            self._last_step, self._followers_last_step = steps + 1, steps_before + steps + 1
            self._wait_while(lambda follower: follower.latest["last_step"] != self._followers_last_step, _SILENCE_S)
        return self._last_step is not None and steps >= self._last_step

    def wait_for_followers(self, patient: bool) -> None:
        """Until each has posted its last figures, has fallen silent, or has taken too long."""
        if self._launch is None:
            return
        if self._is_multi_node_torchrun() and len(self._followers) < self.size - 1:
            with suppress(ImportError):
                import_module("torch.distributed")  # for its store, in a script that has no other use for torch
        if self.is_follower:
            return
        self._ending_s = time.time()
        self._wait_while(lambda follower: not self._is_done(follower), _PATIENCE_S if patient else _SILENCE_S / 2)
        if len(self._followers) < self.size - 1:
            _waited_in_vain.add(self._launch.job)
            warn_once("ranks", "some ranks reported nothing, so the total is partial. Run the same e2am call on each.")

    def _wait_while(self, is_awaited: Callable[[Follower], bool], patience_s: float) -> None:
        started_at, job = time.monotonic(), self._launch and self._launch.job
        heard: dict[str, tuple[float, float]] = {}  # each rank's latest post, and when we saw it
        while (now := time.monotonic()) < started_at + patience_s:
            self._wakeup.set()
            time.sleep(0.02)
            waiting = {rank: f.latest["posted_s"] for rank, f in dict(self._followers).items() if is_awaited(f)}
            heard = {r: heard[r] if heard.get(r, (0,))[0] == posted else (posted, now) for r, posted in waiting.items()}
            is_unheard = len(self._followers) < self.size - 1 and job not in _waited_in_vain
            last_heard = [at for _, at in heard.values()] + [started_at] * is_unheard
            if now > started_at + 0.05 and all(now - at > _SILENCE_S for at in last_heard):
                return

    def close(self) -> None:
        if self._thread is None or self._launch is None:
            return
        self._closing.set()
        self._wakeup.set()
        self._thread.join(_SILENCE_S)
        if not self.is_follower:
            if self.topic != CONTINUOUS:
                self._mailbox.discard(self.topic)
            for rank, follower in self._followers.items():
                if follower.latest["is_continuous"]:
                    _taken[self._launch.job, rank] = follower.latest

    def _is_multi_node_torchrun(self) -> bool:
        on_this_node = os.environ.get("LOCAL_WORLD_SIZE", str(self.size))
        return "TORCHELASTIC_RUN_ID" in os.environ and on_this_node != str(self.size) and "torch" not in sys.modules

    def _is_done(self, follower: Follower) -> bool:
        latest = follower.latest
        return latest["ended"] or (latest["is_continuous"] and latest.get("answers_s") == self._ending_s)

    def _contribute(self, totals: Totals, at: float) -> None:
        followers, recorder = list(self._followers.values()), self._run.recorder
        add_followers(totals, followers, self._process, recorder.ledger.started_s + at - recorder.timeline.started_at)
        totals.ranks = self.size
        if self._ending_s is not None:
            totals.partial |= sum(map(self._is_done, followers)) < self.size - 1

    def _serve(self, launch: Launch) -> None:
        # Many ranks post less often, to spare a shared file system.
        gap_s = max(_BUDGET_GAP_S if self._run.budget else min(self._run.settings.interval_s, 0.5), launch.size / 200)
        while True:
            is_last = self._closing.is_set()
            with guarded("exchanging totals between ranks"):
                self._follow(launch, is_last) if self.is_follower else self._lead(launch)
            if is_last:
                return
            self._wakeup.wait(min(gap_s, _SILENCE_S / 2))
            self._wakeup.clear()

    def _lead(self, launch: Launch) -> None:
        mailbox, orders = self._mailbox, {"last_step": self._followers_last_step, "ending_s": self._ending_s}
        if orders != self._orders or len(self._followers) < launch.size - 1:
            self._orders = orders
            mailbox.post(LEADER, "0", {"posted_s": time.time()})
            mailbox.post(f"orders-{self.topic}", "0", orders | {"posted_s": time.time()})
        # A killed job on the same port may have left its messages behind.
        born_s = psutil.Process().create_time() - 2
        for rank, message in mailbox.collect(self.topic, launch.size - 1).items():
            if rank in self._followers:
                self._followers[rank].update(message)
            elif message["posted_s"] > born_s:
                self.size = launch.size
                taken = _taken.get((launch.job, rank)) if message["is_continuous"] else None
                self._followers[rank] = Follower(message, self._run.recorder.ledger.started_s, taken)

    def _follow(self, launch: Launch, is_last: bool) -> None:
        run = self._run
        orders = self._mailbox.collect(f"orders-{self.topic}", 1).get("0", {})
        if orders.get("posted_s", 0) > psutil.Process().create_time() - 2:
            self._last_step = orders["last_step"]
        with run.sampler.lock:
            if orders.get("ending_s") and not is_last:
                run.sampler.sample()
            totals, sampled_s = run.recorder.own_totals(), run.recorder.ledger.started_s + run.recorder.age_s
        message = {
            "process": self._process,
            "ancestors": self._ancestors,
            "is_continuous": self.topic == CONTINUOUS,
            "interval_s": run.settings.interval_s,
            "started_s": run.recorder.ledger.started_s,
            "sampled_s": sampled_s,
            "posted_s": time.time(),
            "answers_s": orders.get("ending_s"),
            "last_step": self._last_step,
            "ended": is_last,
            **vars(totals),
            "devices": [vars(device) for device in totals.devices],
        }
        self._mailbox.post(self.topic, launch.rank, message)
