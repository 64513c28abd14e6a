"""The process-wide hooks through which the profiler sees training. They are in place only while something measures."""

from collections.abc import Callable
from types import ModuleType

from e2am_track.patches import Patches
from e2am_track.profiler.tally import Demand, Tally

Current = Callable[[], Tally | None]


def check_torch(torch: ModuleType) -> None:
    """In older releases, watching operators makes a compiled model run eagerly from then on."""
    if torch.__version__ < "2.9.0a0":  # torch's version compares as a version
        raise ImportError(f"Counting FLOPs needs torch 2.9 or later, and this is {torch.__version__}.")


def install(patches: Patches, current: Current) -> None:
    """Credit work to `current()`, which answers for the calling thread, until `patches` is undone."""

    def count_steps(torch: ModuleType) -> None:
        from e2am_track.profiler import steps

        steps.install(patches, current)

    def count_flops(torch: ModuleType) -> None:
        check_torch(torch)
        from e2am_track.profiler import backward, passes

        passes.install(patches, current)
        backward.install(patches, current)

    def count_estimators() -> None:
        from e2am_track.profiler import estimators

        estimators.install(patches, current)

    patches.on_undo(Demand.wanted.clear)
    patches.on_undo(Demand.unmet.clear)
    patches.after_import("torch", count_steps)
    Demand.unmet.update(flops=lambda: patches.after_import("torch", count_flops), estimators=count_estimators)
    if (tally := current()) is not None and tally.count_flops:
        Demand.wanted.add("flops")
    for hooks in list(Demand.wanted):
        Demand.ask(hooks)
