"""The user's loaders, with the batch size, workers and share of the data that the settings ask for."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from e2am_track.config import TrainingSettings
from e2am_track.safety import warn_once
from e2am_track.trainer.parallel import World

_KEPT = ("collate_fn", "pin_memory", "worker_init_fn", "generator")
_KEPT_WITH_WORKERS = ("timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def adapt(loader: Any, settings: TrainingSettings, world: World, trains: bool) -> Any:
    """The same loader if nothing is to change, else a copy. The user's own is never altered."""
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"A loader is an iterable of batches, such as a DataLoader, not a {type(loader).__name__}.")
    share = _share(loader, settings.seed or 0, world, trains) if world.size > 1 else None
    batch_size, workers = (
        None if wanted == getattr(loader, name, None) else wanted
        for name, wanted in (("batch_size", settings.batch_size), ("num_workers", settings.num_workers))
    )
    if share is None and batch_size is None and workers is None:
        return loader
    if type(loader) is not DataLoader:
        raise ValueError(f"batch_size and num_workers need a plain DataLoader, not a {type(loader).__name__}.")
    options = {name: getattr(loader, name) for name in _KEPT}
    options["num_workers"] = loader.num_workers if workers is None else workers
    if options["num_workers"] and loader.num_workers:
        options |= {name: getattr(loader, name) for name in _KEPT_WITH_WORKERS}
    elif options["num_workers"]:
        options["persistent_workers"] = True  # or each epoch would pay for starting them
    if loader.batch_size is None and batch_size is not None:
        raise ValueError("batch_size cannot be set for a DataLoader whose sampler or dataset makes the batches.")
    if loader.batch_size is None and loader.batch_sampler is not None:
        return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **options)
    if not isinstance(loader.dataset, IterableDataset):
        options["sampler"] = loader.sampler if share is None else share
    return DataLoader(loader.dataset, batch_size or loader.batch_size, drop_last=loader.drop_last, **options)


def _share(loader: Any, seed: int, world: World, trains: bool) -> Any:
    """A sampler for this rank's part of the data, or None to leave the loader alone."""
    sampler: Any = getattr(loader, "sampler", None)
    is_plain = type(loader) is DataLoader and (loader.batch_size is not None or loader.batch_sampler is None)
    if is_plain and type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(loader.dataset):
        if not trains:  # unpadded, so that no sample is scored twice
            return range(world.rank, len(sampler), world.size)
        return DistributedSampler(loader.dataset, world.size, world.rank, type(sampler) is RandomSampler, seed)
    if trains and not _with_epochs(loader):
        warn_once("shares", "the Trainer cannot divide this loader among the ranks, so each must have its own data.")
    return None


def _with_epochs(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    inner = batch_sampler.sampler if isinstance(batch_sampler, BatchSampler) else getattr(loader, "sampler", None)
    return [each for each in (inner, batch_sampler, getattr(loader, "dataset", None)) if hasattr(each, "set_epoch")]


def set_epoch(loader: Any, epoch: int) -> None:
    """A distributed sampler shuffles anew only when told."""
    for each in _with_epochs(loader):
        each.set_epoch(epoch)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def in_groups(loader: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """The batches of each optimizer step. Fetching them first is what tells a short last group from a full one."""
    batches = iter(loader)
    while group := list(islice(batches, size)):
        yield group
