"""What a server said about coming back, and when, read from any client's error or response."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

from .._args import Duration
from .._match import leaves
from .replies import Headers, Reply, chain, class_names, is_bare, normalize, reply_of
from .services import SHOULD_RETRY_HEADERS, Meaning

HintReader: TypeAlias = Callable[[Any], Duration | None]

_SETTLED = "bide_judged"
PUSHBACK = "grpc-retry-pushback-ms"
_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after", PUSHBACK)
# A reset above these (the year 2001) is a point in time; below, a delay.
_EPOCH_SECONDS, _EPOCH_MILLISECONDS = 1e9, 1e12
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_VALUE = 64  # characters, which is more than any spelling of a time takes

_PART = r"(\d+(?:\.\d+)?)(ns|us|ms|s|m|h|d)"
# One value of a repeated header. The comma after a date's weekday separates nothing.
_VALUE = r"\s*((?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},)?[^,]+)"
_RETRY_INFO = r'"retrydelay"\s*:\s*"([\d.]+s)"'  # google.rpc.RetryInfo, as JSON


def retry_after(error_or_response: object) -> float | None:
    """Return the seconds that the server asked us to wait, or `None` if it gave no valid hint.

    Reads a `retry_after` attribute; then `Retry-After`, its variants in milliseconds and gRPC's
    pushback; then the reset of a spent quota; then a delay in the body. A point in time is read
    against the response's `Date`, and of several values the longest holds.
    """
    if is_bare(error_or_response):
        return None
    if (settled := _settled(error_or_response)) is not None:
        return settled[1]
    for link in chain(error_or_response):
        if (stated := as_number(getattr(link, "retry_after", None))) is not None:
            return stated
    reply = reply_of(error_or_response)
    return None if reply is None else _hint_in(reply)


def read_hint(reader: HintReader | None, source: object) -> float | None:
    """Apply a policy's `retry_after` to an error or a result. Of a group's hints, the longest."""
    if reader is None:
        return None
    if isinstance(source, BaseExceptionGroup):
        return _longest(read_hint(reader, leaf) for leaf in leaves(source))
    hint = reader(source)
    return None if hint is None else as_number(hint)


def headers_of(source: object) -> Headers:
    """The response headers that `source` carries, or that it is."""
    if hasattr(source, "items") and not hasattr(source, "headers"):
        return normalize(source)
    reply = reply_of(source)
    return {} if reply is None else reply.headers


def status_of(source: object) -> int | None:
    """The HTTP status that `source` carries."""
    reply = reply_of(source)
    return None if reply is None else reply.status


def code_of(error: object) -> str | None:
    """The gRPC code, SQLSTATE, SQLite code or HTTP status of `error`. It is never free text."""
    if is_bare(error):
        return None
    for link in chain(error):
        reply = Reply(link)
        if reply.codes and "grpc.RpcError" in class_names(type(link)):
            return reply.codes[0]
        if reply.status is not None and reply.status >= 300:
            return str(reply.status)
        state = getattr(link, "sqlstate", None) or getattr(link, "pgcode", None)
        if isinstance(state, str) and re.fullmatch("[0-9A-Z]{5}", state):
            return state
        name = getattr(link, "sqlite_errorname", None)
        if isinstance(name, str) and re.fullmatch("SQLITE_[A-Z_]+", name):
            return name
    return None


def is_throttling(source: object) -> bool:
    """Whether `source` says "slow down"."""
    return not is_bare(source) and meaning_of(source) is Meaning.THROTTLED


def is_spent_credit(source: object) -> bool:
    """Whether `source` says that the account has no credit left."""
    return not is_bare(source) and meaning_of(source) is Meaning.SPENT


def meaning_of(source: object) -> Meaning | None:
    """What the reply in `source` means, or `None` if there is no reply to judge."""
    if (settled := _settled(source)) is not None:
        return settled[0]
    reply = reply_of(source)
    return None if reply is None else _meaning_in(reply, lambda: retry_after(source))


def settle(error: BaseException) -> None:
    """Judge once an error that will not change, since a policy and its guards ask many times."""
    if (reply := reply_of(error)) is not None:
        hint = _hint_in(reply)
        vars(error)[_SETTLED] = _meaning_in(reply, lambda: hint), hint


def _settled(source: object) -> tuple[Meaning | None, float | None] | None:
    return vars(source).get(_SETTLED) if isinstance(source, BaseException) else None


def _meaning_in(reply: Reply, hint: Callable[[], float | None]) -> Meaning | None:
    meaning, status, headers = reply.meaning(), reply.status or 0, reply.headers
    if meaning is Meaning.SPENT:
        return meaning
    advice = [each for name in SHOULD_RETRY_HEADERS for each in values_of(headers, name)]
    advice = [each.lower() for each in advice]
    # By gRPC's proposal A6, a pushback that is negative or cannot be read means "do not retry".
    if "false" in advice or (PUSHBACK in headers and _milliseconds(headers, PUSHBACK) is None):
        return Meaning.PERMANENT
    if (status in (403, 503) or "UNAVAILABLE" in reply.codes) and hint() is not None:
        return Meaning.THROTTLED
    # GitHub puts its quota headers on every 403, a lack of permission too.
    if status == 403 and any(_spent_quotas(headers)):
        return Meaning.THROTTLED
    if meaning is None and status >= 400:
        return Meaning.CONFLICT if "true" in advice else Meaning.PERMANENT
    return meaning


# Numbers and times, as servers spell them.


def as_number(value: Any) -> float | None:
    """`value` as a finite number of at least 0, or `None`. A `timedelta` gives its seconds."""
    if value is None or isinstance(value, bool):
        return None
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None


def values_of(headers: Headers, name: str) -> list[str]:
    """The values of a header that may have been sent more than once."""
    if name not in headers:
        return []
    return [value.strip() for value in re.findall(_VALUE, headers[name])]


def reset_in(headers: Headers, name: str) -> float | None:
    """The seconds until the time in the header `name`, in any spelling. Of several, the longest."""
    return _longest(seconds_until(value, headers) for value in values_of(headers, name))


def ratelimit_items(field: str) -> list[dict[str, str]]:
    """Split the IETF's `RateLimit` or `RateLimit-Policy` into each quota's parameters.

    `"burst";r=0;t=2` gives `{"name": "burst", "r": "0", "t": "2"}`, and so does draft 7's
    `remaining=0, reset=2`, but for the name.
    """
    items: list[dict[str, str]] = []
    older: dict[str, str] = {}
    for item in re.findall(r'(?:"[^"]*"|[^,"])+', field):
        name, *parts = [part.strip() for part in re.findall(r'(?:"[^"]*"|[^;"])+', item)] or [""]
        key, _, value = name.partition("=")
        if short := {"limit": "q", "remaining": "r", "reset": "t"}.get(key):
            older[short] = value
        if parts:
            items.append(
                dict(part.partition("=")[::2] for part in parts) | {"name": name.strip('"')}
            )
    return [*items, older | {"name": ""}] if older else items


def seconds_until(text: str, headers: Headers) -> float | None:
    """Read one reset: a delay, a duration, a date, or epoch seconds or milliseconds."""
    number = as_number(text)
    if number is None or number < _EPOCH_SECONDS:
        return _delay(text, headers)
    return _until(number / 1000 if number >= _EPOCH_MILLISECONDS else number, headers)


def _longest(hints: Iterator[float | None]) -> float | None:
    return max((hint for hint in hints if hint is not None), default=None)


def _delay(text: str, headers: Headers) -> float | None:
    """Read seconds, a duration with units such as `6m0s`, or a date."""
    if (seconds := as_number(text)) is not None or len(text) > _MAX_VALUE:
        return seconds
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
    moment = _timestamp(text)
    return None if moment is None else _until(moment, headers)


def _timestamp(text: str) -> float | None:
    """Read an RFC 3339 or HTTP date."""
    from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with contextlib.suppress(ValueError, OverflowError):
            date = parse(text)
            # The asctime form names no zone, but every HTTP date is in GMT.
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None


def _until(moment: float, headers: Headers) -> float:
    """The seconds to `moment` on the server's clock. `Date` is rounded down, so it is not early."""
    dates = (date for date in map(_timestamp, values_of(headers, "date")) if date is not None)
    return max(0.0, moment - min(dates, default=time.time()))


