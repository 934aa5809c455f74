"""Connections and slots: what is held, for how long, and that nothing leaks."""

import asyncio
import copy
import gc
import gzip
import pickle
import socket
import weakref

import anyio
import pytest
import requests

import bide
import bide.http
from bide.http._exchange import READ_AHEAD
from bide.http.requests import Session

from .drivers import ALL, ASYNC, BLOCKING, EACH_KIND, HTTPX, quick, until
from .server import STALL, Reply

OPEN = Reply(then="stall", chunked=True)
# The clients warn of their own sockets and generators, with or without bide.
abandons_a_stream = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def bulkhead():
    return bide.Bulkhead(1, max_wait=0)


@pytest.fixture
def breaker():
    return bide.CircuitBreaker(consecutive=10)  # which hears of a stream only when it ends


@pytest.fixture
def guarded(bulkhead, breaker):
    return quick(bulkhead=bulkhead, breaker=breaker)


def verdicts(breaker):
    statistics = breaker.statistics()
    return statistics.calls, statistics.failures


async def test_a_pool_of_one_is_enough_and_the_last_error_is_streamable(connect, server, guarded):
    client = connect(policy=guarded, connections=1)
    body = b"x" * 300_000
    response = await client.open(server.script(Reply(429, body=body, chunked=True)))
    assert (client.status(response), bide.http.attempts(response)) == (429, 3)
    assert await client.read_raw(response) == body
    await client.close(response)
    assert len(server.connections) == 1


async def test_a_streamed_error_is_decoded_once(connect, server):
    client = connect()
    reply = Reply(503, {"Content-Encoding": "gzip"}, gzip.compress(b"busy"))
    assert await client.read(await client.open(server.script(reply))) == b"busy"


@abandons_a_stream
@pytest.mark.parametrize("adapter", EACH_KIND)
async def test_a_huge_streamed_error_is_not_kept(connect, server):
    breaker = bide.CircuitBreaker()
    client = connect(policy=quick(breaker=breaker, before_retry=lambda _: breaker.force_open()))
    response = await client.open(server.script(Reply(503, body=bytes(3 * READ_AHEAD))))
    assert client.status(response) == 503
    with pytest.raises(client.errors, match="bide dropped the body"):
        await client.read(response)
    gc.collect()


async def test_a_streamed_error_that_is_cut_short_is_retried(connect, server):
    client = connect(connections=1)
    response = await client.open(server.script(Reply(503, then="cut", chunked=True), 200))
    assert await client.read(response) == b"hello!"


ENDLESS = [
    Reply(503, then="trickle", chunked=True),
    Reply(503, body=bytes(100_000), then="trickle"),
    Reply(503, then="stall", chunked=True),
]


@pytest.mark.parametrize("adapter", EACH_KIND)
@pytest.mark.parametrize("endless", ENDLESS, ids=["heartbeats", "sized", "silent"])
async def test_an_error_whose_body_stays_open_is_retried(connect, server, endless, monkeypatch):
    monkeypatch.setattr("bide.http._exchange.READ_AHEAD_FOR", 0.02)
    client = connect(connections=1)
    response = await client.open(server.script(endless, 200), timeout=None)
    assert await client.read(response) == b"hello!"


@abandons_a_stream
@pytest.mark.parametrize(("method", "attempts"), [("POST", 3), ("GET", 1)])
async def test_an_error_that_is_not_retried_is_returned_open(
    connect, server, adapter, method, attempts
):
    client = connect(policy=quick(attempts=attempts))
    response = await client.open(server.script(ENDLESS[0]), method, timeout=None)
    assert client.status(response) == 503
    chunks = client.chunks(response)
    assert (await anext(chunks)).startswith(b"hel")
    await client.close(response)
    del chunks
    if adapter == "httpx2-trio":  # which warns of a generator when it is collected
        gc.collect()


@pytest.mark.parametrize("adapter", EACH_KIND)
async def test_an_error_whose_json_never_comes_is_judged_without_it(connect, server, monkeypatch):
    monkeypatch.setattr("bide.http._exchange._PEEK_FOR", 0.02)
    silent = Reply(429, {"Content-Type": "application/json"}, then="stall", chunked=True)
    client = connect(connections=1)
    response = await client.open(server.script(silent, 200), timeout=None)
    assert await client.read(response) == b"hello!"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_start_of_an_errors_body_is_judged_and_kept(connect, server, stream):
    spent = b'{"error": {"code": "insufficient_quota"}}'
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    client = connect()
    response = await client.open(
        server.script(Reply(429, headers, gzip.compress(spent), chunked=True)), stream=stream
    )
    assert (await client.read(response), len(server.seen)) == (spent, 1)
    slow_down = Reply(403, {"Content-Type": "application/json"}, b'{"reason": "rateLimitExceeded"}')
    response = await client.open(server.script(slow_down, 200), stream=stream)
    assert await client.read(response) == b"hello!"


