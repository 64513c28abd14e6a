"""Keeps torch.compile away from our own frames, without importing it (which takes over a second)."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Neither this function nor anything that it calls is compiled."""
    return _skip(function, eval_frame._FrameAction.SKIP)


def see_through(function: _Function) -> _Function:
    """This function is not compiled, but the user's code that it calls still is."""
    return _skip(function, eval_frame._FrameAction.DEFAULT)


def _skip(function: _Function, callees: Any) -> _Function:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
