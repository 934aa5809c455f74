"""`attempt.no_retry()` holds for all that is around it, and for nothing that comes later."""

import contextlib
import threading

import anyio
import pytest

import bide
from bide import retrying

from ..core.support import (
    Service,
    Slow,
    async_call,
    async_decorator,
    async_forms,
    async_loop,
    outcome_of,
)

POLICY = retrying(on=OSError, attempts=3, backoff=0)


def committing(service):
    @POLICY
    async def commit():
        bide.current_attempt().no_retry()
        return await service()

    return commit


@async_forms
@pytest.mark.parametrize("seconds", [0, 1])
async def test_an_error_that_replaces_a_failed_commit_is_not_retried(form, seconds):
    service = Service(Slow(seconds, OSError))

    async def translate():
        try:
            await committing(service)()
        except OSError:
            raise ConnectionError from None

    assert type(await outcome_of(form(POLICY, translate))) is ConnectionError
    assert service.calls == 1


@async_forms
async def test_a_commit_that_the_users_own_timeout_cut_short_is_not_retried(form):
    service = Service(Slow(5))

    async def impatient():
        with anyio.fail_after(1):
            await committing(service)()

    assert type(await outcome_of(form(POLICY, impatient))) is TimeoutError
    assert service.calls == 1


@async_forms
async def test_a_commit_in_a_child_task_is_not_repeated_after_a_timeout(form):
    service = Service(Slow(5))

    async def parent():
        async with anyio.create_task_group() as group:
            group.start_soon(committing(service))

    assert isinstance(await outcome_of(form(POLICY.replace(attempt_timeout=1), parent)), Exception)
    assert service.calls == 1


def test_a_commit_that_still_runs_on_a_thread_is_not_repeated():
    began, finish, rows = threading.Event(), threading.Event(), []

    @POLICY
    def commit():
        bide.current_attempt().no_retry()
        rows.append("row")
        began.set()
        finish.wait(30)

    async def give_up_on_it():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: anyio.to_thread.run_sync(commit, abandon_on_cancel=True))
            await anyio.to_thread.run_sync(began.wait)
            group.cancel_scope.cancel()
        raise TimeoutError

    try:
        with pytest.raises(TimeoutError) as raised:
            anyio.run(POLICY.call, give_up_on_it)
    finally:
        finish.set()
    assert rows == ["row"]
    assert "no_retry" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "form, pause", [(async_call, 0), (async_decorator, 0), (async_call, 1), (async_loop, 1)]
)
async def test_cleanup_after_a_failed_commit_is_retried(form, pause):
    rollback = Service(OSError, "ok")
    try:
        await committing(Service(OSError))()
    except OSError:
        await anyio.sleep(pause)
        assert await form(POLICY, rollback) == "ok"
    assert rollback.calls == 2


@async_forms
async def test_a_failed_commit_that_was_handled_does_not_end_the_outer_retries(form):
    later = Service(OSError, "ok")

    async def carry_on():
        with contextlib.suppress(OSError):
            await committing(Service(OSError))()
        return await later()

    assert await form(POLICY, carry_on) == "ok"


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("outcome", ["ok", ConnectionError()])
@pytest.mark.parametrize("preparing", [(3, 3), (3, 1), (9, 1), (1.5, 9)])
async def test_only_one_copy_of_a_hedge_commits(preparing, outcome, is_nested):
    prepare, commit = Service(*map(Slow, preparing)), Service(Slow(4, outcome))
    breaker, bulkhead = bide.CircuitBreaker(consecutive=5), bide.Bulkhead(2)

    async def write():
        await prepare()
        bide.current_attempt().no_retry()
        return await commit()

    policy = POLICY.replace(hedge=bide.Hedge(1), breaker=breaker, bulkhead=bulkhead)
    assert await outcome_of(policy.call(POLICY(write) if is_nested else write)) is outcome
    assert (prepare.calls, commit.calls) == (2, 1)
    assert breaker.statistics().failures == (outcome != "ok")
    assert bulkhead.statistics().in_use == 0


@pytest.mark.parametrize("is_disguised", [False, True])
async def test_a_timeout_in_an_extra_copys_commit_gives_that_copys_outcome(is_disguised):
    prepare = Service(Slow(3), Slow(1))

    async def write():
        await prepare()
        bide.current_attempt().no_retry()
        try:
            await anyio.sleep(60)
        except BaseException as error:
            if is_disguised:
                raise LookupError("commit unknown") from error
            raise

    error = await outcome_of(POLICY.replace(hedge=bide.Hedge(1), attempt_timeout=5).call(write))
    assert type(error) is (LookupError if is_disguised else bide.AttemptTimeoutError)
    assert prepare.calls == 2


@pytest.mark.parametrize("form, pause", [(async_call, 0), (async_decorator, 1), (async_loop, 1)])
async def test_an_error_object_that_once_followed_a_commit_is_retried_in_another_call(form, pause):
    service = Service(OSError())
    await outcome_of(committing(service)())
    await anyio.sleep(pause)
    await outcome_of(form(POLICY, service))
    assert service.calls == 1 + 3