@pytest.mark.parametrize("adapter", ASYNC)
@pytest.mark.parametrize("headers", [{}, {"ETag": '"v1"'}], ids=["plain", "resumable"])
async def test_another_task_may_close_a_stream(connect, server, guarded, bulkhead, headers):
    client = connect(policy=guarded)
    response = await client.open(server.script(Reply(200, headers, then="stall", chunked=True)))

    async def read():
        with pytest.raises(client.errors):
            await client.read(response)

    async with anyio.create_task_group() as group:
        group.start_soon(read)
        await anyio.sleep(0.005)
        await client.close(response)
    assert (bulkhead.statistics().in_use, len(server.seen)) == (0, 1)


@pytest.mark.parametrize("adapter", ["requests"])
async def test_a_stream_that_a_hook_refuses_is_closed_for_the_retry(connect, server):
    client = connect(connections=1)
    client.client.hooks["response"].append(lambda response, **_: response.raise_for_status())
    assert await client.read(await client.open(server.script(503, 200))) == b"hello!"


async def test_a_stream_that_is_the_probe_lets_others_go_on(connect, server):
    breaker = bide.CircuitBreaker(consecutive=1, open_for=0.001, max_wait=0)
    client = connect(policy=quick(breaker=breaker, attempts=1))
    await client.fetch(server.script(503, OPEN, 200))
    await until(lambda: breaker.state == "half_open")
    response = await client.open(server.url)
    assert (await client.fetch(server.url)).status == 200
    await client.close(response)


async def test_a_stream_holds_its_slot_and_verdict(connect, server, guarded, breaker):
    client = connect(policy=guarded)
    response = await client.open(server.script(OPEN, 200))
    with pytest.raises(bide.BulkheadFullError):
        await client.fetch(server.url)
    assert verdicts(breaker) == (0, 0)
    await client.close(response)
    await client.close(response)
    assert verdicts(breaker) == (1, 0)
    assert (await client.fetch(server.url)).status == 200


async def test_reading_to_the_end_frees_the_slot(connect, server, guarded, breaker, bulkhead):
    client = connect(policy=guarded)
    response = await client.open(server.script(Reply(body=bytes(2**21), chunked=True)))
    assert len(await client.read(response)) == 2**21
    assert (bulkhead.statistics().in_use, verdicts(breaker)) == (0, (1, 0))


@pytest.mark.parametrize("chunked", [True, False])
async def test_a_cut_stream_is_a_failure(
    connect, server, adapter, guarded, breaker, bulkhead, chunked
):
    client = connect(policy=guarded)
    cut = Reply(body=bytes(READ_AHEAD + 2), then="cut", chunked=chunked)
    response = await client.open(server.script(cut))
    with pytest.raises(client.errors):
        [chunk async for chunk in client.chunks(response)]
    if adapter == "aiohttp":  # which keeps a broken connection until then
        await client.close(response)
    assert (bulkhead.statistics().in_use, verdicts(breaker), len(server.seen)) == (0, (1, 1), 1)
    await client.close(response)


@abandons_a_stream
async def test_a_stream_never_closed_frees_its_slot(connect, server, guarded, bulkhead, adapter):
    client = connect(policy=guarded)
    await client.open(server.script(OPEN))
    if adapter == "aiohttp":  # whose connection keeps the response alive
        server.connections[0].shutdown(socket.SHUT_RDWR)
    await until(lambda: not bulkhead.statistics().in_use or gc.collect() < 0)
    assert (await client.fetch(server.script(200))).status == 200


@pytest.mark.parametrize("adapter", ["httpx-asyncio", "aiohttp"])
async def test_an_idle_connection_keeps_nothing_of_its_request(connect, server):
    response = (await connect().fetch(server.url, "PUT", body=b"x")).response
    kept = weakref.ref(getattr(response, "request", response))
    del response
    await until(lambda: kept() is None or gc.collect() < 0)


@pytest.mark.parametrize("adapter", ASYNC)
@pytest.mark.parametrize(
    "step", [STALL, OPEN, Reply(503, then="stall"), Reply(500, {"Retry-After": "60"})], ids=repr
)
async def test_cancellation_leaks_nothing(connect, server, guarded, breaker, events, step):
    client = connect(policy=guarded, connections=1)
    is_waiting = isinstance(step, Reply) and step.then == "finish"

    async def read():
        response = await client.open(server.script(step, 200))
        try:
            opened.append(response)
            await client.read(response)
        finally:
            with anyio.CancelScope(shield=True):
                await client.close(response)

    opened = []
    async with anyio.create_task_group() as group:
        group.start_soon(read)
        await until(lambda: events if is_waiting else opened if step is OPEN else server.seen)
        await anyio.sleep(0.005)
        group.cancel_scope.cancel()
    assert verdicts(breaker) == ((0, 0) if step in (STALL, OPEN) else (1, 1))
    assert (await client.fetch(server.url)).attempts == 1


