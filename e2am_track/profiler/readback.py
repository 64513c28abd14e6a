"""Reads a number from a device without waiting for the device."""

from collections.abc import Callable

import torch


def read_later(number: torch.Tensor) -> Callable[[], int | None]:
    """A function that gives the number, which is not negative, once it has arrived. It makes no call to the device."""
    if number.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing runs, and pinning would end the capture
        return lambda: 0
    landing = torch.full((), -1, dtype=torch.int64, device="cpu", pin_memory=number.is_cuda)
    view = landing.numpy()
    landing.copy_(number.reshape(()).long(), non_blocking=True)
    return lambda: None if view < 0 else int(view)
