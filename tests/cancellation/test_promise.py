"""Parts of the promise that a sweep does not reach."""

import asyncio
import contextlib
import sys
from functools import partial

import anyio
import pytest

import bide

from .loops import BACKENDS, run
from .scenarios import assert_idle, called, decorated, in_block, in_exit_stack, in_loop

FORMS = [in_loop, decorated, called]
GUARDS = {
    "bulkhead": partial(bide.Bulkhead, 1),
    "adaptive bulkhead": bide.AdaptiveBulkhead,
    "bucket": partial(bide.TokenBucket, 1, burst=1000),
    "window": partial(bide.SlidingWindow, 1000, 1),
}
every_gate = pytest.mark.parametrize("make", GUARDS.values(), ids=GUARDS)
every_form = pytest.mark.parametrize("form", FORMS)
on_asyncio = pytest.mark.parametrize("backend", [each for each in BACKENDS if each != "trio"])


async def nothing():
    pass


async def fail():
    raise OSError


async def cancel_after_a_second(function):
    task = asyncio.create_task(function())
    await asyncio.sleep(1)
    task.cancel()
    await asyncio.wait([task])
    return task


@every_gate
@pytest.mark.parametrize("form", [in_block, decorated])
async def test_nobody_is_admitted_in_a_cancelled_scope(make, form):
    guard = make()
    before = guard.statistics()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await form(guard, partial(pytest.fail, "admitted"))
    assert scope.cancelled_caught
    assert guard.statistics() == before


@every_gate
async def test_a_shield_lets_cleanup_through(make):
    with anyio.CancelScope() as scope:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await in_block(make(), nothing)
    assert not scope.cancelled_caught


@every_gate
@pytest.mark.parametrize(
    "use",
    [
        in_block,
        decorated,
        lambda guard, body: called(bide.retrying(on=(), **{guard._inner.kind: guard}), body),
        lambda guard, body: called(
            bide.retrying(on=(), limiter=[GUARDS["bucket"](), GUARDS["window"]()]), body
        ),
    ],
)
async def test_a_tight_loop_yields_at_least_every_64th_entry(make, use):
    guard, runs = make(), []

    async def spin():
        for _ in range(300):
            runs[-1] += 1
            await use(guard, nothing)

    class Stepped:
        def __await__(self):
            coroutine, reply = spin(), None
            with contextlib.suppress(StopIteration):
                while True:
                    runs.append(0)
                    reply = yield coroutine.send(reply)

    await Stepped()
    assert 16 < max(runs) <= 64


@every_form
@pytest.mark.parametrize("kind", ["breaker", "limiter", "bulkhead"])
async def test_a_rejection_is_a_checkpoint(form, kind):
    guards = {
        "breaker": bide.CircuitBreaker(),
        "limiter": bide.TokenBucket(1, max_wait=0),
        "bulkhead": bide.Bulkhead(1, max_wait=0),
    }
    guards["breaker"].force_open()
    policy = bide.retrying(on=(), **{kind: guards[kind]})
    async with guards["limiter"], guards["bulkhead"], anyio.create_task_group() as group:

        async def cancel():
            group.cancel_scope.cancel()

        group.start_soon(cancel)
        for _ in range(3):
            with pytest.raises(bide.RejectedError):
                await form(policy, nothing)
        pytest.fail("the rejections never yielded")


@every_form
async def test_a_retry_without_delay_is_a_checkpoint(form):
    async def cancel():
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(cancel)
        with contextlib.suppress(OSError):
            await form(bide.retrying(on=OSError, backoff=bide.Constant(0)), fail)
    assert group.cancel_scope.cancelled_caught


async def test_a_plain_with_does_not_count_a_disguised_cancellation():
    breaker = bide.CircuitBreaker(consecutive=1)
    with pytest.raises(ConnectionError), anyio.move_on_after(1), breaker:
        try:
            await anyio.sleep(2)
        finally:
            raise ConnectionError
    assert breaker.statistics().calls == 0
    assert breaker.state == "closed"


async def test_blocking_cleanup_is_retried_in_a_cancelled_scope():
    errors = [OSError()]

    def flaky():
        if errors:
            raise errors.pop()
        return "cleaned"

    with anyio.move_on_after(1):
        try:
            await anyio.sleep(2)
        finally:
            result = bide.retrying(on=OSError, backoff=[0]).call_sync(flaky)
    assert result == "cleaned"


