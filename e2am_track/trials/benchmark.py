"""The cost of inference on random input."""

import math
import statistics
import time
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from e2am_track import text
from e2am_track.profiler.profile import profile
from e2am_track.reports.terminal import format_table
from e2am_track.trainer.parallel import choose_device
from e2am_track.trials.windows import WINDOW_S, Bench, rate

_MIN_WINDOWS = 3


def benchmark(
    model: torch.nn.Module, shape: Sequence[int], device_name: str | None, iterations: int, warmup: int, seconds: float
) -> dict[str, Any]:
    """At least `iterations` batches and `seconds`, after `warmup` batches that count for nothing."""
    device = choose_device(device_name, model)
    model.to(device).eval()
    batch, bench, latencies_s = _random_input(model, shape, device), Bench(device), array("d")

    def infer() -> int:
        started_at = time.perf_counter()
        model(batch)
        bench.wait_for_device()
        latencies_s.append(time.perf_counter() - started_at)
        return shape[0]

    with torch.no_grad():
        try:
            compute = profile(model, batch)
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
            raise ValueError(f"The model fails on an input of size {tuple(shape)}: {error}") from None
        bench.window(infer, 0, warmup)
        del latencies_s[:]
        count = max(_MIN_WINDOWS, round(seconds / WINDOW_S))
        windows = [bench.window(infer, seconds / count, math.ceil(iterations / count)) for _ in range(count)]
    per_batch, percentiles = rate(windows, per="calls"), statistics.quantiles(latencies_s, n=100, method="inclusive")
    return {
        "model": compute.model,
        "device": str(device),
        "input_size": list(shape),
        **{name: getattr(compute, name) for name in ("parameters", "flops", "forward_flops", "macs", "flops_label")},
        "iterations": len(latencies_s),
        "duration_s": sum(window.duration_s for window in windows),
        **{f"latency_p{share}_s": percentiles[share - 1] for share in (50, 90, 99)},
        "samples_per_s": 1 / rate(windows, of="duration_s").mean,
        "peak_memory_bytes": bench.peak_memory_bytes(),
        "energy_per_batch_j": per_batch.mean,
        "energy_per_batch_spread_j": per_batch.spread,
        "energy_per_sample_j": per_batch.mean / shape[0],
        "energy_per_sample_spread_j": per_batch.spread / shape[0],
        "measured_share": bench.measured_share(),
        "shared": bench.is_shared(),
    }


def format_benchmark(found: dict[str, Any]) -> str:
    def joules(per: str) -> str:
        return f"{text.si(found[f'energy_per_{per}_j'], 'J')} ± {text.si(found[f'energy_per_{per}_spread_j'], 'J')}"

    rows = [
        [found["model"], f"{'×'.join(map(str, found['input_size']))} on {found['device']}"],
        ["Parameters", text.si(found["parameters"], "")],
        [
            "FLOPs per batch",
            f"{text.si(found['flops'], 'FLOPs')} ({text.si(found['macs'], 'MACs')}, {found['flops_label']})",
        ],
        ["Latency p50, p90, p99", ", ".join(text.si(found[f"latency_p{share}_s"], "s") for share in (50, 90, 99))],
        ["Throughput", f"{text.number(found['samples_per_s'])} samples/s"],
        ["Peak memory", text.si(found["peak_memory_bytes"], "B")],
        ["Energy per batch", joules("batch")],
        ["Energy per sample", joules("sample")],
    ]
    return (
        f"{format_table(rows)}\n\n"
        f"{found['iterations']:,} batches in {text.duration(found['duration_s'])}, warm-up left out. "
        "± is the standard deviation between windows.\n"
        f"Energy is {text.basis(found['measured_share'], found['shared'])}."
    )


def _random_input(model: torch.nn.Module, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Token ids for a model that starts with an embedding."""
    first = next((module for module in model.modules() if any(True for _ in module.parameters(recurse=False))), None)
    try:
        if isinstance(first, torch.nn.Embedding | torch.nn.EmbeddingBag) and len(shape) <= 2:
            return torch.randint(first.num_embeddings, tuple(shape), device=device)
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)
        return torch.randn(tuple(shape), device=device, dtype=dtype)
    except RuntimeError as error:
        raise ValueError(f"An input of size {tuple(shape)} does not fit in memory: {error}") from None
