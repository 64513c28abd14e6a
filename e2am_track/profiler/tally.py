"""One run's counts. The training thread adds to them; the sampler thread reads them."""

import sys
import time
from _thread import RLock
from collections.abc import Callable, Sequence
from operator import add
from typing import Any, ClassVar

from e2am_track.records.document import FLOP_LABELS, FLOP_PARTS, Scalar
from e2am_track.safety import guarded

Cost = tuple[int, ...]  # one figure for each of COST_NAMES
COST_NAMES = tuple(f"{part}_{unit}" for part in FLOP_PARTS for unit in ("flops", "bops"))
FORWARD, BACKWARD, LOSS_FORWARD, LOSS_BACKWARD, OPTIMIZER = range(0, len(COST_NAMES), 2)
NOTHING: Cost = (0,) * len(COST_NAMES)
Doubt = tuple[str, str]  # a label and its reason
Tokens = int | Callable[[], int | None]  # a function, while a device is still summing a mask
_FIELD_BITS = 120


def cost_of(part: int, flops: int, bops: int) -> Cost:
    return (*NOTHING[:part], flops, bops, *NOTHING[part + 2 :])


def plus(first: Cost, second: Cost) -> Cost:
    return tuple(map(add, first, second))


def pack(cost: Sequence[int]) -> int:
    """A cost as one integer, so that a step adds it to a total in one operation, which needs no lock."""
    return sum(amount << (_FIELD_BITS * field) for field, amount in enumerate(cost) if amount)


def unpack(packed: int) -> Cost:
    return tuple([packed >> (_FIELD_BITS * field) & (1 << _FIELD_BITS) - 1 for field in range(len(COST_NAMES))])


def flop_totals(cost: Cost) -> dict[str, int]:
    """The parts in which work was seen, and their sums."""
    parts = {name: amount for name, amount in zip(COST_NAMES, cost, strict=True) if amount}
    return parts | {"flops": sum(cost[::2]), "bops": sum(cost[1::2])} if parts else {}


class Demand:
    """Keeps the hooks for "flops" and for "estimators" out of the process until some run asks for them."""

    wanted: ClassVar[set[str]] = set()
    unmet: ClassVar[dict[str, Callable[[], None]]] = {}  # what puts each in place; filled by `hooks.install`

    @classmethod
    def ask(cls, hooks: str) -> None:
        cls.wanted.add(hooks)
        if (arm := cls.unmet.pop(hooks, None)) is not None:
            arm()


