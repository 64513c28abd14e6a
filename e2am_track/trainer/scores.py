"""An epoch's loss and scores. They add up on the device, in bulk, and are read once."""

import math
import re
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from e2am_track.profiler.readback import read_later
from e2am_track.profiler.subject import name_of
from e2am_track.trainer.batches import class_axis

_MAX_HELD_BATCHES, _MAX_HELD_VALUES = 256, 1_000_000
_REGRESSION_LOSS = re.compile(r"(?i)mse|l1|huber")
_BINARY_LOSS = re.compile(r"(?i)bce|binary|multi_?label")
_CLASS_LOSS = re.compile(r"(?i)entropy|nll|kl_?div")
Totals = dict[str, Tensor]  # on the CPU; those of several ranks add up


class Scores:
    def __init__(self, device: torch.device, task: str | None, loss_fn: Callable[..., Tensor] | None) -> None:
        self._loss_name = "" if loss_fn is None else name_of(loss_fn)
        self._task = task or ("regression" if _REGRESSION_LOSS.search(self._loss_name) else None)
        self._ignored = getattr(loss_fn, "ignore_index", -1)
        self._threshold = 0.5 if self._loss_name in ("BCELoss", "binary_cross_entropy") else 0.0
        self._float = torch.float32 if device.type == "mps" else torch.float64
        self.samples = self.batches = 0
        self._loss_sum = torch.zeros((), dtype=self._float, device=device)
        self._kind: str | None = None
        self._classes = self._held_values = 0
        # On a CPU a small operation costs far less in a row of them. A CUDA graph overwrites what it returned.
        self._can_wait = device.type == "cpu"
        self._losses: list[tuple[Tensor, int]] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._predicted: list[Tensor] = []
        self._actual: list[Tensor] = []
        self._sums: Totals = {}
        self._read_loss: Callable[[], int | None] = lambda: None

    def add(self, loss: Tensor, output: Tensor | None, target: Any, samples: int) -> None:
        """`loss` is the batch's mean, detached."""
        self.samples += samples
        self.batches += 1
        self._losses.append((loss, samples))
        if output is not None and isinstance(target, Tensor):
            self._pairs.append((output.detach(), target.clone()))  # a dataset may write to the same memory again
            self._held_values += output.numel()
        if self._held_values >= _MAX_HELD_VALUES or not self.batches % _MAX_HELD_BATCHES:
            self._reduce()
        elif not self._can_wait:
            self._digest()

    def recent_loss(self) -> float | None:
        """The mean so far, without waiting for the device: from a GPU, as it was at the call before."""
        self._digest()
        before = self._read_loss()
        self._read_loss = read_later((self._loss_sum / self.samples).float().view(torch.int32).long() & 0xFFFFFFFF)
        bits = self._read_loss() or before
        return None if bits is None else struct.unpack("f", struct.pack("I", bits))[0]

    def totals(self) -> Totals:
        """Waits for the device."""
        self._reduce()
        sums = self._sums | {"loss": self._loss_sum, "samples": torch.tensor(self.samples)}
        return {name: total.cpu().double() for name, total in sums.items()}

    def _choose(self, output: Tensor, target: Tensor) -> str:
        pairs_up, width = target.numel() == output.numel(), output.shape[1] if output.ndim > 1 else 1
        if self._task == "other" or not output.ndim:
            return "none"
        if self._task == "regression":
            self._classes = width if output.ndim == 2 else 1
            return "values" if pairs_up else "none"
        if not pairs_up:
            axis = None if target.is_floating_point() else class_axis(output, target)
            self._classes = output.shape[axis or 0]
            return "none" if axis is None else "classes"
        is_binary = bool(_BINARY_LOSS.search(self._loss_name))
        # Under a loss of the user's own, these could be anything, and an accuracy would be made up.
        if self._loss_name and not (self._task or is_binary or _CLASS_LOSS.search(self._loss_name)):
            return "none"
        self._classes = max(2, width)
        return "binary" if width == 1 else "shares" if not is_binary else "labels" if output.ndim == 2 else "none"

    def _digest(self) -> None:
        for loss, samples in self._losses:
            self._loss_sum.add_(loss, alpha=samples)
        for output, target in self._pairs:
            kind = self._kind = self._kind or self._choose(output, target)
            if kind == "classes":
                predicted = output.argmax(class_axis(output, target))
            elif kind == "shares":
                predicted, target = output.argmax(1), target.argmax(1)
            elif kind == "values":
                predicted, target = output.clone(), target.detach()
            elif kind in ("binary", "labels"):
                predicted, target = output > self._threshold, target > 0.5
            else:
                break
            self._predicted.append(predicted)
            self._actual.append(target)
        self._losses, self._pairs = [], []

    def _reduce(self) -> None:
        self._digest()
        self._held_values = 0
        if not self._actual:
            return
        predicted, actual = (torch.cat([each.reshape(-1) for each in held]) for held in (self._predicted, self._actual))
        self._predicted, self._actual = [], []
        if self._kind in ("values", "labels"):
            predicted, actual = (each.view(-1, self._classes).to(self._float) for each in (predicted, actual))
            sums = _value_sums(predicted, actual) if self._kind == "values" else _label_sums(predicted, actual)
        else:
            sums = self._class_sums(predicted.long(), actual.long())
        self._sums = {name: self._sums.get(name, 0) + total for name, total in sums.items()}

    def _class_sums(self, predicted: Tensor, actual: Tensor) -> Totals:
        counts = (actual >= 0) & (actual < self._classes) & (actual != self._ignored)

        def per_class(classes: Tensor, weights: Tensor) -> Tensor:  # bincount would wait for the device
            return classes.new_zeros(self._classes).index_add_(0, classes.clamp(0, self._classes - 1), weights.long())

        hits = per_class(actual, counts & (predicted == actual))
        sums = {"hits": hits, "predicted": per_class(predicted, counts), "actual": per_class(actual, counts)}
        return sums | {"right": hits.sum(), "rows": counts.sum()}


