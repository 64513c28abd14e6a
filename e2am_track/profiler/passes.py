"""Sees every outermost module call, and credits its FLOPs: counted the first times, remembered afterwards.

`Module.__call__` asks for `self._compiled_call_impl` before anything else, and we answer for the whole class. So no
model need be named or found, nothing is stored on one to be pickled or copied, and the compiler, which goes straight to
`forward`, has nothing of ours to trace. Forward hooks fail on all three counts.

Between two steps the processor's caches lose our code, and each line costs about a third of a microsecond. So a
repeated call takes the shortest path that is still right.
"""

import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import cuda, nn
from torch._C import _current_graph_task_id
from torch._C._autograd import _get_sequence_nr
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_hooks
from torch.nn.modules.loss import _Loss

from e2am_track.patches import Patches
from e2am_track.profiler import compiled
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.inputs import unmasked
from e2am_track.profiler.roots import Call, Root, is_tracing
from e2am_track.profiler.seen import Seen
from e2am_track.profiler.subject import note_coverage, subjects
from e2am_track.profiler.tally import Tally
from e2am_track.profiler.threads import Pass, ThreadState, local
from e2am_track.profiler.uncompiled import see_through, uncompiled
from e2am_track.safety import guarded

_SLOT = "_compiled_call_impl"
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_MAX_PENDING = 4096
_counting = guarded("counting a forward pass")


