"""What is remembered about a module that is called from outside any other."""

import re
import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from e2am_track.profiler.compiled import CompiledGraph
from e2am_track.profiler.meter import Meter
from e2am_track.profiler.subject import is_compiled, is_quantised, unwrap, watched_losses, watched_models
from e2am_track.profiler.tally import Doubt
from e2am_track.records.document import Scalar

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

    def __init__(self, root: "Root") -> None:
        super().__init__()
        self.model = root.token
        self.nodes = 0  # how many autograd nodes the last counted call made
        self.wary = False  # some shape in it follows from the data
        self.facts: dict[str, Scalar] = {}


class Root:
    """Holds no reference to the module itself, which must be free to die."""

    def __init__(self, module: nn.Module, generation: int) -> None:
        self.token = object()
        self.kinds: dict[tuple[Any, ...], Kind] = {}
        self.axis = 0  # of the batch, in the first input
        self._layout: list[Any] = []
        self.inspect(module, generation)

    def inspect(self, module: nn.Module, generation: int) -> None:
        """Look again, because a layer or weight was added or replaced somewhere in the process."""
        modules = list(module.modules())
        self.generation = generation
        self.weights = [weight for _, weight in module.named_parameters()]
        self.lazy = any(map(nn.parameter.is_lazy, self.weights))
        layout = [*map(type, modules), *(() if self.lazy else (weight.shape for weight in self.weights))]
        inner = unwrap(module)
        if layout != self._layout:
            self._layout, self.kinds, self.axis = layout, {}, _batch_axis(inner)
        has_weights = bool(self.weights) or isinstance(module, CompiledGraph) or any(map(is_quantised, modules))
        self.is_loss = inner in watched_losses or (not has_weights and bool(_LOSS.search(type(inner).__name__)))
        # A module without weights, such as a metric or an augmentation, matters only if it is differentiated.
        self.is_model = (has_weights or module in watched_models) and not self.is_loss
        self.is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel)
        self.compiled = any(map(is_compiled, modules))
        self.embeds = any(isinstance(each, nn.Embedding) for each in modules)
        self.sequence_first = any(each.__dict__.get("batch_first") is False for each in modules)
        # transformers switches checkpointing with an attribute of each layer.
        self.switches = next((vars(each) for each in modules[::-1] if "gradient_checkpointing" in vars(each)), {})
        self.doubts = tuple(_doubts(modules))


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
            settings = getattr(compiled, "get_compiler_config", dict)() or {}
            if settings.get("max_autotune") or settings.get("max_autotune_gemm"):
                doubts.add(("partial", "max-autotune compiles matrix products into kernels that cannot be seen"))
    return doubts


def is_real_work() -> bool:
    """Not so while a model is being traced, exported or captured."""
    if torch._C._get_tracing_state() or torch.compiler.is_compiling():
        return False
    modes = range(torch._C._len_torch_dispatch_stack())
    return not modes or not any(torch._C._get_dispatch_stack_at(index).is_infra_mode() for index in modes)
