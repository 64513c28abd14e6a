"""Small messages between ranks, without collectives: by file where storage is shared, else by torch's store."""

import json
import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from e2am_track.records.folder import write_file
from e2am_track.run.launch import Launch

LEADER = "leader"
Message = dict[str, Any]


class Mailbox:
    """The latest message of each rank, for one run. Every failure is silent: it shows as a rank that is missing."""

    def __init__(self, output_dir: Path, launch: Launch) -> None:
        self._folder = output_dir / f".ranks-{launch.job}"
        self._prefix = f"e2am/{launch.job}/"
        self._store: Any = None
        self._registered: set[str] = set()
        self._shares_storage = False

    def post(self, topic: str, rank: str, message: Message) -> None:
        name, body = f"{topic}@{rank}", json.dumps(message)
        leader_is_here = (self._folder / f"{LEADER}@0").exists()
        if self._shares_storage and not leader_is_here and rank != "0":
            return  # it has left and tidied up
        self._shares_storage = leader_is_here and rank != "0"
        store = None if self._shares_storage else self._connected_store()
        if store is None or rank == "0":
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_file(self._folder / name, body)
        if store is not None:
            with suppress(RuntimeError):
                store.set(self._prefix + name, body)
                if name not in self._registered:
                    store.append(self._prefix + topic, f"{rank} ")
                    self._registered.add(name)

    def collect(self, topic: str, expected: int) -> dict[str, Message]:
        """By rank."""
        messages = {}
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(f"{topic}@"):
                    with suppress(OSError, ValueError):
                        messages[name.partition("@")[2]] = json.loads((self._folder / name).read_bytes())
        # A rank may have written a file before the store was up, and moved to the store since.
        if (len(messages) < expected or self._store) and (store := self._connected_store()) is not None:
            with suppress(RuntimeError):
                for rank in (
                    store.get(self._prefix + topic).decode().split() if store.check([self._prefix + topic]) else ()
                ):
                    message = json.loads(store.get(f"{self._prefix}{topic}@{rank}"))
                    messages[rank] = max(message, messages.get(rank, message), key=lambda each: each["posted_s"])
        return messages

    def discard(self, topic: str) -> None:
        with suppress(OSError):
            for path in self._folder.glob(f"{topic}@*"):
                path.unlink()
            self._folder.rmdir()

    def _connected_store(self) -> Any:
        """A connection of our own to the store that the job's rendezvous runs, while there is one."""
        distributed = sys.modules.get("torch.distributed")
        if not hasattr(distributed, "TCPStore") or getattr(sys.modules["torch"].__spec__, "_initializing", False):
            return None
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not distributed.is_initialized():  # type: ignore[union-attr]
            self._store, self._registered = None, set()
        elif self._store is None:
            with suppress(KeyError, ValueError, RuntimeError):
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                self._store = distributed.TCPStore(*address, timeout=timedelta(seconds=2), wait_for_workers=False)  # type: ignore[union-attr]
        return self._store