def install(patches: Patches, current: Current) -> None:
    roots: dict[int, Root] = {}  # by id, because a module may define its own equality

    @uncompiled
    def route(_: Any, module: Any, owner: Any) -> Any:
        if module is None:
            return None
        if local.state.busy or sys._getframe(1).f_code is not _MODULE_CALL:
            return module.__dict__.get(_SLOT)  # set by `module.compile()`
        return MethodType(enter, module)

    class Slot:
        # Not a plain function, so that the compiler reads the attribute's value rather than tracing this.
        __get__ = staticmethod(route)

        def __set__(self, module: Any, value: Any) -> None:
            module.__dict__[_SLOT] = value
            note_change(module)

    @uncompiled
    def note_change(module: Any, *_: Any) -> None:
        if not is_dynamo_compiling():
            for root in list(roots.values()):
                if id(module) in root.members:
                    root.stale, root.calls = True, {}

    @see_through
    def enter(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return count(module, module.__dict__.get(_SLOT) or module._call_impl, args, kwargs)

    @see_through
    def count(module: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_eval_frame_callback():
            return _outside_compiler(count, module, run, args, kwargs)
        state, tally, root, call = local.state, current(), roots.get(id(module)), None
        if tally is None or not (state.is_main or _current_graph_task_id() == -1):
            return run(*args, **kwargs)
        try:
            if root is not None and root.calls:
                call = root.calls.get(root.signature(module, args, kwargs))
            if call is None or call.kind.told is not tally:
                call = _identify(tally, roots, module, args, kwargs)
            if call is not None:
                this, answer = Pass(), call.kind.recall(call.sizes)
                this.call, this.tokens = call, unmasked(kwargs["attention_mask"]) if call.masked else call.tokens
        except Exception:
            call = None
            with _counting:
                raise
        if call is None:
            return run(*args, **kwargs)
        if answer is None:
            return _observe(tally, state, this, module, run, args, kwargs)
        this.start = _get_sequence_nr()
        try:
            state.busy = True
            result = run(*args, **kwargs)
        finally:
            state.busy = False
        this.end = _get_sequence_nr()
        if this.end - this.start != call.kind.nodes and not call.root.compiled:
            call.kind.hurry()
        tally.add(answer[0], answer[1])
        _record(tally, state, this)
        return result

    def replay(run: Callable[..., Any], *args: Any) -> Any:
        if not local.state.busy and (tally := current()) is not None:
            tally.doubt(("partial", "the work that a CUDA graph replays cannot be seen"))
        return run(*args)

    def restore() -> None:
        setattr(nn.Module, _SLOT, None)
        roots.clear()
        local.state = ThreadState()

    patches.on_undo(module_hooks.register_module_module_registration_hook(note_change).remove)
    patches.on_undo(module_hooks.register_module_parameter_registration_hook(note_change).remove)
    patches.wrap(cuda.CUDAGraph, "replay", replay)
    patches.on_undo(restore)
    setattr(nn.Module, _SLOT, Slot())
    compiled.install(patches, count)


def _identify(tally: Tally, roots: dict[int, Root], module: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """None for a call that is not a model's pass."""
    if isinstance(module, _Loss) and not module._modules:  # often made anew for each step, so not remembered
        local.state.loss = type(module).__name__
        return None
    if not tally.wants_flops() or "_is_replica" in module.__dict__ or is_tracing():
        return None
    if (root := roots.get(key := id(module))) is None:
        root = roots[key] = Root()
        root.reference = weakref.ref(module, lambda _: roots.pop(key, root).release())
    if root.stale:
        root.inspect(module)
    if root.is_loss:
        local.state.loss = type(module).__name__
    # Under DDP, Lightning points `forward` at `training_step`. The passes are the calls made inside it.
    if not root.is_model or getattr(module.__dict__.get("forward"), "__name__", None) == "wrapped_forward":
        return None
    call = root.describe(module, args, kwargs)
    if call is not None and call.kind.told not in (None, tally):
        _introduce(tally, module, call)
    return call


def _observe(tally: Tally, state: ThreadState, this: Pass, module: Any, run: Any, args: Any, kwargs: Any) -> Any:
    call = this.call
    seen = Seen(call.root)
    this.counted, this.start = True, _get_sequence_nr()
    try:
        state.busy = True
        with seen.observer:
            result = run(*args, **kwargs)
    finally:
        state.busy = False
    this.end = _get_sequence_nr()
    with _counting:
        call.root.inspect(module)  # some libraries swap weights without telling torch
        call.root.compiled |= state.under_compiler
        call.kind.nodes = this.end - this.start
        tally.add(*seen.teach(call))
        if call.root.sequence_first:
            call.samples = seen.samples(args, kwargs)
        _introduce(tally, module, call)
        _record(tally, state, this)
    return result


def _record(tally: Tally, state: ThreadState, this: Pass) -> None:
    state.last = this
    if this.call.kind.trains_itself:
        tally.add_trained(this.call.samples, this.tokens)
    elif not tally.has_trained:
        tally.add_inferred(id(this.call.root), this.call.samples, this.tokens)
    if this.end > this.start:
        state.pending.append(this)
        if len(state.pending) > _MAX_PENDING:
            state.forgotten = state.pending.pop(0).end


@see_through
def _outside_compiler(count: Callable[..., Any], module: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Inside a compiled function, the compiler would take our code for the user's. Hand it back for theirs."""
    compiler, state = set_eval_frame(None), local.state
    was_under_compiler, state.under_compiler = state.under_compiler, True
    try:

        def resume(*args: Any, **kwargs: Any) -> Any:
            try:
                set_eval_frame(compiler)
                return run(*args, **kwargs)
            finally:
                set_eval_frame(None)

        return count(module, resume, args, kwargs)
    finally:
        state.under_compiler = was_under_compiler
        set_eval_frame(compiler)


def _introduce(tally: Tally, module: Any, call: Call) -> None:
    kind, trains = call.kind, call.kind.nodes > 0
    kind.told = tally
    for doubt in kind.doubts:
        tally.doubt(doubt)
    for subject in subjects(tally):
        if kind not in subject.met:
            subject.met.add(kind)
            subject.find(module, trains, kind.facts)
        subject.find_batch(call.samples, trained=False)
    if call.root.compiled:
        tally.describe(compiled=True)
    if not trains and not module.training:
        note_coverage(tally, infers=True)