class Tally:
    """Work done inside a nested run also counts for every run around it."""

    def __init__(self, count_flops: bool = True) -> None:
        self.parent: Tally | None = None
        self.count_flops = count_flops
        self.steps = 0
        self.last_step_at = 0.0  # on the monotonic clock
        self.on_step: Callable[[], None] | None = None  # may raise, to stop a plain loop at its budget
        self.has_trained = False
        self.estimator: Any = None  # the scikit-learn estimator that is watched
        self.subject: Any = None  # a subject.Subject, once torch has done something in this run
        self._lock = RLock()  # for writers that take more than one operation; readers need none
        self._cost = 0  # packed
        self._trained_samples = self._trained_tokens = 0
        self._inferred = (0, 0)  # samples and tokens
        self._inferred_by: object = None
        self._declared: dict[str, int] = {}
        self._late: list[tuple[Callable[[], int | None], Callable[[int], None]]] = []
        self._doubts: dict[Doubt, None] = {}
        self._facts: dict[str, Scalar] = {}
        if count_flops:
            Demand.ask("flops")

    def chain(self) -> "list[Tally]":
        return [self] if self.parent is None else [self, *self.parent.chain()]

    def wants_flops(self) -> bool:
        """For itself or for a run around it."""
        return self.count_flops or (self.parent is not None and self.parent.wants_flops())

    def step(self) -> None:
        """Note one optimizer step."""
        tally: Tally | None = self
        now = time.monotonic()
        while tally is not None:
            tally.steps += 1
            tally.last_step_at = now
            tally = tally.parent
        tally = self
        while tally is not None:
            if tally.on_step is not None:
                tally.on_step()
            tally = tally.parent

    def count(self, samples: int = 0, tokens: int = 0) -> None:
        """Add samples and tokens that the caller counted. They replace those seen at the model's input."""
        self.declare("samples", samples)
        self.declare("tokens", tokens)

    def declare(self, name: str, amount: int) -> None:
        for tally in self.chain() if amount else ():
            with tally._lock:
                tally._declared[name] = tally._declared.get(name, 0) + int(amount)

    def add(self, packed_cost: int, doubt: Doubt | None = None, alone: bool = False) -> None:
        """`alone`, here and below, leaves out the enclosing runs."""
        self._cost += packed_cost
        if doubt is not None:
            self._doubts[doubt] = None
        if self.parent is not None and not alone:
            self.parent.add(packed_cost, doubt)

    def add_trained(self, samples: int, tokens: Tokens, alone: bool = False) -> None:
        self.has_trained = True
        self._trained_samples += samples
        if isinstance(tokens, int):
            self._trained_tokens += tokens
        else:
            self.later(tokens, lambda arrived: self.add_trained(0, arrived, alone=True))
        if self.parent is not None and not alone:
            self.parent.add_trained(samples, tokens)

    def add_inferred(self, model: object, samples: int, tokens: Tokens, alone: bool = False) -> None:
        """Only the first model counts, because the others may be later stages for the same samples."""
        if not isinstance(tokens, int):
            self.later(tokens, lambda arrived: self.add_inferred(model, 0, arrived, alone))
            tokens = 0
        with self._lock:
            if self._inferred_by in (None, model):
                self._inferred_by, self._inferred = model, (self._inferred[0] + samples, self._inferred[1] + tokens)
        if self.parent is not None and not alone:
            self.parent.add_inferred(model, samples, tokens)

    def later(self, read: Callable[[], int | None], use: Callable[[int], None]) -> None:
        """Pass on a number that a device is still working out, once `read` gives it."""
        self._late.append((read, use))
        self._settle()

    def _settle(self) -> None:
        if self._late and self._lock.acquire(blocking=False):
            try:
                while self._late and (value := self._late[0][0]()) is not None:
                    self._late.pop(0)[1](value)
            finally:
                self._lock.release()

    def doubt(self, doubt: Doubt) -> None:
        """Note why the FLOPs are less than counted."""
        self.add(0, doubt)

    def describe(self, **facts: Scalar) -> None:
        for tally in self.chain():
            tally._facts.update(facts)

    def watch(self, model: Any = None, optimizer: Any = None, loss_fn: Any = None) -> None:
        """Name what is being trained, rather than have it found."""
        with guarded("inspecting the model"):
            if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
                from e2am_track.profiler.subject import subjects

                for subject in subjects(self):
                    subject.watch(model)
            elif model is not None:
                self.estimator = model
                self.describe(model=type(model).__name__)
                Demand.ask("estimators")
            if optimizer is not None:
                from e2am_track.profiler.optimizers import optimizer_facts

                self.describe(**optimizer_facts(optimizer))
            if loss_fn is not None:
                from e2am_track.profiler.subject import watch_loss

                watch_loss(self, loss_fn)

    def count_estimator(self, estimator: Any, method: str, X: Any) -> None:
        """Add the work of a scikit-learn call that has just returned. An intercepted call counts only once."""
        with guarded("counting an estimator's work"):
            from e2am_track.profiler.estimators import count_call

            count_call(self, estimator, method, X)

    def wrap_tokenizer(self, tokenizer: Any) -> Any:
        """A stand-in for the tokenizer that counts its work as `preprocessing_ops`."""
        from e2am_track.profiler.tokenizer import CountingTokenizer

        return CountingTokenizer(tokenizer, lambda operations: self.declare("preprocessing_ops", operations))

    def totals(self) -> dict[str, int]:
        """The known ones of `records.document.COUNTS`, so far. Safe on any thread."""
        self._settle()
        counts = {"steps": self.steps}
        if self.count_flops:
            trained = (self._trained_samples, self._trained_tokens)
            counts["samples"], counts["tokens"] = trained if self.has_trained or self.steps else self._inferred
            counts |= flop_totals(self._known_cost())
        return {name: amount for name, amount in counts.items() if amount} | self._declared

    def details(self) -> dict[str, Scalar]:
        """What is being trained and how the counts were obtained. Safe on any thread."""
        details, doubts = self._facts.copy(), list(self._doubts)
        if not self.count_flops:
            return details | {"flops_reason": "counting FLOPs was turned off"}
        label = max((label for label, _ in doubts), key=FLOP_LABELS.index, default="counted")
        if reasons := [reason for its_label, reason in doubts if its_label == label]:
            details["flops_reason"] = "; ".join(reasons[:3])
        if any(self._known_cost()):
            details["flops_label"] = label
        elif self.steps and not reasons:
            details["flops_reason"] = "no matrix product or convolution of a model was seen"
        return details

    def _known_cost(self) -> Cost:
        """Without the model's own work, a total of the rest would mislead. An estimator's fit has no forward part."""
        cost = unpack(self._cost)
        is_fit = cost[BACKWARD] and any(label == "estimated" for label, _ in list(self._doubts))
        return cost if cost[FORWARD] or is_fit else NOTHING
