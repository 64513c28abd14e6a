import copy
import io
import pickle
import re
import sys
from itertools import islice

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import e2am_track as e2am
from e2am_track.trainer import Callback, EarlyStopping, progress
from tests.trainer.toys import QUIET, loader, network, points, weights
from tests.workloads import burn, local_runs


def trainer_for(model=None, train=None, val=None, optimizer=None, **options):
    model = model or network()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return e2am.Trainer(model, optimizer, loader() if train is None else train, val, **QUIET | options)


def by_hand(model, batches, epochs=1, max_norm=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            if max_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
    return model


class Hook(Callback):
    def __init__(self, **hooks):
        vars(self).update(hooks)


def test_it_trains_and_counts_as_a_plain_loop_does():
    with e2am.monitor(**QUIET) as plain:
        expected = by_hand(network(), loader(), epochs=2)
    trainer = trainer_for(epochs=2)
    result = trainer.fit()
    assert torch.equal(weights(trainer.model), weights(expected))
    assert (result.steps, result.samples, result.flops) == (14, 100, plain.result.flops)


@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_accumulated_batches_equal_one_large_one_even_in_a_short_last_group(max_norm):
    trainer = trainer_for(train=loader(*points(61)), gradient_accumulation_steps=3, max_grad_norm=max_norm)
    assert trainer.fit().steps == 3
    expected = by_hand(network(), loader(*points(61), batch_size=24), max_norm=max_norm)
    assert torch.allclose(weights(trainer.model), weights(expected), atol=1e-6)


def test_fp16_gradients_are_unscaled_before_clipping():
    trainer = trainer_for(mixed_precision="fp16", max_grad_norm=0.05)
    trainer.fit()
    assert torch.allclose(weights(trainer.model), weights(by_hand(network(), loader(), max_norm=0.05)), atol=1e-3)


def test_the_result_has_totals_and_metrics_and_epochs_add_up():
    slow = Hook(on_batch_end=lambda *_: burn(0.002))
    trainer = trainer_for(val=loader(*points(seed=1)), epochs=3, callbacks=[slow])
    result, document = trainer.fit(), trainer.run.document
    assert result.val_accuracy == result["val_accuracy"] == trainer.evaluate()["val_accuracy"]
    assert result.quality == max(epoch["val_accuracy"] for epoch in result.history)
    assert min(result.epoch_time_s, result.batch_time_s, result.val_latency_s, result.train_samples_per_s) > 0
    assert result.peak_memory_bytes > 0
    assert (result.run_dir / "metrics.json").exists() and trainer.run_dir == result.run_dir
    assert [(phase.name, phase.count) for phase in document.phases] == [("train", 3), ("validation", 3)]
    energies_j = [epoch.energy_j for epoch in document.epochs]
    assert len(energies_j) == 3 and min(energies_j) > 0 and sum(energies_j) <= result.energy_j
    assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(AttributeError, match="val_accuracy"):
        _ = result.val_acuracy


def test_callbacks_come_in_order():
    calls = []
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    spy = Hook(**{name: lambda _, *args, name=name: calls.append((name[3:], *args[:1])) for name in hooks})
    result = trainer_for(train=loader(*points(16)), gradient_accumulation_steps=2, callbacks=[spy]).fit()
    batches = [("batch_start", 0), ("batch_end", 0), ("batch_start", 1), ("batch_end", 1)]
    assert calls == [("fit_start",), ("epoch_start", 1), *batches, ("epoch_end", 1), ("fit_end", result)]


def test_a_crash_passes_through_and_leaves_a_failed_run():
    seen = []
    crash = Hook(on_batch_end=lambda _, index, loss: 1 / (2 - index), on_exception=lambda _, error: seen.append(error))
    with pytest.raises(ZeroDivisionError) as raised:
        trainer_for(callbacks=[crash], tf32=True).fit()
    assert seen == [raised.value]
    assert [(run["status"], run["steps"]) for run in local_runs()] == [("failed", 3)]
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("around", [False, True])
def test_a_budget_stops_it_gracefully(around):
    budget = {"budget_wh": 0.3 / 3600}
    with e2am.monitor(**QUIET, **budget if around else {}):
        result = trainer_for(val=loader(), epochs=10**6, **{} if around else budget).fit()
    assert result.status == "stopped" and result.train_loss > 0
    assert 0.2 < result.energy_j < 0.6


def test_a_callback_can_stop_it():
    stop = Hook(on_batch_end=lambda trainer, index, loss: setattr(trainer, "should_stop", index == 2))
    result = trainer_for(val=loader(), epochs=5, callbacks=[stop]).fit()
    assert (result.status, result.steps, "val_loss" in result.metrics) == ("completed", 3, True)


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([0.5, 0.6, 0.6, 0.55, 0.9], {}, 4),
        ([0.5, 0.51, 0.52, 0.9, 0.9], {"min_delta": 0.05}, 3),
        ([0.5, 0.4, 0.3, 0.2, 0.1], {"mode": "min"}, 5),
        ([float("nan"), 0.5, float("nan"), float("nan"), 0.9], {}, 4),
        ([0.5, 0.6, 0.7, 0.8, 0.9], {"min_eag": 1}, 5),
        ([0.5, 0.6, 0.6 + 1e-12, 0.6 + 2e-12, 0.9], {"min_eag": 1}, 4),
        ([50, 60, 60 + 1e-10, 60 + 2e-10, 90], {"min_eag": 1}, 4),
    ],
)
def test_early_stopping(values, options, epochs):
    score = Hook(on_epoch_end=lambda _, epoch, metrics: metrics.update(val_accuracy=values[epoch - 1]))
    result = trainer_for(epochs=5, callbacks=[score, EarlyStopping(patience=2, **options)]).fit()
    assert len(result.history) == epochs


