"""Counts optimizer steps, and what each one costs."""

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from e2am_track.patches import Patches
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.optimizers import Update, optimizer_facts
from e2am_track.profiler.readback import read_later
from e2am_track.profiler.tally import Tally
from e2am_track.profiler.uncompiled import uncompiled
from e2am_track.safety import guarded

_FRAMES_BETWEEN_STEPS = 8  # room for a scheduler's wrapper, decorators and a helper or two
_BUILT_IN = tuple(kind for kind in vars(torch.optim).values() if isinstance(kind, type))
_counting = guarded("counting an optimizer step")


def install(patches: Patches, current: Current) -> None:
    updates: dict[int, Update] = {}  # by the optimizer's id
    paid: set[int] = set()  # wrapping optimizers whose running step was paid for by an inner one

    # Only a class from outside torch.optim makes one step inside another. While there is none, we need not look.
    foreign = set(_foreign_classes(torch.optim.Optimizer))

    def note_class(hook_its_step: Callable[[Any], None], optimizer: Any) -> None:
        if type(optimizer) not in _BUILT_IN:
            foreign.add(type(optimizer))
        hook_its_step(optimizer)

    def charge(tally: Tally, optimizer: Any) -> int:
        key = id(optimizer)
        if (update := updates.get(key)) is None:
            update = updates[key] = Update(weakref.ref(optimizer, lambda _: updates.pop(key, None)))
        if update.told is not tally:
            update.told = tally
            tally.describe(**optimizer_facts(optimizer))
        if not (tally.count_flops or tally.wants_flops()):
            return 0
        cost, doubt = update.cost(optimizer)
        tally.add(cost, doubt)
        return cost

    @uncompiled
    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            if type(optimizer) in _BUILT_IN:  # their steps break the graph anyway, so this adds no compilation
                torch._dynamo.graph_break()
            return
        if (tally := current()) is None:
            return
        outer = None
        try:
            if foreign and (outer := _enclosing_optimizer(sys._getframe(1))) is optimizer:
                return
            # GradScaler lets a fused optimizer take every step, and tells its kernel which to skip.
            overflow = getattr(optimizer, "found_inf", None)
            if overflow is not None and overflow.is_cpu and overflow:
                return
            cost = 0
            if paid and id(optimizer) in paid:
                paid.discard(id(optimizer))
            else:
                cost = charge(tally, optimizer)
            if outer is not None:
                paid.add(id(outer))
            elif overflow is not None and not overflow.is_cpu:
                tally.later(read_later(overflow), partial(_take_back, tally, cost))
        except Exception:
            with _counting:
                raise
        if outer is None:
            tally.step()

    patches.wrap(torch.optim.Optimizer, "_patch_step_function", note_class)
    patches.on_undo(register_optimizer_step_post_hook(after_step).remove)


def _foreign_classes(base: Any) -> Iterator[type]:
    """Those of which an instance has been made, which is when torch hooks a class's step."""
    for kind in base.__subclasses__():
        if kind not in _BUILT_IN and hasattr(vars(kind).get("step"), "hooked"):
            yield kind
        yield from _foreign_classes(kind)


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


def _take_back(tally: Tally, packed_cost: int, skipped: int) -> None:
    if skipped:
        tally.add(-packed_cost)
        for each in tally.chain():
            each.steps -= 1
