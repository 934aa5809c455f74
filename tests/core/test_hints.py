import email.message
import math
import time
import urllib.error
from datetime import timedelta
from types import SimpleNamespace

import pytest

import bide
from bide._timing.hints import read_hint, retry_after, status_of

from .support import (
    Service,
    Slow,
    Throttled,
    every_form,
    group,
    http_error,
    near,
    note_on,
    together,
)

NOW = 1_700_000_000  # Tue, 14 Nov 2023 22:13:20 GMT


@pytest.fixture
def far_from_greenwich(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX-9")
        patch.setattr("bide._timing.hints.time", SimpleNamespace(time=lambda: NOW))
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, None),
        ({"Retry-After": "3"}, 3),
        ({"RETRY-AFTER": " 0.503 "}, 0.503),
        ({"retry-after": 3}, 3),
        ({b"Retry-After": b"3"}, 3),
        ({"Retry-After": "0"}, 0),
        ({"Retry-After": "Tue, 14 Nov 2023 22:13:50 GMT"}, 30),
        ({"Retry-After": "Tuesday, 14-Nov-23 22:13:50 GMT"}, 30),
        ({"Retry-After": "Tue Nov 14 22:13:50 2023"}, 30),
        ({"Retry-After": "Tue, 14 Nov 2023 23:13:50 +0100"}, 30),
        ({"Retry-After": "Tue, 14 Nov 2023 22:00:00 GMT"}, 0),
        ({"Retry-After": "Tue, 32 Nov 2023 22:00:00 GMT"}, None),
        ({"Retry-After": f"Tue, 14 Nov {'9' * 30} 22:00:00 GMT"}, None),
        *[({"Retry-After": bad}, None) for bad in ("inf", "nan", "-1", "9" * 400, "", " ", "soon")],
        ({"retry-after-ms": "250", "Retry-After": "1"}, 0.25),
        ({"retry-after-ms": "x", "Retry-After": "1", "RateLimit": "a;r=0;t=9"}, 1),
        ({"RateLimit": '"burst";r=0;t=2, "daily";r=90;t=3600'}, 2),
        ({"RateLimit": '"burst"; r=0; t=2, "daily"; r=0; t=60'}, 60),
        ({"RateLimit": '"burst";r=0'}, None),
        ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "7"}, 7),
        ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(NOW + 40)}, 40),
        ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(NOW - 40)}, 0),
        ({"X-RateLimit-Remaining": "1", "X-RateLimit-Reset": "7"}, None),
        ({"X-RateLimit-Reset": "7"}, None),
    ],
    ids=lambda value: str(value)[:60],
)
@pytest.mark.usefixtures("far_from_greenwich")
def test_headers(headers, expected):
    assert retry_after(http_error(headers=headers)) == expected
    assert retry_after(SimpleNamespace(headers=headers)) == expected


@pytest.mark.parametrize(
    ("stated", "expected"),
    [(2, 2), (0, 0), ("2.5", 2.5), (timedelta(minutes=1), 60)]
    + [(bad, 9) for bad in (None, True, -1, math.nan, math.inf, 10**400, "soon", object())],
    ids=lambda value: type(value).__name__,
)
def test_the_attribute_comes_before_the_headers_if_it_is_valid(stated, expected):
    error = http_error(headers={"Retry-After": "9"})
    error.retry_after = stated
    assert retry_after(error) == expected


def test_urllibs_error_is_understood():
    headers = email.message.Message()
    headers["Retry-After"] = "4"
    with urllib.error.HTTPError("", 429, "", headers, None) as error:
        assert (retry_after(error), status_of(error)) == (4, 429)


def test_a_status_is_a_number():
    assert status_of(http_error(429)) == 429
    assert status_of(SimpleNamespace(status="busy")) is None


def test_the_longest_hint_of_a_group_holds():
    assert read_hint(retry_after, group(Throttled(1), OSError(), group(Throttled(3)))) == 3
    assert read_hint(retry_after, group(OSError())) is None


@every_form
@pytest.mark.parametrize(
    ("error", "settings", "least", "most"),
    [
        (Throttled(4), {}, 4, 8),
        (Throttled(0.1), {}, 1, 1),
        (Throttled(120), {}, 120, 240),
        (Throttled(500), {"max_retry_after": None}, 500, 1000),
        (Throttled(4), {"total_timeout": 4.2}, 4, 4.2),
        (Throttled(4), {"retry_after": None}, 1, 1),
        (Throttled(4), {"retry_after": lambda error: timedelta(seconds=20)}, 20, 40),
    ],
)
async def test_a_hint_is_a_floor(form, error, settings, least, most):
    service = Service(error, "ok")
    assert await form(bide.retrying(on=OSError, backoff=1, **settings), service) == "ok"
    assert least - 1e-6 <= service.times[1] <= most + 1e-6


@every_form
@pytest.mark.parametrize(
    ("hint", "settings", "reason"),
    [
        (121, {}, "max_retry_after"),
        (3, {"max_retry_after": 2}, "max_retry_after"),
        (3, {"total_timeout": 2}, "total_timeout"),
    ],
)
async def test_it_gives_up_rather_than_retry_early(form, hint, settings, reason):
    service = Service(Throttled(hint))
    with pytest.raises(Throttled) as caught:
        await form(bide.retrying(on=OSError, **settings), service)
    assert reason in note_on(caught.value)
    assert (service.calls, service.elapsed()) == (1, 0)


@pytest.mark.parametrize("paced", [False, True])
async def test_a_herd_is_spread_above_the_hint(paced):
    limiter = bide.TokenBucket(50, burst=100) if paced else None
    policy = bide.retrying(on=OSError, backoff=0, limiter=limiter)
    herd = [Service(Slow(0.5, Throttled(1)), "ok") for _ in range(100)]
    outcomes, _ = await together(*map(policy.call, herd))
    retries = sorted(service.times[1] - 0.5 for service in herd)
    assert outcomes == ["ok"] * 100
    assert retries[0] == near(1) or retries[0] > 1
    assert retries[-1] - retries[0] > (1.9 if paced else 0.9)
    assert all(b - a > 0.05 for a, b in zip(retries, retries[20:], strict=False))
