"""When the default budget runs out, a batch loses no more jobs than with plain retries."""

import asyncio
import contextlib

import anyio
import pytest

import bide
from benchmarks.storms.clients import TRANSIENT, bide_policy
from benchmarks.storms.scenarios import fleet, steady
from benchmarks.storms.servers import Server, Workers
from benchmarks.storms.world import Unavailable, closed_loop, simulate
from bide._facade import inner_of

from ..core.support import Service, every_form, outcome_of


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("CRITICAL", "bide")


def plain(answer):
    return bide.retrying(on=TRANSIENT, attempt_timeout=1)(answer)


def shedding(capacity):
    return Workers(lambda time: 1 / capacity, max_backlog=0.2)


@pytest.mark.parametrize(
    ("workers", "capacity", "pause"), [(10, 20, 0), (100, 200, 0), (60, 100, 0.2)]
)
def test_a_batch_that_is_too_wide_for_its_server(workers, capacity, pause):
    async def batch(rng, client):
        server = shedding(capacity)
        call = client(server.answer)

        async def work(job):
            await asyncio.sleep(pause * rng.expovariate(1))
            await call(job)

        requests = await closed_loop(work, range(12 * capacity), workers)
        return requests.lost(), server.errors

    lost, refused = simulate(batch, seed=2, client=bide_policy)
    lost_plainly, refused_plainly = simulate(batch, seed=2, client=plain)
    assert lost <= lost_plainly
    assert refused <= refused_plainly


@pytest.mark.parametrize("workers", [1, 10])
def test_a_batch_keeps_its_retries_when_most_calls_fail(workers):
    async def batch(rng):
        server = Server(lambda job: rng.random() < 0.7 and Unavailable, 0.1)
        return await closed_loop(bide_policy(server.answer), range(300), workers)

    assert simulate(batch, seed=1).success() > 100 * (1 - 0.7**5) - 5


@pytest.mark.parametrize("clients", [1, 100])
def test_services_still_spare_a_server_that_sheds_load(clients):
    async def traffic(rng):
        server = shedding(10)
        requests = await steady(rng, 30, 80, *fleet(bide_policy, server, clients))
        return server.calls / len(requests)

    assert simulate(traffic, seed=1) < 2.2  # plain retries make 4.3 calls for each request


async def test_a_deferred_retry_says_why_and_keeps_the_deadline(events):
    policy = bide.retrying(on=OSError, budget=bide.RetryBudget(), backoff=0.01)
    for _ in range(10):
        await outcome_of(policy.call(Service(OSError)))
    del events[:]
    await outcome_of(policy.replace(attempts=2).call(Service(OSError)))
    await policy.replace(total_timeout=0.2).call(Service(OSError, "ok"))
    patient, hurried = (each for each in events if isinstance(each, bide.events.RetryScheduled))
    assert (patient.cause, hurried.cause) == ("budget", "budget")
    assert 0.5 <= patient.delay <= 1.5
    assert hurried.delay == pytest.approx(0.1)


def in_progress(budget):
    ledger = inner_of(budget)._ledger
    return ledger.calls - ledger.ended


@every_form
@pytest.mark.parametrize(
    "script", [["ok"], [OSError, "ok"], [OSError], [ValueError], [OSError, ValueError]]
)
async def test_a_call_is_in_progress_no_more_however_it_ends(form, script):
    policy = bide.policy(on=OSError)
    await outcome_of(form(policy, Service(*script)))
    assert policy.budget.statistics().calls == 1
    assert in_progress(policy.budget) == 0


@pytest.mark.parametrize("after", [0.5, 1.5, 2.5])
async def test_nor_is_a_call_or_a_stream_that_was_cancelled(after):
    policy = bide.policy(on=OSError, backoff=1)

    async def fail():
        await anyio.sleep(1)
        raise OSError

    async def feed():
        yield await fail()

    async def read():
        async with policy.stream(feed) as items:
            async for _ in items:
                pass

    for work in (policy(fail), read):
        with anyio.move_on_after(after), contextlib.suppress(OSError):
            await work()
        assert in_progress(policy.budget) == 0
