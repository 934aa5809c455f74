"""What surrounds a request: a deadline, and a policy for it alone."""

import anyio
import pytest

import bide
import bide.http
from bide.testing import instant

from .drivers import BLOCKING, EACH_KIND, quick, run_blocking
from .server import STALL, Reply

NEVER_ENDS = [STALL, Reply(then="stall"), Reply(body=bytes(10**6), then="trickle")]


@pytest.mark.parametrize("adapter", EACH_KIND)
@pytest.mark.parametrize("step", NEVER_ENDS, ids=["head", "body", "trickle"])
async def test_a_deadline_bounds_a_request_that_has_no_timeout(connect, server, step):
    breaker = bide.CircuitBreaker(consecutive=1)
    client = connect(policy=quick(breaker=breaker))
    with bide.deadline(0.03), pytest.raises(bide.TotalTimeoutError):
        await client.fetch(server.script(step), timeout=None)
    assert breaker.state == "closed"


@pytest.mark.parametrize("adapter", BLOCKING)
async def test_total_timeout_bounds_a_blocking_request(connect, server):
    with pytest.raises(bide.TotalTimeoutError):
        await connect(policy=quick(total_timeout=0.03)).fetch(server.script(STALL), timeout=None)


@pytest.mark.parametrize("adapter", BLOCKING)
async def test_a_shorter_timeout_of_the_callers_still_holds(connect, server):
    with bide.deadline(60):
        answer = await connect(policy=quick(attempts=9)).fetch(
            server.script(STALL, 200), timeout=0.03
        )
    assert answer.status == 200


async def test_a_deadline_that_has_passed_sends_nothing(connect, server):
    with bide.deadline(0), pytest.raises(bide.TotalTimeoutError):
        await connect().fetch(server.url)
    assert not server.seen


@pytest.mark.parametrize("adapter", ["httpx-blocking", "requests"])
async def test_a_stream_outlives_the_deadline_of_its_request(connect, server):
    client = connect()
    with bide.deadline(0.25):
        reply = Reply(headers={"Connection": "close"}, then="stall")
        response = await client.open(server.script(reply), timeout=None)
    async with anyio.create_task_group() as group:

        async def finish():
            await anyio.sleep(0.3)
            server.connections[0].sendall(b"lo!")

        group.start_soon(finish)
        assert await anyio.to_thread.run_sync(run_blocking, client.read(response)) == b"hello!"


@pytest.mark.parametrize("adapter", EACH_KIND)
@pytest.mark.parametrize("then", ["stall", "trickle"])
@pytest.mark.parametrize("headers", [{}, {"ETag": '"v1"'}], ids=["plain", "resumable"])
async def test_a_deadline_bounds_a_stream_that_is_read_inside_it(connect, server, then, headers):
    policy = quick(breaker=bide.CircuitBreaker(consecutive=1), bulkhead=bide.Bulkhead(1))
    client, url = connect(policy=policy), server.script(Reply(200, headers, b"hello!", then, True))
    with instant() as clock, bide.deadline(60):
        response = await client.open(url, timeout=None)
        clock.jump(bide.time_left() - 0.02)
        with pytest.raises(bide.TotalTimeoutError):
            await client.read(response)
    assert (policy.breaker.state, policy.bulkhead.statistics().in_use) == ("closed", 0)
    assert len(server.seen) == 1


@pytest.mark.parametrize("adapter", ["httpx-blocking", "httpx2-blocking", "requests"])
async def test_each_read_gets_only_the_time_that_is_left_then(connect, server):
    client, url = connect(), server.script(Reply(then="stall", chunked=True))
    with instant() as clock, bide.deadline(3600):
        chunks = client.chunks(await client.open(url, timeout=None))
        assert await anext(chunks) == b"hel"
        clock.jump(bide.time_left() - 0.02)
        with pytest.raises(bide.TotalTimeoutError):
            await anext(chunks)


async def test_a_request_can_have_a_policy_of_its_own(connect, server):
    client, url = connect(), server.script(503)
    with bide.http.using(quick(attempts=5)):
        assert (await client.fetch(url)).attempts == 5
    assert (await client.fetch(url)).attempts == 3


async def test_or_settings_of_its_own_with_the_origins_guards(connect, server):
    breaker = bide.CircuitBreaker(max_wait=0)
    client, url = connect(policy=quick(breaker=breaker)), server.script(503)
    with bide.http.using(attempts=2):
        assert (await client.fetch(url)).attempts == 2
        with bide.http.using(backoff=bide.Constant(0.001)):
            assert (await client.fetch(url)).attempts == 2
        breaker.force_open()
        with pytest.raises(bide.CircuitOpenError):
            await client.fetch(url)


def test_using_refuses_nonsense_at_once():
    with pytest.raises(TypeError, match="policy must be a Policy"), bide.http.using(3):
        pass
    with pytest.raises(TypeError, match="atempts"), bide.http.using(atempts=3):
        pass
