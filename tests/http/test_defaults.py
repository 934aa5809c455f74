"""The default policy loses no work through the real clients. Only bide's own waits are skipped."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import bide
import bide.http
from bide.testing import instant

from .drivers import EACH_KIND, run_blocking
from .server import RESET, Reply

pytestmark = pytest.mark.parametrize("adapter", EACH_KIND)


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


async def test_two_bad_urls_cost_a_loop_nothing_else(connect, server, clock):
    url = server.script(lambda seen: 500 if seen.path in ("/10", "/11") else 200)
    outcomes = await batch(connect(policy=None), [f"{url}/{n}" for n in range(30)], workers=1)
    assert outcomes == [200] * 10 + [500] * 2 + [200] * 18


@pytest.mark.parametrize(("status", "seconds"), [(503, 0.3), (529, 2)])
async def test_a_blip_costs_a_batch_nothing(connect, server, clock, status, seconds):
    def answer(seen):
        if len(server.seen) > 20 and not began:
            began.append(clock())
        return status if began and clock() < began[0] + seconds else 200

    began = []
    outcomes = await batch(connect(policy=None), [server.script(answer)] * 60, workers=10)
    assert outcomes == [200] * 60


async def test_requests_that_are_reset_together_all_succeed(connect, server, clock):
    def reset(seen):
        together.wait(20)
        return RESET

    together = threading.Barrier(20)
    url = server.script(*[reset] * 20, 200)
    assert await batch(connect(policy=None, connections=20), [url] * 20, 20) == [200] * 20


async def test_a_site_that_throttles_with_503_is_paced(connect, server, clock):
    def five_a_second(seen):
        served[:] = [time for time in served if time > clock() - 1]
        if len(served) >= 5:
            return Reply(503, {"Retry-After": "1"})
        served.append(clock())
        return 200

    served = []
    outcomes = await batch(connect(policy=None), [server.script(five_a_second)] * 40, workers=8)
    assert outcomes == [200] * 40
    assert len(server.seen) <= 40 + 25


async def test_one_call_outlasts_a_minutes_window_that_gives_no_hint(connect, server, clock):
    opens = clock() + 59
    url = server.script(lambda seen: 429 if clock() < opens else 200)
    assert await batch(connect(policy=None), [url], workers=1) == [200]
    assert len(server.seen) <= 20


async def test_calls_to_a_quota_that_never_returns_all_end(connect, server, clock):
    client, started = connect(policy=None), clock()
    workers = 200 if client.is_async else 20
    outcomes = await batch(client, [server.script(429)] * 200, workers)
    assert len(outcomes) == 200
    assert clock() - started < 300
