import subprocess
import sys

import httpx
import pytest

import bide
import bide.http
from bide.http.httpx import Client


def status_error(status, headers=None):
    request = httpx.Request("GET", "http://example.test")
    response = httpx.Response(status, headers=headers, request=request)
    return httpx.HTTPStatusError("", request=request, response=response)


@pytest.mark.parametrize(
    ("error", "transient", "throttled"),
    [
        (status_error(429), True, True),
        (status_error(503), True, False),
        (status_error(503, {"Retry-After": "1"}), True, True),
        (status_error(522), True, False),
        (status_error(403), False, False),
        (status_error(403, {"Retry-After": "1"}), True, True),
        (status_error(403, {"X-RateLimit-Remaining": "0"}), True, True),
        (status_error(403, {"X-RateLimit-Remaining": "9", "X-RateLimit-Reset": "5"}), False, False),
        (status_error(302), False, False),
        (httpx.DecodingError(""), False, False),
        (httpx.TooManyRedirects(""), False, False),
        (TimeoutError(), True, False),
        (ConnectionResetError(), True, False),
        (FileNotFoundError(), False, False),
        (bide.RateLimitedError("x", 1), False, False),
    ],
)
def test_predicates_judge_an_error_and_a_wrapper_of_it_alike(error, transient, throttled):
    wrapper = RuntimeError()
    wrapper.__cause__ = error
    for each in (error, wrapper):
        assert (bide.http.transient(each), bide.http.throttled(each)) == (transient, throttled)


def test_a_cycle_of_causes_ends():
    first, second = ValueError(), ValueError()
    first.__cause__, second.__cause__ = second, first
    assert not bide.http.transient(first)


def test_retry_after_reads_a_response_or_an_error():
    error = status_error(429, {"Retry-After": "0.5"})
    assert bide.http.retry_after(error) == bide.http.retry_after(error.response) == 0.5


def test_the_default_breaker_ignores_throttling_and_the_pool_even_without_the_limiter():
    policy = bide.http.policy(limiter=None, attempts=1)

    def fail(error):
        raise error

    spared = [status_error(403, {"Retry-After": "0"}), status_error(429), httpx.PoolTimeout("")]
    for error in [*spared, status_error(500)]:
        with pytest.raises(httpx.HTTPError):
            policy.call_sync(fail, error)
    assert policy.breaker.statistics().failures == 1


def test_origins_are_normal_and_bounded():
    keyed = bide.Keyed(lambda origin: bide.retrying(on=()), max_keys=10)
    with Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(200)), policy=keyed
    ) as client:
        for url in ("https://a:443/x", "HTTPS://A/y", "http://[::1]:8080", "http://bücher.example"):
            client.get(url)
        assert list(keyed) == ["https://a", "http://[::1]:8080", "http://xn--bcher-kva.example"]
        for port in range(1, 30):
            client.get(f"http://a:{port}")
    assert len(keyed) == 10


def test_a_status_added_to_on_is_no_outage_and_on_replaces_throttling_too():
    policy = bide.http.policy(on=lambda error: error.response.status_code == 404, backoff=[0] * 9)
    seen = []

    def fail(status):
        seen.append(status)
        raise status_error(status)

    for status in (404, 429):
        with pytest.raises(httpx.HTTPError):
            policy.call_sync(fail, status)
    assert (seen, policy.breaker.statistics().failures) == ([404] * 5 + [429], 0)


def test_no_client_is_imported_until_it_is_asked_for():
    clients = "{'httpx', 'httpx2', 'requests', 'aiohttp'}"
    code = f"import sys, bide.http.asgi; sys.exit(bool({clients} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
