"""Strict JSON to and from dataclasses. Stored files come from other people, so every type is checked."""

import json
import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 50_000_000
_MAX_NUMBER = 1e100  # far beyond any real figure, and small enough that products stay finite

_T = TypeVar("_T")


class UnreadableRun(ValueError):
    """A stored run that is damaged, too large or from a newer format. The message says which."""


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _MAX_NUMBER


def dumps(value: Any, indent: int | None = None) -> str:
    return _encoder(indent).encode(value)


@cache
def _encoder(indent: int | None) -> json.JSONEncoder:
    separators = None if indent else (",", ":")
    return json.JSONEncoder(default=vars, allow_nan=False, check_circular=False, indent=indent, separators=separators)


def loads(text: str | bytes) -> dict[str, Any]:
    """A JSON object of a format that this release reads."""
    if len(text) > MAX_DOCUMENT_BYTES:
        raise UnreadableRun(f"larger than {MAX_DOCUMENT_BYTES:,} bytes, the limit for a run document")
    try:
        data = json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise UnreadableRun(f"not valid JSON ({error})") from None
    check_version(data)
    return data


def check_version(data: Any) -> None:
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int:
        raise UnreadableRun("not written by e2am-track (it has no format_version)")
    if version > FORMAT_VERSION:
        raise UnreadableRun(f"format {version} is newer than this release reads ({FORMAT_VERSION}); upgrade e2am-track")


def build(kind: Callable[..., _T], data: Any) -> _T:
    """Make a dataclass from parsed JSON. Unknown keys are ignored, so a format can gain fields."""
    try:
        return _reader(kind)(data)
    except (TypeError, AttributeError) as error:
        raise UnreadableRun(f"damaged {kind.__name__} ({error})") from None


@cache
def _reader(kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        types: dict[str, Any] = {each.name: each.type for each in fields(kind)}
        by_name = {name: _reader(its_type) for name, its_type in types.items()}
        make: Any = kind
        return lambda data: make(**{name: by_name[name](item) for name, item in data.items() if name in by_name})
    if origin is UnionType:
        read = _reader(arguments[0]) if len(arguments) == 2 and arguments[1] is NoneType else _scalar
        return lambda data: None if data is None else read(data)
    if origin is list:
        read = _reader(arguments[0])
        return lambda data: [read(item) for item in _expect(list, data)]
    if origin is dict:
        read = _reader(arguments[1])
        return lambda data: {_text(key): read(item) for key, item in data.items()}
    return {float: _number, int: lambda data: int(_number(data)), str: _text, bool: lambda data: _expect(bool, data)}[
        kind
    ]


def _expect(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(data).__name__}")
    return data


def _number(data: Any) -> float:
    if not is_number(data):
        raise TypeError(f"expected a finite number, found {type(data).__name__}")
    return data


def _text(data: Any) -> str:
    # A lone surrogate is legal in JSON, but cannot be written to a file or terminal.
    return data if _expect(str, data).isascii() else data.encode(errors="replace").decode()


def _scalar(data: Any) -> Any:
    return data if type(data) is bool else _text(data) if type(data) is str else _number(data)


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) and abs(value) < _MAX_NUMBER else None
