"""The Trainer's place among torchrun's processes, and the little that they exchange besides gradients."""

import atexit
import os
from typing import Any

import torch
from torch import distributed, nn

from e2am_track.trainer.scores import Totals


def choose_device(name: str | None, model: nn.Module) -> torch.device:
    """Unnamed: where the model is if that is not the CPU, else the best there is. A rank takes its own card."""
    placed = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    if name is None or name.lower() == "auto":
        if placed.type != "cpu":
            return placed
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if name.isdigit() else name.lower())
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count()))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from None


class World:
    """A single process unless a launcher or the script has set up several."""

    def __init__(self, device: torch.device, joins: bool) -> None:
        self._device = device
        joins = joins and distributed.is_available()
        is_launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if joins and is_launched and not distributed.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        joins = joins and distributed.is_initialized()
        self.rank: int = distributed.get_rank() if joins else 0
        self.size: int = distributed.get_world_size() if joins else 1

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.size == 1 or any(hasattr(module, "no_sync") for module in model.modules()):
            return model
        return nn.parallel.DistributedDataParallel(model, [self._device] if self._device.type == "cuda" else None)

    def share_buffers(self, model: nn.Module) -> None:
        """The ranks have different batch statistics after a forward pass, and the first rank is the one that saves."""
        for buffer in model.buffers() if self.size > 1 else ():
            if buffer.is_floating_point() and buffer.is_contiguous():
                distributed.broadcast(buffer, 0)

    def add_up(self, totals: Totals) -> Totals:
        """A rank that had no batch has fewer keys."""
        added: Totals = {}
        for each in self._gather(totals):
            added |= {name: added.get(name, 0) + total for name, total in each.items()}
        return added

    def any(self, flag: bool) -> bool:
        return any(self._gather(flag))

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values
