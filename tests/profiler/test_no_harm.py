"""Counting leaves training, the model and the compiler as they would have been."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from e2am_track.profiler import formulas, observer
from tests.profiler.support import BACKWARD, FORWARD, Calling, batch, counting, llama, mlp, model_flops, sgd, train


def test_weights_and_random_state_are_the_same_bit_for_bit():
    def trained():
        model = llama()
        model.model.layers[0].self_attn.attention_dropout = 0.1
        optimizer = torch.optim.AdamW(model.parameters())
        for length in (5, 9, 5, 12, 5):
            ids = torch.randint(50, (2, length))
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
        return [*model.parameters(), torch.get_rng_state()]

    plain = trained()
    with counting():
        counted = trained()
    assert all(map(torch.equal, plain, counted))


def test_nothing_is_stored_on_the_model_or_left_in_torch():
    model, run_backward = mlp(), torch.autograd._engine_run_backward
    attributes = [set(vars(module)) for module in model.modules()]
    for _ in range(3):
        with counting(model) as tally:
            train(model, sgd(model), [6] * 3)
            assert b"e2am" not in pickle.dumps(model)
            torch.save(model, io.BytesIO())
            copy.deepcopy(model)(batch()[0])
            assert model._compiled_call_impl is None  # other libraries ask
        assert model_flops(tally) == (24 * FORWARD, 18 * BACKWARD)
    train(model, sgd(model), [6])
    assert tally.steps == 3
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert vars(nn.Module)["_compiled_call_impl"] is None
    assert torch.autograd._engine_run_backward is run_backward


def test_a_finished_model_is_freed_while_the_run_goes_on():
    with counting() as tally:
        model = mlp()
        tally.watch(model)
        train(model, sgd(model), [6] * 5)
        model(batch()[0])
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None


@pytest.mark.parametrize("error", [ValueError("theirs"), KeyboardInterrupt()])
def test_an_exception_passes_through_and_counting_goes_on(error):
    def fail(*_):
        raise error

    model = mlp()
    with counting() as tally:
        with pytest.raises(type(error)) as raised:
            Calling(model, fail)(batch()[0])
        output = model(batch()[0])
        output.register_hook(fail)
        with pytest.raises(type(error)):
            output.sum().backward()
        assert raised.value is error
        assert torch._C._len_torch_dispatch_stack() == 0
        train(model, sgd(model), [6] * 3)
    assert model_flops(tally) == (24 * FORWARD, 18 * BACKWARD)


def test_our_own_failure_is_a_warning_and_a_label(monkeypatch, caplog):
    monkeypatch.delenv("E2AM_STRICT")
    monkeypatch.setattr(observer, "_operators", {})
    monkeypatch.setitem(formulas.FORMULAS, "aten::mm", lambda args, out: 1 / 0)
    model = mlp()
    with counting() as tally:
        train(model, sgd(model), [6] * 3)
    assert (tally.steps, tally.details()["flops_label"]) == (3, "partial")
    assert caplog.text.count("ZeroDivisionError") == 1


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_export_still_work():
    model, data = mlp(), batch()[0]
    with counting() as tally:
        converted = [
            torch.fx.symbolic_trace(model),
            torch.export.export(model, (data,)).module(),
            torch.jit.script(model),
        ]
        assert model_flops(tally) == (0, 0)
        for each in converted:
            assert torch.equal(each(data), model(data))
    assert model_flops(tally) == (36 * FORWARD, 0)


def test_without_flops_only_steps_are_counted():
    model = mlp()
    with counting(count_flops=False) as tally:
        assert vars(nn.Module)["_compiled_call_impl"] is None
        train(model, sgd(model), [6] * 3)
    assert tally.totals() == {"steps": 3}
    assert "flops_label" not in tally.details()


class Net(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.layers, self.breaks = mlp(), breaks

    def forward(self, data):
        hidden = self.layers[1](self.layers[0](data))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.layers[2](hidden)


def stepper(form, backend):
    model = forward = Net(breaks="break" in form)
    optimizer, options = sgd(model), {"backend": backend, "fullgraph": "break" not in form}
    if form.startswith("module"):
        forward = torch.compile(model, **options)
    elif form == "in place":
        model.compile(**options)
    elif form == "forward":
        model.forward = torch.compile(model.forward, **options)
    elif form.startswith("function"):
        forward = torch.compile(lambda data: model(data), **options)

    def step(data, labels):
        F.cross_entropy(forward(data), labels).backward()
        optimizer.step()

    return model, torch.compile(step, backend=backend) if form == "whole step" else step


@pytest.mark.parametrize(
    "form", ["module", "module, break", "in place", "forward", "function", "function, break", "whole step"]
)
def test_compiled_models_compile_as_often_and_are_counted(form):
    def play(counted_steps):
        torch._dynamo.reset()
        backend = CompileCounterWithBackend("aot_eager")
        model, step = stepper(form, backend)
        for _ in range(6 - counted_steps - 1):
            step(*batch())
        with counting() if counted_steps else torch.enable_grad() as tally:
            for _ in range(counted_steps):
                step(*batch())
        step(*batch())
        return (backend.frame_count, [weight.tolist() for weight in model.parameters()]), tally

    expected, _ = play(0)
    for counted_steps in (5, 3):  # compiled inside the run, and before it
        outcome, tally = play(counted_steps)
        assert outcome == expected
        assert model_flops(tally) == (6 * counted_steps * FORWARD, 6 * counted_steps * BACKWARD)
        assert (tally.steps, tally.totals()["samples"]) == (counted_steps, 6 * counted_steps)
        assert (tally.details()["compiled"], tally.details()["flops_label"]) == (True, "counted")
    torch._dynamo.reset()


def test_an_old_torch_gives_steps_and_says_why_no_flops(monkeypatch, caplog):
    monkeypatch.delenv("E2AM_STRICT")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    model = mlp()
    with counting() as tally:
        train(model, sgd(model), [6] * 3)
    assert tally.totals() == {"steps": 3}
    assert "needs torch 2.9" in caplog.text
