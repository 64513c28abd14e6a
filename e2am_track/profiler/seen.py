"""Adds up the operators of one forward pass while it runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from e2am_track.profiler.inputs import batch_of
from e2am_track.profiler.meter import Answer
from e2am_track.profiler.observer import Observer
from e2am_track.profiler.roots import Call, Root, batch_of_running_layer
from e2am_track.profiler.subject import precision_facts
from e2am_track.profiler.tally import BACKWARD, FORWARD, NOTHING, pack
from e2am_track.records.document import Scalar

_FUSED = ("partial", "the compiler may have fused matrix products into kernels that cannot be seen")


class Seen:
    def __init__(self, root: Root) -> None:
        self.root = root
        self.observer = Observer(self.credit)
        self.cost = list(NOTHING)
        self._single_rows = 0  # FLOPs of products with one row, whose weight gradients are outer products
        self._layer_batch: int | None = None
        self._by_type: Counter[tuple[torch.device, torch.dtype, bool]] = Counter()

    def credit(self, name: str, args: Sequence[Any], flops: int, bits: int) -> None:
        part = FORWARD if torch._C._current_graph_task_id() == -1 else BACKWARD
        self.cost[part] += flops
        self.cost[part + 1] += flops * bits
        self._by_type[args[0].device, args[0].dtype, "conv" in name] += flops
        if name in ("aten::mm", "aten::addmm") and args[name == "aten::addmm"].shape[0] == 1:
            self._single_rows += flops
        if self.root.sequence_first and self._layer_batch is None:
            self._layer_batch = batch_of_running_layer()

    def samples(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Settles which axis the batch is on, now that the layers have shown it."""
        sizes = [batch_of(args, kwargs, axis, embeds=False)[0] for axis in (0, 1)]
        if sizes[self.root.axis] != self._layer_batch == sizes[1 - self.root.axis]:
            self.root.axis, self.root.calls = 1 - self.root.axis, {}
        return sizes[self.root.axis]

    def precision(self) -> dict[str, Scalar]:
        if not self._by_type:
            return {}
        device, dtype, convolves = self._by_type.most_common(1)[0][0]
        weights = self.root.weights
        autocast = torch._C._is_any_autocast_enabled() or (bool(weights) and all(w.dtype != dtype for w in weights))
        return precision_facts(device, dtype, autocast and dtype in (torch.float16, torch.bfloat16), convolves)

    def teach(self, call: Call) -> Answer:
        kind, root, cost = call.kind, self.root, tuple(self.cost)
        kind.doubts |= root.doubts | self.observer.doubts
        hidden = not any(cost) and any(weight.ndim > 1 for weight in root.weights)
        if root.compiled and (hidden or (kind.nodes and self._single_rows > cost[FORWARD] / 100)):
            kind.doubts.add(_FUSED)
        kind.facts = kind.facts or self.precision()
        kind.wary |= self.observer.value_dependent
        kind.trains_itself = cost[BACKWARD] > 0
        # A compiled model may replay a CUDA graph, in which a recount would see nothing.
        return pack(cost), kind.learn(call.sizes, cost, kind.wary, settled=root.compiled)
