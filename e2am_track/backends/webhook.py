"""Posting to a webhook. Its address is a secret, so no message, exception or representation here shows it."""

import hashlib
import os
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from e2am_track.safety import warn_once
from e2am_track.version import __version__

_TIMEOUT_S = 20
_SHORT_WAIT_S = 3.0
_MAX_WAIT_S = 3600.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_USER_AGENT = f"DiscordBot (https://pypi.org/project/e2am-track, {__version__})"  # the form that Discord asks for


class Webhook:
    def __init__(self, service: str, url: str | None, query: str) -> None:
        variable = f"E2AM_{service.upper()}_WEBHOOK"
        if url is not None and not isinstance(url, str):
            raise TypeError(f"A webhook address is text, not a {type(url).__name__}.")
        self._service, self._url = service, (os.environ.get(variable, "") if url is None else url).strip()
        if not self._url:
            raise ValueError(f"There is no {service} webhook address. Pass one, or set {variable}.")
        if not _is_valid(self._url):
            origin = f"in {variable}" if url is None else f"for {service}"
            raise ValueError(f"The webhook address {origin} must start with https:// and have no spaces or password.")
        if query and query not in self._url:
            self._url += f"{'&' if '?' in self._url else '?'}{query}"
        self.key = hashlib.sha256(self._url.encode()).hexdigest()[:16]
        self._not_before = 0.0
        self._failures = 0
        self._is_dead = False

    def post(self, body: bytes, content_type: str) -> None:
        """Raises ConnectionError only if the message has certainly not been posted, and may yet be."""
        if self._is_dead:
            return
        if (wait_s := self._not_before - time.monotonic()) > _SHORT_WAIT_S:
            raise ConnectionError(f"waiting {wait_s:.0f} s before the next attempt")
        time.sleep(max(0.0, wait_s))
        status, retry_after_s = self._request(body, content_type)
        if status is None or status == 504:
            self._warn("did not answer. The message may have arrived, so it is not sent again")
        elif status in (0, 408, 429) or status >= 500:
            self._failures += 1
            backoff_s = min(0.1 * 2 ** min(self._failures, 12), 300.0) if status else 0.0
            self._not_before = time.monotonic() + min(max(retry_after_s, backoff_s), _MAX_WAIT_S)
            raise ConnectionError(f"HTTP {status}" if status else "no connection")
        elif status >= 300:
            self._is_dead = status not in (400, 413)
            reason = "a redirect, which is never followed" if status < 400 else "a refusal"
            self._warn(f"answered HTTP {status}, {reason}{'. Check the webhook address' * self._is_dead}")
        self._failures = 0

    def _request(self, body: bytes, content_type: str) -> tuple[int | None, float]:
        """The status and the wait asked for. The status is 0 if nothing was sent, and None if no answer came."""
        from urllib import error, request

        # Without urllib's usual handlers, a redirect or an error is a response like any other.
        opener, is_local = request.OpenerDirector(), urlsplit(self._url).hostname in _LOOPBACK
        opener.add_handler(request.HTTPSHandler() if self._url.lower().startswith("https") else request.HTTPHandler())
        opener.add_handler(request.ProxyHandler({} if is_local else None))
        headers = {"Content-Type": content_type, "User-Agent": _USER_AGENT}
        try:
            with opener.open(request.Request(self._url, body, headers), timeout=_TIMEOUT_S) as response:
                return response.status, _seconds(response.headers.get("Retry-After"))
        except error.URLError:
            return 0, 0.0
        except Exception:  # its text may hold the address
            return None, 0.0

    def _warn(self, what: str) -> None:
        warn_once(f"webhook {self.key} {what}", f"{self._service} {what}.")


def _is_valid(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
        is_safe = parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in _LOOPBACK)
        return is_plain and is_safe and bool(parts.hostname) and parts.port != 0
    return False


def _seconds(retry_after: Any) -> float:
    from email.utils import parsedate_to_datetime

    with suppress(TypeError, ValueError):
        return max(0.0, float(retry_after))
    with suppress(TypeError, ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0
