"""Reads from an autograd graph which passes it reaches, and what its loss costs.

A loss is often a few function calls, which no hook sees, but each call leaves a node. Reading the nodes gives the same
figure for `F.cross_entropy`, for `nn.CrossEntropyLoss` and for a loss that the model works out itself.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch

from e2am_track.profiler.tally import BACKWARD, FORWARD, LOSS_BACKWARD, LOSS_FORWARD, NOTHING, Doubt

# Operations for each input element, forward and backward. These are losses wherever they run.
_LOSSES = {
    "LogSoftmax": (4, 4),
    "NllLoss": (1, 1),  # for each target
    "NllLoss2D": (1, 1),
    "MseLoss": (3, 2),
    "HuberLoss": (5, 3),
    "SmoothL1Loss": (5, 3),
    "SoftMarginLoss": (5, 5),
    "BinaryCrossEntropy": (8, 5),
    "BinaryCrossEntropyWithLogits": (8, 5),
    "MultiMarginLoss": (4, 2),
    "MultilabelMarginLoss": (4, 2),
}
_REDUCTIONS = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Amax", "Amin", "Prod", "Cumsum"), (1, 1)),
    **dict.fromkeys(("Norm", "LinalgVectorNorm"), (2, 2)),
    **dict.fromkeys(("Softmax", "Logsumexp", "LogSigmoid", "Var", "Std"), (4, 4)),
}
_PRODUCTS = {"Mm", "Addmm", "Bmm", "Baddbmm", "Addbmm", "Mv", "Addmv", "Dot", "Convolution"}
_MAKES_WEIGHT = {"T", "Transpose", "Permute", "View", "ToCopy", "Expand", "ReshapeAlias", "UnsafeView", "Unsqueeze"}
UNSEEN = ("partial", "a forward pass ran where it cannot be seen, such as inside a compiled function")


@cache
def _operator(node_name: str) -> str:
    return re.sub(r"Backward\d*$", "", node_name)


@cache
def _per_element(operator: str) -> tuple[int, int] | None:
    if operator in _LOSSES or operator in _REDUCTIONS:
        return _LOSSES.get(operator) or _REDUCTIONS[operator]
    packet = getattr(torch.ops.aten, re.sub(r"(?<=.)([A-Z])", r"_\1", operator).lower(), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet is not None else []
    pointwise = operator != "Clone" and any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return (1, 1) if pointwise else None


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _is_weight(node: Any) -> bool:
    while _operator(node.name()) in _MAKES_WEIGHT:
        node = _children(node)[0]
    return hasattr(node, "variable") and node.variable.ndim > 1


class Graph:
    """`spans` are the ranges of node numbers that the passes made, in order. Build it before backward runs."""

    def __init__(self, outputs: Sequence[Any], spans: Sequence[tuple[int, int]], forgotten: int = 0) -> None:
        self.cost = list(NOTHING)
        self.reached: set[int] = set()  # positions in `spans`
        self.leaves: list[torch.Tensor] = []
        self.doubts: set[Doubt] = set()
        self.loss: str | None = None
        self.checkpointing = False
        self.loose = False  # some of the model's own products ran outside every pass
        self.second_order = False  # set where nodes outside the passes may come from an earlier backward pass
        self._outside: dict[Any, bool] = {}  # node -> is it part of the loss?
        self._charged: set[Any] = set()
        self.builds_graph = False  # set for `create_graph=True`
        starts = [start for start, _ in spans]
        seen: set[Any] = set()
        in_loss = list(outputs)
        in_model: list[Any] = []
        while in_loss or in_model:
            is_loss = bool(in_loss)
            if (node := (in_loss or in_model).pop()) in seen:
                continue
            seen.add(node)
            if hasattr(node, "variable"):
                self.leaves.append(node.variable)
                continue
            number, operator, children = node._sequence_nr(), _operator(node.name()), _children(node)
            span = bisect_right(starts, number) - 1
            if span >= 0 and number < spans[span][1]:
                self.reached.add(span)
                is_loss = False
            elif number < forgotten:
                is_loss = False
            else:
                is_loss = is_loss and not (operator in _PRODUCTS and any(map(_is_weight, children)))
                self._outside[node] = is_loss
            if is_loss or operator in _LOSSES:
                self._charge_elements(node, operator)
            self.checkpointing |= operator == "CheckpointFunction"
            (in_loss if is_loss else in_model).extend(children)

    def _charge_elements(self, node: Any, operator: str) -> None:
        if (rates := _per_element(operator)) is None:
            return
        inputs = [child._input_metadata[index] for child, index in node.next_functions if child is not None]
        tensors = [each for each in (*inputs, *node._input_metadata) if not each.is_nested_tensor]
        if (largest := max(tensors, key=lambda each: prod(each.shape), default=None)) is None:
            return
        elements = prod(largest.shape)
        if operator.startswith("NllLoss"):
            elements //= max(1, largest.shape[len(largest.shape) > 1])
            self.loss = (
                "CrossEntropyLoss" if _operator(_children(node)[0].name()) in ("LogSoftmax", "View") else "NLLLoss"
            )
        elif operator in _LOSSES and operator != "LogSoftmax":
            self.loss = _CLASS_NAMES.get(operator, operator)
        elif elements == 1:
            return  # scaling the loss for accumulation or for a GradScaler is bookkeeping, and frameworks differ
        for part, rate in zip((LOSS_FORWARD, LOSS_BACKWARD), rates, strict=True):
            self._add(part, rate * elements, 8 * largest.dtype.itemsize)

    def _add(self, part: int, flops: int, bits: int) -> None:
        self.cost[part] += flops
        self.cost[part + 1] += flops * bits

    def credit(self, name: str, args: Sequence[Any], flops: int, bits: int) -> None:
        """Take one operator of the backward pass."""
        node = torch._C._current_autograd_node()
        is_loss = self._outside.get(node)
        # Gradients are computed with recording off, so what runs with it on is a forward pass being repeated.
        repeated = torch.is_grad_enabled() and not self.builds_graph
        self.checkpointing |= repeated
        if is_loss is None or repeated or self.second_order:
            self._add(BACKWARD, flops, bits)
            return
        operator = _operator(node.name())
        is_attention = "Attention" in operator
        if operator not in _PRODUCTS and not is_attention:
            self.doubts.add(UNSEEN)
            self._add(BACKWARD, flops, bits)
            return
        is_loss = is_loss and not is_attention
        self._add(LOSS_BACKWARD if is_loss else BACKWARD, flops, bits)
        self.loose |= not is_loss
        if node not in self._charged:  # nobody saw its forward, which costs as much as each of its gradients
            self._charged.add(node)
            gradients = 2 if is_attention else sum(args[10][:2]) if operator == "Convolution" else 1
            self._add(LOSS_FORWARD if is_loss else FORWARD, flops // max(1, gradients), bits)


_CLASS_NAMES = {
    "MseLoss": "MSELoss",
    "BinaryCrossEntropy": "BCELoss",
    "BinaryCrossEntropyWithLogits": "BCEWithLogitsLoss",
}
