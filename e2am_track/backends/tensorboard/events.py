"""The few kinds of TensorBoard event that we write, and the file that holds them.

They are encoded here because TensorBoard's own writer takes 0.3 s to import, is missing beside tensorboardX, and is
replaced by W&B's `sync_tensorboard`, which would turn our events into rows of the user's history. The field numbers
are those of TensorBoard's event.proto, summary.proto and hparams' plugin_data.proto.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from e2am_track.records.schema import MAX_DOCUMENT_BYTES, UnreadableRun

_PLUGIN = "e2am"  # TensorBoard passes over the data of a plugin that it does not have
_FLOAT32_MAX = 3.4e38
_DT_FLOAT, _DT_STRING = 1, 7


def header(timestamp_s: float) -> bytes:
    return _record(_double(1, timestamp_s) + _field(3, b"brain.Event:2"))


def event(timestamp_s: float, step: int, *values: bytes) -> bytes:
    """A record of values made by the functions below."""
    return _record(_double(1, timestamp_s) + _number(2, step) + _field(5, b"".join(values)))


def scalar(tag: str, value: float) -> bytes:
    return _field(1, _text(1, tag) + b"\x15" + struct.pack("<f", max(-_FLOAT32_MAX, min(value, _FLOAT32_MAX))))


def json_text(tag: str, text: str) -> bytes:
    return _tensor(tag, _PLUGIN, b"", _number(1, _DT_STRING) + _field(2, b"") + _text(8, text))


def hparams(row_name: str, params: Mapping[str, str | float], started_s: float) -> bytes:
    """A row of the HParams table. Its columns are left for TensorBoard to infer: ours would replace the user's."""
    entries = b"".join(_field(1, _text(1, name) + _field(2, _hparam(value))) for name, value in params.items())
    content = _field(3, entries + _text(4, row_name) + _double(5, started_s))
    nothing = _number(1, _DT_FLOAT) + _field(2, b"") + _field(5, bytes(4))
    return _tensor("_hparams_/session_start_info", "hparams", content, nothing)


def read_json_texts(path: Path) -> Iterator[tuple[str, bytes]]:
    """The tag and text of each `json_text`, up to the last whole record."""
    marker = _field(9, _field(1, _text(1, _PLUGIN) + _field(2, b"")))
    with path.open("rb") as file:
        while len(head := file.read(12)) == 12 and head[8:] == _checksum(head[:8]):
            (length,) = struct.unpack("<Q", head[:8])
            if length > MAX_DOCUMENT_BYTES:
                raise UnreadableRun(f"an event is larger than {MAX_DOCUMENT_BYTES:,} bytes, the limit")
            if len(data := file.read(length + 4)) < length + 4:
                return
            if marker in data[:100]:
                try:
                    value = _fields(_fields(_fields(data[:-4])[5])[1])
                    yield value[1].decode(), _fields(value[8])[8]
                except (KeyError, IndexError, UnicodeError):
                    raise UnreadableRun("an event is damaged") from None


def _hparam(value: str | float) -> bytes:
    if isinstance(value, bool):
        return _number(4, value)
    return _text(3, value) if isinstance(value, str) else _double(2, value)


def _tensor(tag: str, plugin: str, content: bytes, tensor: bytes) -> bytes:
    return _field(1, _text(1, tag) + _field(9, _field(1, _text(1, plugin) + _field(2, content))) + _field(8, tensor))


def _varint(number: int) -> bytes:
    number, digits = number & (2**64 - 1), bytearray()
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes((*digits, number))


def _number(field: int, number: int) -> bytes:
    return bytes([field << 3]) + _varint(number)


def _double(field: int, number: float) -> bytes:
    return struct.pack("<Bd", field << 3 | 1, number)


def _field(field: int, data: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(data)) + data


def _text(field: int, text: str) -> bytes:
    return _field(field, text.encode(errors="replace"))


def _fields(message: bytes) -> dict[int, bytes]:
    """A message's strings and inner messages, by field number."""
    found, at = {}, 0
    while at < len(message):
        field, kind = divmod(message[at], 8)
        at += 1
        if kind in (1, 5):
            at += 8 if kind == 1 else 4
            continue
        number = 0
        for shift in range(0, 70, 7):
            number, at = number | (message[at] & 127) << shift, at + 1
            if message[at - 1] < 128:
                break
        if kind == 2:
            found[field], at = message[at : at + number], at + number
    return found


def _record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord files have it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ 0x82F63B78 * (crc & 1) for crc in table]
    return table