def test_patience_as_a_setting():
    result = trainer_for(val=loader(), epochs=50, learning_rate=1e-12, early_stopping_patience=2).fit()
    assert len(result.history) == 3


@pytest.mark.parametrize(
    ("make", "options", "steps"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1), {}, 2),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1), {"scheduler_interval": "step"}, 14),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=14), {}, 14),
        (lr_scheduler.ReduceLROnPlateau, {}, 2),
        (lr_scheduler.ReduceLROnPlateau, {"scheduler_interval": "step"}, 2),
    ],
)
def test_schedulers_step_at_their_own_pace(make, options, steps):
    trainer = trainer_for(scheduler=make, epochs=2, **options)
    trainer.fit()
    assert trainer.scheduler.last_epoch == steps


def test_a_seed_repeats_shuffling_and_dropout():
    def trained(seed):
        model = nn.Sequential(network(), nn.Dropout(0.2))
        torch.seed()
        trainer_for(model, loader(shuffle=True), seed=seed).fit()
        return weights(model)

    assert torch.equal(trained(1), trained(1)) and not torch.equal(trained(1), trained(2))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, features, labels=None):
        logits = self.net(features)
        return {"logits": logits, "loss": None if labels is None else nn.functional.cross_entropy(logits, labels)}


class Halves(Named):
    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (network, lambda x, y: {"image": x, "label": y, "file": ["a"] * len(y)}),
        (Named, lambda x, y: {"index": y + 1, "features": x, "labels": y}),
        (Named, lambda x, y: ({"features": x}, y)),
        (Halves, lambda x, y: (x[:, :3], x[:, 3:], y)),
        (Halves, lambda x, y: {"right": x[:, 3:], "left": x[:, :3], "y": y[:, None].int()}),
    ],
)
def test_batches_of_any_shape(make, shape):
    trainer = trainer_for(make(), [shape(x, y) for x, y in loader()])
    result = trainer.fit()
    assert torch.equal(weights(trainer.model), weights(by_hand(network(), loader())))
    assert result.train_accuracy == trainer_for().fit().train_accuracy


def blocks():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(0.1))
    return nn.Sequential(block, copy.deepcopy(block), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize("switch", ["tf32", "fused_optimizer", "activation_checkpointing", "num_workers"])
def test_a_switch_keeps_the_result_and_leaves_nothing_behind(switch):
    x, y = points()
    plain = trainer_for(blocks(), loader(x.view(-1, 2, 2, 2), y), seed=0)
    switched = trainer_for(blocks(), plain.train_loader, seed=0, **{switch: 1})
    precision = torch.backends.cuda.matmul.fp32_precision
    flops = [trainer.fit().flops for trainer in (plain, switched)]
    assert torch.allclose(weights(switched.model), weights(plain.model), atol=1e-5)
    assert (flops[1] > flops[0]) == (switch == "activation_checkpointing")
    assert torch.backends.cuda.matmul.fp32_precision == precision
    assert not any("forward" in vars(module) for module in switched.model.modules())


def test_steps_take_the_switches_and_need_no_run():
    x, y = points()
    model, seen = blocks(), set()

    def note(module, inputs, output):
        layout = inputs[0].is_contiguous(memory_format=torch.channels_last)
        seen.add((torch.backends.cuda.matmul.allow_tf32, layout, output.dtype, e2am.active_run()))

    model.register_forward_hook(note)
    switches = {"tf32": True, "channels_last": True, "mixed_precision": True, "batch_size": 20}
    steps = trainer_for(model, loader(x.view(-1, 2, 2, 2), y), **switches).steps()
    assert list(islice(steps, 4)) == [20, 20, 10, 20]
    steps.close()
    assert seen == {(True, True, torch.bfloat16, None)}
    assert not torch.backends.cuda.matmul.allow_tf32


def test_evaluating_leaves_the_modes_as_they_were():
    trainer = trainer_for()
    trainer.model[0].eval()
    assert "test_f1" in trainer.evaluate(loader(), prefix="test")
    assert [module.training for module in trainer.model] == [False, True, True]


def test_the_bar_shows_power_energy_and_the_forecast(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def stop_once_shown(trainer, index, loss):
        trainer.should_stop = "left" in sys.stderr.getvalue()

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_REDRAW_S", 0.01)
    monkeypatch.setenv("COLUMNS", "120")
    trainer_for(epochs=20_000, silent=False, callbacks=[Hook(on_batch_end=stop_once_shown)]).fit()
    assert re.search(
        r"\[#*-*\] \d/7, loss [\d.]+, [\d.]+ m?W, [\d.]+ .?Wh of ~[\d.]+ .?Wh ±\d+%, .+ left", sys.stderr.getvalue()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"budget_kwh": 3}, "Did you mean 'budget_wh'"),
        ({"epochs": 0}, "above 0"),
        ({"country": "Atlantis"}, "Atlantis"),
        ({"mixed_precision": "int8"}, "bf16"),
        ({"device": "abacus"}, "Cannot use the device 'abacus'"),
        ({"device": "cuda:99"}, "Cannot use the device"),
        ({"loss_fn": nn.MSELoss}, "an instance"),
        ({"callbacks": [EarlyStopping]}, "an instance"),
        ({"train": iter([]), "epochs": 2}, "only one epoch"),
        ({"train": [], "batch_size": 4}, "DataLoader"),
        ({"activation_checkpointing": True}, "blocks"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer_for(**options)


def test_data_that_cannot_be_trained_on_is_explained():
    x, _ = points()
    for train, message in (([], "no batches"), (loader(x), "loss_fn"), (loader(x, x[:, 0]), "regression")):
        with pytest.raises(ValueError, match=message):
            trainer_for(train=train).fit()
