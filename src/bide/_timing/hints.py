"""Reading what a server said about when to come back, from any client's error or response."""

import math
import time
from collections.abc import Callable
from datetime import UTC, timedelta
from typing import Any, TypeAlias

from .._args import Duration
from .._match import leaves

HintReader: TypeAlias = Callable[[Any], Duration | None]

# A reset above this (the year 2001) is a point in time, as GitHub sends it; below, a delay.
_EPOCH_THRESHOLD = 1e9


def retry_after(error_or_response: object) -> float | None:
    """Return the seconds that the server asked us to wait, or `None` if it gave no valid hint.

    Reads the `retry_after` attribute, then the headers `retry-after-ms`, `Retry-After`,
    `RateLimit` and `x-ratelimit-reset` on the `response` attribute or on the object itself.
    """
    stated = _seconds(getattr(error_or_response, "retry_after", None))
    if stated is not None:
        return stated
    headers = headers_of(error_or_response)
    if headers:
        for read in (_milliseconds, _seconds_or_date, _ratelimit_field, _ratelimit_reset):
            if (hint := read(headers)) is not None:
                return hint
    return None


def read_hint(reader: HintReader | None, error: BaseException) -> float | None:
    """Apply a policy's `retry_after` to `error`. Of a group's hints, the longest holds."""
    if reader is None:
        return None
    if not isinstance(error, BaseExceptionGroup):
        return _seconds(reader(error))
    hints = (read_hint(reader, leaf) for leaf in leaves(error))
    return max((hint for hint in hints if hint is not None), default=None)


def headers_of(source: object) -> dict[str, str]:
    """The response headers that `source` carries, by lower-case name."""
    for holder in (getattr(source, "response", None), source):
        headers: Any = getattr(holder, "headers", None)
        if hasattr(headers, "items"):
            return {_text(name).lower(): _text(value) for name, value in headers.items()}
    return {}


def _text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()


def status_of(source: object) -> int | None:
    """The HTTP status that `source` carries."""
    for holder in (getattr(source, "response", None), source):
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int):
            return status
    return None


def is_throttling(source: object) -> bool:
    """Whether `source` carries status 429, or 403 with a spent quota or a hint."""
    status = status_of(source)
    if status == 403:  # GitHub puts its quota headers on every 403, a lack of permission too
        spent = headers_of(source).get("x-ratelimit-remaining") == "0"
        return spent or retry_after(source) is not None
    return status == 429


def _seconds(value: Any) -> float | None:
    if value is None or isinstance(value, bool):
        return None
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds < math.inf else None


def _milliseconds(headers: dict[str, str]) -> float | None:
    milliseconds = _seconds(headers.get("retry-after-ms"))
    return None if milliseconds is None else milliseconds / 1000


def _seconds_or_date(headers: dict[str, str]) -> float | None:
    value = headers.get("retry-after")
    seconds = _seconds(value)
    if seconds is not None or not value:
        return seconds
    from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    # The asctime form names no zone, but every HTTP date is in GMT.
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())


def _ratelimit_field(headers: dict[str, str]) -> float | None:
    """The IETF field lists quotas: `"burst";r=0;t=2, "daily";r=90;t=3600`."""
    resets = []
    for quota in headers.get("ratelimit", "").split(","):
        parameters = dict(part.strip().partition("=")[::2] for part in quota.split(";"))
        if parameters.get("r") == "0" and (reset := _seconds(parameters.get("t"))) is not None:
            resets.append(reset)
    return max(resets, default=None)


def _ratelimit_reset(headers: dict[str, str]) -> float | None:
    reset = _seconds(headers.get("x-ratelimit-reset"))
    if reset is None or _seconds(headers.get("x-ratelimit-remaining")) != 0:
        return None
    return max(0.0, reset - time.time()) if reset > _EPOCH_THRESHOLD else reset
