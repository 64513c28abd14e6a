"""Sinks as Trainer callbacks. Each takes the arguments of the sink of its name, and adds it to every fit."""

from typing import Any, ClassVar

from e2am_track.backends.registry import sink_class
from e2am_track.trainer.callbacks import Callback


class _Plugin(Callback):
    _sink_name: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.sink = sink_class(self._sink_name)(*args, **kwargs)


class MLflowPlugin(_Plugin):
    """`MLflowPlugin(experiment_name=...)`. Joins the active MLflow run, or else makes one."""

    _sink_name = "mlflow"


class WandbPlugin(_Plugin):
    """`WandbPlugin(entity=...)`. Joins the active W&B run, or else makes one."""

    _sink_name = "wandb"


class TensorBoardPlugin(_Plugin):
    """`TensorBoardPlugin(log_dir=...)`."""

    _sink_name = "tensorboard"


class SlackPlugin(_Plugin):
    """`SlackPlugin(webhook_url)`."""

    _sink_name = "slack"


class DiscordPlugin(_Plugin):
    """`DiscordPlugin(webhook_url)`."""

    _sink_name = "discord"
