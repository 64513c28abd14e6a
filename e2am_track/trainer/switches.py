"""The settings that change how a model runs or an optimizer steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from e2am_track.patches import Patches


def autocast_type(mixed_precision: str, device: torch.device) -> torch.dtype | None:
    """`true` is bf16, which needs no loss scaling, except on GPUs that would only emulate it."""
    if mixed_precision == "true":
        is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
        return torch.float16 if is_old_gpu or device.type == "mps" else torch.bfloat16
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision)


def set_learning_rate(optimizer: Any, learning_rate: float) -> None:
    """Of the first group. The others keep their ratio to it."""
    groups = optimizer.param_groups
    first = float(groups[0].get("initial_lr", groups[0]["lr"]))
    if first != learning_rate:
        if "initial_lr" in groups[0]:
            raise ValueError("learning_rate cannot change an optimizer that has a scheduler. Set it on the optimizer.")
        for group in groups:
            group["lr"] = learning_rate * (group["lr"] / first if first else 1.0)


def fuse(optimizer: Any) -> None:
    if "fused" not in optimizer.defaults:
        raise ValueError(f"fused_optimizer needs Adam, AdamW, SGD or Adagrad, not {type(optimizer).__name__}.")
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    optimizer._step_supports_amp_scaling = True  # as its constructor would have; spares GradScaler a wait every step


def allow_tf32(patches: Patches) -> None:
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9 there are two settings. The older sets both, but raises if it is read while they differ.
    newer = getattr(matmul, "fp32_precision", None)
    if newer == "tf32" if newer else matmul.allow_tf32:
        return
    if newer:
        patches.on_undo(lambda: setattr(matmul, "fp32_precision", newer))
    patches.on_undo(lambda: setattr(matmul, "allow_tf32", False))
    matmul.allow_tf32 = True


def checkpoint_blocks(model: nn.Module, patches: Patches) -> None:
    """Recompute the activations of the model's blocks during the backward pass, rather than keep them."""
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers, which renamed these in version 5
        name = f"{'activation' if hasattr(model, 'activation_checkpointing_enable') else 'gradient'}_checkpointing"
        if not getattr(model, f"is_{name}"):
            getattr(model, f"{name}_enable")({"use_reentrant": False})
            patches.on_undo(getattr(model, f"{name}_disable"))
        return
    if not (blocks := list(dict.fromkeys(_blocks(model)))):
        raise ValueError("activation_checkpointing needs blocks of layers inside an nn.Sequential or nn.ModuleList.")
    for block in blocks:
        if "forward" not in vars(block):
            block.forward = partial(_checkpointed, block)
            patches.on_undo(partial(delattr, block, "forward"))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    is_stack = isinstance(module, nn.Sequential | nn.ModuleList)
    for child in module.children():
        is_block = (
            is_stack and not isinstance(child, nn.ModuleList | nn.ModuleDict) and any(True for _ in child.children())
        )
        yield from [child] if is_block else _blocks(child)


def _checkpointed(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(block).forward, block, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    if torch.compiler.is_compiling():  # which recomputes without side effects
        return checkpoint(forward, *args, use_reentrant=False)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (_kept([]), _kept(_statistics(block))))


def _statistics(block: nn.Module) -> list[torch.Tensor]:
    norms = (module for module in block.modules() if getattr(module, "track_running_stats", False))
    return [buffer for norm in norms for buffer in norm.buffers()]


@contextmanager
def _kept(buffers: list[torch.Tensor]) -> Iterator[None]:
    """Batch statistics would otherwise take in each batch twice."""
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.data.copy_(value)
