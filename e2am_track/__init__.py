"""Energy, carbon and compute of ML training, in the experiment tracker you already use.

Names are imported on first use, so importing the package starts no thread and loads no framework or tracker.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from e2am_track.version import __version__ as __version__

if TYPE_CHECKING:
    from e2am_track.backends.discord import DiscordSink as DiscordSink
    from e2am_track.backends.load import load as load
    from e2am_track.backends.mlflow.sink import MLflowSink as MLflowSink
    from e2am_track.backends.slack import SlackSink as SlackSink
    from e2am_track.backends.tensorboard.sink import TensorBoardSink as TensorBoardSink
    from e2am_track.backends.wandb.sink import WandbSink as WandbSink
    from e2am_track.integrations.autolog import autolog as autolog
    from e2am_track.integrations.monitor import monitor as monitor
    from e2am_track.profiler.profile import profile as profile
    from e2am_track.run.active import active_run as active_run
    from e2am_track.run.budget import BudgetExceeded as BudgetExceeded
    from e2am_track.run.run import Run as Run
    from e2am_track.run.sink import Sink as Sink
    from e2am_track.trainer import Trainer as Trainer

_HOMES = {
    "BudgetExceeded": "run.budget",
    "DiscordSink": "backends.discord",
    "MLflowSink": "backends.mlflow.sink",
    "Run": "run.run",
    "Sink": "run.sink",
    "SlackSink": "backends.slack",
    "TensorBoardSink": "backends.tensorboard.sink",
    "Trainer": "trainer",
    "WandbSink": "backends.wandb.sink",
    "active_run": "run.active",
    "autolog": "integrations.autolog",
    "load": "backends.load",
    "monitor": "integrations.monitor",
    "profile": "profiler.profile",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
