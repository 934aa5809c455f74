"""A request that is not idempotent is never handled twice, and no body arrives changed."""

import contextlib
import io
import random
import ssl
import time
import urllib.request

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3

import bide
import bide.http

from .drivers import ASYNC, HTTPX, NO_TRUST, quick, settled
from .server import RESET, Reply, Server
from .test_retries import Unseekable

KEY = {"Idempotency-Key": "k"}


def with_httpx(url):
    httpx.get(url, verify=NO_TRUST, trust_env=False)


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url)


def with_urllib3(url):
    urllib3.PoolManager(retries=0).request("GET", url)


def with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url)


def failing_body(client, fail):
    """A body that yields once, and then meets the failure of a download of its own."""

    def blocking():
        yield b"first"
        fail()

    async def awaiting():
        yield b"first"
        await settled(fail())

    return awaiting() if client.is_async else blocking()


def after_each_response(client, adapter, action):
    """Run `action` inside the attempt, once the server has answered."""

    async def middleware(request, handler):
        response = await handler(request)
        with contextlib.ExitStack() as on_error:
            on_error.callback(response.close)
            await settled(action())
            on_error.pop_all()
        return response

    def hook(response, **_):
        with contextlib.ExitStack() as on_error:
            on_error.callback(response.close)
            action()
            on_error.pop_all()

    async def async_hook(response):
        action()

    if adapter == "aiohttp":
        return client(after=[middleware])
    client = client()
    hooks = client.client.hooks if adapter == "requests" else client.client.event_hooks
    hooks["response"].append(async_hook if client.is_async else hook)
    return client


def downloads(adapter):
    return [with_httpx, with_requests, with_urllib3, with_urllib] + [with_aiohttp] * (
        adapter == "aiohttp"
    )


ANY_ERROR = (OSError, aiohttp.ClientError, httpx.HTTPError, urllib3.exceptions.HTTPError)


async def test_a_bodys_own_connect_error_is_not_taken_for_the_requests(
    connect, server, dead_url, adapter, events
):
    client = connect()
    for download in downloads(adapter):
        body = failing_body(client, lambda download=download: download(dead_url))
        with pytest.raises(ANY_ERROR):
            await client.fetch(server.url, "POST", body=body)
    assert not events


async def test_a_connect_error_after_the_response_does_not_repeat_a_post(
    connect, server, dead_url, adapter
):
    for count, download in enumerate(downloads(adapter), 1):
        client = after_each_response(connect, adapter, lambda fetch=download: fetch(dead_url))
        with pytest.raises(ANY_ERROR):
            await client.fetch(server.url, "POST", body=b"x")
        assert len(server.seen) == count


async def test_another_requests_429_does_not_repeat_a_post(connect, server, adapter):
    def audit():
        with httpx.Client(verify=NO_TRUST, trust_env=False) as other:
            other.get(service.script(429)).raise_for_status()

    with Server() as service, pytest.raises(httpx.HTTPStatusError):
        await after_each_response(connect, adapter, audit).fetch(server.url, "POST", body=b"x")
    assert len(server.seen) == 1


@pytest.mark.parametrize("adapter", ["httpx-blocking"])
async def test_nor_does_a_connect_error_in_a_transport_of_the_users(connect, server, dead_url):
    class Audited(httpx.HTTPTransport):
        def handle_request(self, request):
            super().handle_request(request).close()
            super().handle_request(httpx.Request("GET", dead_url))

    with pytest.raises(httpx.ConnectError):
        await connect(transport=Audited(verify=NO_TRUST)).fetch(server.url, "POST", body=b"x")
    assert len(server.seen) == 1


@pytest.mark.parametrize("adapter", ["aiohttp"])
async def test_a_post_that_never_left_is_repeated_through_a_later_middleware(connect, dead_url):
    async def count(request, handler):
        calls.append(request)
        return await handler(request)

    calls = []
    with pytest.raises(aiohttp.ClientConnectorError):
        await connect(after=[count]).fetch(dead_url, "POST", body=b"x")
    assert len(calls) == 3


@pytest.mark.parametrize("adapter", HTTPX)
async def test_a_body_that_auth_has_read_is_not_sent_empty(connect, server, certificates):
    client = connect(ca=certificates[1])

    class Signing(client.library.Auth):
        requires_request_body = True

    client.client.auth = Signing()
    with Server(certificates[0]) as server:
        server.greetings.append(lambda connection: None)
        await client.fetch(server.url, "POST", body=client.one_shot([b"a", b"b"]))
    assert [seen.body for seen in server.seen] == [b"ab"]