@pytest.mark.parametrize("adapter", [name for name in ASYNC if "trio" not in name])
async def test_task_cancel_during_an_error_body_leaks_nothing(connect, server, guarded, breaker):
    client = connect(policy=guarded, connections=1)
    task = asyncio.create_task(client.open(server.script(Reply(503, then="stall"), 200)))
    await until(lambda: server.seen)
    await anyio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert verdicts(breaker) == (1, 1)
    assert (await client.fetch(server.url)).attempts == 1


@pytest.mark.parametrize("adapter", [name for name in ALL if name != "requests"])  # it has none
async def test_a_pool_timeout_is_retried_and_spares_the_breaker(connect, server, breaker, guarded):
    client = connect(policy=guarded.replace(bulkhead=None), connections=1)
    response = await client.open(server.script(OPEN))
    with pytest.raises(client.errors) as raised:
        await client.fetch(server.url, "POST", timeout=0.005)
    assert "after 3 attempts" in raised.value.__notes__[0]
    assert verdicts(breaker) == (0, 0)
    await client.close(response)


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_hedge_closes_its_loser_and_keeps_its_winner(connect, server):
    bulkhead = bide.Bulkhead(2)
    client = connect(policy=quick(hedge=bide.Hedge(0.03, max_load=1), bulkhead=bulkhead))
    response = await client.open(server.script(STALL, Reply(body=bytes(2**21), chunked=True)))
    assert (bide.http.attempts(response), bulkhead.statistics().in_use) == (2, 1)
    assert len(await client.read(response)) == 2**21
    await until(lambda: server.hangups == 1)
    assert bulkhead.statistics().in_use == 0


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_post_is_not_hedged(connect, server, events):
    client = connect(policy=quick(hedge=bide.Hedge(0.001, max_load=1)))
    with pytest.raises(client.errors):
        await client.fetch(server.script(Reply(then="stall")), "POST", timeout=0.05)
    assert not any(isinstance(event, bide.events.HedgeStarted) for event in events)


async def test_a_stream_that_until_refuses_is_closed(connect, server, guarded):
    answers = iter([False, True])
    client = connect(policy=guarded.replace(until=lambda response: next(answers)), connections=1)
    assert await client.read(await client.open(server.script(OPEN, 200))) == b"hello!"


@pytest.mark.parametrize("adapter", HTTPX)
@pytest.mark.parametrize("status", [200, 503])
async def test_a_stream_still_tells_its_elapsed_time(connect, server, status):
    client = connect()
    response = await client.open(server.script(status))
    await client.read(response)
    assert response.is_closed
    assert response.elapsed.total_seconds() > 0
    assert pickle.loads(pickle.dumps(response)).content == b"hello!"


@pytest.mark.parametrize("adapter", [name for name in HTTPX if name in BLOCKING])
async def test_try_again_from_a_hook_cannot_send_an_empty_body(connect, server):
    def hook(response):
        raise bide.TryAgain

    client = connect(event_hooks={"response": [hook]})
    with pytest.raises(TypeError, match="read once"):
        await client.fetch(server.url, "PUT", body=iter([b"x"]))
    assert len(server.seen) == 1


@pytest.mark.parametrize("adapter", ["requests"])
async def test_an_adapter_that_wraps_the_body_sees_all_of_it(connect, server):
    class Recorder:
        def __init__(self, file):
            self._file = file

        def __getattr__(self, name):
            return getattr(self._file, name)

        def read(self, *size):
            recorded.append(data := self._file.read(*size))
            return data

    class Caching(requests.adapters.HTTPAdapter):
        def build_response(self, request, raw):
            raw._fp = Recorder(raw._fp)
            return super().build_response(request, raw)

    client, recorded = connect(), []
    client.client.mount("http://", Caching())
    assert (await client.fetch(server.url)).body == b"".join(recorded) == b"hello!"


def test_a_session_can_be_copied_and_pickled(server):
    with Session(idempotent=True, pool=[server.url]) as session:
        session.trust_env = False
        for other in (copy.copy(session), pickle.loads(pickle.dumps(session))):
            with other:
                assert bide.http.attempts(other.post(server.script(503, 200))) == 2
