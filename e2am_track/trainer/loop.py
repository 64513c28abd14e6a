"""`e2am.Trainer`."""

import math
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from e2am_track.config import Settings, TrainingSettings, load_settings
from e2am_track.integrations.monitor import monitor
from e2am_track.profiler.subject import unwrap
from e2am_track.run.run import Run
from e2am_track.run.sink import Sink
from e2am_track.safety import did_you_mean
from e2am_track.trainer import loaders
from e2am_track.trainer.callbacks import Callback, EarlyStopping
from e2am_track.trainer.engine import Engine
from e2am_track.trainer.parallel import World, choose_device
from e2am_track.trainer.progress import ProgressBar
from e2am_track.trainer.result import FitResult
from e2am_track.trainer.scores import Scores, metrics_from

_TRAINING, _RUN = TrainingSettings.__dataclass_fields__, Settings.__dataclass_fields__


def training_settings(arguments: dict[str, Any]) -> TrainingSettings:
    """From among the Trainer's keyword arguments."""
    known = [*_TRAINING, *_RUN, "config", "scheduler", "callbacks", "sinks"]
    for name in arguments.keys() - known:
        raise ValueError(f"Unknown setting {name!r}.{did_you_mean(name, known)}")
    own = {name: value for name, value in arguments.items() if name in _TRAINING or name == "config"}
    for name, kind in (("mixed_precision", bool), ("device", torch.device)):
        if isinstance(own.get(name), kind):
            own[name] = str(own[name])
    return load_settings(TrainingSettings, own)


def seed_everything(seed: int | None, rank: int = 0) -> None:
    if seed is None:
        return
    seed += rank
    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(seed % 2**32)


