import gc
import pickle
import sys
from pathlib import Path

import pytest
import transformers

import e2am_track as e2am
from e2am_track.integrations import E2AMCallback
from tests.integrations.tiny_gpt import LENGTHS, ROWS, tiny_gpt, trainer_for
from tests.servers import free_port
from tests.trainer.toys import QUIET, weights
from tests.workloads import local_runs

every_way = pytest.mark.parametrize("way", ["autolog", "callback", "both"])


def measure(way, **settings):
    """Turns autolog on, or gives the callbacks, or both."""
    if way != "callback":
        e2am.autolog(**QUIET, **settings if way == "autolog" else {})
    return [] if way == "autolog" else [E2AMCallback(**QUIET, **settings)]


@every_way
def test_one_run_with_the_samples_and_tokens_of_the_data(way):
    trainer = trainer_for(measure(way, project="mine"), gradient_accumulation_steps=2, eval_strategy="epoch")
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    (run,) = local_runs()
    assert (run["steps"], run["samples"], run["tokens"]) == (4, 2 * len(LENGTHS), 2 * sum(LENGTHS))
    assert (run["project"], run["run_name"], run["quality_metric"]) == ("mine", "GPT2LMHeadModel", "eval_loss")
    assert [epoch["name"] for epoch in run["epochs"]] == ["1", "2"]
    assert {phase["name"]: phase["count"] for phase in run["phases"]} == {"train": 2, "validation": 2}
    assert trainer.callback_handler.callbacks == callbacks and "evaluate" not in vars(trainer)


def test_measuring_changes_no_weight():
    plain = trainer_for()
    plain.train()
    measured = trainer_for()
    measured.add_callback(E2AMCallback(**QUIET))
    measured.train()
    assert weights(plain.model).equal(weights(measured.model)) and len(local_runs()) == 1


@every_way
def test_it_publishes_where_the_trainer_reports_and_records_a_metric_once(way, mlflow, wandb):
    trainer_for(measure(way), report_to=["mlflow", "tensorboard", "wandb"], logging_steps=1).train()
    wandb.finish()
    (local,) = e2am.load("results")
    assert [len(curve.value) for name, curve in local.document.metrics.items() if name.endswith("grad_norm")] == [6]
    for source in (f"mlflow:{mlflow.last_active_run().info.run_id}", "out", "wandb"):
        (stored,) = e2am.load(source)
        assert (stored.run_id, stored.tokens, len(stored.document.epochs)) == (local.run_id, 2 * sum(LENGTHS), 2)


@pytest.mark.parametrize("way", ["autolog", "callback"])
def test_two_trainings_add_up_in_the_users_run(way, mlflow):
    callbacks = measure(way)
    with mlflow.start_run() as users:
        for _ in range(2):
            trainer_for(callbacks, report_to="mlflow", eval_strategy="epoch").train()
    (stored,) = e2am.load(f"mlflow:{users.info.run_id}")
    assert (stored.steps, stored.quality_metric) == (12, "eval_loss")


@every_way
def test_a_crash_gives_a_failed_run_with_its_totals(way):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            assert state.global_step < 2

    with pytest.raises(AssertionError):
        trainer_for([*measure(way), Crash()]).train()
    assert [(run["status"], run["steps"], run["samples"]) for run in local_runs()] == [("failed", 2, 8)]


@every_way
def test_a_budget_stops_it_gracefully_and_saves_the_work(way):
    trainer = trainer_for(measure(way, budget_wh=0.5 / 3600), max_steps=10**6, save_strategy="steps", save_steps=10**6)
    steps = trainer.train().global_step
    assert [(run["status"], run["steps"]) for run in local_runs()] == [("stopped", steps)]
    assert Path(f"out/checkpoint-{steps}").is_dir()


def test_a_resumed_training_plans_and_numbers_only_what_is_left():
    trainer_for(save_strategy="epoch").train()
    planned = set()

    class Spy(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            planned.add(e2am.active_run().recorder.total_steps)

    trainer_for([*measure("autolog"), Spy()]).train(resume_from_checkpoint="out/checkpoint-3")
    assert planned == {3} and [epoch["name"] for epoch in local_runs()[0]["epochs"]] == ["2"]


def test_the_hook_lasts_as_long_as_a_callback():
    gc.collect()
    before = transformers.Trainer.train
    copied = pickle.loads(pickle.dumps(E2AMCallback(**QUIET)))
    assert transformers.Trainer.train is not before
    del copied
    assert transformers.Trainer.train is before


def test_our_own_trainer_takes_its_models_and_batches():
    batches = [transformers.default_data_collator(ROWS[start : start + 4]) for start in (0, 4, 8)]
    model = tiny_gpt()
    warm_up = lambda optimizer: transformers.get_constant_schedule_with_warmup(optimizer, 2)  # noqa: E731
    trainer = e2am.Trainer(model, None, batches, batches, scheduler=warm_up, activation_checkpointing=True, **QUIET)
    result = trainer.fit()
    assert (result.tokens, result.quality_metric, trainer.scheduler.last_epoch) == (sum(LENGTHS), "val_loss", 3)
    assert not any(getattr(layer, "gradient_checkpointing", False) for layer in model.modules())


RANKS = """
import e2am_track as e2am
from e2am_track.integrations import E2AMCallback
from tests.integrations.tiny_gpt import trainer_for
from tests.trainer.toys import QUIET

trainer_for([E2AMCallback(**QUIET)], per_device_train_batch_size=1).train()
e2am.autolog(budget_wh=2 / 3600, **QUIET)
trainer_for(per_device_train_batch_size=1, max_steps=10**6).train()
"""


def test_two_ranks_give_one_run_for_each_training_and_stop_together(script):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    script(RANKS, launcher=torchrun, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    whole, stopped = local_runs()
    assert [whole[name] for name in ("ranks", "partial", "steps", "tokens")] == [2, False, 10, 2 * sum(LENGTHS)]
    assert [stopped[name] for name in ("ranks", "partial", "status")] == [2, False, "stopped"]
    assert stopped["samples"] == 2 * stopped["steps"]
