"""From a loader's batch to a loss, whatever shape the batch has."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from e2am_track.profiler.inputs import batch_of
from e2am_track.profiler.subject import unwrap

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_SEQUENCES = (list, tuple)


def to_device(value: Any, device: torch.device, channels_last: bool) -> Any:
    if isinstance(value, Tensor):
        if channels_last and value.ndim == 4:
            return value.to(device, non_blocking=device.type == "cuda", memory_format=torch.channels_last)
        return value if value.device == device else value.to(device, non_blocking=device.type == "cuda")
    if type(value) in _SEQUENCES:
        return type(value)([to_device(item, device, channels_last) for item in value])
    if isinstance(value, Mapping):
        return {key: to_device(item, device, channels_last) for key, item in value.items()}
    if hasattr(value, "to"):  # a packed sequence or a graph batch
        return value.to(device)
    if hasattr(value, "_make"):  # a named tuple
        return value._make(to_device(item, device, channels_last) for item in value)
    return value


def samples_in(batch: Any) -> int:
    first = batch[0] if _is_sequence(batch) else batch
    if isinstance(first, Tensor) and first.ndim:
        return first.shape[0]
    return batch_of((first,), {}, axis=0, embeds=False)[0] or 1


def _is_sequence(batch: Any) -> bool:
    return type(batch) in _SEQUENCES or (isinstance(batch, _SEQUENCES) and not isinstance(batch, PackedSequence))


class Objective:
    """Calls a model on a batch. A tuple is inputs and then the target; a dict has its target under a usual name."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., Tensor] | None, task: str | None) -> None:
        self.loss_fn, self._task = loss_fn, task
        inner = getattr(unwrap(model), "get_base_model", lambda: unwrap(model))()  # PEFT passes everything on
        parameters = inspect.signature(inner.forward).parameters.values() if _has_signature(inner) else ()
        self._names = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any, Any]:
        """The loss, and the output and target to score. The output is None where the two do not line up."""
        args, kwargs, target = self._split(batch)
        output = model(*args, **kwargs)
        is_named = not isinstance(output, Tensor) and isinstance(output, Mapping)
        if self.loss_fn is not None:
            if is_named and hasattr(output, "logits"):
                output = output.logits
            return self.loss_fn(output) if target is None else self.loss_fn(output, target), _logits(output), target
        logits, loss = _logits(output), output.get("loss") if is_named else None
        if loss is not None:  # a language model shifts its labels out of our sight
            return loss, logits if logits is not None and logits.ndim <= 2 else None, target
        if logits is not None and not logits.ndim:
            return logits, None, None
        if logits is None or not isinstance(target, Tensor) or self._task == "other":
            raise ValueError(
                "Pass a loss_fn, or have the model return its loss. The default loss needs a model that returns a "
                f"tensor, and batches that are (inputs, target) or a dict with one of {', '.join(TARGET_KEYS)}."
            )
        return self._default_loss(logits, target), logits, target

    def _default_loss(self, output: Tensor, target: Tensor) -> Tensor:
        is_usual = target.dtype is torch.int64 and target.ndim == 1 and output.ndim == 2 and output.shape[1] > 1
        if is_usual and self._task != "regression":
            return functional.cross_entropy(output, target)
        if self._task == "regression":
            return functional.mse_loss(output.float(), target.reshape(output.shape).float())
        if output.ndim == 1 or output.shape[1] == 1:
            return functional.binary_cross_entropy_with_logits(output, target.reshape(output.shape).float())
        if target.is_floating_point() and target.shape == output.shape:
            return functional.cross_entropy(output, target)
        if target.is_floating_point():
            raise ValueError('Class labels must be integers. For a regression, pass task="regression".')
        if output.ndim > 2 and class_axis(output, target) == -1:
            output, target = output.flatten(0, -2), target.flatten()
        return functional.cross_entropy(output, target.flatten().long() if output.ndim == 2 else target.long())

    def _split(self, batch: Any) -> tuple[tuple[Any, ...], Mapping[str, Any], Any]:
        if _is_sequence(batch):
            inputs, target = (batch[:-1], batch[-1]) if len(batch) > 1 else (batch, None)
            if len(inputs) > 1 or isinstance(inputs[0], Tensor) or not isinstance(inputs[0], Mapping):
                return tuple(inputs), {}, target
            return *self._arguments(inputs[0]), target
        if not isinstance(batch, Mapping):
            return (batch,), {}, getattr(batch, "y", None)
        key = next((key for key in TARGET_KEYS if key in batch), None)
        inputs_by_name = {name: value for name, value in batch.items() if name != key}
        if key is not None and self.loss_fn is None:  # a model that takes the target works out its own loss
            inputs_by_name |= {name: batch[key] for name in (key, "labels") if name in self._names}
        return *self._arguments(inputs_by_name), batch.get(key)

    def _arguments(self, inputs: Mapping[str, Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        if named := {name: value for name, value in inputs.items() if name in self._names}:
            return (), tensors | named if self._takes_any else named
        if self._takes_any and not self._names:
            return (), inputs
        return (*tensors.values(),) if len(tensors) == 1 else (inputs,), {}


def class_axis(output: Tensor, target: Tensor) -> int | None:
    """1 as torch's losses have it, or -1 as sequence models do; None if the target fits neither."""
    if output.ndim == 2 and target.numel() == output.shape[0]:
        return 1
    return (
        1 if target.shape == output.shape[:1] + output.shape[2:] else -1 if target.shape == output.shape[:-1] else None
    )


def _logits(output: Any) -> Any:
    if not isinstance(output, Tensor):
        if isinstance(output, Mapping):
            output = output.get("logits", output.get("out"))
        elif isinstance(output, list | tuple) and output:
            output = output[0]
    return output if isinstance(output, Tensor) else None


def _has_signature(model: nn.Module) -> bool:
    return not isinstance(model, torch.jit.ScriptModule)
