"""Connections and slots: what is held, for how long, and that nothing leaks."""

import asyncio
import copy
import gc
import gzip
import pickle
import socket

import aiohttp
import anyio
import pytest

import bide
import bide.http
from bide.http._exchange import READ_AHEAD
from bide.http.requests import Session

from .drivers import ALL, ASYNC, BLOCKING, quick, until
from .server import RESET, STALL, Reply

OPEN = Reply(then="stall", chunked=True)
HTTPX = [name for name in ALL if name.startswith("httpx")]
# The clients warn of their own sockets and generators, with or without bide.
abandons_a_stream = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def bulkhead():
    return bide.Bulkhead(1, max_wait=0)


@pytest.fixture
def breaker():
    return bide.CircuitBreaker()


@pytest.fixture
def guarded(bulkhead, breaker):
    return quick(bulkhead=bulkhead, breaker=breaker)


def verdicts(breaker):
    statistics = breaker.statistics()
    return statistics.calls, statistics.failures


async def test_a_pool_of_one_is_enough_and_the_last_error_is_streamable(connect, server, guarded):
    client = connect(policy=guarded, pool=1)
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
async def test_a_huge_streamed_error_is_not_kept(connect, server):
    client = connect(policy=quick(attempts=1))
    response = await client.open(server.script(Reply(503, body=bytes(3 * READ_AHEAD))))
    assert client.status(response) == 503
    with pytest.raises(client.errors, match="bide dropped the body"):
        await client.read(response)
    gc.collect()


async def test_a_streamed_error_that_is_cut_short_is_retried(connect, server):
    client = connect(pool=1)
    response = await client.open(server.script(Reply(503, then="cut", chunked=True), 200))
    assert await client.read(response) == b"hello!"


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
async def test_a_cut_stream_is_a_failure(connect, server, guarded, breaker, bulkhead, chunked):
    client = connect(policy=guarded)
    cut = Reply(body=bytes(READ_AHEAD + 2), then="cut", chunked=chunked)
    response = await client.open(server.script(cut))
    with pytest.raises(client.errors):
        await client.read(response)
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


@pytest.mark.parametrize("adapter", ASYNC)
@pytest.mark.parametrize(
    "step", [STALL, OPEN, Reply(503, then="stall"), Reply(503, {"Retry-After": "60"})], ids=repr
)
async def test_cancellation_leaks_nothing(connect, server, guarded, breaker, events, step):
    client = connect(policy=guarded, pool=1)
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
    assert verdicts(breaker) == ((1, 1) if is_waiting else (0, 0))
    assert (await client.fetch(server.url)).attempts == 1


@pytest.mark.parametrize("adapter", [name for name in ASYNC if "trio" not in name])
async def test_task_cancel_during_an_error_body_leaks_nothing(connect, server, guarded, breaker):
    client = connect(policy=guarded, pool=1)
    task = asyncio.create_task(client.open(server.script(Reply(503, then="stall"), 200)))
    await until(lambda: server.seen)
    await anyio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert verdicts(breaker) == (0, 0)
    assert (await client.fetch(server.url)).attempts == 1


@pytest.mark.parametrize("adapter", [name for name in ALL if name != "requests"])  # it has none
async def test_a_pool_timeout_is_retried_and_spares_the_breaker(connect, server, breaker, guarded):
    client = connect(policy=guarded.replace(bulkhead=None), pool=1)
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
    client = connect(policy=guarded.replace(until=lambda response: next(answers)), pool=1)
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


@pytest.mark.parametrize("adapter", ["aiohttp"])
class TestAiohttp:
    async def test_stream_false_retries_a_chunked_body(self, connect, server):
        url = server.script(Reply(then="cut", chunked=True), 200)
        assert (await connect(stream=False).fetch(url)).attempts == 2

    async def test_stream_true_returns_at_the_headers(self, connect, server):
        response = await connect(stream=True).open(server.script(Reply(then="stall")))
        assert await response.content.readexactly(3) == b"hel"
        response.close()

    async def test_a_body_read_ahead_can_still_be_streamed(self, connect, server):
        response = await connect().open(server.script(Reply(body=b"line\n" * 200_000)))
        assert response.connection is None
        assert await response.content.readline() == b"line\n"
        assert len(await response.content.read()) == 999_995

    async def test_the_session_does_not_send_the_rest_of_a_generator(self, connect, server):
        async def endless():
            while True:
                yield b"x"
                await anyio.sleep(0.001)

        with pytest.raises(aiohttp.ClientError):
            await connect().fetch(server.script(RESET) + "/unread", "PUT", body=endless())
        assert len(server.seen) == 1

    async def test_the_total_timeout_ends_the_attempts(self, connect, server, events):
        with pytest.raises(TimeoutError):
            await connect().fetch(server.script(STALL), timeout=aiohttp.ClientTimeout(0.05))
        assert not any(isinstance(event, bide.events.RetryScheduled) for event in events)


def test_a_session_can_be_copied_and_pickled(server):
    with Session(idempotent=True) as session:
        session.trust_env = False
        for other in (copy.copy(session), pickle.loads(pickle.dumps(session))):
            with other:
                assert bide.http.attempts(other.post(server.script(503, 200))) == 2
