"""Optimizer steps, and the tally that they go to."""

import json

import pytest
import torch
import torch.nn.functional as F

import e2am_track as e2am
from e2am_track.profiler import steps
from e2am_track.profiler.peaks import peak_flops_per_s
from e2am_track.profiler.readback import read_later
from e2am_track.profiler.tally import FORWARD as FORWARD_PART
from e2am_track.profiler.tally import Tally, cost_of, pack
from tests.profiler.support import BACKWARD, FORWARD, WEIGHTS, batch, counting, mlp, model_flops, sgd, train


class Subclass(torch.optim.SGD):
    def step(self):
        return super().step()


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    @torch.no_grad()
    def step(self):
        self.inner.step()


@pytest.mark.parametrize("make", [lambda model: Subclass(model.parameters()), lambda model: Wrapping(sgd(model))])
@pytest.mark.parametrize("early", [True, False])
def test_a_step_inside_a_step_counts_once(make, early):
    model = mlp()
    sgd(model)  # makes torch hook the base class's step too
    optimizer = make(model) if early else None
    with counting() as tally:
        optimizer = optimizer or make(model)
        torch.optim.lr_scheduler.LambdaLR(getattr(optimizer, "inner", optimizer), lambda _: 1)
        train(model, optimizer, [6] * 4)
    assert (tally.steps, tally.totals()["optimizer_flops"]) == (4, 4 * 2 * WEIGHTS)
    assert tally.details()["flops_label"] == "counted"


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_the_scaler_skips_are_not_steps(fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with counting() as tally:
        for step in range(10):
            data, labels = batch()
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(data), labels) * (float("inf") if step in (2, 7) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (tally.steps, tally.totals()["optimizer_flops"]) == (8, 8 * 13 * WEIGHTS)
    assert model_flops(tally) == (60 * FORWARD, 60 * BACKWARD)
    assert tally.details()["fused_optimizer"] is fused


def test_numbers_from_a_device_are_used_when_they_arrive():
    tally, tokens, overflow = Tally(), [None], [None]
    tally.add_trained(4, lambda: tokens[0])
    tally.step()
    tally.step()
    tally.later(lambda: overflow[0], lambda skipped: steps._take_back(tally, 0, skipped))
    assert tally.totals() == {"steps": 2, "samples": 4}
    tokens[0], overflow[0] = read_later(torch.tensor(31))(), read_later(torch.tensor([1.0]))()
    assert tally.totals() == {"steps": 1, "samples": 4, "tokens": 31}


def test_a_closure_is_counted_each_time_it_runs():
    model, (data, labels), calls = mlp(), batch(), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        calls.append(F.cross_entropy(model(data), labels))
        calls[-1].backward()
        return calls[-1]

    with counting() as tally:
        optimizer.step(closure)
    assert model_flops(tally) == (6 * len(calls) * FORWARD, 6 * len(calls) * BACKWARD)
    assert (tally.steps, tally.details()["flops_label"]) == (1, "partial")
    assert "LBFGS" in tally.details()["flops_reason"]
    assert "optimizer_flops" not in tally.totals()


def test_a_budget_reaches_the_loop_and_counting_goes_on():
    def stop():
        raise e2am.BudgetExceeded("spent")

    model = mlp()
    with counting() as tally:
        tally.on_step = stop
        with pytest.raises(e2am.BudgetExceeded):
            train(model, sgd(model), [6] * 3)
        tally.on_step = None
        train(model, sgd(model), [6] * 3)
    assert (tally.steps, tally.totals()["samples"]) == (4, 24)


def test_training_without_a_model_gives_no_flops_and_says_why():
    weight = torch.zeros(3, requires_grad=True)
    with counting() as tally:
        weight.square().sum().backward()
        torch.optim.SGD([weight]).step()
    assert tally.totals() == {"steps": 1}
    assert "flops_label" not in tally.details()
    assert "seen" in tally.details()["flops_reason"]


def test_work_counts_for_enclosing_runs_and_declared_counts_win():
    model, outer = mlp(), Tally()
    outer.add(pack(cost_of(FORWARD_PART, 10**24, 10**26)))
    with counting() as inner:
        inner.parent = outer
        train(model, sgd(model), [6] * 3)
        inner.count(samples=5)
    assert (outer.steps, outer.totals()["samples"], inner.totals()["samples"]) == (3, 5, 5)
    assert model_flops(outer) == (10**24 + 18 * FORWARD, 18 * BACKWARD)
    assert json.loads(json.dumps(outer.details())) == inner.details()


@pytest.mark.parametrize(
    ("name", "kind", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA H100 80GB HBM3", "bf16", 989.5),
        ("NVIDIA H100 PCIe", "fp16", 756),
        ("NVIDIA L40S", "tf32", 183),
        ("Tesla T4", "bf16", None),
        ("NVIDIA A10G", "fp16", None),
        ("NVIDIA RTX A4000", "fp32", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "fp16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
    ],
)
def test_peaks_are_given_only_for_the_very_card(name, kind, teraflops):
    assert peak_flops_per_s(name, kind) == (teraflops and teraflops * 1e12)