@on_asyncio
@every_gate
@pytest.mark.parametrize("form", [in_block, in_exit_stack, decorated])
def test_an_error_in_cleanup_is_not_taken_for_the_cancellation(backend, make, form):
    guard, handled = make(), []

    async def work():
        try:
            await asyncio.sleep(2)
        finally:
            try:
                await form(guard, fail)
            except OSError as error:
                handled.append(error)

    assert run(partial(cancel_after_a_second, work), backend).cancelled()
    assert len(handled) == 1
    assert not guard._blocks


@on_asyncio
@every_form
def test_a_policy_retries_during_cleanup(backend, form):
    errors = [OSError(), OSError()]

    async def flaky():
        if errors:
            raise errors.pop()

    async def work():
        try:
            await asyncio.sleep(2)
        finally:
            await form(bide.retrying(on=OSError), flaky)

    assert run(partial(cancel_after_a_second, work), backend).cancelled()
    assert not errors


@on_asyncio
@every_form
@pytest.mark.parametrize("leaves_a_trace", [True, False])
def test_a_swallowed_cancellation_is_not_retried(backend, form, leaves_a_trace):
    calls = []

    async def body():
        calls.append(1)
        try:
            await asyncio.sleep(2)
        except asyncio.CancelledError:
            if leaves_a_trace:
                raise OSError from None
        raise OSError

    work = partial(form, bide.retrying(on=OSError), body)
    task = run(partial(cancel_after_a_second, work), backend)
    assert calls == [1]
    if leaves_a_trace or sys.version_info >= (3, 13):
        assert task.cancelled()
    else:  # the documented limit
        assert isinstance(task.exception(), OSError)


@on_asyncio
def test_until_does_not_retry_a_swallowed_cancellation(backend):
    calls = []

    async def body():
        calls.append(1)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(2)

    work = partial(called, bide.retrying(on=(), until=bool), body)
    task = run(partial(cancel_after_a_second, work), backend)
    if sys.version_info >= (3, 13):
        assert task.cancelled()
        assert calls == [1]
    else:  # the documented limit: this looks just like a task group's error that was handled
        assert isinstance(task.exception(), bide.GaveUpError)


@on_asyncio
def test_a_cancellation_from_a_signal_handler_survives_a_hedge(backend):
    """`asyncio.run` turns Ctrl-C into `Task.cancel()`, which can land while the task runs."""

    async def body():
        asyncio.current_task().cancel()

    async def work():
        await called(bide.retrying(on=(), hedge=bide.Hedge(1)), body)
        await asyncio.sleep(0)

    async def main():
        await asyncio.wait([task := asyncio.create_task(work())])
        return task

    assert run(main, backend).cancelled()


# Before Python 3.13, a child that fails leaves a TaskGroup's parent looking cancelled.


async def fail_soon():
    await asyncio.sleep(0.1)
    raise OSError


async def failing_group(*, parent_waits_in_body=False):
    async with asyncio.TaskGroup() as group:
        group.create_task(fail_soon())
        if parent_waits_in_body:
            await asyncio.sleep(1)


async def wrapped_group():
    try:
        await failing_group()
    except ExceptionGroup as group:
        raise OSError from group


async def nested_groups():
    async with asyncio.TaskGroup():
        await failing_group()


@on_asyncio
@pytest.mark.parametrize(
    "body",
    [
        failing_group,
        partial(failing_group, parent_waits_in_body=True),
        wrapped_group,
        nested_groups,
    ],
)
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (in_loop, {}),
        (decorated, {}),
        (called, {"attempt_timeout": 5}),
        (called, {"hedge": bide.Hedge(5)}),
    ],
)
def test_a_failed_task_group_is_retried_and_counted(backend, body, form, options):
    calls = []

    async def counted():
        calls.append(1)
        await body()

    async def main():
        breaker = bide.CircuitBreaker()
        for guards in ({}, {"breaker": breaker}):
            with pytest.raises((ExceptionGroup, OSError)):
                await form(bide.retrying(on=OSError, attempts=3, **options, **guards), counted)
        assert breaker.statistics().failures == 3
        assert asyncio.current_task().cancelling() == 0

    run(main, backend)
    assert len(calls) == 6


