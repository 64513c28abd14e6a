"""One optimisation step. It knows nothing of runs, epochs or callbacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from e2am_track.config import TrainingSettings
from e2am_track.patches import Patches
from e2am_track.profiler.subject import unwrap
from e2am_track.trainer import switches
from e2am_track.trainer.batches import Objective, samples_in, to_device
from e2am_track.trainer.parallel import World
from e2am_track.trainer.scores import Scores


class Engine:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loss_fn: Callable[..., Tensor] | None,
        scheduler: Any,
        settings: TrainingSettings,
        device: torch.device,
        world: World,
    ) -> None:
        self.model, self.settings, self.device = model, settings, device
        model.to(device)
        if settings.channels_last:
            model.to(memory_format=torch.channels_last)
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(device)
        self.optimizer = _prepared(optimizer or torch.optim.AdamW(model.parameters()), settings)
        is_made = scheduler is None or (hasattr(scheduler, "step") and not isinstance(scheduler, type))
        self.scheduler = scheduler if is_made else scheduler(self.optimizer)
        self._schedules_steps = _counts_steps(self.scheduler, settings.scheduler_interval)
        self._objective = Objective(model, loss_fn, settings.task)
        self.autocast_type = dtype = switches.autocast_type(settings.mixed_precision, device)
        self._autocast = None if dtype is None else partial(torch.autocast, device.type, dtype)
        self._scaler = torch.amp.GradScaler(device.type) if dtype is torch.float16 else None
        self._trained = parallel = world.wrap(model)
        self._no_sync = getattr(parallel, "no_sync", nullcontext)
        # Ranks validate different numbers of batches, so DDP, which would wait for them all, is left out of that.
        self._evaluated = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        if settings.compile:
            self._trained, self._evaluated = torch.compile(parallel), torch.compile(self._evaluated)
        self._is_switched_on = False
        with self.switched_on():  # what cannot be applied is an error now
            pass

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        """Holds the switches that must not outlast the training: TF32 and activation checkpointing."""
        patches, was_on = Patches(), self._is_switched_on
        try:
            if self.settings.tf32 and not was_on:
                switches.allow_tf32(patches)
            if self.settings.activation_checkpointing and not was_on:
                switches.checkpoint_blocks(unwrap(self.model), patches)
            self._is_switched_on = True
            yield
        finally:
            self._is_switched_on = was_on
            patches.undo()

    def new_scores(self) -> Scores:
        return Scores(self.device, self.settings.task, self._objective.loss_fn)

    def step(self, batches: Sequence[Any], scores: Scores, before: Any = None, after: Any = None) -> None:
        """Update the weights once, as for one batch made of all these. `before()` and `after(loss)` surround each."""
        sizes = [samples_in(batch) for batch in batches]
        self.optimizer.zero_grad()
        for number, (batch, samples) in enumerate(zip(batches, sizes, strict=True), 1):
            if before is not None:
                before()
            if number < len(batches):
                with self._no_sync():
                    loss = self._learn(batch, samples, samples / sum(sizes), scores)
            else:
                loss = self._learn(batch, samples, samples / sum(sizes), scores)
                self._update()
            if after is not None:
                after(loss)

    def score(self, batch: Any, scores: Scores) -> None:
        """The caller turns gradients off."""
        loss, output, target = self._forward(self._evaluated, batch)
        scores.add(loss, output, target, samples_in(batch))

    def end_epoch(self, metrics: dict[str, float]) -> None:
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            kinds = ("loss",) if self.scheduler.mode == "min" else ("accuracy", "r2")
            names = [name for split in ("val", "train") for kind in kinds if (name := f"{split}_{kind}") in metrics]
            self.scheduler.step(metrics[names[0]] if names else -metrics.get("val_loss", metrics["train_loss"]))
        elif self.scheduler is not None and not self._schedules_steps:
            self.scheduler.step()

    def _forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, Any, Any]:
        batch = to_device(batch, self.device, self.settings.channels_last)
        if self._autocast is None:
            loss, output, target = self._objective(model, batch)
        else:
            with self._autocast():
                loss, output, target = self._objective(model, batch)
        return loss.mean() if loss.ndim else loss, output, target

    def _learn(self, batch: Any, samples: int, share: float, scores: Scores) -> Tensor:
        loss, output, target = self._forward(self._trained, batch)
        detached = loss.detach()
        scores.add(detached, output, target, samples)
        del output  # a language model's logits are large, and the backward pass needs the room
        loss = loss if share == 1 else loss * share
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        return detached

    def _update(self) -> None:
        optimizer, scaler = self.optimizer, self._scaler
        if self.settings.max_grad_norm is not None:
            if scaler is not None:
                scaler.unscale_(optimizer)
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        if self._schedules_steps:
            self.scheduler.step()


def _prepared(optimizer: Any, settings: TrainingSettings) -> Any:
    if settings.learning_rate is not None:
        switches.set_learning_rate(optimizer, settings.learning_rate)
    if settings.fused_optimizer:
        switches.fuse(optimizer)
    if optimizer.state:  # loading moves it to where the weights now are
        optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


def _counts_steps(scheduler: Any, interval: str | None) -> bool:
    """Unless told: cycles do, and so do the schedules of transformers."""
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return False
    if interval is not None:
        return interval == "step"
    parts = getattr(scheduler, "_schedulers", None) or [scheduler]
    rules = [getattr(rule, "func", rule) for part in parts for rule in getattr(part, "lr_lambdas", ())]
    cycles = any(isinstance(part, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) for part in parts)
    return cycles or any(str(getattr(rule, "__module__", "")).startswith("transformers.") for rule in rules)
