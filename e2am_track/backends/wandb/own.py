"""The W&B runs that we make, kept apart from the user's."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from e2am_track.patches import Patches, after_fork
from e2am_track.records.document import Summary
from e2am_track.safety import guarded

# We are not asked to record the machine or the terminal, only to publish.
_QUIET = {"x_disable_stats": True, "x_save_requirements": False, "console": "off", "silent": True}
OLDEST_TO_JOIN, OLDEST_TO_MAKE = "0.22", "0.30"
_OFFLINE = ("offline", "dryrun")
_thread = threading.local()
_unfinished: set[str] = set()  # our runs' ids, from before they are made
after_fork(_unfinished.clear)


def check_release(wandb: Any, oldest: str) -> None:
    """The private parts that we rely on differ in older ones."""
    if [*map(int, wandb.__version__.split(".")[:2])] < [*map(int, oldest.split("."))]:
        raise ImportError(f"This needs wandb {oldest} or later, not {wandb.__version__}: pip install --upgrade wandb")


def is_starting() -> bool:
    """Whether the run that this thread is making is ours."""
    return getattr(_thread, "is_starting", False)


def users_runs() -> list[Any]:
    """Those open in this process, oldest first. `wandb.run` alone misses any made with `reinit="create_new"`."""
    return [run for run in getattr(_setup(), "_active_runs", ()) if run._init_pid == os.getpid()]


def users_run() -> Any:
    runs, global_run = users_runs(), getattr(sys.modules.get("wandb"), "run", None)
    return global_run if global_run in runs else runs[-1] if runs else None


def prepare() -> Any:
    """Start W&B's local process now, so that its exit handler comes after ours. Returns W&B's settings."""
    import wandb

    check_release(wandb, OLDEST_TO_MAKE)
    settings = wandb.setup().settings
    atexit.unregister(_leave_unfinished)
    atexit.register(_leave_unfinished)
    return settings


def check_login(settings: Any, options: dict[str, Any]) -> None:
    """`wandb.init` would otherwise prompt for a key from our background thread."""
    from wandb.sdk.lib.wbauth import authenticate_session

    given = given_settings(options)
    if options["mode"] in _OFFLINE or given.get("api_key") or settings.api_key:
        return
    if not authenticate_session(host=given.get("base_url", settings.base_url), source="e2am", prompt=False):
        raise ValueError('W&B has no API key. Run `wandb login`, or use WandbSink(mode="offline").')


def start(summary: Summary, options: dict[str, Any]) -> Any:
    import wandb

    defaults: dict[str, Any] = {
        "project": "e2am" if summary.project == Summary.project else _valid_project(summary.project),
        "name": summary.run_name,
        "id": summary.run_id[:12],  # the same at each attempt, so that one which half succeeded leaves no second run
        "resume": None if options["mode"] in _OFFLINE else "allow",
    }
    known = defaults | {name: value for name, value in options.items() if value is not None}
    known |= {"reinit": "create_new", "settings": _QUIET | given_settings(options)}
    _unfinished.add(known["id"])
    _hide_ours()
    _thread.is_starting = True
    try:
        return wandb.init(**known)
    finally:
        _thread.is_starting = False


def finish(run: Any, exit_code: int) -> None:
    run.finish(exit_code)
    _unfinished.discard(run.id)


def _leave_unfinished() -> None:
    """W&B's exit handler waits for its server without end. That is for the user's runs to ask for, and not ours."""
    if _unfinished and not users_runs():
        with guarded("leaving the W&B run"):
            if cleanup := getattr(getattr(_setup(), "_connection", None), "_cleanup", None):
                cleanup()  # unregisters that handler; W&B's process ends with ours


def _setup() -> Any:
    return getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)


@cache
def _hide_ours() -> None:
    """A later `wandb.init()` of the user's would otherwise return our run, or finish it."""
    from wandb.sdk.wandb_setup import _WandbSetup

    def add(original: Callable[..., None], *args: Any) -> None:
        if not is_starting():
            original(*args)

    Patches().wrap(_WandbSetup, "add_active_run", add)


def given_settings(options: dict[str, Any]) -> dict[str, Any]:
    given = options.get("settings") or {}
    return given if isinstance(given, dict) else {name: getattr(given, name) for name in given.model_fields_set}


def _valid_project(name: str) -> str:
    return "".join("-" if character in "/\\#?%:" else character for character in name)[:128]
