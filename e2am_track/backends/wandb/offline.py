"""Reads the `.wandb` file of a run's local folder, for which W&B's package has no reader.

It is a LevelDB log: a 7-byte file header, then blocks of 32 KiB made of chunks, each with a 7-byte header.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from e2am_track.backends.progress import standing
from e2am_track.backends.wandb.layout import SUMMARY_KEY, document_in
from e2am_track.records.document import RunDocument, Summary
from e2am_track.records.schema import UnreadableRun

_BLOCK_BYTES, _HEADER_BYTES = 32768, 7
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def stored_document(folder: Path) -> RunDocument | None:
    """Raises `UnreadableRun`."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    texts = []
    for path in folder.glob("*.wandb"):
        for data in records(path):
            if SUMMARY_KEY.encode() in data:
                try:
                    items = Record.FromString(data).summary.update
                    texts += [json.loads(i.value_json) for i in items if SUMMARY_KEY in (i.key, *i.nested_key)]
                except (DecodeError, ValueError):
                    raise UnreadableRun(f"{path.name} is damaged") from None
    return standing(document_in(folder / "files"), [Summary.from_json(str(text)) for text in texts])


def records(path: Path) -> Iterator[bytes]:
    """Each encoded `Record`, up to where the file was cut or is damaged."""
    with path.open("rb") as file:
        at, parts = _HEADER_BYTES, list[bytes]()
        while block := file.read(_BLOCK_BYTES):
            while at + _HEADER_BYTES <= len(block):
                checksum, length, kind = struct.unpack_from("<IHB", block, at)
                start, at = at + _HEADER_BYTES, at + _HEADER_BYTES + length
                if checksum != zlib.crc32(block[start - 1 : at]):
                    return
                if kind in (_WHOLE, _FIRST):
                    parts.clear()
                parts.append(block[start:at])
                if kind in (_WHOLE, _LAST):
                    yield b"".join(parts)
            at = 0
