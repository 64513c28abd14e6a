from pathlib import Path

import torch

import e2am_track as e2am
from e2am_track.plugins import DiscordPlugin, MLflowPlugin, SlackPlugin, TensorBoardPlugin, WandbPlugin
from tests.trainer.toys import QUIET, loader, network


def fit(*plugins, **options):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return e2am.Trainer(model, optimizer, loader(), loader(), epochs=2, callbacks=plugins, **QUIET, **options).fit()


def test_all_five_together_make_runs_of_their_own(mlflow, wandb, webhook, tmp_path):
    mlflow.create_experiment(tmp_path.name, (tmp_path / "artifacts").as_uri())
    trackers = MLflowPlugin(experiment_name=tmp_path.name), WandbPlugin(entity="team"), TensorBoardPlugin()
    result = fit(*trackers, SlackPlugin(webhook.url), DiscordPlugin(webhook.url))
    for source in (f"mlflow:{tmp_path.name}", "wandb", "runs"):
        (stored,) = e2am.load(source)
        assert (stored.run_id, stored.energy_j, stored.quality) == (result.run_id, result.energy_j, result.quality)
    assert len(webhook.posted) == 2


def test_what_would_be_joined_anyway_gets_one_delivery(mlflow, webhook, monkeypatch):
    monkeypatch.setenv("E2AM_SLACK_WEBHOOK", webhook.url)
    with mlflow.start_run() as users:
        result = fit(MLflowPlugin(), SlackPlugin(webhook.url))
    assert len(mlflow.search_runs(output_format="list")) == len(webhook.posted) == 1
    history = mlflow.MlflowClient().get_metric_history(users.info.run_id, "e2am/val_accuracy")
    assert sorted((point.step, point.value) for point in history) == [
        (7 * number, epoch["val_accuracy"]) for number, epoch in enumerate(result.history, 1)
    ]


def test_a_plugin_takes_the_place_of_the_sink_of_its_name():
    fit(TensorBoardPlugin("boards"), sinks=["tensorboard"])
    assert len(e2am.load("boards")) == 1 and not Path("runs").exists()
