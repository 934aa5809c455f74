"""Hints in every service's spelling, and the predicates on replies from any client."""

import random
from email.utils import formatdate
from types import SimpleNamespace

import httpx
import pytest
from multidict import CIMultiDict
from websockets.datastructures import Headers as WebSocketHeaders

import bide
from bide._timing import hints
from bide._timing.hints import (
    code_of,
    headers_of,
    is_spent_credit,
    is_throttling,
    ratelimit_items,
    read_hint,
)
from bide.http import retry_after, throttled, transient

NOW = 1_700_000_000  # by the server's clock, which is years behind ours
DATE = ("Date", formatdate(NOW, usegmt=True))


def failure(status=429, headers=(), body=b""):
    request = httpx.Request("GET", "http://example.test")
    response = httpx.Response(status, headers=headers, content=body, request=request)
    return httpx.HTTPStatusError("", request=request, response=response)


def spent(reset, name="x-ratelimit-{}", limit=None):
    headers = [(name.format("remaining"), "0"), (name.format("reset"), str(reset))]
    return [*headers, (name.format("limit"), str(limit))] if limit else headers


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (spent(7), 7),
        (spent(NOW + 40), 40),
        (spent(NOW + 0.5), 0.5),
        (spent((NOW + 3) * 1000 + 250), 3.25),
        (spent(NOW - 40), 0),
        (spent(NOW + 40, "x-rate-limit-{}"), 40),
        (spent(9, "RateLimit-{}"), 9),
        (spent("6m0s", "x-ratelimit-{}-tokens", limit=1000), 360),
        (spent("1h2m3.5s", "x-ratelimit-{}-tokens"), 3723.5),
        (spent("20ms", "x-ratelimit-{}-requests"), 0.02),
        (spent("1m0s", "x-ratelimit-{}-requests", limit=30), 2),
        (spent("2023-11-14T22:13:50Z", "anthropic-ratelimit-input-tokens-{}"), 30),
        (spent("2023-11-14T23:13:50+01:00", "anthropic-ratelimit-requests-{}", limit=10), 3),
        (spent("1s", "x-ratelimit-{}-requests") + spent("8s", "x-ratelimit-{}-tokens"), 8),
        ([*spent(NOW + 9), ("X-RateLimit-Reset-After", "1.5")], 1.5),
        ([*spent(60), ("Retry-After", "2.0")], 2),
        ([("x-ratelimit-remaining-tokens", "-1"), ("x-ratelimit-reset-tokens", "5")], None),
        *[(spent(bad), None) for bad in (-1, "soon", "1x", "9" * 400, "9" * 400 + "s", "")],
        ([("x-ms-retry-after-ms", "250")], 0.25),
        ([("x-amz-retry-after", "1500")], 1.5),
        ([("RateLimit", "limit=10, remaining=0, reset=4")], 4),
        ([("RateLimit", "limit=10, remaining=1, reset=4")], None),
        ([("RateLimit", '"a;r=0;t=99,";r=1;t=50, "b";r=0;t=3;pk=:YQ==:')], 3),
        ([("Retry-After", formatdate(NOW + 30, usegmt=True))], 30),
        ([("Retry-After", "1000000000")], 1e9),
        ([("Retry-After", "30"), ("Retry-After", "30")], 30),
        ([("Retry-After", "5"), ("retry-after", "soon"), ("Retry-After", "3")], 5),
        ([("Retry-After", formatdate(NOW + n, usegmt=True)) for n in (8, 4)] + [DATE], 8),
        ([("retry-after-ms", "100"), ("retry-after-ms", "300")], 0.3),
        ([("RateLimit", '"day";r=0;t=60'), ("RateLimit", '"burst";r=0;t=2')], 60),
        (spent(3) + spent(7), 7),
    ],
    ids=lambda value: str(value)[:70],
)
def test_a_hint_is_the_same_in_every_container(headers, expected):
    for container in (httpx.Headers, CIMultiDict, WebSocketHeaders, list):
        response = SimpleNamespace(status=429, headers=container([DATE, *headers]))
        assert retry_after(response) == pytest.approx(expected)


