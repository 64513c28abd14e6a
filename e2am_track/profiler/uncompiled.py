"""Keeps torch.compile away from our own frames, without importing it (which takes over a second)."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Neither this function nor anything that it calls is compiled."""
    return _skip(function, "SKIP")


def see_through(function: _Function) -> _Function:
    """This function is not compiled, but the user's code that it calls still is."""
    return _skip(function, "DEFAULT")


def _skip(function: _Function, callees: str) -> _Function:
    if actions := getattr(eval_frame, "_FrameAction", None):  # steps are counted on older releases too
        strategy = eval_frame._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
