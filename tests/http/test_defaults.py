"""The default policy loses no work through the real clients."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

import bide
import bide.http
from bide.http.httpx import AsyncClient
from bide.testing import instant, virtual_backends

from .drivers import ALL, EACH_KIND, connector, run_blocking
from .server import RESET, Reply, Server

each_kind = pytest.mark.parametrize("adapter", EACH_KIND)


@pytest.fixture
def clock():
    with instant() as clock:
        yield clock


async def batch(client, urls, workers, method="GET"):
    """Return each job's status, or its error."""
    jobs, outcomes = iter(urls), []

    async def work():
        for url in jobs:
            try:
                outcomes.append((await client.fetch(url, method)).status)
            except (bide.BideError, client.errors) as error:
                outcomes.append(error)

    if client.is_async:
        async with anyio.create_task_group() as group:
            for _ in range(workers):
                group.start_soon(work)
    else:
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(run_blocking, [work() for _ in range(workers)]))
    return outcomes


@each_kind
async def test_two_bad_urls_cost_a_loop_nothing_else(connect, server, clock):
    url = server.script(lambda seen: 500 if seen.path in ("/10", "/11") else 200)
    outcomes = await batch(connect(policy=None), [f"{url}/{n}" for n in range(30)], workers=1)
    assert outcomes == [200] * 10 + [500] * 2 + [200] * 18


def test_a_blip_costs_a_batch_nothing():
    """In real time, since a thread whose waits are skipped runs ahead of the others."""

    async def through_a_blip(adapter, status, seconds):
        def answer(seen):
            if len(server.seen) > 20 and not began:
                began.append(time.monotonic())
            return status if began and time.monotonic() < began[0] + seconds else 200

        began = []
        with Server() as server:
            async with connector(adapter) as connect:
                return await batch(connect(policy=None), [server.script(answer)] * 60, workers=10)

    def run(case):
        return case, anyio.run(through_a_blip, *case, backend=ALL[case[0]][0])

    cases = [(adapter, *blip) for adapter in EACH_KIND for blip in ((503, 0.3), (529, 2))]
    with ThreadPoolExecutor(len(cases)) as threads:
        assert dict(threads.map(run, cases)) == dict.fromkeys(cases, [200] * 60)


@each_kind
async def test_requests_that_are_reset_together_all_succeed(connect, server, clock):
    def reset(seen):
        together.wait(20)
        return RESET

    together = threading.Barrier(20)
    url = server.script(*[reset] * 20, 200)
    assert await batch(connect(policy=None, connections=20), [url] * 20, 20) == [200] * 20


@each_kind
async def test_a_site_that_throttles_with_503_is_paced(connect, server, clock):
    def five_a_second(seen):
        served[:] = [time for time in served if time > clock() - 1]
        if len(served) >= 5:
            return Reply(503, {"Retry-After": "1"})
        served.append(clock())
        return 200

    served, policy = [], bide.http.policy()
    outcomes = await batch(connect(policy=policy), [server.script(five_a_second)] * 40, workers=8)
    assert outcomes == [200] * 40
    assert len(server.seen) < 2 * 40
    assert policy.limiter.rate < math.inf
    assert policy.breaker.statistics().failures == 0


@each_kind
async def test_one_call_outlasts_a_minutes_window_that_gives_no_hint(connect, server, clock):
    opens = clock() + 59
    url = server.script(lambda seen: 429 if clock() < opens else 200)
    assert await batch(connect(policy=None), [url], workers=1) == [200]
    assert len(server.seen) <= 35


@each_kind
async def test_calls_to_a_quota_that_never_returns_all_end(connect, server, clock):
    """With one worker, since the clock would skip ahead while the others' requests are out."""
    client, started = connect(policy=None), clock()
    outcomes = await batch(client, [server.script(429)] * 200, workers=1)
    assert all(each == 429 or isinstance(each, bide.RateLimitedError) for each in outcomes)
    assert (len(outcomes), clock() - started < 300) == (200, True)


@pytest.mark.parametrize("anyio_backend", virtual_backends, ids=lambda backend: backend[0])
async def test_and_so_do_200_at_once(anyio_backend):
    async def refuse(request):
        await anyio.sleep(0.05)
        return httpx.Response(429)

    async def call():
        assert (await client.get("http://a")).status_code == 429

    async with AsyncClient(transport=httpx.MockTransport(refuse)) as client:
        with anyio.fail_after(300):
            async with anyio.create_task_group() as group:
                for _ in range(200):
                    group.start_soon(call)
