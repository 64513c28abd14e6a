"""Runs one batch under observation, and says which module did what."""

import copy
import platform
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._autograd import _get_sequence_nr
from torch.utils._pytree import tree_map_only

from e2am_track.profiler.graph import Graph
from e2am_track.profiler.inputs import batch_of, tensors_in
from e2am_track.profiler.observer import Observer
from e2am_track.profiler.optimizers import optimizer_facts, update_cost
from e2am_track.profiler.report import ComputeReport, ModuleCost
from e2am_track.profiler.roots import Root
from e2am_track.profiler.sandbox import sandbox
from e2am_track.profiler.seen import Seen
from e2am_track.profiler.subject import model_facts, name_of, unwrap
from e2am_track.profiler.tally import BACKWARD, NOTHING, Doubt, flop_totals, plus


class _Trial(Seen):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(Root().inspect(model))
        self.forward: Counter[nn.Module] = Counter()
        self.backward: Counter[nn.Module] = Counter()
        self._running = [model]
        self._turns, self._owners = [0], [model]  # from which autograd node onwards each module was the running one

    def follow(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(lambda *_: self._switch([*self._running, module]))
        module.register_forward_hook(lambda *_: self._switch(self._running[:-1]), always_call=True)

    def _switch(self, running: list[nn.Module]) -> None:
        self._running = running
        if torch._C._current_graph_task_id() == -1:
            self._turns.append(_get_sequence_nr())
            self._owners.append(running[-1])

    def credit(self, name: str, args: Sequence[Any], flops: int, bits: int) -> None:
        super().credit(name, args, flops, bits)
        self.forward[self._running[-1]] += flops

    def credit_backward(self, graph: Graph, *operator: Any) -> None:
        before = graph.cost[BACKWARD]
        graph.credit(*operator)
        if self._running[1:]:  # repeated for a checkpoint
            owner = self._running[-1]
        else:
            owner = self._owners[bisect_right(self._turns, torch._C._current_autograd_node()._sequence_nr()) - 1]
        self.backward[owner] += graph.cost[BACKWARD] - before


def run_trial(
    model: nn.Module, args: Any, kwargs: Any, loss_fn: Any, targets: tuple[Any, ...], optimizer: Any
) -> ComputeReport:
    model = unwrap(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):  # a first call would set its sizes and draw its weights
        model, optimizer = copy.deepcopy((model, optimizer))
    trial = _Trial(model)
    root = trial.root
    trains = any(each.training for each in model.modules()) and torch.is_grad_enabled()
    found: dict[str, Any] = {"loss": None if loss_fn is None else name_of(loss_fn)}
    cost, doubts, updated = NOTHING, trial.observer.doubts, set()
    with sandbox(model), torch.set_grad_enabled(trains):
        _, tokens, mask = batch_of(args, kwargs, root.axis, root.embeds)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                trial.follow(module)
        args, kwargs, targets = tree_map_only(Tensor, _detached, (args, kwargs, targets))
        start = _get_sequence_nr()
        with trial.observer:
            output = model(*args, **kwargs)
        span = (start, _get_sequence_nr())
        if loss_fn is not None:
            output = loss_fn(output, *targets)
        elif isinstance(output, Mapping) and output.get("loss") is not None:
            output = output["loss"]
        if outputs := [each for each in tensors_in([output]) if each.grad_fn is not None]:
            graph = Graph([each.grad_fn for each in outputs], [span])
            doubts |= _backward(outputs, graph, Observer(partial(trial.credit_backward, graph)))
            cost, found["loss"] = tuple(graph.cost), found["loss"] or graph.loss
            updated = {*graph.leaves, *(weight for weight in model.parameters() if weight.grad is not None)}
    if optimizer is not None:
        found["optimizer"] = optimizer_facts(optimizer)["optimizer"]
        update, doubt = update_cost(optimizer, lambda weight: weight if weight in updated else None)
        cost, doubts = plus(cost, update), doubts | {doubt} if doubt else doubts
    found |= model_facts([model]) | trial.precision() | flop_totals(plus(cost, tuple(trial.cost)))
    return ComputeReport(
        system=_system(root),
        modules=_module_costs(model, trial),
        flops_label="partial" if doubts else "counted",
        flops_reason="; ".join(sorted(reason for _, reason in doubts)) or None,
        inputs=", ".join(" × ".join(map(str, each.shape)) for each in tensors_in((args, kwargs)) if not each.is_nested),
        samples=trial.samples(args, kwargs) or None,
        tokens=(tokens if mask is None else int(mask.count_nonzero())) or None,
        macs=found.get("forward_flops", 0) // 2,
        **{name: value for name, value in found.items() if name in ComputeReport.__dataclass_fields__},
    )


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _backward(outputs: list[Tensor], graph: Graph, observer: Observer) -> set[Doubt]:
    ones = [torch.ones_like(each) for each in outputs]
    with observer:
        if graph.checkpointing:  # of the reentrant kind, which allows only this
            torch.autograd.backward(outputs, ones)
        else:  # leaves `.grad` alone, and so does not set off the hooks that would update a weight
            torch.autograd.grad(outputs, graph.leaves, ones, allow_unused=True)
    return observer.doubts | graph.doubts


def _module_costs(model: nn.Module, trial: _Trial) -> list[ModuleCost]:
    costs = [
        ModuleCost(name or "(model)", type(module).__name__, own, trial.forward[module], trial.backward[module])
        for name, module in model.named_modules()
        if (own := sum(each.numel() for each in module.parameters(recurse=False))) or trial.forward[module]
    ]
    return sorted(costs, key=lambda each: -each.forward_flops - each.backward_flops)


def _system(root: Root) -> str:
    gpus = {torch.cuda.get_device_name(weight.device) for weight in root.weights if weight.is_cuda}
    software = (f"Python {platform.python_version()}", f"torch {torch.__version__}")
    return ", ".join((*sorted(gpus), f"{platform.system()} {platform.machine()}", *software))
