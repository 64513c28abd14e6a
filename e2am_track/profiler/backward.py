"""Sees every backward pass, and credits its FLOPs, its loss and the samples that it trains on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _current_graph_task_id
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from e2am_track.patches import Patches
from e2am_track.profiler.fit import Sizes
from e2am_track.profiler.graph import Graph
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.meter import Answer, Meter
from e2am_track.profiler.observer import Observer
from e2am_track.profiler.roots import is_tracing
from e2am_track.profiler.subject import note_coverage, subjects
from e2am_track.profiler.tally import Tally, pack
from e2am_track.profiler.threads import Pass, ThreadState, local
from e2am_track.profiler.uncompiled import see_through, uncompiled
from e2am_track.safety import guarded

_MAX_PLANS = 1024
_MAX_AGE = 4  # a generator's pass waits through the discriminator's backward passes for its own
_counting = guarded("counting a backward pass")


class _Plan(Meter):
    """Backward passes that follow the same kinds of forward pass, with as many nodes between and after them."""

    def __init__(self, reached: list[int]) -> None:
        super().__init__()
        self.reached = reached  # positions among the pending passes
        self.loss: str | None = None
        self.checkpointing = self.loose = False

    def sizes(self, passes: list[Pass], state: ThreadState) -> Sizes:
        if not passes and state.last is not None:  # it ran under a reentrant checkpoint, which records nothing
            return state.last.call.sizes
        return tuple([size for position in self.reached for size in passes[position].call.sizes])


_Plans = dict[tuple[Any, ...], _Plan]


class _Backward:
    __slots__ = ("answer", "create_graph", "graph", "keep_graph", "observer", "passes", "plan", "sizes", "tally")
    tally: Tally
    plan: _Plan
    passes: list[Pass]
    sizes: Sizes
    answer: Answer | None
    graph: Graph
    observer: Observer | None  # None if the answer is from memory
    keep_graph: bool
    create_graph: bool


def install(patches: Patches, current: Current) -> None:
    plans: _Plans = {}

    @uncompiled
    def begin(state: ThreadState, args: tuple[Any, ...]) -> _Backward | None:
        if state.busy or (tally := current()) is None or not tally.wants_flops():
            return None
        if not (state.is_main or _current_graph_task_id() == -1) or is_tracing():
            return None
        try:
            return _begin(tally, state, plans, args)
        except Exception:
            with _counting:
                raise
        return None

    @see_through
    def run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = local.state
        # Most steps have one pass and one loss, as the step before did.
        if len(state.pending) == 1 and not (state.busy or args[2] or args[4] or get_eval_frame_callback()):
            only = state.pending[0]
            plan = only.call.kind.plans.get(_offset(args[0], only))
            if plan and (tally := current()) and plan.told is tally and (answer := plan.recall(only.call.sizes)):
                try:
                    state.busy = True
                    result = run(*args, **kwargs)
                finally:
                    state.busy, state.pending = False, []
                tally.add(answer[0], answer[1])
                tally.add_trained(only.call.samples, only.tokens)
                return result
        this, was_busy = begin(state, args), state.busy
        try:
            state.busy = True
            if this is None or this.observer is None:
                result = run(*args, **kwargs)
            else:
                with this.observer:
                    result = run(*args, **kwargs)
        finally:
            state.busy = was_busy
        if this is not None:
            _end(this, state)
        return result

    # Both `backward` and `grad` go through this, however they were imported.
    patches.wrap(torch.autograd, "_engine_run_backward", run_backward)
    see_through(torch.autograd._engine_run_backward)


def _offset(outputs: Any, only: Pass) -> tuple[type, int] | None:
    """Where a single loss is, from the end of a fresh pass."""
    if len(outputs) != 1 or only.age or only.counted or (node := getattr(outputs[0], "grad_fn", None)) is None:
        return None
    return type(node), node._sequence_nr() - only.end


def _begin(tally: Tally, state: ThreadState, plans: _Plans, args: tuple[Any, ...]) -> _Backward | None:
    this = _Backward()
    outputs, _, this.keep_graph, this.create_graph, inputs = args[:5]
    nodes, newest = [], -1
    for output in outputs:
        if (node := output.grad_fn if isinstance(output, Tensor) else output.node) is not None:
            nodes.append(node)
            newest = max(newest, node._sequence_nr())
    if not nodes:
        return None
    passes = state.pending
    if passes and passes[-1].start > newest:
        passes = [each for each in passes if each.start <= newest]
    # Which weights it is asked for matters, but activations are new objects at every step.
    asked = bool(inputs) and (len(inputs), isinstance(inputs[0], torch.nn.Parameter) and id(inputs[0]))
    parts = [this.create_graph, asked, type(nodes[0]), not passes and state.last and state.last.call.kind]
    later, varies = newest, False
    for each in passes[::-1]:
        parts += (each.call.kind, later - each.end)
        later, varies = each.start, varies or (each.counted and each.call.kind.varies)
    key = tuple(parts)
    this.tally, this.passes, this.observer, this.answer = tally, passes, None, None
    if (plan := plans.get(key)) is not None:
        this.sizes = passes[0].call.sizes if plan.reached == [0] else plan.sizes(passes, state)
        this.plan, this.answer = plan, plan.recall(this.sizes)
        alone = len(state.pending) == 1 and plan.reached == [0] and not (inputs or this.create_graph)
        if alone and (offset := _offset(outputs, passes[0])):
            passes[0].call.kind.plans[offset] = plan
    if this.answer is None or varies:
        this.graph = graph = Graph(nodes, [(each.start, each.end) for each in passes], state.forgotten)
        graph.builds_graph, graph.second_order = this.create_graph, any(each.differentiated for each in passes)
        this.observer = Observer(graph.credit)
        if plan is None or sorted(graph.reached) != plan.reached:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            for each in passes:
                each.call.kind.plans.clear()
            this.plan = plans[key] = _Plan(sorted(graph.reached))
            this.sizes = this.plan.sizes(passes, state)
    return this


@uncompiled
def _end(this: _Backward, state: ThreadState) -> None:
    try:
        tally, plan, passes = this.tally, this.plan, this.passes
        reached = passes if len(plan.reached) == len(passes) else [passes[position] for position in plan.reached]
        tally.add(*(this.answer if this.observer is None else _teach(this, this.observer, reached)))  # type: ignore[misc]
        samples = 0
        if reached and not this.create_graph:
            samples = _add_samples(tally, reached)
        elif plan.checkpointing and not reached and state.last is not None:
            tally.add_trained(samples := state.last.call.samples, state.last.tokens)
        if this.observer is not None or plan.told is not tally:
            _introduce(tally, plan, samples, state.loss)
        if this.keep_graph or len(reached) < len(state.pending):
            _retire(this, reached, state)
        else:
            state.pending = []
    except Exception:
        with _counting:
            raise


def _teach(this: _Backward, observer: Observer, reached: list[Pass]) -> Answer:
    plan, graph = this.plan, this.graph
    plan.doubts |= graph.doubts | observer.doubts
    plan.loss, plan.checkpointing, plan.loose = graph.loss, graph.checkpointing, graph.loose
    wary, settled = any(each.call.kind.wary for each in reached), any(each.call.root.compiled for each in reached)
    return pack(graph.cost), plan.learn(this.sizes, tuple(graph.cost), wary, settled)


def _introduce(tally: Tally, plan: _Plan, samples: int, loss_module: str | None) -> None:
    plan.told = tally
    for doubt in plan.doubts:
        tally.doubt(doubt)
    if plan.checkpointing:
        tally.describe(checkpointing=True)
    if plan.loose:
        note_coverage(tally, loose=True)
    for subject in subjects(tally):
        subject.find_batch(samples, trained=True)
        subject.find_loss(loss_module or plan.loss)


def _add_samples(tally: Tally, reached: list[Pass]) -> int:
    """Those that entered the first model. Later models, and later turns of a recurrence, see the same ones again."""
    first = reached[0].call
    samples = first.samples
    if len(reached) > 1 and not first.root.axis:
        # An embedding cannot tell its batch from its length, but a sequence-first layer after it can.
        samples = next((each.call.samples for each in reached if each.call.root.axis), samples)
    for each in reached:
        call = each.call
        if not each.trained and (each is reached[0] or (call.is_data and call.root is first.root)):
            tally.add_trained(samples if call is first else call.samples, each.tokens)
        each.trained = True  # a retained graph may be reached again
    return samples


def _retire(this: _Backward, reached: list[Pass], state: ThreadState) -> None:
    for each in reached:
        each.differentiated |= this.create_graph
        if not this.keep_graph:
            each.age = _MAX_AGE
    for each in this.passes:
        each.age += 1
        if each.age > _MAX_AGE:
            state.forgotten = max(state.forgotten, each.end)
    state.pending = [each for each in state.pending if each.age <= _MAX_AGE]
