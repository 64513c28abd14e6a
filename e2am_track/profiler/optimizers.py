"""The arithmetic of an optimizer's update, from its algorithm, so that loop, foreach and fused kernels agree."""

from collections.abc import Callable
from typing import Any

from e2am_track.profiler.tally import NOTHING, OPTIMIZER, Cost, Doubt, Tally, cost_of, pack
from e2am_track.records.document import Scalar

Group = dict[str, Any]


def _sgd(group: Group) -> int:
    momentum = 2 + bool(group.get("dampening")) + 2 * bool(group.get("nesterov")) if group.get("momentum") else 0
    return 2 + momentum


# Additions, multiplications, divisions and roots for one weight, before weight decay. A class is matched by the end of
# its name or of a base's, so FusedAdam and PagedAdamW8bit are found.
_PER_WEIGHT: dict[str, Callable[[Group], int]] = {
    "asgd": lambda group: 6,
    "sgd": _sgd,
    "nadam": lambda group: 16,
    "radam": lambda group: 14,
    "adam": lambda group: 13 + bool(group.get("amsgrad")),
    "adamw": lambda group: 13 + bool(group.get("amsgrad")),
    "adamax": lambda group: 10,
    "adagrad": lambda group: 7,
    "adadelta": lambda group: 16,
    "adafactor": lambda group: 12,
    "rmsprop": lambda group: 9 + 5 * bool(group.get("centered")) + 2 * bool(group.get("momentum")),
    "rprop": lambda group: 8,
    "lion": lambda group: 9,
    "lamb": lambda group: 18,
    "muon": lambda group: 8 + 3 * bool(group.get("nesterov")),
}
_MUON_BITS = 16  # it orthogonalises in bfloat16


def _algorithm(optimizer: Any) -> str | None:
    for base in type(optimizer).__mro__:
        name = base.__name__.lower().removesuffix("8bit").removesuffix("32bit").removesuffix("4bit")
        if match := next((known for known in _PER_WEIGHT if name.endswith(known)), None):
            return match
    return None


def optimizer_facts(optimizer: Any) -> dict[str, Scalar]:
    while hasattr(getattr(optimizer, "optimizer", None), "param_groups"):  # Lightning's and accelerate's wrappers
        optimizer = optimizer.optimizer
    name = type(optimizer).__name__
    fused = "Fused" in name or any(group.get("fused") for group in getattr(optimizer, "param_groups", ()))
    return {"optimizer": name, "fused_optimizer": fused}


class Update:
    """One optimizer's cost per step, worked out again when another set of weights has gradients."""

    def __init__(self, reference: object) -> None:
        self.reference = reference  # a weak one to the optimizer, which forgets this when it dies
        self.told: Tally | None = None  # the last run that was told the optimizer's name
        self._idle: list[bool] | None = None
        self._answer: tuple[int, Doubt | None] = (0, None)

    def cost(self, optimizer: Any) -> tuple[int, Doubt | None]:
        """Packed, and why it is missing if it is."""
        idle = [weight.grad is None for group in optimizer.param_groups for weight in group["params"]]
        if idle != self._idle:
            cost, doubt = update_cost(optimizer, lambda weight: weight.grad)
            self._idle, self._answer = idle, (pack(cost), doubt)
        return self._answer


def update_cost(optimizer: Any, gradient_of: Callable[[Any], Any]) -> tuple[Cost, Doubt | None]:
    if (algorithm := _algorithm(optimizer)) is None:
        return NOTHING, ("partial", f"the update of {type(optimizer).__name__} has no formula")
    flops = bops = 0
    for group in optimizer.param_groups:
        decoupled = algorithm in ("adamw", "lion", "muon", "adafactor") or group.get("decoupled_weight_decay")
        per_weight = _PER_WEIGHT[algorithm](group) + ((1 if decoupled else 2) if group.get("weight_decay") else 0)
        for weight in group["params"]:
            if (gradient := gradient_of(weight)) is None:
                continue
            held = gradient._values() if gradient.is_sparse else getattr(gradient, "_local_tensor", gradient)
            flops += per_weight * held.numel()
            bops += per_weight * held.numel() * 8 * weight.element_size()
            if algorithm == "muon" and weight.ndim == 2:
                short, long = sorted(weight.shape)
                products = group.get("ns_steps", 5) * 2 * short * short * (2 * long + short)
                flops, bops = flops + products, bops + products * _MUON_BITS
    return cost_of(OPTIMIZER, flops, bops), None
