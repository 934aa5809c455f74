"""What a policy's own cancellation may and may not change."""

import asyncio
import contextlib

import anyio
import pytest

import bide
from bide import retrying
from bide.testing import virtual_backends

from ..core.support import Stopwatch, async_forms, hedged_forms, near, outcome_of


class CommitUnknown(Exception):
    pass


def committing(error=CommitUnknown):
    """A body that turns any failure of its commit, a cancellation too, into `error`."""
    rows = []

    async def commit():
        rows.append("row")
        try:
            await anyio.sleep(60)
        except BaseException as failure:
            raise error from failure

    return commit, rows


@async_forms
@pytest.mark.parametrize("hedge", [False, True])
async def test_a_timeout_does_not_retry_an_error_that_on_refuses(form, hedge):
    commit, rows = committing()
    breaker = bide.CircuitBreaker(consecutive=5)
    policy = retrying(on=OSError, attempt_timeout=1, breaker=breaker)
    if hedge and form.__name__ != "async_loop":
        policy = policy.replace(hedge=bide.Hedge(30))
    assert type(await outcome_of(form(policy, commit))) is CommitUnknown
    assert rows == ["row"]
    assert breaker.statistics().failures == 1


@async_forms
async def test_a_timeout_is_retried_if_on_accepts_the_bodys_error_too(form):
    commit, rows = committing(ConnectionError)
    error = await outcome_of(form(retrying(on=OSError, attempts=3, attempt_timeout=1), commit))
    assert isinstance(error, bide.AttemptTimeoutError)
    assert isinstance(error.__cause__, ConnectionError)
    assert len(rows) == 3


@async_forms
async def test_the_bodys_error_does_not_make_a_timeout_retryable(form):
    commit, rows = committing(ConnectionError)
    error = await outcome_of(form(retrying(on=ConnectionError, attempt_timeout=1), commit))
    assert isinstance(error, bide.AttemptTimeoutError)
    assert len(rows) == 1


@async_forms
async def test_an_outer_policy_does_not_retry_a_commit_that_total_timeout_cut_short(form):
    commit, rows = committing()
    inner = retrying(on=OSError, total_timeout=1)
    error = await outcome_of(retrying(on=OSError).call(form, inner, commit))
    assert type(error) is CommitUnknown
    assert len(rows) == 1


async def sleep_like_grpc(seconds):
    """A cancelled `grpc.aio` call raises a new `CancelledError`, with no trace of the first."""
    with contextlib.suppress(asyncio.CancelledError):
        return await asyncio.sleep(seconds, seconds)
    raise asyncio.CancelledError


async def sleep_and_cancel_again(seconds):
    try:
        return await asyncio.sleep(seconds, seconds)
    except asyncio.CancelledError:
        raise asyncio.CancelledError from None


@pytest.mark.parametrize("sleep", [sleep_like_grpc, sleep_and_cancel_again])
@pytest.mark.parametrize("anyio_backend", virtual_backends[:1], ids=["asyncio"])
class TestALibraryRaisesACancellationOfItsOwn:
    @async_forms
    @pytest.mark.parametrize(
        ("limit", "expected"),
        [("attempt_timeout", bide.AttemptTimeoutError), ("total_timeout", bide.TotalTimeoutError)],
    )
    async def test_a_timeout_is_still_a_timeout(self, form, limit, expected, sleep):
        async def body():
            await sleep(60)

        task = asyncio.create_task(outcome_of(form(retrying(on=(), **{limit: 1}), body)))
        await asyncio.wait([task])
        assert not task.cancelled()
        assert type(task.result()) is expected
        assert task.cancelling() == 0

    @hedged_forms
    @pytest.mark.parametrize(("latencies", "winner"), [([60, 0.5], 0.5), ([2, 60], 2)])
    async def test_a_hedge_gives_the_winners_result(self, form, latencies, winner, sleep):
        copies = iter(latencies)

        async def body():
            return await sleep(next(copies))

        task = asyncio.create_task(form(retrying(on=(), hedge=bide.Hedge(1)), body))
        await asyncio.wait([task])
        assert not task.cancelled()
        assert task.result() == winner

    @async_forms
    @pytest.mark.parametrize("after", [0.5, 1])
    async def test_a_cancellation_from_outside_still_arrives(self, form, after, sleep):
        async def body():
            await sleep(60)

        task = asyncio.create_task(form(retrying(on=OSError, attempt_timeout=1), body))
        asyncio.get_running_loop().call_later(after, task.cancel)
        elapsed = Stopwatch()
        await asyncio.wait([task])
        assert task.cancelled()
        assert elapsed() == near(after)


async def consume_slowly(items):
    seen = []
    async with contextlib.aclosing(items):
        async for item in items:
            await anyio.sleep(5)
            seen.append(item)
    return seen


@pytest.mark.parametrize("limit", ["attempt_timeout", "total_timeout"])
async def test_a_yield_inside_a_timed_attempt_never_cancels_the_consumer(limit):
    async def produce():
        async for attempt in retrying(on=OSError, **{limit: 1}):
            async with attempt:
                yield 1
                yield 2

    outcome = await outcome_of(consume_slowly(produce()))
    assert outcome == [1, 2] or (isinstance(outcome, TypeError) and "yield" in str(outcome))


async def test_fetching_inside_a_timed_attempt_and_yielding_outside_works():
    latencies = iter([60, 0.5, 0.5])

    async def produce():
        for page in (1, 2):
            async for attempt in retrying(on=TimeoutError, attempt_timeout=1):
                async with attempt:
                    await anyio.sleep(next(latencies))
            yield page

    assert await consume_slowly(produce()) == [1, 2]
