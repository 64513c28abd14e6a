"""Our own calls to MLflow, which must not be taken for the user's, and must fail quickly."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from e2am_track.patches import Patches
from e2am_track.run.sink import Rejected
from e2am_track.safety import guarded

_TIMEOUT_S = 20
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST", "RESOURCE_DOES_NOT_EXIST")
_thread = threading.local()


def is_ours() -> bool:
    return getattr(_thread, "is_ours", False)


@contextmanager
def ours(may_be_refused: bool = True) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    _shorten_our_requests()
    _thread.is_ours = True
    try:
        yield
    except MlflowException as error:
        if may_be_refused and error.error_code in _REFUSALS:
            raise Rejected(error.message) from None
        raise
    finally:
        _thread.is_ours = False


@cache
def _shorten_our_requests() -> None:
    """MLflow retries for minutes, and would still be asleep after its server is back. Its settings for that are the
    whole process's, so they are the user's; this changes the arguments of our threads' requests only."""

    def request(
        original: Callable[..., Any], method: str, url: str, max_retries: int, *rest: Any, **options: Any
    ) -> Any:
        if is_ours():
            max_retries, options = 0, options | {"timeout": _TIMEOUT_S}
        return original(method, url, max_retries, *rest, **options)

    with guarded("setting a timeout for MLflow"):
        from mlflow.utils import rest_utils

        Patches().wrap(rest_utils, "_get_http_response_with_retries", request)
