"""A GPU's peak for dense matrix work, against which model FLOPs utilisation is measured.

The figures are NVIDIA's and AMD's published ones, without structured sparsity, and were compared with the tables in
torchtitan and Lightning where those list the card. GeForce cards are at their rate with 32-bit accumulation.
"""

import re

_KINDS = ("fp32", "tf32", "fp16", "bf16")
# TFLOP/s for each of _KINDS. The first pattern that matches the driver's name for the card wins.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    r"B200": (None, None, 2250, 2250),
    r"H200 NVL|H100 NVL": (60, 417.5, 835.5, 835.5),
    r"H100 PCIe": (51, 378, 756, 756),
    r"H100|G?H200": (67, 494.5, 989.5, 989.5),
    r"A100": (19.5, 156, 312, 312),
    r"A40": (37.4, 74.8, 149.7, 149.7),
    r"A30": (10.3, 82, 165, 165),
    r"A10": (31.2, 62.5, 125, 125),
    r"L40S": (91.6, 183, 362, 362),
    r"L40": (90.5, 90.5, 181, 181),
    r"L4": (30.3, 60, 121, 121),
    r"T4": (8.1, 8.1, 65, None),
    r"V100-SXM2": (15.7, 15.7, 125, None),
    r"V100-PCIE": (14, 14, 112, None),
    r"RTX A6000": (38.7, 77.4, 154.8, 154.8),
    r"RTX 4090$": (82.6, 82.6, 165.2, 165.2),
    r"RTX 3090$": (35.6, 35.6, 71, 71),
    r"MI300X": (163.4, 653.7, 1307.4, 1307.4),
}


def peak_flops_per_s(gpu_name: str, kind: str) -> float | None:
    """None for an unknown card or precision, and for a MIG slice, which has only part of its card."""
    if kind in _KINDS and "MIG" not in gpu_name:
        for pattern, peaks in _PEAKS.items():
            if re.search(rf"\b({pattern})\b", gpu_name):
                peak = peaks[_KINDS.index(kind)]
                return None if peak is None else peak * 1e12
    return None
