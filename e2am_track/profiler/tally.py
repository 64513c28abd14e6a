"""One run's counts. The training thread adds to them; the sampler thread reads them."""

import time
from collections.abc import Callable
from typing import Any

from e2am_track.records.document import Scalar


class Tally:
    """Work done inside a nested run also counts for every run around it."""

    def __init__(self, count_flops: bool = True) -> None:
        self.parent: Tally | None = None
        self.count_flops = count_flops
        self.steps = 0
        self.last_step_at = 0.0  # on the monotonic clock
        self.on_step: Callable[[], None] | None = None  # may raise, to stop a plain loop at its budget
        self._declared: dict[str, int] = {}

    def step(self) -> None:
        """Note one optimizer step."""
        now, tally = time.monotonic(), self
        while tally is not None:
            tally.steps += 1
            tally.last_step_at = now
            tally = tally.parent  # type: ignore[assignment]
        tally = self
        while tally is not None:
            if tally.on_step is not None:
                tally.on_step()
            tally = tally.parent  # type: ignore[assignment]

    def count(self, samples: int = 0, tokens: int = 0) -> None:
        """Add samples and tokens that the caller counted. They replace those seen at the model's input."""
        for name, amount in (("samples", samples), ("tokens", tokens)):
            if amount:
                self._declared[name] = self._declared.get(name, 0) + amount
        if self.parent is not None:
            self.parent.count(samples, tokens)

    def watch(self, model: Any = None, optimizer: Any = None, loss_fn: Any = None) -> None:
        """Name what is being trained, rather than have it found."""

    def wrap_tokenizer(self, tokenizer: Any) -> Any:
        """A stand-in for the tokenizer that counts its work as `preprocessing_ops`."""
        return tokenizer

    def totals(self) -> dict[str, int]:
        """The known ones of `records.document.COUNTS`, so far. Safe on any thread."""
        return ({"steps": self.steps} if self.steps else {}) | self._declared

    def details(self) -> dict[str, Scalar]:
        """What is being trained and how the counts were obtained. Safe on any thread."""
        return {}