class Trainer:
    """Trains a PyTorch model and measures it. Under torchrun it trains with DDP, and the ranks give one run.

    `settings` are those of `TrainingSettings` and of `monitor`. What is not given comes from `E2AM_*` variables and
    then from the YAML file `config`. With no optimizer it is AdamW; `scheduler` may be a function of the optimizer.
    Bad settings raise here.
    """

    run: Run  # of the latest fit

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None = None,
        loss_fn: Callable[..., Tensor] | None = None,
        *,
        scheduler: Any = None,
        callbacks: Iterable[Callback] | None = None,
        sinks: Iterable[Sink | str] | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self.callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        _check(model, optimizer, loss_fn, self.callbacks)
        self.settings = own = training_settings(settings | {"config": config})
        self._run_arguments = {name: settings[name] for name in settings.keys() & _RUN}
        self._run_arguments["config"] = config
        self._sinks = sinks if sinks is None or isinstance(sinks, str | Sink) else list(sinks)
        if own.early_stopping_patience and not any(isinstance(each, EarlyStopping) for each in self.callbacks):
            self.callbacks.append(EarlyStopping(patience=own.early_stopping_patience))
        self.device = choose_device(own.device, model)
        self._world = world = World(self.device, self._monitor().settings.distributed)
        self.is_first_rank = world.rank == 0
        self.train_loader = loaders.adapt(train_loader, own, world, trains=True)
        self.val_loader = None if val_loader is None else loaders.adapt(val_loader, own, world, trains=False)
        if own.epochs > 1 and any(isinstance(each, Iterator) for each in (train_loader, val_loader)):
            raise ValueError("A generator lasts for only one epoch. Pass a DataLoader or a list of batches.")
        self._engine = engine = Engine(model, optimizer, loss_fn, scheduler, own, self.device, world)
        self.model, self.optimizer, self.scheduler, self.loss_fn = model, engine.optimizer, engine.scheduler, loss_fn
        self.should_stop = False
        self.history: list[dict[str, float]] = []

    @property
    def run_dir(self) -> Path:
        return self.run.run_dir

    def fit(self) -> FitResult:
        """Train for `epochs`, or until a budget or a callback stops it. Each call is a run of its own."""
        self.should_stop, self.history = False, []
        seed_everything(self.settings.seed, self._world.rank)
        with self._monitor().start(type(unwrap(self.model)).__name__) as run:
            self.run = run
            batches = loaders.length_of(self.train_loader)
            self._bar = ProgressBar(run, self.settings.epochs, batches, self.is_first_rank and not run.settings.silent)
            try:
                with self._engine.switched_on(), run.stopping_gracefully():
                    self._describe(run, batches)
                    self._train(run)
            except BaseException as error:
                self._call("on_exception", error)
                raise
            finally:
                self._bar.clear()
        metrics = {name: value for epoch in self.history for name, value in epoch.items()}
        result = FitResult(run.result, metrics, self.history, run.run_dir)
        self._call("on_fit_end", result)
        return result

    def evaluate(self, loader: Iterable[Any] | None = None, prefix: str = "val") -> dict[str, float]:
        """The metrics on `loader`, by default the validation data. It starts no run. Every rank must call it."""
        if loader is None and self.val_loader is None:
            raise ValueError("evaluate needs a loader, because the Trainer has no val_loader.")
        loader = self.val_loader if loader is None else loaders.adapt(loader, self.settings, self._world, trains=False)
        with self._engine.switched_on():
            return self._evaluate(loader, prefix, lambda: False)

    def steps(self) -> Iterator[int]:
        """Take one optimizer step for each item, and give its samples; round and round the data, with no run.

        Close it when done, which restores TF32. It waits for no device.
        """
        self.model.train()
        with self._engine.switched_on():
            for epoch in range(2**63):
                scores, before = self._engine.new_scores(), 0
                for group in self._groups(epoch):
                    self._engine.step(group, scores)
                    yield scores.samples - before
                    before = scores.samples

    def say(self, line: str) -> None:
        """Print during a fit, clear of the progress bar, on the first rank and unless `silent`."""
        self._bar.say(line)

    def _monitor(self) -> monitor:
        measuring = monitor(sinks=self._sinks, **self._run_arguments)
        attached = [callback.sink for callback in self.callbacks if callback.sink is not None]
        replaced = {sink.name for sink in attached}
        measuring.sinks = attached + [sink for sink in measuring.sinks if sink.name not in replaced]
        return measuring

    def _describe(self, run: Run, batches: int | None) -> None:
        settings = self.settings
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(self._engine.autocast_type, False)
        stoppers = (each.patience for each in self.callbacks if isinstance(each, EarlyStopping))
        used = vars(settings) | {"mixed_precision": precision, "early_stopping_patience": next(stoppers, None)}
        run.add_settings(used)
        found = {"learning_rate": self._learning_rate(), "batch_size": getattr(self.train_loader, "batch_size", None)}
        run.log_params({name: value for name, value in (used | found).items() if value is not None})
        run.tally.watch(self.model, self.optimizer, self.loss_fn)
        if batches:
            run.plan(settings.epochs * math.ceil(batches / settings.gradient_accumulation_steps))

    def _train(self, run: Run) -> None:
        self._call("on_fit_start")
        for epoch in range(1, self.settings.epochs + 1):
            with run.epoch():
                self._call("on_epoch_start", epoch)
                started_at, metrics = time.monotonic(), {"learning_rate": self._learning_rate()}
                with run.phase("train"):
                    metrics |= self._train_epoch(run, epoch)
                if self.val_loader is not None and not run.should_stop():
                    with run.phase("validation"):
                        # These go first, because a chart has room for only the first few scores.
                        metrics = self._evaluate(self.val_loader, "val", run.should_stop) | metrics
                metrics["epoch_time_s"] = time.monotonic() - started_at
                run.log(metrics)
            self.history.append(metrics)
            self._bar.end_epoch(epoch, metrics)
            self._engine.end_epoch(metrics)
            self.should_stop |= run.should_stop()
            self._call("on_epoch_end", epoch, metrics)
            if self._world.any(self.should_stop):
                self.should_stop = True
                return

    def _train_epoch(self, run: Run, epoch: int) -> dict[str, float]:
        engine, bar, is_alone = self._engine, self._bar, self._world.size == 1
        scores, started_at = engine.new_scores(), time.monotonic()
        before = after = None
        if self._overrides("on_batch_start") or self._overrides("on_batch_end"):
            before = lambda: self._call("on_batch_start", scores.batches)  # noqa: E731
            after = lambda loss: self._call("on_batch_end", scores.batches - 1, loss)  # noqa: E731
        self.model.train()
        for group in self._groups(epoch - 1):
            engine.step(group, scores, before, after)
            if run.should_stop() or (self.should_stop and is_alone):
                break
            if time.monotonic() >= bar.due_at:
                bar.draw(epoch, scores.batches, scores.recent_loss())
        return self._metrics(scores, "train", "batch_time_s", started_at)

    def _groups(self, epoch: int) -> Iterator[list[Any]]:
        loaders.set_epoch(self.train_loader, epoch)
        group = None
        for group in loaders.in_groups(self.train_loader, self.settings.gradient_accumulation_steps):
            yield group
        if group is None:
            raise ValueError("train_loader gave no batches.")

    def _evaluate(self, loader: Any, prefix: str, should_stop: Callable[[], bool]) -> dict[str, float]:
        """Nothing if a budget cuts it short, since part of the data would give another score."""
        modes = [(module, module.training) for module in self.model.modules()]
        scores, started_at = self._engine.new_scores(), time.monotonic()
        self._world.share_buffers(self.model)
        try:
            self.model.eval()
            with torch.no_grad():
                for batch in loader:
                    if self._world.size == 1 and should_stop():
                        return {}
                    self._engine.score(batch, scores)
        finally:
            for module, training in modes:
                module.training = training
        return self._metrics(scores, prefix, f"{prefix}_latency_s", started_at)

    def _metrics(self, scores: Scores, prefix: str, batch_time_name: str, started_at: float) -> dict[str, float]:
        totals = self._world.add_up(scores.totals())
        if not (samples := int(totals["samples"])):
            return {}
        duration_s = time.monotonic() - started_at
        metrics = metrics_from(totals) | {"samples_per_s": samples / duration_s}
        batch_time = {batch_time_name: duration_s / max(1, scores.batches)}
        return {f"{prefix}_{name}": value for name, value in metrics.items()} | batch_time

    def _learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0.0)

    def _overrides(self, hook: str) -> bool:
        return any(
            getattr(getattr(each, hook), "__func__", None) is not vars(Callback)[hook] for each in self.callbacks
        )

    def _call(self, hook: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *args)


def _check(model: Any, optimizer: Any, loss_fn: Any, callbacks: list[Any]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer or None, not a {type(optimizer).__name__}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("The Trainer cannot drive LBFGS. Write the loop inside `with e2am.monitor():`.")
    if loss_fn is not None and (isinstance(loss_fn, type) or not callable(loss_fn)):
        raise TypeError(f"loss_fn must be a function or an instance such as nn.CrossEntropyLoss(), not {loss_fn!r}.")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"A callback must be an instance of e2am_track.trainer.Callback, not {callback!r}.")
