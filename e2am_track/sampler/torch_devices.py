"""What torch already knows about GPUs. Nothing here imports torch or initialises CUDA."""

import sys
from typing import Any


def _loaded_torch() -> Any:
    torch = sys.modules.get("torch")
    return None if getattr(getattr(torch, "__spec__", None), "_initializing", False) else torch


def _used_indices(torch: Any) -> list[int]:
    cuda = torch.cuda
    return [i for i in range(cuda.device_count()) if cuda.max_memory_reserved(i)] if cuda.is_initialized() else []


def cards_in_use() -> set[str] | None:
    """UUIDs, without a prefix, of the cards on which torch has held memory. None if torch cannot tell."""
    torch = _loaded_torch()
    if torch is None:
        return None
    if torch.cuda.is_initialized():
        uuids = [getattr(torch.cuda.get_device_properties(i), "uuid", None) for i in _used_indices(torch)]
        return None if None in uuids else {str(uuid).removeprefix("GPU-") for uuid in uuids}
    other_gpu_library = not sys.modules.keys().isdisjoint(("jax", "tensorflow", "cupy", "xgboost", "onnxruntime"))
    return set() if (torch.version.cuda or torch.version.hip) and not other_gpu_library else None


def finish_queued_work() -> None:
    """Wait for kernels that were launched but have not run, so that they count for the run that launched them."""
    if (torch := _loaded_torch()) is not None:
        for index in _used_indices(torch):
            torch.cuda.synchronize(index)
