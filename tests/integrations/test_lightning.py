import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

import e2am_track as e2am
from e2am_track.integrations import LightningCallback
from tests.trainer.toys import BARE_LIGHTNING, QUIET, Classifier, loader, network, points
from tests.workloads import local_runs

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(Classifier, pl.LightningModule):
    pass


def fit(model=None, package=pl, **options):
    trainer = package.Trainer(**BARE_LIGHTNING | {"max_epochs": 2, "log_every_n_steps": 1} | options)
    trainer.fit(model or Model(), loader(), loader(*points(seed=1)))
    return trainer


def measure(way, **settings):
    """Turns autolog on, or gives the callbacks, or both."""
    if way != "callback":
        e2am.autolog(**QUIET, **settings if way == "autolog" else {})
    return [] if way == "autolog" else [LightningCallback(**QUIET, **settings)]


every_way = pytest.mark.parametrize("way", ["autolog", "callback", "both"])


@every_way
def test_a_plain_loop_the_trainer_and_lightning_count_alike(way):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with e2am.monitor(output_dir="others", **QUIET) as plain:
        for x, y in [*loader(), *loader()]:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    ours = e2am.Trainer(model, optimizer, loader(), epochs=2, output_dir="others", **QUIET).fit()
    trainer = fit(callbacks=(callbacks := measure(way, project="mine")), limit_val_batches=0)
    (run,) = local_runs()
    for name in ("steps", "samples", "flops"):
        assert run[name] == ours[name] == getattr(plain.result, name) > 0
    assert (run["project"], run["run_name"], run["status"]) == ("mine", "Model", "completed")
    assert trainer.callbacks == callbacks


def test_epochs_phases_and_metrics_without_a_logger():
    e2am.autolog(**QUIET)
    trainer = fit(val_check_interval=4)
    (run,) = local_runs()
    assert [epoch["name"] for epoch in run["epochs"]] == ["1", "2"]
    assert {phase["name"]: phase["count"] for phase in run["phases"]} == {
        "sanity check": 1,
        "train": 4,
        "validation": 2,
    }
    assert run["final_metrics"]["val_acc"] == pytest.approx(float(trainer.callback_metrics["val_acc"]))
    assert (run["quality_metric"], run["samples"]) == ("val_acc", 100)


@every_way
def test_it_publishes_to_every_logger_and_records_a_metric_once(way, mlflow, wandb):
    callbacks = measure(way)
    loggers = [MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()), TensorBoardLogger("boards"), WandbLogger()]
    fit(callbacks=callbacks, logger=loggers)
    wandb.finish()
    (local,) = e2am.load("results")
    assert [len(local.document.metrics[name].value) for name in ("val_acc", "train_loss")] == [2, 14]
    for source in (f"mlflow:{loggers[0].run_id}", "boards", "wandb"):
        (stored,) = e2am.load(source)
        assert (stored.summary.run_id, stored.summary.steps) == (local.summary.run_id, 14)
    assert mlflow.get_run(loggers[0].run_id).info.status == "FINISHED"


@every_way
def test_two_fits_add_up_in_tracker_runs_that_were_there_before(way, mlflow):
    loggers = [MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()), TensorBoardLogger("boards")]
    run_id, _ = loggers[0].run_id, loggers[1].experiment
    callbacks = measure(way)
    for _ in range(2):
        fit(callbacks=callbacks, logger=loggers)
    for source in (f"mlflow:{run_id}", "boards"):
        assert [stored.summary.steps for stored in e2am.load(source)] == [28]


@pytest.mark.parametrize("logger", [False, True])
def test_a_fit_adds_to_the_block_around_it(logger):
    e2am.autolog(**QUIET)
    with e2am.monitor(**QUIET) as run:
        fit(logger=logger)
    assert (run.result.steps, len(run.document.epochs), len(run.series("val_acc"))) == (14, 2, 2)
    assert [each["run_id"] for each in local_runs() if not each["parent_id"]] == [run.run_id]


@every_way
def test_a_crash_gives_a_failed_run_with_its_totals(way):
    with pytest.raises(ZeroDivisionError):
        fit(Model(each_step=lambda step: 1 / (3 - step)), callbacks=measure(way), logger=True)
    assert [(run["status"], run["steps"]) for run in local_runs()] == [("failed", 3)]
    assert e2am.load("lightning_logs")[0].summary.status == "failed"


def test_sigterm_is_not_taken_for_completion():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(SystemExit):
            fit(Model(lambda step: step == 3 and os.kill(os.getpid(), signal.SIGTERM)), callbacks=measure("callback"))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert [run["status"] for run in local_runs()] == ["interrupted"]


@every_way
def test_a_budget_stops_it_gracefully_whatever_the_minimum(way):
    callbacks = measure(way, budget_wh=0.5 / 3600)
    trainer = fit(callbacks=callbacks, min_epochs=10**5, max_epochs=10**5, accumulate_grad_batches=2)
    (run,) = local_runs()
    assert (run["status"], run["steps"], trainer.min_epochs) == ("stopped", trainer.global_step, 10**5)
    assert 0.4 < run["energy_j"] < 1


def test_the_planned_steps_start_a_forecast():
    planned = set()
    model = Model(each_step=lambda _: planned.add(e2am.active_run().recorder.total_steps))
    fit(model, callbacks=measure("callback"), accumulate_grad_batches=2)
    assert planned == {8}


@pytest.mark.parametrize("way", ["autolog", "callback"])
def test_the_other_package_name(way):
    import pytorch_lightning

    fit(type("Old", (Classifier, pytorch_lightning.LightningModule), {})(), pytorch_lightning, callbacks=measure(way))
    assert [run["steps"] for run in local_runs()] == [14]


def test_the_tuner_is_measured_and_undisturbed():
    e2am.autolog(**QUIET)
    trainer, model = pl.Trainer(**BARE_LIGHTNING, max_epochs=5), Model()
    model.lr = 0.1
    pl.tuner.Tuner(trainer).lr_find(model, loader(), num_training=5, update_attr=False)
    assert [(run["status"], run["steps"]) for run in local_runs()] == [("completed", 5)]
    assert not any(isinstance(callback, LightningCallback) for callback in trainer.callbacks)


def test_bad_settings_are_refused_at_once():
    with pytest.raises(ValueError, match="Did you mean 'project'"):
        LightningCallback(projet="x")


RANKS = """
import sys
import e2am_track as e2am
from e2am_track.integrations import LightningCallback
import lightning.pytorch as pl
from tests.trainer.toys import *

class Model(Classifier, pl.LightningModule):
    pass

def fit(**options):
    pl.Trainer(**BARE_LIGHTNING, devices=2, strategy=sys.argv[1], **options).fit(Model(), loader(*points(48)))

if __name__ == "__main__":
    e2am.autolog(**QUIET)
    fit(max_epochs=2)
    fit(max_epochs=10**6, callbacks=[LightningCallback(budget_wh=2 / 3600, **QUIET)])
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_two_ranks_give_one_run_for_each_fit_and_stop_together(script, strategy):
    script(RANKS, strategy, timeout_s=120, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    whole, stopped = local_runs()
    assert [whole[name] for name in ("ranks", "partial", "steps", "samples")] == [2, False, 6, 96]
    assert [stopped[name] for name in ("ranks", "partial", "status")] == [2, False, "stopped"]
    assert stopped["samples"] == 16 * stopped["steps"]