async def test_a_409_that_a_retry_caused_is_retried(connect, server):
    breaker = bide.CircuitBreaker(consecutive=2)
    client = connect(policy=quick(attempts=4, breaker=breaker))
    answer = await client.fetch(server.script(RESET, 409, 409, 201), "POST", headers=KEY)
    assert (answer.status, answer.attempts, breaker.state) == (201, 4, "closed")
    answer = await client.fetch(server.script(504, 409), "POST", headers=KEY)
    assert (answer.status, answer.body, answer.attempts) == (409, b"hello!", 4)


async def test_any_other_409_is_final(connect, server):
    client = connect()
    for script, headers in (([409], KEY), ([429, 409], KEY), ([RESET, 409], {})):
        answer = await client.fetch(server.script(*script, 200), "PUT", headers=headers)
        assert answer.status == 409


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_409_does_not_win_a_hedge(connect, server):
    def slow(seen):
        while len(server.seen) < 2:
            time.sleep(0.002)
        time.sleep(0.03)
        return 201

    client = connect(policy=quick(attempts=1, hedge=bide.Hedge(0.01, max_load=1)))
    answer = await client.fetch(server.script(slow, 409), "POST", headers=KEY)
    assert answer.status == 201


async def test_an_outer_policy_knows_that_a_status_was_given_up_on(connect, server):
    client = connect()
    outer = bide.retrying(on=bide.http.transient, retry_exhausted=False, backoff=bide.Constant(0))

    async def fetch(method):
        (await client.fetch(server.script(503), method)).response.raise_for_status()

    with pytest.raises(client.status_error):
        await outer.call(fetch, "GET")
    assert len(server.seen) == 3


# The property: a request fails at any stage, with any kind of body.

PAYLOAD = b"<" + bytes(range(48, 123)) * 900 + b">"
STREAM_ERRORS = (httpx.StreamError, httpx2.StreamError)
PARTS = [PAYLOAD[:10], PAYLOAD[10:40_000], PAYLOAD[40_000:]]


def bodies(client, adapter):
    def at_offset():
        file = io.BytesIO(b"skip" + PAYLOAD)
        file.seek(4)
        return {"body": file, "headers": {"Content-Length": str(len(PAYLOAD))}}

    kinds = [
        lambda: {"body": PAYLOAD},
        lambda: {"body": client.one_shot(PARTS)},
        lambda: {"file": io.BytesIO(PAYLOAD)},
        lambda: {"file": Unseekable(PAYLOAD)},
    ]
    if adapter == "aiohttp" or not client.is_async:  # async httpx takes no plain file
        kinds += [at_offset, lambda: {"body": Unseekable(PAYLOAD)}]
    return kinds


def hang_up_in_the_handshake(connection):
    connection.recv(2**16)


def alert_in_the_handshake(connection):
    connection.recv(2**16)
    connection.sendall(b"\x15\x03\x03\x00\x02\x02\x50")


def hang_up_at_once(connection):
    pass


async def test_no_failure_repeats_a_post_or_changes_a_body(
    connect, adapter, certificates, dead_url
):
    rng = random.Random(adapter)
    client = connect(ca=certificates[1], policy=quick(attempts=5, breaker=None, budget=None))
    close = {"Connection": "close"}  # so that the next attempt meets the next greeting
    unsent = [hang_up_at_once, hang_up_in_the_handshake, alert_in_the_handshake]
    handled = [
        RESET,
        Reply(503, close),
        Reply(503, close | {"Retry-After": "0"}),
        Reply(408, close),
        Reply(then="cut"),
        Reply(then="cut", chunked=True),
        Reply(then="damage"),
        Reply(303, {"Location": dead_url} | close),
        Reply(307, {"Location": dead_url} | close),
    ]
    cases = [(body, method) for body in bodies(client, adapter) for method in ("POST", "PUT")]
    with Server(certificates[0]) as server:
        for make_body, method in cases * 2:
            # An attempt fails before it is sent, is refused, is cut halfway or fails afterwards.
            refusals, server.cut_uploads = rng.randrange(2), int(rng.random() < 0.25)
            steps = [Reply(429, close)] * refusals + rng.sample(handled, 2)
            is_cut = bool(server.cut_uploads)
            server.greetings[:] = rng.sample(unsent, rng.randrange(3))
            server.seen.clear()
            # Async httpx lets an SSLError through, and a 307 wants a body that has been read.
            with contextlib.suppress(client.errors, ssl.SSLError, *STREAM_ERRORS):
                await client.fetch(server.script(*steps, Reply(200, close)), method, **make_body())
            arrived = [seen.body for seen in server.seen]
            assert not server.cut_uploads
            assert arrived or is_cut, "an attempt that was never sent is always repeated"
            assert len(set(arrived)) <= 1
            for body in arrived:
                assert body == PAYLOAD or b"\r\n\r\n" + PAYLOAD + b"\r\n--" in body
            if method == "POST":
                assert len(arrived) <= (0 if is_cut else 1 + refusals)
