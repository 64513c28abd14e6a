"""The process-wide hooks through which the profiler sees training. They are in place only while something measures."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from e2am_track.patches import Patches
from e2am_track.profiler.tally import Tally


def install(patches: Patches, current: Callable[[], Tally | None]) -> None:
    """Credit work to `current()`, which answers for the calling thread, until `patches` is undone."""
    patches.after_import("torch", lambda torch: _count_steps(torch, patches, current))


def _count_steps(torch: ModuleType, patches: Patches, current: Callable[[], Tally | None]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if (tally := current()) is not None:
            tally.step()

    patches.on_undo(register_optimizer_step_post_hook(after_step).remove)
