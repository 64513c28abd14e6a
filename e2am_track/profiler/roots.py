"""What is remembered about a module that is called from outside any other."""

import re
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled

from e2am_track.profiler.compiled import CompiledGraph
from e2am_track.profiler.fit import Sizes
from e2am_track.profiler.inputs import batch_of, describe, tensors_in, unmasked
from e2am_track.profiler.meter import Meter
from e2am_track.profiler.subject import is_compiled, is_quantised, unwrap, watched_losses, watched_models
from e2am_track.profiler.tally import Doubt, Tokens
from e2am_track.records.document import Scalar

_MAX_KINDS, _MAX_CALLS = 256, 1024
_NO_WEIGHT = torch.empty(0, device="cpu")
_LOSS = re.compile(r"Loss|Criterion")
_TAKES_SEQUENCES = (nn.RNNBase, nn.MultiheadAttention, nn.Transformer)
_WRAPS_SEQUENCES = (
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
)
_SEQUENCE_ARGUMENTS = {
    **{layer.forward.__code__: "input" for layer in (nn.RNN, nn.LSTM, nn.GRU)},
    nn.MultiheadAttention.forward.__code__: "query",
}


class Kind(Meter):
    """Calls of one module that run the same code: the same argument types, modes and frozen layers."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes = 0  # how many autograd nodes the last counted call made
        self.wary = False  # some shape in it follows from the data
        self.trains_itself = False  # it runs a backward pass of its own
        self.plans: dict[Any, Any] = {}  # a short cut to the backward passes that follow it alone
        self.facts: dict[str, Scalar] = {}


@dataclass(slots=True)
class Call:
    root: "Root"
    kind: Kind
    sizes: Sizes
    samples: int
    tokens: Tokens
    masked: bool  # then the tokens are those that its `attention_mask` lets through
    is_data: bool  # its inputs are not another pass's results


class Root:
    """Holds no strong reference to the module itself, which must be free to die."""

    def __init__(self) -> None:
        self.reference: object = None
        self.stale = True  # a layer or weight was added or replaced since `inspect`
        self.members: set[int] = set()
        self.calls: dict[Any, Call] = {}  # a short cut for calls with only tensors and flags
        self.axis = 0  # of the batch, in the first input
        self._kinds: dict[tuple[Any, ...], Kind] = {}
        self._layout: list[Any] = []

    def release(self) -> None:
        """The module has died. Passes that still refer to this must not keep its weights alive."""
        self.weights: list[Tensor] = []
        self._first_weight = _NO_WEIGHT

    def inspect(self, module: nn.Module) -> "Root":
        modules, inner = list(module.modules()), unwrap(module)
        self.members = set(map(id, modules))
        self.weights = [weight for _, weight in module.named_parameters()]
        self._first_weight = self.weights[0] if self.weights else _NO_WEIGHT
        self.stale = lazy = any(map(nn.parameter.is_lazy, self.weights))
        layout = [*map(type, modules), *(() if lazy else (weight.shape for weight in self.weights))]
        if layout != self._layout:
            self._layout, self._kinds, self.calls, self.axis = layout, {}, {}, _batch_axis(inner)
        has_weights = bool(self.weights) or isinstance(module, CompiledGraph) or any(map(is_quantised, modules))
        self.is_loss = inner in watched_losses or (not has_weights and bool(_LOSS.search(type(inner).__name__)))
        # A module without weights, such as a metric or an augmentation, matters only if it is differentiated.
        self.is_model = (has_weights or module in watched_models) and not self.is_loss
        self.is_model &= not isinstance(module, nn.parallel.DistributedDataParallel)  # the module inside it is
        self.compiled = any(map(is_compiled, modules))
        self.embeds = any(isinstance(each, nn.Embedding) for each in modules)
        self.sequence_first = any(each.__dict__.get("batch_first") is False for each in modules)
        # transformers switches checkpointing with an attribute of each layer.
        switch = next((each for each in modules[::-1] if "gradient_checkpointing" in vars(each)), None)
        self._switch: Any = None if switch is None else weakref.ref(switch)
        self.doubts = _doubts(modules)
        return self

    def _modes(self, module: nn.Module) -> tuple[Any, ...]:
        return (
            module.training,
            is_grad_enabled() and tuple([weight.requires_grad for weight in self.weights]),
            self._first_weight.dtype,
            _is_any_autocast_enabled() and torch.get_autocast_dtype(self._first_weight.device.type),
            self._switch is not None and getattr(self._switch(), "gradient_checkpointing", None),
        )

    def signature(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """A key for `calls`. None unless every argument is a plain tensor or a flag."""
        key = self._modes(module)
        if kwargs:
            key, args = (*key, *kwargs), (*args, *kwargs.values())
        for each in args:
            if type(each) is Tensor and not each.is_nested:
                key += (each.shape, each.dtype, each.requires_grad)
            elif each is None or type(each) is bool:
                key += (each,)
            else:
                return None
        return key

    def describe(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """None for a call on the meta device, which does no work."""
        values = (*args, *kwargs.values())
        if self._first_weight.is_meta and any(each.is_meta for each in tensors_in(values)):
            return None
        key: list[Any] = [*self._modes(module), *kwargs]
        sizes: list[int] = []
        is_data = not describe(values, key, sizes)
        if (kind := self._kinds.get(frozen := tuple(key))) is None:
            if len(self._kinds) >= _MAX_KINDS:
                self._kinds, self.calls = {}, {}
            kind = self._kinds[frozen] = Kind()
        samples, tokens, mask = batch_of(args, kwargs, self.axis, self.embeds)
        masked = mask is not None and mask is kwargs.get("attention_mask")
        call = Call(
            self, kind, tuple(sizes), samples, tokens if mask is None or masked else unmasked(mask), masked, is_data
        )
        if not self.stale and len(self.calls) < _MAX_CALLS and (signature := self.signature(module, args, kwargs)):
            self.calls[signature] = call
        return call


def _batch_axis(module: nn.Module) -> int:
    if not isinstance(module, _TAKES_SEQUENCES + _WRAPS_SEQUENCES):
        return 0
    return int(not next(each.batch_first for each in module.modules() if isinstance(each, _TAKES_SEQUENCES)))


def batch_of_running_layer() -> int | None:
    """The batch size that a sequence-first layer further up the stack was given.

    Only this tells a model that takes (length, batch) from one that transposes its input.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if (name := _SEQUENCE_ARGUMENTS.get(frame.f_code)) and not frame.f_locals["self"].batch_first:
            data = frame.f_locals[name]
            return data.shape[1] if isinstance(data, torch.Tensor) and data.ndim == 3 else None
        frame = frame.f_back
    return None


def _doubts(modules: list[nn.Module]) -> set[Doubt]:
    doubts = set()
    for module in modules:
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            doubts.add(("partial", "nn.DataParallel runs the model on threads of its own"))
        if is_compiled(module):
            compiled: Any = module.__dict__.get("_compiled_call_impl") or module.forward
            settings: dict[str, Any] = getattr(compiled, "get_compiler_config", dict)() or {}
            if settings.get("max_autotune") or settings.get("max_autotune_gemm"):
                doubts.add(("partial", "max-autotune compiles matrix products into kernels that cannot be seen"))
    return doubts


def is_tracing() -> bool:
    """True while a model runs on fake tensors, to be exported or compiled."""
    depth = torch._C._len_torch_dispatch_stack()
    return depth > 0 and any(torch._C._get_dispatch_stack_at(index).is_infra_mode() for index in range(depth))
