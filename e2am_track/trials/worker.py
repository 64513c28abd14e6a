"""One trial, in a process of its own: `python -m e2am_track.trials.worker REQUEST.json REPLY.json`."""

import json
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from e2am_track.trainer import Trainer
from e2am_track.trainer.batches import samples_in
from e2am_track.trainer.loaders import length_of
from e2am_track.trainer.model_file import build_trainer
from e2am_track.trials.windows import WINDOW_S, Bench, Window

_WARM_UP_STEPS = 3
_MIN_WINDOWS = 2


def run_trial(model_file: str, settings: dict[str, Any], kind: str, seconds: float) -> dict[str, Any]:
    """`kind` is training, inference or int8."""
    trainer = build_trainer(model_file, **{"seed": 0} | settings)
    bench, count = Bench(trainer.device), max(_MIN_WINDOWS, round(seconds / WINDOW_S))
    window_s, reply = seconds / count, _facts(trainer)
    if kind == "training":
        with closing(trainer.steps()) as steps:  # type: ignore[type-var]
            # Compiling takes the first steps; the second window lets clocks and caches settle.
            warm_up = [bench.window(steps.__next__, 0, _WARM_UP_STEPS), bench.window(steps.__next__, window_s)]
            windows = [bench.window(steps.__next__, window_s) for _ in range(count)]
        if not all(weight.isfinite().all() for weight in trainer.model.parameters()):
            raise FloatingPointError("the weights became NaN or infinite")
        if trainer.val_loader is not None:
            reply["validation"] = _infer(trainer, trainer.val_loader, bench, window_s, 1)
    else:
        if kind == "int8":
            _quantise(trainer)
        first, *windows = _infer(trainer, trainer.val_loader or trainer.train_loader, bench, window_s, count)
        warm_up = [first]
    energy = {"measured_share": bench.measured_share(), "shared": bench.is_shared()}
    return reply | energy | {"warm_up": warm_up, "windows": windows, "peak_memory_bytes": bench.peak_memory_bytes()}


def _infer(trainer: Trainer, loader: Any, bench: Bench, window_s: float, count: int) -> list[Window]:
    """A warm-up window and `count` more. A pass over the data is cut short once it has filled a window."""

    def batches(sizes: list[int]) -> Iterator[Any]:
        until = time.monotonic() + window_s
        for batch in loader:
            sizes.append(samples_in(batch))
            yield batch
            if len(sizes) >= _WARM_UP_STEPS and time.monotonic() > until:
                return

    def evaluate() -> int:
        sizes: list[int] = []
        trainer.val_loader = batches(sizes)
        trainer.evaluate()
        return sum(sizes)

    return [bench.window(evaluate, 0), *(bench.window(evaluate, window_s) for _ in range(count))]


def _quantise(trainer: Trainer) -> None:
    if trainer.device.type != "cpu":
        raise NotImplementedError("torch's dynamic int8 kernels run on the CPU only")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.ao.quantization.quantize_dynamic(trainer.model, inplace=True)
    if not any("quantized" in type(module).__module__ for module in trainer.model.modules()):
        raise NotImplementedError("the model has no linear or recurrent layer")


def _facts(trainer: Trainer) -> dict[str, Any]:
    """What decides which changes are worth trying, and how long the full run is."""
    loader, device = trainer.train_loader, trainer.device
    return {
        "device": str(device),
        "has_tf32": device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8,
        "has_conv2d": any(isinstance(module, torch.nn.Conv2d) for module in trainer.model.modules()),
        "can_fuse": "fused" in trainer.optimizer.defaults and not trainer.optimizer.defaults["fused"],
        "batch_size": getattr(loader, "batch_size", None),
        "num_workers": getattr(loader, "num_workers", None),
        "train_samples": _samples_per_epoch(loader),
        "validation_samples": _samples_per_epoch(trainer.val_loader),
    }


def _samples_per_epoch(loader: Any) -> int | None:
    if isinstance(loader, list | tuple):
        return sum(map(samples_in, loader))
    batches, batch_size = length_of(loader), getattr(loader, "batch_size", None)
    rows = length_of(getattr(loader, "sampler", None)) or math.inf
    return int(min(rows, batches * batch_size)) if batches and batch_size else None


if __name__ == "__main__":
    request_path, reply_path = map(Path, sys.argv[1:])
    try:
        answer = run_trial(**json.loads(request_path.read_text()))
    except Exception as error:
        reply_path.write_text(json.dumps({"error": f"{type(error).__name__}: {error}".strip().splitlines()[0]}))
        raise
    reply_path.write_text(json.dumps(answer))
