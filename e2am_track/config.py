"""Typed settings: arguments, then E2AM_* variables, then a YAML file."""

import math
import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, get_args

from e2am_track.green.carbon import Grid, find_grid
from e2am_track.safety import did_you_mean, require

MAX_CONFIG_BYTES = 1_000_000
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_OTHER_VARIABLES = {"config", "slack_webhook", "discord_webhook", "strict"}
_PLACE = {"country", "region", "carbon_intensity_g_per_kwh"}
_INHERITED = (*_PLACE, "project", "output_dir", "pue", "price_per_kwh", "green_reference_kwh", "distributed")
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def _setting(default: Any, **limits: Any) -> Any:
    """Limits: `above`, `at_least` or `choices`."""
    return field(default=default, metadata=limits)


@dataclass(frozen=True)
class Settings:
    """What every run accepts."""

    project: str = "default"
    run_name: str | None = None
    output_dir: str = "results"
    interval_s: float = _setting(1.0, at_least=0.001)
    reports: bool = True
    pdf: bool = False
    silent: bool = False
    log_flops: bool = True
    distributed: bool = True
    country: str | None = None
    region: str | None = None
    carbon_intensity_g_per_kwh: float | None = _setting(None, at_least=0)
    pue: float = _setting(1.0, at_least=1)
    price_per_kwh: float | None = _setting(None, at_least=0)
    quality_metric: str | None = None
    green_reference_kwh: float = _setting(0.1, above=0)
    total_steps: int | None = _setting(None, above=0)
    budget_wh: float | None = _setting(None, above=0)
    budget_co2_g: float | None = _setting(None, above=0)
    on_budget: str = _setting("stop", choices=("stop", "warn"))

    def site_and_project(self) -> dict[str, Any]:
        """What a run inside this one falls back on."""
        return {name: getattr(self, name) for name in _INHERITED}

    def grid(self) -> Grid:
        return find_grid(self.country, self.region, self.carbon_intensity_g_per_kwh)


@dataclass(frozen=True)
class TrainingSettings:
    """What the Trainer accepts besides. One file holds both kinds, side by side."""

    epochs: int = _setting(1, above=0)
    device: str | None = None
    task: str | None = _setting(None, choices=("classification", "regression", "other"))
    mixed_precision: str = _setting("false", choices=("true", "false", "bf16", "fp16"))
    gradient_accumulation_steps: int = _setting(1, above=0)
    max_grad_norm: float | None = _setting(None, above=0)
    seed: int | None = _setting(None, at_least=0)
    learning_rate: float | None = _setting(None, above=0)
    scheduler_interval: str | None = _setting(None, choices=("epoch", "step"))
    early_stopping_patience: int | None = _setting(None, above=0)
    # Off or unset, each of these leaves things as the user's code made them.
    tf32: bool = False
    channels_last: bool = False
    fused_optimizer: bool = False
    batch_size: int | None = _setting(None, above=0)
    num_workers: int | None = _setting(None, at_least=0)
    compile: bool = False
    activation_checkpointing: bool = False


_Kind = TypeVar("_Kind", Settings, TrainingSettings)
_FIELDS = {each.name: each for kind in (Settings, TrainingSettings) for each in fields(kind)}


def load_settings(kind: type[_Kind], arguments: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> _Kind:
    """Resolve and check settings. An argument of None is not given; `config` names the YAML file.

    `inherited` values, which have been checked before, come last.
    """
    own = [each.name for each in fields(kind)]
    for name in arguments:
        if name not in own and name != "config":
            raise ValueError(f"Unknown setting {name!r}.{did_you_mean(name, own)}")
    given = {name: value for name, value in arguments.items() if value is not None}
    path = given.pop("config", None) or os.environ.get("E2AM_CONFIG")
    values = dict(inherited or {})
    for origin, layer in ((f" in {path}", _read_file(path) if path else {}), (" in the environment", _variables())):
        values |= {name: _checked(_FIELDS[name], value, origin) for name, value in layer.items() if name in own}
        values = _without_outranked_place(values, layer)
    values = _without_outranked_place(values, given)
    settings = kind(**values | {name: _checked(_FIELDS[name], value, "") for name, value in given.items()})
    if isinstance(settings, Settings):
        settings.grid()  # an unknown place is an error now, not when the run ends
        if settings.pdf:
            require("reportlab", "pdf")
    return settings


def _without_outranked_place(values: dict[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """`country="FR"` in a call must not lose to a region or an intensity left in a file."""
    outranked = _PLACE - set(layer) if _PLACE & set(layer) else set()
    return {name: value for name, value in values.items() if name not in outranked}


def _variables() -> dict[str, str]:
    found = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix("E2AM_").lower()
        if not variable.startswith("E2AM_") or not value.strip() or name in _OTHER_VARIABLES:
            continue
        if name in _FIELDS:
            found[name] = value
        # Only a near miss is taken for a typo: other tools share the prefix.
        elif hint := did_you_mean(variable, (f"E2AM_{n.upper()}" for n in (*_FIELDS, *_OTHER_VARIABLES)), 0.85):
            raise ValueError(f"Unknown environment variable {variable}.{hint}")
    return found


def _read_file(path: Any) -> dict[str, Any]:
    import yaml

    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"config must be the path of a YAML file, not a {type(path).__name__}.")
    try:
        with Path(path).expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_CONFIG_BYTES:
                raise ValueError(f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, the limit for a config file.")
            # Scalars stay text until their type is known: YAML itself would read Norway's `NO` as false.
            root = yaml.compose(file, yaml.SafeLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"Cannot read the config file {path}: {error}") from None
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold `name: value` lines.")
    found: dict[str, Any] = {}
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lower().replace("-", "_")
        if name not in _FIELDS:
            raise ValueError(f"Unknown setting {name!r} in {place}.{did_you_mean(name, _FIELDS)}")
        if name in found or not isinstance(node, yaml.ScalarNode):
            raise ValueError(f"{name} must be given once, with a single value ({place}).")
        found[name] = None if node.tag.endswith(":null") else node.value
    return {name: value for name, value in found.items() if value is not None}


def _checked(setting: Field[Any], value: Any, origin: str) -> Any:
    kind = (get_args(setting.type) or (setting.type,))[0]
    limits = setting.metadata
    try:
        converted = _convert(kind, value)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise ValueError(f"{setting.name}{origin} must be {_KIND_NAMES[kind]}, not {value!r}.") from None
    if "choices" in limits:
        converted = converted.lower()
        if converted not in limits["choices"]:
            raise ValueError(f"{setting.name}{origin} must be one of {', '.join(limits['choices'])}, not {value!r}.")
    if "above" in limits and converted <= limits["above"]:
        raise ValueError(f"{setting.name}{origin} must be above {limits['above']}, not {value!r}.")
    if "at_least" in limits and converted < limits["at_least"]:
        raise ValueError(f"{setting.name}{origin} must be at least {limits['at_least']}, not {value!r}.")
    return converted


def _convert(kind: Any, value: Any) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if isinstance(value, bool):
        raise TypeError
    if kind is str:
        return str(value) if isinstance(value, int) else os.fspath(value).strip()
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)
