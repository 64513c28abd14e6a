"""Counting without a run, small models, and an independent count to compare with."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from e2am_track.patches import Patches
from e2am_track.profiler import hooks
from e2am_track.profiler.tally import Tally

FIRST, SECOND = 2 * 12 * 20, 2 * 20 * 5  # FLOPs of each of `mlp`'s layers for one sample
FORWARD, BACKWARD = FIRST + SECOND, FIRST + 2 * SECOND
WEIGHTS = 12 * 20 + 20 + 20 * 5 + 5


@contextmanager
def counting(model=None, **options):
    tally, patches = Tally(**options), Patches()
    try:
        hooks.install(patches, lambda: tally)
        tally.watch(model)
        yield tally
    finally:
        patches.undo()


def model_flops(tally):
    totals = tally.totals()
    return totals.get("forward_flops", 0), totals.get("backward_flops", 0)


@contextmanager
def unfused():
    """torch's own counter, which is right once attention and recurrence are spelled out as plain products."""
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        FlopCounterMode(display=False) as mode,
    ):
        yield mode


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 5))


def batch(size=6):
    return torch.randn(size, 12), torch.randint(5, (size,))


def train(model, optimizer, sizes, loss_fn=F.cross_entropy):
    for size in sizes:
        data, labels = batch(size)
        optimizer.zero_grad()
        loss_fn(model(data), labels).backward()
        optimizer.step()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.01, **options)


class Calling(nn.Module):
    """Runs `call(inner, *inputs)` as its forward pass."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def llama(width=16, layers=1, vocabulary=50):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, num_key_value_heads=2, **sizes))
