"""Publishes to a W&B run without adding a row to the user's history."""

import copy
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from e2am_track.backends.wandb import own
from e2am_track.backends.wandb.layout import SUMMARY_KEY
from e2am_track.backends.wandb.places import Live, OfflineFolder, Service
from e2am_track.backends.wandb.rows import Rider, riders
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.schema import UnreadableRun
from e2am_track.run import active
from e2am_track.run.points import PREFIX
from e2am_track.run.sink import LABELS, Point, Sink, stored_files
from e2am_track.safety import did_you_mean, require
from e2am_track.text import without_secrets

_STORED_OPTIONS = ("project", "entity", "name", "id", "dir", "mode", "group", "job_type", "tags")  # never `settings`


class WandbSink(Sink):
    """Joins the active W&B run. Only if there is none does it make one, with `init_kwargs` passed to `wandb.init`.

    `ended_run` adds to a run that is over: `entity/project/id`, or the absolute path of an offline run's folder.
    """

    name = "wandb"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        run_name: str | None = None,
        *,
        ended_run: str | None = None,
        **init_kwargs: Any,
    ) -> None:
        require("wandb", "wandb")
        if init_kwargs:
            import wandb

            valid = inspect.signature(wandb.init).parameters
            for name in init_kwargs.keys() - valid.keys():
                raise TypeError(f"wandb.init has no argument {name!r}.{did_you_mean(name, valid)}")
        named = {"project": project, "entity": entity, "name": run_name}
        self._options = init_kwargs | {name: value for name, value in named.items() if value is not None}
        self._joined = ended_run  # how the user's run is found once it has ended; None for a run of our own
        self._run: Any = None
        self._place: Live | OfflineFolder | Service | None = None
        self._status, self._summary, self._files = "running", dict[str, Any](), dict[str, str]()  # as last sent

    @property
    def service(self) -> str:
        # A joined run is written to locally, and must not queue behind one of ours that is waiting for the network.
        return "wandb/own" if self._joined is None else "wandb/joined"

    def bind(self) -> Sink:
        import wandb

        if self._joined is not None:
            return copy.copy(self)
        if (run := own.users_run()) is not None:
            return self.joining(run)
        settings = own.prepare()
        mode = self._options.get("mode") or own.given_settings(self._options).get("mode") or settings.mode
        if mode == "disabled" or getattr(wandb.run, "disabled", False):
            return Sink()
        bound = copy.copy(self)
        defaults = {"mode": mode, "project": settings.project, "entity": settings.entity, "id": settings.run_id}
        bound._options = (
            defaults | self._options | {"dir": os.path.abspath(self._options.get("dir") or settings.root_dir)}
        )
        own.check_login(settings, bound._options)
        bound.target = bound._options["id"] and target_of(bound._options["id"])
        return bound

    def joining(self, run: Any) -> "WandbSink":
        """Bound to a live run of the user's."""
        bound = copy.copy(self)
        bound._run, bound._place, bound.target, bound.link = run, Live(run), target_of(run.id), _link(run)
        bound.project = None if run.project == "uncategorized" else run.project
        bound._joined = os.path.abspath(Path(run.dir).parent) if run.offline else run.path
        return bound

    def address(self) -> dict[str, Any]:
        if self._joined is not None:
            return {"ended_run": self._joined}
        return {name: value for name in _STORED_OPTIONS if (value := self._options.get(name)) is not None}

    def params(self) -> Mapping[str, Any]:
        return {} if self._run is None or self._joined is None else _flat(dict(self._run.config))

    def open(self, document: RunDocument) -> RunDocument | None:
        if self._joined is None and self._run is None:
            self._run = own.start(document.summary, self._options)
            self._place, self.link = Live(self._run), _link(self._run)
        self.link = self.link or self._joined
        with suppress(UnreadableRun):
            return self._current_place().stored(document.summary)
        return None

    def write(self, points: list[Point], summary: Summary) -> None:
        place, values = self._current_place(), {point.key: point.value for point in points}
        if self._joined is None:
            for (timestamp_s, _), row in groupby(points, lambda point: (point.timestamp_s, point.step)):
                self._run.log({point.key: point.value for point in row} | {"_timestamp": timestamp_s})
        elif isinstance(place, Live):
            riders.setdefault(self._run, Rider()).offer(self._run, values)
        labels = {PREFIX + name: value for name in LABELS if (value := getattr(summary, name))}
        update: dict[str, Any] = {**values, **labels, SUMMARY_KEY: summary.to_json()}
        place.put_summary(update)
        self._summary = self._summary | update

    def finish(self, document: RunDocument) -> None:
        if not self._summary:  # as in `e2am sync`, after an exit that cut W&B's upload short
            self.write([], document.summary)
        self._status, self._files = document.summary.status, stored_files(document)
        self._current_place().put_files(self._files)
        if self._joined is None:
            given = self._run.config
            given.update({name: value for name, value in document.params.items() if name not in given})
            if self._run.offline:
                self.flush(exiting=False)

    def flush(self, exiting: bool) -> bool:
        """W&B takes seconds to finish an online run."""
        if self._joined is None:
            own.finish(self._run, exit_code=int(self._status in ("failed", "interrupted", "killed")))
        elif self._status == "interrupted" and active.process.exiting and self._run and not self._run.offline:
            # After SIGTERM, W&B's process dies with ours before it has uploaded what the job will resume from.
            service = Service(self._joined)
            service.put_summary(self._summary)
            service.put_files(self._files)
        return True

    def _current_place(self) -> Live | OfflineFolder | Service:
        if self._joined and (self._place is None or (isinstance(self._place, Live) and self._run._is_finished)):
            self._place = OfflineFolder(Path(self._joined)) if os.path.isabs(self._joined) else Service(self._joined)
        assert self._place is not None
        return self._place


def target_of(run_id: str) -> str:
    return f"wandb:{run_id}"


def _link(run: Any) -> str:
    return f"offline run {Path(run.dir).parent}" if run.offline else without_secrets(run.url)


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as W&B's run table shows them."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat
