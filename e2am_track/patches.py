"""Reversible hooks into other libraries, applied without importing them."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from e2am_track.safety import guarded


class Patches:
    """A set of hooks that are undone together."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            with guarded("removing a hook"):
                self._undo.pop()()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function or method by `wrapper(original, *args, **kwargs)`."""
        original, inherited, live = getattr(owner, name), name not in vars(owner), True

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if live else original(*args, **kwargs)

        def restore() -> None:
            nonlocal live
            live = False  # someone may have wrapped or saved ours; it then stays, and only passes calls on
            if vars(owner).get(name) is patched:
                delattr(owner, name) if inherited else setattr(owner, name, original)

        setattr(owner, name, patched)
        self.on_undo(restore)

    def after_import(self, module_name: str, hook: Callable[[ModuleType], object]) -> None:
        """Call `hook(module)` now if the module is loaded, else once the user has imported it. It cannot raise."""

        def call(module: ModuleType) -> None:
            with guarded(f"hooking into {module_name}"):
                hook(module)

        if sys.modules.get(module_name) is not None:
            call(sys.modules[module_name])
        else:
            _finder.add(module_name, call)
            self.on_undo(lambda: _finder.remove(module_name, call))


class SharedPatches:
    """Hooks that are in place while anyone holds them."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install, self._patches = install, Patches()
        self._holders: set[object] = set()
        self._lock = threading.RLock()
        after_fork(lambda: setattr(self, "_lock", threading.RLock()))

    def hold(self, holder: object) -> None:
        with self._lock:
            is_first = not self._holders
            self._holders.add(holder)
            if is_first:
                self._install(self._patches)

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._patches.undo()


def after_fork(action: Callable[[], object]) -> None:
    """Run `action` in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class _ImportWatcher:
    """Stands in for wrapt's post-import hooks, whose import alone would take half of our start-up time."""

    def __init__(self) -> None:
        self._hooks: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def add(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._hooks.setdefault(name, []).append(hook)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        if hook in self._hooks.get(name, ()):
            self._hooks[name].remove(hook)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._hooks.get(name) or name in self._finding:
            return None
        self._finding.add(name)  # other import watchers delegate too, and would call us back
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, lambda: self._fire(name))  # type: ignore[assignment]
        return spec

    def _fire(self, name: str) -> None:
        for hook in self._hooks.pop(name, ()):
            hook(sys.modules[name])


class _NotifyingLoader:
    def __init__(self, loader: Any, loaded: Callable[[], None]) -> None:
        self._loader, self._loaded = loader, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._loaded()


_finder = _ImportWatcher()
