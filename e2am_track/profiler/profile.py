"""`e2am.profile`: the compute of one batch, without a run."""

from collections.abc import Callable
from typing import Any

from e2am_track.profiler.hooks import check_torch
from e2am_track.profiler.report import ComputeReport
from e2am_track.safety import require


def profile(
    model: Any,
    /,
    *inputs: Any,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    optimizer: Any = None,
    **named_inputs: Any,
) -> ComputeReport:
    """Count the FLOPs and bit-operations of `model(*inputs, **named_inputs)`. Print the result to read it.

    A model in training mode is also run backward, from `loss_fn(output, target)` if that is given, else from its own
    `loss` or from all its outputs. `optimizer` adds the cost of an update, which is not made. The model, its
    gradients, the inputs and the random generators are left as they were.
    """
    require("torch", "torch")
    import torch

    check_torch(torch)
    from e2am_track.profiler.trial import run_trial

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"profile() needs a torch.nn.Module, not {type(model).__name__}; use monitor() for others.")
    if not inputs and not named_inputs:
        raise TypeError("profile() needs an example input, as in profile(model, torch.randn(8, 3, 224, 224)).")
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}.")
    if target is not None and loss_fn is None:
        raise ValueError("target is passed to loss_fn, which was not given.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    return run_trial(model, inputs, named_inputs, loss_fn, () if target is None else (target,), optimizer)
