"""What the trackers hold, read with their own libraries wherever those can."""

import json
from pathlib import Path

from e2am_track.backends.wandb.offline import records


def wandb_folders():
    return sorted(Path("wandb").glob("offline-run-*"))


def wandb_records(folder, kind):
    from wandb.proto.wandb_internal_pb2 import Record

    parsed = map(Record.FromString, records(next(Path(folder).glob("*.wandb"))))
    return [getattr(record, kind) for record in parsed if record.HasField(kind)]


def wandb_rows(folder):
    """The history, without its clocks."""
    rows = [{_key(item): json.loads(item.value_json) for item in row.item} for row in wandb_records(folder, "history")]
    return [{key: value for key, value in row.items() if key not in ("_timestamp", "_runtime")} for row in rows]


def wandb_summary(folder):
    updates = (item for record in wandb_records(folder, "summary") for item in record.update)
    return {_key(item): json.loads(item.value_json) for item in updates}


def _key(item):
    return item.key or ".".join(item.nested_key)


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()


def tensorboard_series(folder):
    events = tensorboard_events(folder)
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