def _label_sums(predicted: Tensor, actual: Tensor) -> Totals:
    sums = {"hits": (predicted * actual).sum(0), "predicted": predicted.sum(0), "actual": actual.sum(0)}
    right = (predicted == actual).all(1)
    return sums | {"right": right.sum(), "rows": torch.tensor(len(right)), "labels": torch.tensor(1)}


def _value_sums(predicted: Tensor, actual: Tensor) -> Totals:
    error = predicted - actual
    sums = {"absolute_error": error.abs(), "squared_error": error**2, "value": actual, "squared_value": actual**2}
    return {name: each.sum(0) for name, each in sums.items()} | {"rows": torch.tensor(len(actual))}


def metrics_from(totals: Totals) -> dict[str, float]:
    """As scikit-learn defines them, with `average="macro"` and `zero_division=0`."""
    metrics, rows = {"loss": totals["loss"] / totals["samples"]}, totals.get("rows", 0)
    if rows and "hits" in totals:
        hits, predicted, actual = totals["hits"], totals["predicted"], totals["actual"]
        seen = (predicted + actual > 0) | ("labels" in totals)
        shares = {"precision": hits / predicted, "recall": hits / actual, "f1": 2 * hits / (predicted + actual)}
        metrics["accuracy"] = totals["right"] / rows
        metrics |= {name: share.nan_to_num()[seen].mean() for name, share in shares.items()}
    elif rows:
        squared_error, spread = totals["squared_error"], totals["squared_value"] - totals["value"] ** 2 / rows
        is_constant = spread <= 16 * math.ulp(1.0) * totals["squared_value"]
        metrics["mae"] = (totals["absolute_error"] / rows).mean()
        metrics["rmse"] = (squared_error / rows).sqrt().mean()
        metrics["r2"] = torch.where(is_constant, (squared_error == 0).double(), 1 - squared_error / spread).mean()
    return {name: float(value) for name, value in metrics.items()}