@on_asyncio
def test_a_timeout_after_a_failed_task_group_is_a_timeout(backend):
    bodies = iter([failing_group, partial(asyncio.sleep, 10)])
    policy = bide.retrying(on=OSError, attempts=2, attempt_timeout=1)
    with pytest.raises(bide.AttemptTimeoutError):
        run(partial(called, policy, lambda: next(bodies)()), backend)


@on_asyncio
@pytest.mark.parametrize("options", [{}, {"attempt_timeout": 5}, {"hedge": bide.Hedge(5)}])
def test_a_handled_task_group_does_not_spoil_a_success(backend, options):
    async def body():
        with contextlib.suppress(ExceptionGroup):
            await failing_group()
        return "done"

    assert run(partial(bide.retrying(on=OSError, **options).call, body), backend) == "done"


@on_asyncio
def test_a_timeout_after_a_handled_task_group(backend):
    async def body():
        with contextlib.suppress(ExceptionGroup):
            await failing_group()
        await asyncio.sleep(10)

    # The documented limit: anyio takes the group's stale request for a real cancellation.
    expected = bide.AttemptTimeoutError if sys.version_info >= (3, 13) else asyncio.CancelledError
    with pytest.raises(expected):
        run(partial(called, bide.retrying(on=(), attempt_timeout=1), body), backend)


@on_asyncio
@every_form
def test_a_cancellation_hidden_by_a_task_group_is_raised_again(backend, form):
    calls = []

    async def fail_in_cleanup():
        try:
            await asyncio.sleep(5)
        finally:
            raise OSError

    async def body():
        calls.append(1)
        async with asyncio.TaskGroup() as group:
            group.create_task(fail_in_cleanup())

    work = partial(form, bide.retrying(on=OSError), body)
    assert run(partial(cancel_after_a_second, work), backend).cancelled()
    assert calls == [1]


# Blocks whose two ends are apart.


@every_gate
async def test_a_block_may_exit_in_another_task(make):
    guard = make()

    @contextlib.asynccontextmanager
    async def dependency():
        async with guard:
            yield

    stack = contextlib.AsyncExitStack()
    for manager in (dependency(), guard):
        async with anyio.create_task_group() as group:
            group.start_soon(stack.enter_async_context, manager)
        await stack.aclose()
        assert_idle(guard)


def test_interleaved_generators_keep_their_own_tickets():
    breaker = bide.CircuitBreaker(consecutive=1, open_for=0)

    def hold():
        with breaker:
            yield

    stale = hold()
    next(stale)
    with pytest.raises(OSError), breaker:
        raise OSError
    probe = hold()
    next(probe)
    next(stale, None)
    assert (breaker.state, breaker.statistics().probes) == ("half_open", 1)
    next(probe, None)
    assert breaker.state == "closed"


async def test_exit_stacks_in_two_tasks_keep_their_own_tickets():
    breaker = bide.CircuitBreaker(consecutive=1, open_for=1)
    async with anyio.create_task_group() as group:
        group.start_soon(in_exit_stack, breaker, partial(anyio.sleep, 3))
        await anyio.sleep(1)
        with pytest.raises(OSError):
            await in_exit_stack(breaker, fail)
        await anyio.sleep(1)
        group.start_soon(in_exit_stack, breaker, partial(anyio.sleep, 3))
        await anyio.sleep(2)
        assert (breaker.state, breaker.statistics().probes) == ("half_open", 1)
    assert breaker.state == "closed"
    assert_idle(breaker)


async def test_a_stack_closed_by_another_task_leaves_a_with_block_its_ticket():
    breaker = bide.CircuitBreaker(consecutive=1, open_for=1)
    stack = contextlib.AsyncExitStack()
    async with anyio.create_task_group() as group:
        group.start_soon(in_block, breaker, partial(anyio.sleep, 10))
        await anyio.sleep(1)
        with pytest.raises(OSError):
            await in_block(breaker, fail)
        await anyio.sleep(1)
        group.start_soon(stack.enter_async_context, breaker)
        await anyio.sleep(1)
        await stack.aclose()
        assert breaker.state == "closed"
    assert_idle(breaker)


def test_an_exit_without_an_entry_is_an_error():
    with pytest.raises(RuntimeError, match="exited more often"):
        bide.CircuitBreaker().__exit__(None, None, None)
