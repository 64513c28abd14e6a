"""Sees every backward pass, and credits its FLOPs, its loss and the samples that it trains on."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _current_graph_task_id

from e2am_track.patches import Patches
from e2am_track.profiler.fit import Sizes
from e2am_track.profiler.graph import Graph
from e2am_track.profiler.hooks import Current
from e2am_track.profiler.meter import Meter
from e2am_track.profiler.observer import Observer
from e2am_track.profiler.passes import Pass, add_batch, note_coverage, thread
from e2am_track.profiler.roots import is_real_work
from e2am_track.profiler.subject import subjects
from e2am_track.profiler.tally import Cost, Doubt, Tally
from e2am_track.profiler.uncompiled import see_through, uncompiled
from e2am_track.safety import guarded

_MAX_PLANS = 1024
_MAX_AGE = 4  # a generator's pass waits through the discriminator's backward passes for its own
_counting = guarded("counting a backward pass")


class _Plan(Meter):
    """Backward passes that follow the same kinds of forward pass, with as many nodes between and after them."""

    def __init__(self) -> None:
        super().__init__()
        self.reached: list[int] = []  # positions among the pending passes
        self.loss: str | None = None
        self.checkpointing = self.loose = False


class _Backward:
    __slots__ = ("answer", "create_graph", "graph", "keep_graph", "observer", "passes", "plan", "sizes", "tally")
    tally: Tally
    plan: _Plan
    passes: list[Pass]
    sizes: Sizes
    answer: tuple[Cost, Doubt | None] | None
    graph: Graph
    observer: Observer | None
    keep_graph: bool
    create_graph: bool


def install(patches: Patches, current: Current) -> None:
    plans: dict[tuple[Any, ...], _Plan] = {}

    @uncompiled
    def begin(*args: Any, **kwargs: Any) -> _Backward | None:
        if thread.busy or _current_graph_task_id() != -1 or (tally := current()) is None or not tally.count_flops:
            return None
        with _counting:
            return _begin(tally, plans, *args, **kwargs) if is_real_work() else None
        return None

    @see_through
    def run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (this := begin(*args, **kwargs)) is None:
            return run(*args, **kwargs)
        try:
            thread.busy = True
            if this.observer is None:
                result = run(*args, **kwargs)
            else:
                with this.observer:
                    result = run(*args, **kwargs)
        finally:
            thread.busy = False
        _end(this)
        return result

    # Both `backward` and `grad` go through this, however they were imported.
    patches.wrap(torch.autograd, "_engine_run_backward", run_backward)
    see_through(torch.autograd._engine_run_backward)


def _begin(
    tally: Tally,
    plans: dict[tuple[Any, ...], _Plan],
    outputs: Any,
    gradients: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Any,
    *_: Any,
    **__: Any,
) -> _Backward | None:
    nodes = [node for each in outputs if (node := each.grad_fn if isinstance(each, torch.Tensor) else each.node)]
    if not nodes:
        return None
    newest = max([node._sequence_nr() for node in nodes])
    this = _Backward()
    this.tally, this.keep_graph, this.create_graph, this.observer = tally, keep_graph, create_graph, None
    this.passes = passes = [each for each in thread.pending if each.start <= newest]
    key: list[Any] = [create_graph, len(inputs), nodes[0].name()]
    if inputs and isinstance(inputs[0], torch.nn.Parameter):
        key.append(id(inputs[0]))
    end = passes[0].start if passes else newest
    for each in passes:
        key += (each.kind, each.start - end)
        end = each.end
    key.append(newest - end)
    if not passes and thread.last is not None:  # it ran under a reentrant checkpoint, which records nothing
        key.append(thread.last.kind)
    if (plan := plans.get(frozen := tuple(key))) is None:
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plan = plans[frozen] = _Plan()
    this.plan, this.sizes = plan, _sizes(plan, passes)
    this.answer = plan.recall(this.sizes)
    if this.answer is None or any(each.answer is None and each.kind.varies for each in passes):
        this.graph = graph = Graph(nodes, [(each.start, each.end) for each in passes], thread.forgotten)
        graph.builds_graph, graph.second_order = create_graph, any(each.differentiated for each in passes)
        this.observer = Observer(graph.credit)
        if (reached := sorted(graph.reached)) != plan.reached:
            this.plan = plan = plans[frozen] = _Plan()
            plan.reached = reached
            this.sizes = _sizes(plan, passes)
    return this


def _sizes(plan: _Plan, passes: list[Pass]) -> Sizes:
    if len(plan.reached) == 1:
        return passes[plan.reached[0]].sizes
    if not passes and thread.last is not None:
        return thread.last.sizes
    return tuple([size for position in plan.reached for size in passes[position].sizes])


@uncompiled
def _end(this: _Backward) -> None:
    with _counting:
        tally, plan = this.tally, this.plan
        reached = [this.passes[position] for position in plan.reached]
        if this.observer is not None:
            graph = this.graph
            cost = tuple(graph.cost)
            plan.doubts = tuple({*plan.doubts, *graph.doubts, *this.observer.doubts})
            plan.loss, plan.checkpointing, plan.loose = graph.loss, graph.checkpointing, graph.loose
            wary, settled = any(each.kind.wary for each in reached), any(each.root.compiled for each in reached)
            doubt = plan.learn(this.sizes, cost, wary, settled)
        elif this.answer is not None:
            cost, doubt = this.answer
        tally.add(cost)
        if doubt is not None:
            tally.doubt(doubt)
        trained = reached or ([thread.last] if plan.checkpointing and thread.last else [])
        samples = 0 if this.create_graph or not trained else _add_samples(tally, trained)
        if this.observer is not None or tally.subject is None or plan not in tally.subject.met:
            _introduce(tally, plan, samples)
        _retire(this, reached)


def _introduce(tally: Tally, plan: _Plan, samples: int) -> None:
    for doubt in plan.doubts:
        tally.doubt(doubt)
    if plan.checkpointing:
        tally.describe(checkpointing=True)
    if plan.loose:
        note_coverage(tally, loose=True)
    for subject in subjects(tally):
        subject.met.add(plan)
        subject.find_batch(samples, trained=True)
        subject.find_loss(thread.loss or plan.loss)


def _add_samples(tally: Tally, reached: list[Pass]) -> int:
    """Those that entered the first model. Later models, and later turns of a recurrence, see the same ones again."""
    first = reached[0]
    if len(reached) > 1:  # an embedding cannot tell its batch from its length, but a sequence-first layer after it can
        first.samples = next((each.samples for each in reached if each.root.axis), first.samples)
    samples = first.samples
    for each in reached:
        if each is first or (each.is_data and each.root is first.root):
            add_batch(tally, each, tally.add_trained)
        each.samples = each.tokens = 0  # a retained graph may be reached again
    return samples


def _retire(this: _Backward, reached: list[Pass]) -> None:
    if not this.keep_graph and len(reached) == len(thread.pending):
        thread.pending.clear()
        return
    for each in this.passes:
        each.age += 1
    for each in reached:
        each.differentiated |= this.create_graph
        if not this.keep_graph:
            each.age = _MAX_AGE + 1
    for each in this.passes:
        if each.age > _MAX_AGE:
            thread.forgotten = max(thread.forgotten, each.end)
    waiting = [each for each in thread.pending if each.age <= _MAX_AGE]
    thread.pending.clear()
    thread.pending.extend(waiting)
