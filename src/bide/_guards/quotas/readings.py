"""What one reply's headers say about a quota, in any service's spelling."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._timing.hints import as_number, ratelimit_items, reset_in, seconds_until, values_of
from ..._timing.replies import Headers

# A reset that is further off than a month is a mistake, such as a time in an unknown unit.
_LONGEST_RESET = 32 * 86400


class Reading(NamedTuple):
    """One count. A reply may have several, such as requests and tokens."""

    name: str
    limit: float  # inf if it is not given
    remaining: float
    reset: float  # seconds until the window ends or, if it refills, until it is whole again
    refills: bool
    counts_calls: bool  # and not tokens

    def is_spent(self) -> bool:
        # A call can be refused for want of tokens while some are left.
        return self.remaining < (1 if self.counts_calls else self.limit / 4)


def readings_in(headers: Headers) -> list[Reading]:
    """The counts that have a reset and make sense."""
    return [
        reading
        for reading in (*_ietf_fields(headers), *_separate_headers(headers))
        if reading.remaining <= reading.limit
        and reading.limit >= 1
        and reading.reset <= _LONGEST_RESET
        # Only a bucket that is nearly whole has a reset that rounds to now.
        and (reading.reset > 0 or (reading.refills and not reading.is_spent()))
    ]


def _ietf_fields(headers: Headers) -> Iterator[Reading]:
    """`RateLimit: "minute";r=50;t=30` with `RateLimit-Policy: "minute";q=100;w=60`."""
    if "ratelimit" not in headers:
        return
    policies = {each["name"]: each for each in ratelimit_items(headers.get("ratelimit-policy", ""))}
    for item in ratelimit_items(headers["ratelimit"]):
        item = policies.get(item["name"], {}) | item
        remaining, limit = as_number(item.get("r")), as_number(item.get("q"))
        reset = seconds_until(item.get("t", item.get("w", "")), headers)
        counts_calls = item.get("qu", "request").strip('"').startswith("request")
        if counts_calls and remaining is not None and reset is not None:
            limit = math.inf if limit is None else limit
            yield Reading(item["name"], limit, remaining, reset, False, True)


def _separate_headers(headers: Headers) -> Iterator[Reading]:
    """`x-ratelimit-remaining`, `anthropic-ratelimit-tokens-remaining` and their like."""
    for name in headers:
        if "remaining" not in name or "ratelimit" not in name.replace("-", ""):
            continue
        remaining = _count(headers, name)
        limit = _count(headers, name.replace("remaining", "limit"))
        reset_name = name.replace("remaining", "reset")
        # Discord gives both, and the first depends on no clock.
        reset = reset_in(headers, f"{reset_name}-after") or reset_in(headers, reset_name)
        if remaining is None or reset is None:
            continue
        # OpenAI and Anthropic name the unit, and their quotas refill steadily.
        counts_calls = "tokens" not in name
        refills = "requests" in name or not counts_calls
        if limit is not None or not refills:
            limit = math.inf if limit is None else limit
            yield Reading(name, limit, remaining, reset, refills, counts_calls)


def _count(headers: Headers, name: str) -> float | None:
    """The first value. Early IETF drafts list policies after it, as in `100, 100;w=60`."""
    values = values_of(headers, name)
    return as_number(values[0].partition(";")[0]) if values else None
