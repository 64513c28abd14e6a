"""The changes that `--measure` tries, and what each does to the result of training."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from e2am_track.config import TrainingSettings

NUMERICS, OPTIMISATION, ROUNDING = "numerics", "optimisation", "rounding"


@dataclass(frozen=True)
class Change:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    alters: tuple[str, ...] = ()
    kind: str = "training"


BASELINE = Change("as it is")
INFERENCE = Change("inference", {"compile": False}, kind="inference")
INT8 = Change("inference in int8", {"compile": False, "mixed_precision": "false"}, (NUMERICS,), "int8")


def changes_for(base: TrainingSettings, facts: dict[str, Any]) -> Iterator[Change]:
    """Those that apply here and that the run does not make already."""
    if facts["has_tf32"] and not base.tf32:
        yield Change("TF32", {"tf32": True}, (NUMERICS,))
    if base.mixed_precision == "false":
        yield from (Change(name, {"mixed_precision": name}, (NUMERICS,)) for name in ("bf16", "fp16"))
    if facts["has_conv2d"] and not base.channels_last:
        yield Change("channels-last", {"channels_last": True}, (ROUNDING,))
    if facts["can_fuse"]:
        yield Change("fused optimizer", {"fused_optimizer": True}, (ROUNDING,))
    for size in (factor * facts["batch_size"] for factor in (2, 4) if facts["batch_size"]):
        if size <= (facts["train_samples"] or size):
            yield Change(f"batch size {size}", {"batch_size": size}, (OPTIMISATION,))
    if facts["num_workers"] is not None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        for workers in sorted({0, min(2, cores), min(8, cores)} - {facts["num_workers"]}):
            yield Change(f"{workers} loader workers", {"num_workers": workers})
    if not base.compile:
        yield Change("torch.compile", {"compile": True}, (ROUNDING,))
    if not base.activation_checkpointing:
        yield Change("checkpointing", {"activation_checkpointing": True})


def combined(changes: list[Change]) -> Change:
    """Of the changes to one setting, the first."""
    kept = list({tuple(change.settings): change for change in reversed(changes)}.values())[::-1]
    settings = {name: value for change in kept for name, value in change.settings.items()}
    alters = tuple(kind for kind in (OPTIMISATION, NUMERICS, ROUNDING) if any(kind in change.alters for change in kept))
    return Change("combined", settings, alters) if len(kept) > 1 else kept[0]
