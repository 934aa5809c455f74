"""Three members of a fleet share a batch and one breaker, on default settings."""

import time

import anyio
import pytest

import bide

from .fleet import until
from .test_contract import HOUR, rejection
from .test_sharing import once

MEMBERS, WORKERS = 3, 8


class StatusError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


async def run_batch(fleet, jobs, status_of, **options):
    """Return the jobs that were lost, and the calls that failed."""
    queue, lost, failed = iter(range(jobs)), set(), []

    async def call(job):
        status = status_of(job)
        await anyio.sleep(0.002)
        if status != 200:
            failed.append(job)
            raise StatusError(status)

    async def work(policy):
        for job in queue:
            try:
                await policy.call(call, job)
            except (StatusError, bide.RejectedError):
                lost.add(job)

    async with anyio.create_task_group() as group:
        for _ in range(MEMBERS):
            policy = bide.policy(on=StatusError, breaker=fleet.breaker(), **options)
            for _ in range(WORKERS):
                group.start_soon(work, policy)
    return lost, failed


def openings(events):
    changes = (each for each in events if isinstance(each, bide.events.BreakerStateChanged))
    return sum(change.new == "open" for change in changes)


@once
async def test_blip_loses_no_job(fleet, events):
    began = []

    def status_of(job):
        if job >= 200 and not began:
            began.append(time.monotonic())
        return 503 if began and time.monotonic() < began[0] + 0.3 else 200

    lost, failed = await run_batch(fleet, 600, status_of)
    assert not lost
    assert openings(events)
    assert len(failed) < 3 * MEMBERS * WORKERS


@once
async def test_poison_loses_only_itself(fleet, events):
    bad = {200, 201, 202}
    lost, _ = await run_batch(fleet, 600, lambda job: 500 if job in bad else 200, backoff=0.01)
    assert lost == bad
    assert not openings(events)


@once
async def test_dead_shard_costs_the_others_nothing(fleet):
    lost, _ = await run_batch(fleet, 160, lambda job: 200 if job % 4 else 503, backoff=0.002)
    assert lost == set(range(0, 160, 4))


@once
async def test_member_that_only_hears_of_the_outage_waits_by_the_same_rules(fleet):
    prober = fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(prober)
    breaker = fleet.breaker()
    retries, once_only = (
        bide.retrying(on=OSError, breaker=breaker),
        bide.retrying(on=(), breaker=breaker),
    )

    @bide.fallback(lambda error: "cached", on=bide.RejectedError)
    async def with_fallback():
        return await fleet.call(retries)

    async with anyio.create_task_group() as group, fleet.holding(prober):
        for impatient in (breaker, once_only):
            await rejection(fleet, impatient, bide.CircuitOpenError)
        assert await with_fallback() == "cached"
        group.start_soon(fleet.call, retries)
        await until(lambda: breaker.statistics().waiting)
    assert breaker.state == "closed"


@once
async def test_forced_opening_elsewhere_ends_the_default_wait(fleet, monkeypatch):
    monkeypatch.setattr("bide.redis._shared_breaker._REFRESH_AFTER", 0.02)
    await fleet.fail(fleet.breaker(consecutive=1, open_for=HOUR))
    breaker = fleet.breaker()
    policy = bide.retrying(on=OSError, breaker=breaker)
    async with anyio.create_task_group() as group:
        group.start_soon(rejection, fleet, policy, bide.CircuitOpenError)
        await until(lambda: breaker.statistics().waiting)
        await fleet.breaker().force_open()


@pytest.mark.parametrize("kind", ["redis", "coredis-trio"])
async def test_late_success_that_disproves_the_outage_closes_it_for_all(fleet, admin):
    breaker, state = fleet.breaker(), f"bide:1:{{breaker:{fleet.key}}}:state"
    await fleet.fail(breaker)
    async with fleet.holding(breaker):
        while breaker.state == "closed":
            await fleet.fail(breaker)
        assert admin.hget(state, "reopens_at") != "0"
    assert admin.hget(state, "reopens_at") == "0"