# Hints.


def _hint_in(reply: Reply) -> float | None:
    headers = reply.headers
    for name in _MILLISECOND_HEADERS:
        if name in headers and (hint := _milliseconds(headers, name)) is not None:
            return hint
    hint = _longest(_delay(value, headers) for value in values_of(headers, "retry-after"))
    if hint is None:
        hint = _longest(_quota_waits(headers))
    if hint is None and reply.status in (403, 429, 503):
        hint = _retry_info(reply)
    return reply.body_rule()[1] if hint is None else hint


def _milliseconds(headers: Headers, name: str) -> float | None:
    milliseconds = _longest(map(as_number, values_of(headers, name)))
    return None if milliseconds is None else milliseconds / 1000


def _spent_quotas(headers: Headers) -> Iterator[str]:
    """Name each header, such as `x-ratelimit-remaining-tokens`, that says that nothing is left."""
    for name in headers:
        is_count = "remaining" in name and "ratelimit" in name.replace("-", "")
        if is_count and 0 in map(as_number, values_of(headers, name)):
            yield name


def _quota_waits(headers: Headers) -> Iterator[float | None]:
    if "ratelimit" in headers:
        for quota in ratelimit_items(headers["ratelimit"]):
            if as_number(quota.get("r")) == 0:
                yield seconds_until(quota.get("t", ""), headers)
    for name in _spent_quotas(headers):
        reset = name.replace("remaining", "reset")
        wait = reset_in(headers, f"{reset}-after")  # Discord's, which depends on no clock
        if wait is None:
            wait = reset_in(headers, reset)
        # OpenAI's and Anthropic's quotas refill steadily, and the reset is when they are whole
        # again. The next request fits much sooner. How many tokens it needs is not known here.
        if wait and name.endswith(("-remaining-requests", "-requests-remaining")):
            wait /= max(1, as_number(headers.get(name.replace("remaining", "limit"))) or 1)
        yield wait


def _retry_info(reply: Reply) -> float | None:
    """Google's delay: in the body over REST, and among the error's details over gRPC."""
    if found := re.search(_RETRY_INFO, reply.body):
        return _delay(found[1], {})
    details = getattr(reply.source, "details", None)
    for detail in details if isinstance(details, list) else ():
        if (delay := getattr(detail, "retry_delay", None)) is not None:
            return as_number(delay.ToTimedelta())
    return None
