"""Made-up runs, folded by the real ledger."""

import math
import random
from dataclasses import replace

from e2am_track.records.derive import derive
from e2am_track.records.document import Curve, Device, RunDocument, Summary
from e2am_track.records.folder import run_dir_for, save_document
from e2am_track.records.ledger import Ledger

GRID = {"carbon_intensity_g_per_kwh": 458.0, "location": "world average", "carbon_source": "a test"}
HOSTILE = "=1+1 <script>window.hit=1</script><img src=x onerror=window.hit=1> [a](http://x) | `b` \x1b[31m\n# ../../c"
DEVICES = (
    ("gpu", "NVIDIA A100-SXM4-40GB", "NVML energy counter", "device"),
    ("cpu", "AMD EPYC 7B13", "CPU time × TDP", "job"),
    ("ram", "RAM", "0.375 W/GB", "job"),
)


def training_records(name="resnet50", *, epochs=20, watts=250.0, ceiling=0.93, busy=92, seed=0, **summary):
    """The journal of a GPU training run of a minute an epoch, ten seconds of which are validation."""
    noise = random.Random(seed)
    yield {
        "type": "start",
        "format_version": 1,
        "started_s": 1_790_000_000 + 3600 * seed,
        "summary": {
            "run_id": f"{noise.getrandbits(128):032x}",
            "project": "cifar",
            "run_name": name,
            **GRID,
            **summary,
        },
        "params": {"lr": f"{0.1 / (1 + seed % 7):.3g}", "batch_size": "128"},
        "settings": {"interval_s": 1.0, "epochs": epochs},
        "system": {"python": "3.11.7", "gpu": DEVICES[0][1], "gpu_memory_total_bytes": 40e9},
        "compute": {"model": "ResNet", "device": "cuda:0", "precision": "fp32", "batch_size": 128}
        | {"flops_label": "counted", "parameters": 25_557_032, "compiled": False, "checkpointing": False},
    }
    devices = [{"id": k, "kind": k, "name": n, "node": "host", "method": m, "scope": s} for k, n, m, s in DEVICES]
    yield {"type": "devices", "devices": devices}
    used, phases, time_s, steps = {"gpu": 0.0, "cpu": 0.0, "ram": 0.0}, {}, 0, 0
    for epoch in range(1, epochs + 1):
        epoch_start = time_s, sum(used.values())
        for phase, seconds, load in (("train", 50, 1.0), ("validation", 10, 0.7)):
            start_s, start_j = time_s, sum(used.values())
            count, total_s, total_j = phases.get(phase, (0, 0, 0))
            for _ in range(seconds // 2):
                power = {"gpu": watts * load * noise.gauss(1, 0.03), "cpu": noise.gauss(45, 2), "ram": 4.0}
                used = {kind: used[kind] + 2 * power[kind] for kind in used}
                time_s, steps = time_s + 2, steps + (noise.choice((15, 16)) if phase == "train" else 0)
                energy_j, flops = sum(used.values()), steps * 10**12
                phases = phases | {phase: (count + 1, total_s + time_s - start_s, total_j + energy_j - start_j)}
                yield {
                    "type": "sample", "time_s": time_s, "energy_j": energy_j, "phases": phases,
                    **{f"{kind}_energy_j": used[kind] for kind in used},
                    "devices": {kind: (used[kind], used[kind] * (kind == "gpu")) for kind in used},
                    "power_w": sum(power.values()), "peak_power_w": sum(power.values()) * noise.uniform(1.03, 1.1),
                    "gpu_percent": min(100, busy * load + noise.gauss(0, 2)), "cpu_percent": noise.gauss(380, 20),
                    "memory_bytes": 9e9 + 1e6 * epoch, "gpu_memory_bytes": 12e9, "steps": steps, "samples": 128 * steps,
                    "forward_flops": flops, "backward_flops": 2 * flops, "flops": 3 * flops,
                    "forward_bops": 32 * flops, "backward_bops": 64 * flops, "bops": 96 * flops,
                }  # fmt: skip
            yield {"type": "span", "name": phase, "start_s": start_s, "end_s": time_s, "energy_j": energy_j - start_j}
        gap = math.exp(-epoch / 1.8)
        logged = {"val_accuracy": ceiling - 0.7 * gap + noise.gauss(0, 0.0005), "val_loss": 0.3 + 2 * gap}
        for key, value in (logged | {"train_loss": 2.4 / (1 + epoch)}).items():
            yield {"type": "log", "key": key, "ours": True, "points": [[time_s, steps, value, energy_j]]}
        span = {"start_s": epoch_start[0], "end_s": time_s, "energy_j": energy_j - epoch_start[1]}
        yield {"type": "epoch", "name": str(epoch), **span}
    yield {"type": "end", "status": "completed"}


def training(name="resnet50", **options):
    start, *records = training_records(name, **options)
    ledger = Ledger(start)
    for record in records:
        ledger.add(record)
    return ledger.document()


def brief(name, energy_j, values=(), metric="val_accuracy", params=None, **summary):
    """A run with little but its energy and a metric, whose values are spread evenly over that energy."""
    count = len(values)
    shares = [(index + 1) / count for index in range(count)]
    curve = Curve([100 * s for s in shares], list(range(count)), list(values), [energy_j * s for s in shares])
    fields = {"run_id": f"id-{name}", "run_name": name, "status": "completed", "duration_s": 100.0, **GRID, **summary}
    device = Device("gpu", "gpu", "A100", "host", "NVML", "device", energy_j, energy_j)
    return derive(
        RunDocument(Summary(**fields), [device], params=params or {}, metrics={metric: curve} if count else {})
    )


def hostile():
    """Every piece of text that a stranger can set is markup, a formula, an escape sequence and a path at once."""
    document = training(HOSTILE, epochs=12, project=HOSTILE, run_id="../../../x", location=HOSTILE)
    pair = {HOSTILE: HOSTILE}
    return derive(
        replace(
            document,
            summary=replace(document.summary, status="failed", error=HOSTILE, flops_reason=HOSTILE),
            devices=[replace(device, name=HOSTILE, method=HOSTILE, scope=HOSTILE) for device in document.devices],
            phases=[replace(phase, name=HOSTILE) for phase in document.phases],
            spans=[replace(span, name=HOSTILE) for span in document.spans],
            metrics={f"{HOSTILE} {name}": curve for name, curve in document.metrics.items()},
            params=pair,
            system=document.system | pair,
            compute=document.compute | pair | {"batch_size": HOSTILE},
        )
    )


def store(document, output_dir="results"):
    summary = document.summary
    run_dir = run_dir_for(str(output_dir), summary.project, summary.run_name, summary.run_id.replace("../", ""))
    save_document(document, run_dir)
    return run_dir
