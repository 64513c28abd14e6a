"""Counts optimizer steps, and what each one costs."""

import sys
import threading
import weakref
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from e2am_track.patches import Patches
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.optimizers import Update, optimizer_facts
from e2am_track.profiler.readback import read_later
from e2am_track.profiler.tally import Cost, Tally
from e2am_track.profiler.uncompiled import uncompiled
from e2am_track.safety import guarded

_FRAMES_BETWEEN_STEPS = 8  # room for a scheduler's wrapper, decorators and a helper or two
_BUILT_IN = tuple(kind for kind in vars(torch.optim).values() if isinstance(kind, type))
_counting = guarded("counting an optimizer step")


class _Thread(threading.local):
    charged = False  # an inner step has paid for the outer one that is still running


def install(patches: Patches, current: Current) -> None:
    updates: weakref.WeakKeyDictionary[Any, Update] = weakref.WeakKeyDictionary()
    thread = _Thread()

    def charge(tally: Tally, optimizer: Any) -> Cost | None:
        if (update := updates.get(optimizer)) is None:
            update = updates[optimizer] = Update(optimizer)
        if tally not in update.known_to:
            update.known_to.add(tally)
            tally.describe(**optimizer_facts(optimizer))
        if not tally.count_flops:
            return None
        if (cost := update.cost(optimizer)) is None:
            tally.doubt(("partial", f"the update of {type(optimizer).__name__} has no formula"))
        else:
            tally.add(cost)
        return cost

    @uncompiled
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            if type(optimizer) in _BUILT_IN:  # their steps break the graph anyway, so this adds no compilation
                torch._dynamo.graph_break()
            return
        if (tally := current()) is None:
            return
        nested = False
        with _counting:
            outer = _enclosing_optimizer(sys._getframe(1))
            nested = outer is not None
            if outer is optimizer:
                return
            charged, thread.charged = thread.charged, nested
            # GradScaler lets a fused optimizer take every step, and tells its kernel which to skip.
            overflow = optimizer.__dict__.get("found_inf")
            if overflow is not None and overflow.is_cpu and overflow:
                return
            cost = charge(tally, optimizer) if nested or not charged else None
            if overflow is not None and not overflow.is_cpu and not nested:
                tally.later(read_later(overflow), lambda skipped: _take_back(tally, cost) if skipped else None)
        if not nested:
            tally.step()

    patches.on_undo(register_optimizer_step_post_hook(after_step).remove)


def _enclosing_optimizer(step: FrameType) -> Any:
    """The optimizer whose own step made this one. The stack, unlike a depth counter, survives exceptions."""
    code, frame = step.f_code, step.f_back
    for _ in range(_FRAMES_BETWEEN_STEPS):
        if frame is None:
            break
        if frame.f_code is code:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _take_back(tally: Tally, cost: Cost | None) -> None:
    for each in tally.chain():
        each.steps -= 1
    if cost is not None:
        tally.add(tuple(-amount for amount in cost))