def test_no_header_makes_a_reader_raise():
    rng = random.Random(0)
    names = "retry-after retry-after-ms date ratelimit x-ratelimit-reset x-ratelimit-remaining"
    pieces = [*',;="-.:0 \x00é', "r=0", "t=", "Tue,", "9" * 20, "1e999", "ms", "14 Nov", DATE[1]]
    for _ in range(1000):
        headers = {
            name: "".join(rng.choices(pieces, k=rng.randrange(5)))
            for name in rng.sample(names.split(), 4)
        }
        hint = retry_after(SimpleNamespace(status=403, headers=headers))
        assert hint is None or 0 <= hint < float("inf")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        *[(failure(status), "retry") for status in (520, 521, 522, 523, 524, 530)],
        *[(failure(status), "stop") for status in (409, 501, 505, 526)],
        (failure(503, {"Retry-After": "1"}), "slow down"),
        (failure(503, {"Retry-After": "soon"}), "retry"),
        (failure(500, {"Retry-After": "1"}), "retry"),
        (failure(404, {"Retry-After": "1"}), "stop"),
        (
            failure(403, body=b'{"message": "You have exceeded a secondary rate limit"}'),
            "slow down",
        ),
        (failure(403, body=b'{"errors": [{"reason": "userRateLimitExceeded"}]}'), "slow down"),
        (failure(403, body=b'{"errors": [{"reason": "dailyLimitExceeded"}]}'), "stop"),
        (failure(403, body=b" " * 10_000 + b"secondary rate limit"), "stop"),
        (failure(429, body=b'{"error": {"code": "insufficient_quota"}}'), "spent"),
        (failure(400, body=b'{"message": "Your credit balance is too low"}'), "spent"),
        (failure(429, {"X-Should-Retry": "False"}), "stop"),
        (failure(500, {"Stripe-Should-Retry": "false"}), "stop"),
        (failure(400, {"x-should-retry": "true"}), "retry"),
    ],
)
def test_a_reply_and_a_wrapper_of_it_are_judged_alike(error, expected):
    raised_from = RuntimeError()
    raised_from.__cause__ = error
    for each in (error, raised_from, RuntimeError(error)):
        assert transient(each) == (expected in ("retry", "slow down"))
        assert throttled(each) == (expected == "slow down")
        assert is_spent_credit(each) == (expected == "spent")
        assert retry_after(each) == retry_after(error)
        assert code_of(each) == str(error.response.status_code)


def test_a_delay_is_read_from_the_body_when_no_header_has_one():
    github = b"You have exceeded a secondary rate limit"
    assert retry_after(failure(403, body=github)) == 60
    assert retry_after(failure(403, {"Retry-After": "5"}, github)) == 5
    assert retry_after(failure(429, body=b'{"details": [{"retryDelay": "1.5s"}]}')) == 1.5


def test_a_streamed_body_is_left_unread():
    error = failure(403, body=iter([b"secondary rate limit"]))
    assert not throttled(error)
    assert error.response.read() == b"secondary rate limit"


def test_a_rejection_is_not_the_reply_that_it_was_raised_from():
    rejection = bide.CircuitOpenError("api", 3)
    rejection.__cause__ = failure(429, {"Retry-After": "9"})
    assert (transient(rejection), throttled(rejection), retry_after(rejection)) == (False, False, 3)


@pytest.mark.parametrize(
    "source",
    [OSError(), None, 3, "text", [1], {"status": "busy"}, SimpleNamespace(headers=["id", "name"])],
)
def test_anything_else_says_nothing(source):
    assert (read_hint(retry_after, source), code_of(source)) == (None, None)
    assert not is_throttling(source)


def test_a_code_is_never_free_text():
    error = OSError()
    error.status, error.sqlstate = 10**6, "no such user: ada"
    assert code_of(error) is None


def test_headers_come_from_an_error_a_response_or_a_mapping():
    error = failure(429, [("A", "1"), ("a", "2")])
    for source in (error, error.response, error.response.headers, {b"A": b"1, 2"}):
        assert headers_of(source)["a"] == "1, 2"


def test_the_ietf_field_is_split_into_quotas():
    assert ratelimit_items('"a"; q=5; w=1, b;q=9') == [
        {"name": "a", "q": "5", "w": "1"},
        {"name": "b", "q": "9"},
    ]


def test_a_settled_error_is_not_read_again():
    error = OSError()
    error.status, error.headers = 503, {"Retry-After": "3"}
    hints.settle(error)
    error.headers = {}
    assert (hints.is_throttling(error), hints.retry_after(error)) == (True, 3)
