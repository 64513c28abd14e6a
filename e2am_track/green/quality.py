"""Which logged metric says how good the model is, and how to read it."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

_SCORES = (
    "accuracy", "acc", "top1", "f1", "auc", "auroc", "map", "miou", "iou", "dice", "match", "r2", "bleu", "rouge",
    "rougel", "precision", "recall", "top5", "score",
)  # fmt: skip
_LOSSES = (
    "loss", "logloss", "mlogloss", "nll", "entropy", "error", "err", "mse", "rmse", "mae", "mape", "perplexity", "ppl",
    "wer", "cer", "fid",
)  # fmt: skip
_NOT_QUALITY = {"std", "var", "time", "runtime", "scale", "weight", "norm", "mixed", "e2am", "system", "baseline"}
_VALIDATION, _TEST, _TRAINING = {"val", "valid", "validation", "eval", "dev", "cv"}, {"test"}, {"train", "training"}


@lru_cache(4096)
def _words(name: str) -> set[str]:
    spaced = f"{name} {re.sub(r'(?<=[a-z])(?=[A-Z])', ' ', name)}".lower()  # valAcc is two words, and mAP one
    words = re.findall(r"[a-z]+\d*", re.sub(r"top[\W_](?=\d)", "top", spaced))
    return {*words, *(word.rstrip("0123456789") for word in words)}


def is_loss(name: str) -> bool:
    """Whether lower is better."""
    words = _words(name)
    return not words.isdisjoint(_LOSSES) and "neg" not in words


def choose_metric(names: Iterable[str]) -> str | None:
    """The best candidate for a quality metric. A held-out loss beats a training score, which would flatter."""
    ranked = []
    for name in names:
        words = _words(name)
        loss = is_loss(name)
        kind = next((rank for rank, word in enumerate(_LOSSES if loss else _SCORES) if word in words), None)
        if kind is None or words & _NOT_QUALITY:
            continue
        split = 0 if words & _VALIDATION else 1 if words & _TEST else 3 if words & _TRAINING else 2
        tier = (0, 0, 0, 2)[split] if not loss else (1, 1, 3, 3)[split]
        lenient = bool(words & {"top5", "acc5", "step", "batch"})
        ranked.append((tier, split, lenient, kind, len(name), name))
    return min(ranked)[-1] if ranked else None


def best_value(name: str, values: Sequence[float]) -> float | None:
    return (min if is_loss(name) else max)(values, default=None)


def scale_of(name: str, values: Sequence[float]) -> float | None:
    """The value that means perfect, 1 or 100; None for a loss or any other metric without such a ceiling."""
    words = _words(name)
    if not values or is_loss(name) or not 0 <= max(values) <= 100:
        return None
    in_percent = "%" in name or bool(words & {"pct", "percent"})
    if max(values) <= 1 and not in_percent:
        return 1.0
    # Above 1, only a known score is a percentage: a reward of 37 is not 37% of anything.
    return 100.0 if in_percent or words & (set(_SCORES) - {"score", "r2"}) else None


def reaches(name: str, value: float, target: float, scale: float | None) -> bool:
    """Whether `value` is at least as good as `target`. For a score, 0.9 and 90 are the same target."""
    if is_loss(name):
        return value <= target
    return value >= target if scale is None else value / scale >= (target / 100 if target > 1 else target)
