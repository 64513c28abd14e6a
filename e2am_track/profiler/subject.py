"""What a run is training: the names, sizes and settings that go beside its counts."""

import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from e2am_track.profiler.compiled import CompiledGraph
from e2am_track.profiler.peaks import peak_flops_per_s
from e2am_track.profiler.tally import Tally
from e2am_track.records.document import Scalar

_PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "_FabricModule": "_original_module",
}
_QUANTISED = re.compile(r"\.quantized\.|^bitsandbytes\.|^torchao\.|quanto|QuantLinear")
_LOOSE = ("partial", "part of the model runs outside any module's call, which is seen only in training")
watched_models: weakref.WeakSet[Any] = weakref.WeakSet()
watched_losses: weakref.WeakSet[Any] = weakref.WeakSet()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own model inside torch.compile's and the parallel wrappers."""
    while (inner := _WRAPPERS.get(type(model).__name__)) is not None:
        model = getattr(model, inner)
    return model


def is_compiled(module: nn.Module) -> bool:
    if isinstance(module, CompiledGraph):
        return True
    own = module.__dict__
    forward = own.get("forward") or getattr(type(module), "forward", None)
    return own.get("_compiled_call_impl") is not None or hasattr(forward, "get_compiler_config")


def is_quantised(module: nn.Module) -> bool:
    kinds = [type(module), *map(type, module._parameters.values())]
    return any(_QUANTISED.search(f"{kind.__module__}.{kind.__name__}") for kind in kinds)


def weights_of(models: Iterable[nn.Module]) -> list[torch.Tensor]:
    found = {id(weight): weight for model in models for weight in model.parameters()}
    return [weight for weight in found.values() if not nn.parameter.is_lazy(weight)]


def model_facts(models: list[nn.Module]) -> dict[str, Scalar]:
    weights = weights_of(models)
    modules = [module for model in models for module in model.modules()]
    inner = {id(module) for model in models for module in model.modules() if module is not model}
    names = list(dict.fromkeys(type(unwrap(model)).__name__ for model in models if id(model) not in inner))
    facts: dict[str, Scalar] = {
        "model": ", ".join(names[:3]) + (", …" if names[3:] else ""),
        "compiled": any(map(is_compiled, modules)),
        "quantised": any(map(is_quantised, modules)),
    }
    if weights:
        facts["parameters"] = sum(weight.numel() for weight in weights)
        facts["trainable_parameters"] = sum(weight.numel() for weight in weights if weight.requires_grad)
        facts["device"] = str(weights[0].device)
    return facts


def precision_facts(device: torch.device, dtype: torch.dtype, autocast: bool, convolves: bool) -> dict[str, Scalar]:
    """From the type in which most of the matrix work ran."""
    name = _PRECISIONS.get(dtype, str(dtype).removeprefix("torch."))
    facts: dict[str, Scalar] = {"device": str(device), "precision": f"{name} autocast" if autocast else name}
    if device.type == "cuda":
        # The older `allow_tf32` raises once the newer setting has been used.
        facts["tf32"] = tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if convolves:  # cuDNN has its own setting, which is on by default
            tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"
        kind = "tf32" if name == "fp32" and tf32 else name
        facts["peak_flops_per_s"] = peak_flops_per_s(torch.cuda.get_device_name(device), kind)
    return facts


class Subject:
    """The models of one run: those that it was given, or else those that took part in its training."""

    def __init__(self, tally: Tally) -> None:
        self.met: weakref.WeakSet[Any] = weakref.WeakSet()  # kinds of call that this run has already described
        self.infers = self.loose = False  # see `note_coverage`
        self.names_loss = False
        self._facts = tally._facts
        self._given: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._trains = False
        self._largest_batch = 0

    def watch(self, model: nn.Module) -> None:
        watched_models.update((model, unwrap(model)))
        self._given = weakref.WeakValueDictionary({id(model): model})
        self._refresh()

    def find(self, model: nn.Module, trains: bool, facts: dict[str, Scalar]) -> None:
        """Once training has begun, what is only evaluated, such as an averaged copy, does not describe the run."""
        if trains or not self._trains:
            self._trains |= trains
            self._found[id(model)] = model
            self._refresh()
            self._facts.update(facts)

    def find_batch(self, samples: int, trained: bool) -> None:
        """The batch size is the largest that was trained on, or before any training the first."""
        if samples and (samples > self._largest_batch if trained else "batch_size" not in self._facts):
            self._facts["batch_size"] = samples
            self._largest_batch = samples if trained else 0

    def find_loss(self, name: str | None) -> None:
        if name is not None and not self.names_loss:
            self._facts["loss"] = name

    def _refresh(self) -> None:
        facts = model_facts(list((self._given or self._found).values()))
        self._facts.update(facts, compiled=self._facts.get("compiled") or facts["compiled"])
        self._facts.setdefault("checkpointing", False)


def subjects(tally: Tally) -> list[Subject]:
    for each in tally.chain():
        each.subject = each.subject or Subject(each)
    return [each.subject for each in tally.chain()]


def note_coverage(tally: Tally, infers: bool = False, loose: bool = False) -> None:
    """Weights used outside any module are found through the backward pass, which a validation pass lacks."""
    for each, subject in zip(tally.chain(), subjects(tally), strict=True):
        subject.infers |= infers
        subject.loose |= loose
        if subject.infers and subject.loose:
            each.doubt(_LOOSE)


def name_of(loss_fn: Any) -> str:
    loss_fn = getattr(loss_fn, "func", loss_fn)  # a partial
    return getattr(loss_fn, "__name__", type(loss_fn).__name__)


def watch_loss(tally: Tally, loss_fn: Any) -> None:
    if isinstance(loss_fn, nn.Module):
        watched_losses.add(loss_fn)
    tally.describe(loss=name_of(loss_fn))
    for subject in subjects(tally):
        subject.names_loss = True
