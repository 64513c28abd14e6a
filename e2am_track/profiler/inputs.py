"""What a call's arguments say about its work: their kind, their sizes, and the samples and tokens in them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from e2am_track.profiler.readback import read_later
from e2am_track.profiler.tally import Tokens

_DEEPEST, _LONGEST = 4, 8
_IDS = (torch.int64, torch.int32)
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features", "decoder_input_ids")


def describe(values: Iterable[Any], kind: list[Any], sizes: list[int], depth: int = 0) -> bool:
    """Append to `kind` what selects the code that runs, and to `sizes` what scales it. True if any needs a gradient."""
    needs_gradient = False
    for value in values:
        if isinstance(value, Tensor):
            shape = (value.numel(),) if value.is_nested else value.shape
            kind += (value.dtype, value.requires_grad, len(shape))
            sizes += shape
            needs_gradient |= kind[-2]
        elif value is None or value is True or value is False:
            kind.append(value)
        elif type(value) is int:
            kind.append(int)
            sizes.append(value)
        elif type(value) is str:
            kind.append(value if depth == 0 and value.isidentifier() else str)
        else:
            kind.append(type(value))
            if depth < _DEEPEST:
                needs_gradient |= _describe_container(value, kind, sizes, depth + 1)
    return needs_gradient


def _describe_container(value: Any, kind: list[Any], sizes: list[int], depth: int) -> bool:
    if isinstance(value, list | tuple):
        if len(value) <= _LONGEST:
            return describe(value, kind, sizes, depth)
        kind.append(...)
        sizes += (len(value), sum(item.numel() for item in value if isinstance(item, Tensor)))
    elif isinstance(value, Mapping):
        return describe(value.values(), kind, sizes, depth)
    elif isinstance(value, np.ndarray):
        kind.append(value.ndim)
        sizes += value.shape
    elif _is_cache(value):
        sizes.append(_cached_length(value))
        kind.append(sizes[-1] > 0)
    elif not callable(value):  # a dataclass or a graph batch
        held = [item for item in _attributes(value) if isinstance(item, Tensor | Mapping | list | tuple)]
        return describe(held, kind, sizes, depth)
    return False


def _attributes(value: Any) -> Iterable[Any]:
    return getattr(value, "__dict__", {}).values()


def _is_cache(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(type(value), "get_seq_length")


def _cached_length(cache: Any) -> int:
    """Of a transformers key-value cache. A static one keeps its length on the device, and always costs the same."""
    length = cache.get_seq_length()
    return length if isinstance(length, int) else 1


def tensors_in(values: Iterable[Any], depth: int = 0) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth < _DEEPEST and not callable(value):
            if isinstance(value, list | tuple):
                yield from tensors_in(value, depth + 1)
            else:
                yield from tensors_in(value.values() if isinstance(value, Mapping) else _attributes(value), depth + 1)


def batch_of(args: tuple[Any, ...], kwargs: Mapping[str, Any], axis: int, embeds: bool) -> tuple[int, int, Any]:
    """Samples, tokens with their padding, and the mask that tells the padding, if any. `embeds`: ids are tokens."""
    first = args[0] if args else None
    named = first if not isinstance(first, Tensor) and isinstance(first, Mapping) else kwargs
    if not isinstance(first, Tensor):
        if isinstance(first, PackedSequence):
            return int(first.batch_sizes[0]), 0, None
        if isinstance(first, list) and first and all(isinstance(each, Tensor) and each.ndim == 3 for each in first):
            return len(first), 0, None  # a detector's images
        main = [named[name] for name in _MAIN_INPUTS if name in named]
        if (first := next(tensors_in((*main, *args, *kwargs.values())), None)) is None:
            return 0, 0, None
    if first.is_nested:
        return first.size(0), 0, None
    shape = first.shape
    samples = shape[axis] if len(shape) > 1 else shape[0] if shape and not first.is_floating_point() else 1
    if not embeds or not ((len(shape) == 2 and first.dtype in _IDS) or first is named.get("inputs_embeds")):
        return samples, 0, None
    if any(_is_cache(value) and _cached_length(value) for value in named.values()):
        return 0, shape[0] * shape[1], None  # the same samples, continued
    mask = named.get("attention_mask")
    return samples, shape[0] * shape[1], mask if isinstance(mask, Tensor) and mask.shape == shape[:2] else None


def unmasked(mask: Tensor) -> Tokens:
    real = mask.count_nonzero()
    return int(real) if real.is_cpu else read_later(real)
