"""Notices the user's W&B runs, and what is logged to them.

The hooks are on private methods: `wandb.log` is bound to `Run.log` at `init`, `with wandb.init()` skips `Run.finish`,
and W&B's own triggers fire before the run exists and after it refuses writes.
"""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from e2am_track.backends.registry import Listener
from e2am_track.backends.wandb import own
from e2am_track.backends.wandb.rows import next_step, riders
from e2am_track.backends.wandb.sink import WandbSink, target_of
from e2am_track.patches import Patches
from e2am_track.run.sink import Sink
from e2am_track.safety import guarded

_STEP_KEYS = ("trainer/global_step", "train/global_step", "global_step")  # Lightning's, transformers', and by custom
_FOLLOWING = "following the W&B run"


def active() -> list[tuple[Sink, str | None]]:
    if (run := own.users_run()) is None:
        return []
    own.check_release(sys.modules["wandb"], own.OLDEST_TO_JOIN)
    return [(WandbSink().joining(run), run.name)]


def install(wandb: ModuleType, patches: Patches, listener: Listener) -> None:
    if not hasattr(wandb, "sdk"):  # without the package, `import wandb` finds the folder of that name
        return
    own.check_release(wandb, own.OLDEST_TO_JOIN)

    def start(original: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(run, *args, **kwargs)
        if not own.is_starting():
            with guarded(_FOLLOWING):
                listener.started(WandbSink().joining(run), run.name)
        return result

    def log(original: Callable[..., Any], run: Any, data: Any, step: Any = None, commit: Any = None) -> Any:
        rider, row_step = riders.get(run), next_step(run) if step is None else step
        if rider is None or not isinstance(data, Mapping):
            result = original(run, data, step, commit)
        else:
            result = rider.log(original, run, data, step, commit)
        with guarded(_FOLLOWING):
            if run in own.users_runs():
                metrics = {key: value for key, value in data.items() if _is_metric(key, value)}
                row_step = next((data[key] for key in _STEP_KEYS if type(data.get(key)) is int), row_step)
                listener.logged(target_of(run._settings.run_id), metrics, row_step)
        return result

    def end(runs: list[Any], exit_code: int | None) -> None:
        with guarded(_FOLLOWING):
            error = sys.exc_info()[1] if exit_code else None
            if error is not None and type(error).__name__ == "_JobError":  # a sweep agent's wrapper
                error = error.__cause__
            for run in runs:
                listener.ending(target_of(run.id), "failed" if exit_code and not error else None, error)

    def finish(original: Callable[..., Any], run: Any, exit_code: int | None = None) -> Any:
        end([run] if run in own.users_runs() else [], exit_code)
        return original(run, exit_code)

    def teardown(original: Callable[..., Any], exit_code: int | None = None) -> Any:
        end(own.users_runs()[::-1], exit_code)
        return original(exit_code)

    run_class = wandb.sdk.wandb_run.Run
    patches.wrap(run_class, "_on_start", start)
    patches.wrap(run_class, "_log", log)
    patches.wrap(run_class, "_finish", finish)
    patches.wrap(wandb, "teardown", teardown)


def _is_metric(key: str, value: Any) -> bool:
    return not key.startswith("_") and key not in _STEP_KEYS and not isinstance(value, str)
