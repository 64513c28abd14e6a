"""Sees every outermost module call, and credits its FLOPs: counted the first times, remembered afterwards.

`Module.__call__` asks for `self._compiled_call_impl` before anything else, and we answer for the whole class. So no
model need be named or found, nothing is stored on one to be pickled or copied, and the compiler, which goes straight to
`forward`, has nothing of ours to trace or guard on. Forward hooks fail on all three counts.
"""

import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch._C import _current_graph_task_id
from torch._C._autograd import _get_sequence_nr
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_hooks

from e2am_track.patches import Patches
from e2am_track.profiler import compiled
from e2am_track.profiler.fit import Sizes
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.inputs import batch_of, describe
from e2am_track.profiler.observer import Observer
from e2am_track.profiler.readback import read_later
from e2am_track.profiler.roots import Kind, Root, batch_of_running_layer, is_real_work
from e2am_track.profiler.subject import precision_facts, subjects
from e2am_track.profiler.tally import BACKWARD, FORWARD, NOTHING, Cost, Doubt, Tally
from e2am_track.profiler.uncompiled import see_through, uncompiled
from e2am_track.records.document import Scalar
from e2am_track.safety import guarded

_SLOT = "_compiled_call_impl"
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_MAX_KINDS, _MAX_PENDING = 256, 4096
_LOOSE = ("partial", "part of the model runs outside any module's call, which is seen only in training")
_FUSED = ("partial", "a compiled model ran no matrix product that could be seen")
_UNOBSERVED = nullcontext()
_requires_grad = attrgetter("requires_grad")
_counting = guarded("counting a forward pass")


class Pass:
    """One call of a model. Its autograd nodes are those numbered from `start` up to `end`."""

    __slots__ = (
        "age",
        "answer",
        "differentiated",
        "end",
        "is_data",
        "kind",
        "root",
        "samples",
        "sizes",
        "start",
        "tokens",
    )
    kind: Kind
    root: Root
    sizes: Sizes
    answer: tuple[Cost, Doubt | None] | None  # None if it is counted as it runs
    start: int
    end: int
    age: int  # backward passes since
    differentiated: bool  # by a backward pass that made nodes of its own
    is_data: bool  # its inputs are not another pass's results
    samples: int
    tokens: int | Callable[[], int | None]


class _Thread(threading.local):
    busy = False  # inside a pass, forward or backward
    forgotten = 0  # autograd nodes numbered below this belong to passes that are no longer pending
    loss: str | None = None  # the loss module that was called last
    last: Pass | None = None

    def __init__(self) -> None:
        self.pending: deque[Pass] = deque()  # passes that a backward pass may yet reach


thread = _Thread()


def install(patches: Patches, current: Current) -> None:
    passes = _Passes(current)

    @uncompiled
    def route(_: Any, module: Any, owner: Any = None) -> Any:
        if module is None:
            return None
        own = module.__dict__.get(_SLOT)  # set by `module.compile()`
        if thread.busy or sys._getframe(1).f_code is not _MODULE_CALL:
            return own
        return partial(passes.call, module, own or module._call_impl)

    class Slot:
        # Not a plain function, so that the compiler reads the attribute's value rather than tracing this.
        __get__ = staticmethod(route)

        def __set__(self, module: Any, value: Any) -> None:
            module.__dict__[_SLOT] = value
            passes.generation += 1

    def restore() -> None:
        setattr(nn.Module, _SLOT, None)
        thread.pending.clear()
        thread.last = thread.loss = None

    thread.forgotten = 0
    patches.on_undo(module_hooks.register_module_module_registration_hook(passes.note_change).remove)
    patches.on_undo(module_hooks.register_module_parameter_registration_hook(passes.note_change).remove)
    patches.on_undo(restore)
    setattr(nn.Module, _SLOT, Slot())
    compiled.install(patches, passes.call, lambda: thread.busy)


