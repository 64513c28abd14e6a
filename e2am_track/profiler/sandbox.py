"""Lets a model run once and leaves no trace on it."""

import random
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from e2am_track.profiler.threads import local

_CONTAINERS = (dict, OrderedDict, list, set)


@contextmanager
def sandbox(model: nn.Module) -> Iterator[None]:
    """Afterwards buffers, gradients, attributes, hooks and random generators are as before. No open run sees it."""
    with ExitStack() as stack:
        devices = {weight.device for weight in model.parameters()}
        for kind in {"cpu", *(device.type for device in devices)} - {"meta"}:
            indices = [device.index or 0 for device in devices if device.type == kind != "cpu"]
            stack.enter_context(torch.random.fork_rng(indices, device_type=kind))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(setattr, local.state, "busy", local.state.busy)
        local.state.busy = True
        for weight in model.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(_stand_in(module))
            else:
                for buffer in module.buffers(recurse=False):
                    stack.callback(buffer.data.copy_, buffer.clone())
        yield


@contextmanager
def _stand_in(module: nn.Module) -> Iterator[None]:
    """Copies take the changes. Writing old values back would spoil a graph that is waiting for its backward pass."""
    own = vars(module)
    before = dict(own)
    try:
        own.update({name: value.copy() for name, value in before.items() if type(value) in _CONTAINERS})
        module._buffers.update({name: value.clone() for name, value in module._buffers.items() if value is not None})
        if getattr(module, "max_norm", None) is not None and "weight" in module._parameters:  # rescaled in place
            module._parameters["weight"] = nn.Parameter(module.weight.detach().clone(), module.weight.requires_grad)
        yield
    finally:
        own.clear()
        own.update(before)
