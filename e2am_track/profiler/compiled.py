"""Sees the graphs of a compiled function, into which the compiler has folded the model's call.

Compiled code finds each graph under a global name. We put a counting stand-in under that name, and the graph back.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn

from e2am_track.patches import Patches
from e2am_track.profiler.threads import local
from e2am_track.profiler.uncompiled import see_through, uncompiled
from e2am_track.safety import guarded

_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


class CompiledGraph(nn.Module):
    """Stands for the model in a graph, whose arguments are the weights, the buffers and the batch, in any order."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        super().__init__()
        weights = [each for each in args if isinstance(each, nn.Parameter)]
        self.held = [weakref.ref(weight) for weight in weights]
        self.training = torch.is_grad_enabled()
        self.batch = [
            position
            for position, each in enumerate(args)
            if isinstance(each, torch.Tensor)
            and not isinstance(each, nn.Parameter)
            and not hasattr(each, "_dynamo_static_input_type")
        ]

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (weight for each in self.held if (weight := each()) is not None)


def install(patches: Patches, call: Callable[..., Any]) -> None:
    """`call(module, run, args, kwargs)` counts and runs one pass."""
    replaced: list[tuple[dict[str, Any], str]] = []

    def replace(scope: dict[str, Any], name: str) -> None:
        if name.startswith("__compiled_fn") and name in scope:
            scope[name] = _counted(scope[name], call)
            replaced.append((scope, name))

    def restore() -> None:
        for scope, name in replaced:
            if name in scope:
                scope[name] = scope[name].graph

    def start(dynamo: ModuleType) -> None:
        create = dynamo.utils.CleanupHook.create

        def create_counted(scope: dict[str, Any], name: str, value: Any) -> Any:
            hook = create(scope, name, value)
            with guarded("hooking into a compiled graph"):
                replace(scope, name)
            return hook

        patches.on_undo(restore)
        patches.on_undo(lambda: setattr(dynamo.utils.CleanupHook, "create", staticmethod(create)))
        dynamo.utils.CleanupHook.create = staticmethod(create_counted)
        for hooks in list(dynamo.utils.CleanupManager.instance.values.values()):
            for hook in hooks:
                replace(hook.scope, hook.name)

    patches.after_import("torch._dynamo", start)


def _counted(graph: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    models: list[CompiledGraph | None] = []

    @uncompiled
    def prepare(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if local.state.busy:
            return None
        if not models:
            weighty = any(isinstance(each, nn.Parameter) or getattr(each, "requires_grad", False) for each in args)
            models.append(CompiledGraph(args) if weighty and not _in_optimizer(sys._getframe()) else None)
        if (model := models[0]) is None:
            return None
        return model, see_through(lambda *_: graph(*args)), tuple([args[position] for position in model.batch]), {}

    @see_through
    def counted(*args: Any) -> Any:
        prepared = prepare(args)
        return graph(*args) if prepared is None else call(*prepared)

    counted.graph = graph  # type: ignore[attr-defined]
    return counted


def _in_optimizer(frame: FrameType | None) -> bool:
    """In its update, that is, rather than in the closure that it calls, which records gradients."""
    while frame is not None and frame.f_code is not _OPTIMIZER_STEP:
        frame = frame.f_back
    return frame is not None and not torch.is_grad_enabled()