class _Passes:
    def __init__(self, current: Current) -> None:
        self.current = current
        self.generation = 0
        self._roots: dict[int, tuple[Root, weakref.ref[Any]]] = {}  # by id: a module may define its own equality

    @uncompiled
    def note_change(self, *_: Any) -> None:
        if not is_dynamo_compiling():
            self.generation += 1

    @see_through
    def call(self, module: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiler = set_eval_frame(None)  # inside a compiled function, it would take our own code for the user's
        try:
            this = None
            if (tally := self.current()) is not None and tally.count_flops:
                with _counting:
                    this = self._begin(tally, module, args, kwargs)
            if tally is None or this is None:
                set_eval_frame(compiler)
                return run(*args, **kwargs)
            seen = Seen(this.root) if this.answer is None else None
            try:
                thread.busy = True
                with _UNOBSERVED if seen is None else seen.observer:
                    try:
                        set_eval_frame(compiler)
                        result = run(*args, **kwargs)
                    finally:
                        set_eval_frame(None)
            finally:
                thread.busy = False
            with _counting:
                if seen is not None and this.root.sequence_first:
                    this.samples = seen.samples(args, kwargs)
                self._end(tally, module, this, seen)
            return result
        finally:
            set_eval_frame(compiler)

    def _root(self, module: Any) -> Root:
        key, roots = id(module), self._roots
        if (entry := roots.get(key)) is None:
            entry = roots[key] = (Root(module, self.generation), weakref.ref(module, lambda _: roots.pop(key, None)))
        elif entry[0].generation != self.generation or entry[0].lazy:
            entry[0].inspect(module, self.generation)
        return entry[0]

    def _begin(self, tally: Tally, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass | None:
        own = module.__dict__
        # Checkpointing calls modules during backward, and on a GPU it does so on another thread.
        if _current_graph_task_id() != -1 or not is_real_work() or "_is_replica" in own:
            return None
        root = self._root(module)
        if not root.is_model:
            if root.is_loss:
                thread.loss = type(module).__name__
            return None
        # Under DDP, Lightning points `forward` at `training_step`. The passes are the calls made inside it.
        if root.is_wrapper or getattr(own.get("forward"), "__name__", None) == "wrapped_forward":
            return None
        key: list[Any] = []
        sizes: list[int] = []
        describe(args, key, sizes)
        if kwargs:
            key += kwargs
            describe(kwargs.values(), key, sizes)
        this = Pass()
        this.is_data = not any(_requires_grad(each) for each in args if isinstance(each, torch.Tensor))
        recording = torch.is_grad_enabled()
        key += (module.training, recording, root.switches.get("gradient_checkpointing"))
        if weights := root.weights:
            first = weights[0]
            if first.is_meta:
                return None
            key += (first.dtype, first.device, recording and bytes(map(_requires_grad, weights)))
        if torch._C._is_any_autocast_enabled():
            key.append(torch.get_autocast_dtype(weights[0].device.type if weights else "cpu"))
        if (kind := root.kinds.get(frozen := tuple(key))) is None:
            if len(root.kinds) >= _MAX_KINDS:
                root.kinds.clear()
            kind = root.kinds[frozen] = Kind(root)
        this.root, this.kind, this.sizes, this.age, this.differentiated = root, kind, tuple(sizes), 0, False
        this.answer = kind.recall(this.sizes)
        this.samples, tokens = batch_of(args, kwargs, root.axis, root.embeds)
        this.tokens = tokens if isinstance(tokens, int) else read_later(tokens)
        this.start = _get_sequence_nr()
        return this

    def _end(self, tally: Tally, module: Any, this: Pass, seen: "Seen | None") -> None:
        this.end = _get_sequence_nr()
        kind, nodes = this.kind, this.end - this.start
        if seen is not None:
            cost, doubt = seen.teach(this)
            kind.nodes = nodes
        elif this.answer is not None:
            cost, doubt = this.answer
            if nodes != kind.nodes and not this.root.compiled:
                kind.hurry()
        tally.add(cost)
        if doubt is not None:
            tally.doubt(doubt)
        if seen is not None or tally.subject is None or kind not in tally.subject.met:
            _introduce(tally, module, this, trains=nodes > 0)
        if cost[BACKWARD]:  # it ran its own backward pass
            add_batch(tally, this, tally.add_trained)
        elif not tally.has_trained:
            add_batch(tally, this, partial(tally.add_inferred, kind.model))
        thread.last = this
        if nodes:
            thread.pending.append(this)
            if len(thread.pending) > _MAX_PENDING:
                thread.forgotten = thread.pending.popleft().end


def add_batch(tally: Tally, this: Pass, add: Callable[[int, int], None]) -> None:
    if isinstance(this.tokens, int):
        add(this.samples, this.tokens)
    else:
        add(this.samples, 0)
        tally.later(this.tokens, partial(add, 0))


def _introduce(tally: Tally, module: Any, this: Pass, trains: bool) -> None:
    kind = this.kind
    for doubt in kind.doubts:
        tally.doubt(doubt)
    for subject in subjects(tally):
        if kind not in subject.met:
            subject.met.add(kind)
            subject.find(module, trains, kind.facts)
        subject.find_batch(this.samples, trained=False)
    if not trains and not module.training:
        note_coverage(tally, infers=True)


def note_coverage(tally: Tally, infers: bool = False, loose: bool = False) -> None:
    """Weights used outside any module are found through the backward pass, which a validation pass lacks."""
    for each, subject in zip(tally.chain(), subjects(tally), strict=True):
        subject.infers |= infers
        subject.loose |= loose
        if subject.infers and subject.loose:
            each.doubt(_LOOSE)


class Seen:
    """The operators of one pass."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self._layer_batch: int | None = None
        self.observer = Observer(self.credit)
        self.cost = list(NOTHING)
        self._by_type: Counter[tuple[torch.device, torch.dtype]] = Counter()

    def credit(self, name: str, args: Sequence[Any], flops: int, bits: int) -> None:
        part = FORWARD if _current_graph_task_id() == -1 else BACKWARD
        self.cost[part] += flops
        self.cost[part + 1] += flops * bits
        self._by_type[args[0].device, args[0].dtype] += flops
        if self.root.sequence_first and self._layer_batch is None:
            self._layer_batch = batch_of_running_layer()

    def samples(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Settles which axis the batch is on, now that the layers have shown it."""
        if self._layer_batch is None:
            return batch_of(args, kwargs, self.root.axis, embeds=False)[0]
        sizes = [batch_of(args, kwargs, axis, embeds=False)[0] for axis in (0, 1)]
        if sizes.count(self._layer_batch) == 1:
            self.root.axis = sizes.index(self._layer_batch)
        return sizes[self.root.axis]

    def precision(self) -> dict[str, Scalar]:
        if not self._by_type:
            return {}
        device, dtype = self._by_type.most_common(1)[0][0]
        autocast = torch.is_autocast_enabled(device.type) or all(each.dtype != dtype for each in self.root.weights)
        return precision_facts(device, dtype, autocast and dtype in (torch.float16, torch.bfloat16))

    def teach(self, this: Pass) -> tuple[Cost, Doubt | None]:
        kind, root, cost = this.kind, this.root, tuple(self.cost)
        kind.doubts = tuple({*kind.doubts, *root.doubts, *self.observer.doubts})
        if root.compiled and not any(cost) and any(weight.ndim > 1 for weight in root.weights):
            kind.doubts += (_FUSED,)
        kind.facts = kind.facts or self.precision()
        kind.wary |= self.observer.value_dependent
        # A compiled model may replay a CUDA graph, in which a recount would see nothing.
        return cost, kind.learn(this.sizes, cost, kind.wary, settled=root.compiled)
