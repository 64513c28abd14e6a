"""The ways in: `monitor`, `autolog`, and thin adapters for training frameworks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from e2am_track.integrations.lightning import LightningCallback as LightningCallback
    from e2am_track.integrations.transformers import E2AMCallback as E2AMCallback

_HOMES = {"E2AMCallback": "transformers", "LightningCallback": "lightning"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
