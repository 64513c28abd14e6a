"""A user's model.py: `get_model()` and `get_loaders()`, and optionally `get_optimizer(model)`, `get_loss()` and
`get_scheduler(optimizer)`."""

import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from e2am_track.safety import did_you_mean
from e2am_track.trainer.loop import Trainer, seed_everything, training_settings

_loaded: set[str] = set()


class ModelFile:
    """Runs the file, as a module named after it and with its folder first on `sys.path`.

    Both stay so, because DataLoader workers find the file's classes by importing it. The file's own exceptions pass
    through; one that is missing or defines the wrong things raises ValueError.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        if not self.path.is_file() or self.path.suffix.lower() != ".py":
            raise ValueError(f"{path} is not a Python file. Name one that defines get_model() and get_loaders().")
        self.module = _import(self.path)

    def model(self) -> nn.Module:
        model = self._function("get_model")()
        if not isinstance(model, nn.Module):
            raise ValueError(f"get_model() in {self.path.name} must return an nn.Module, not a {type(model).__name__}.")
        return model

    def loaders(self) -> tuple[Any, Any]:
        """For training and for validation. The second may be None."""
        found = self._function("get_loaders")()
        if isinstance(found, Mapping):
            found = (
                found.get("train"),
                next((found[key] for key in ("val", "valid", "validation") if key in found), None),
            )
        elif not (isinstance(found, tuple) or (isinstance(found, list) and found and hasattr(found[0], "dataset"))):
            found = (found,)
        train, validation = (*found, None, None)[:2]
        if not all(map(_is_loader, (train, train if validation is None else validation))):
            raise ValueError(f"get_loaders() in {self.path.name} must return a loader or (train_loader, val_loader).")
        return train, validation

    def trainer(self, **arguments: Any) -> Trainer:
        """A Trainer for a new model. `arguments` are its keyword arguments; `seed` covers the initial weights too."""
        seed_everything(training_settings(arguments).seed)
        model, (train, validation) = self.model(), self.loaders()
        optimizer = self._function("get_optimizer")(model) if hasattr(self.module, "get_optimizer") else None
        loss_fn = self._function("get_loss")() if hasattr(self.module, "get_loss") else None
        scheduler = getattr(self.module, "get_scheduler", None)
        return Trainer(model, optimizer, train, validation, loss_fn, scheduler=scheduler, **arguments)

    def _function(self, name: str) -> Any:
        if not callable(function := getattr(self.module, name, None)):
            others = (each for each in vars(self.module) if each not in (name, "get_model", "get_loaders"))
            raise ValueError(f"{self.path.name} must define {name}().{did_you_mean(name, others, 0.8)}")
        return function


def build_trainer(path: str | os.PathLike[str], **arguments: Any) -> Trainer:
    """`ModelFile(path).trainer(...)`, with bad settings refused, and `seed` set, before the file runs."""
    seed_everything(training_settings(arguments).seed)
    return ModelFile(path).trainer(**arguments)


def _is_loader(value: Any) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, str | Tensor)


def _import(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    if name in sys.stdlib_module_names or (name in sys.modules and name not in _loaded):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        raise ValueError(f"Rename {path.name}: Python already has a module named {name!r}.")
    sys.path[:] = [str(path.parent), *(entry for entry in sys.path if entry != str(path.parent))]
    loader = SourceFileLoader(name, str(path))
    spec: Any = spec_from_loader(name, loader)
    module = sys.modules[name] = module_from_spec(spec)
    _loaded.add(name)
    loader.exec_module(module)
    return module
