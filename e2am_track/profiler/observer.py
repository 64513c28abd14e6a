"""Watches real operators run and adds up their FLOPs. It changes nothing about how they run."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from e2am_track.profiler.formulas import FORMULAS, Formula, width
from e2am_track.profiler.tally import Doubt
from e2am_track.profiler.uncompiled import uncompiled
from e2am_track.safety import guarded

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HEAVY = re.compile(
    r"(?<!gam)(?<!cum)(?<!sym)mm(_|$)|matmul|gem[mv]|conv(?!ert)|(?<!i)linear|attention|attn|rnn|lstm|gru"
)
_LIGHT = re.compile(r"pack|reorder|flatten|upsample|_thnn_")
_VALUE_DEPENDENT = {"aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::_pack_padded_sequence"}
_counting = guarded("counting an operator")


class _Operator:
    """What is known about one operator before it runs."""

    def __init__(self, func: Any) -> None:
        higher_order = isinstance(func, torch._ops.HigherOrderOperator)
        self.name = f"higher_order::{func.name()}" if higher_order else func._schema.name
        self.formula = FORMULAS.get(self.name) or (None if higher_order else _registered_formula(func))
        # Autograd normally takes these apart before we see them. In inference mode there is no autograd.
        self.composite = (
            not higher_order
            and self.formula is None
            and torch._C._dispatch_has_kernel(func.name())
            and func.has_kernel_for_dispatch_key(_COMPOSITE)
            and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
            and not func.is_view
        )
        short = self.name.partition("::")[2]
        heavy = higher_order or bool(_HEAVY.search(short) and not _LIGHT.search(short))
        self.uncounted = heavy and self.formula is None and not self.composite
        self.value_dependent = self.name in _VALUE_DEPENDENT
        self.indexes = self.name == "aten::index"
        self.reads = self.name in ("aten::_local_scalar_dense", "aten::equal")
        self.plain = not (
            self.reads or self.formula or self.composite or self.uncounted or self.value_dependent or self.indexes
        )


def _registered_formula(func: Any) -> Formula | None:
    """A custom operator's own formula, given to `torch.utils.flop_counter.register_flop_formula`."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    if func.namespace == "aten" or (count := registry.get(func.overloadpacket)) is None:
        return None
    return lambda args, out: (count(*args, out_val=out), width(*filter(torch.is_tensor, args)))


_operators: dict[Any, _Operator] = {}


class Observer(TorchDispatchMode):
    """Calls `credit(operator name, arguments, FLOPs, operand width)` for each operator that has FLOPs."""

    supports_higher_order_operators = True

    def __init__(self, credit: Callable[[str, Sequence[Any], int, int], None]) -> None:
        super().__init__()
        self.credit = credit
        self.doubts: set[Doubt] = set()
        self.value_dependent = False  # some shape followed from the data, so the same call may cost otherwise

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise a compiled model would fall back to eager, and stay there

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `uncompiled` does that, without importing the compiler

    @uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a sharded or quantised tensor: we then see the operators that it really runs
        operator = _operators.get(func) or _operators.setdefault(func, _Operator(func))
        if operator.plain:
            return func(*args, **kwargs) if kwargs else func(*args)
        if operator.composite and not any(isinstance(each, torch.Tensor) and each.is_nested for each in args):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if operator.formula is not None:
            counted = False
            with _counting:
                flops, bits = operator.formula(args, result)
                self.credit(operator.name, args, int(flops), bits)
                counted = True
            if counted:
                return result
        if operator.uncounted or operator.formula is not None:
            self.doubts.add(("partial", f"the operator {operator.name} has no formula"))
        elif operator.reads:  # the code may branch on it. While gradients are recorded, the graph's size would tell.
            self.value_dependent |= not torch.is_grad_enabled()
        elif operator.indexes:
            self.value_dependent |= any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            self.value_dependent |= operator.value_dependent
        return result
