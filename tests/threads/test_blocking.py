"""The blocking forms: interrupted, on a loop's thread, across threads and across a fork."""

import contextlib
import os
import signal
import threading
import time
from functools import partial

import anyio
import pytest

import bide

from ..cancellation.scenarios import assert_idle, in_block, meter, paid
from .support import PATIENCE, enter_and_leave, in_thread, join, wait_until


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def in_loop(policy, body):
    for attempt in policy:
        with attempt:
            body()


def in_with(guard, body):
    with guard:
        body()


def decorated(guard_or_policy, body):
    guard_or_policy(body)()


def called(policy, body):
    policy.call_sync(body)


def fail():
    raise OSError


def disguise_an_interrupt():
    try:
        raise KeyboardInterrupt
    finally:
        raise OSError


@contextlib.contextmanager
def interrupted_while_parked():
    """Raise `KeyboardInterrupt` from a real signal, once this thread waits inside bide."""
    main, delivered = threading.get_ident(), threading.Event()

    def handle(number, frame):
        if frame.f_code.co_name == "park" and not delivered.is_set():
            delivered.set()
            raise KeyboardInterrupt

    def send():
        while not delivered.wait(0.002):
            signal.pthread_kill(main, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handle)
    sender = in_thread(send)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        delivered.set()
        join(sender)
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("form", [in_loop, decorated, called])
@pytest.mark.parametrize("wait", ["breaker", "bulkhead", "limiter", "backoff"])
def test_an_interrupted_wait_leaks_nothing(form, wait):
    breaker, bulkhead = bide.CircuitBreaker(max_wait=None), bide.Bulkhead(1)
    bucket, tokens, budget = bide.TokenBucket(1), meter(), bide.RetryBudget()
    policy = bide.retrying(
        on=OSError,
        backoff=[PATIENCE],
        breaker=breaker,
        bulkhead=bulkhead,
        limiter=[tokens, bucket],
        budget=budget,
    )
    if wait == "breaker":
        breaker.force_open()
    elif wait == "limiter":
        bucket.pause(PATIENCE)
    with contextlib.ExitStack() as stack:
        if wait == "bulkhead":
            stack.enter_context(bulkhead)
        with interrupted_while_parked():
            form(policy, fail)
    assert paid(tokens) == breaker.statistics().calls == (wait == "backoff")
    assert budget.statistics().retries == 0
    assert_idle(breaker, bulkhead, bucket, tokens)


def test_delays_can_be_interrupted():
    steps = []
    with interrupted_while_parked():
        steps.extend(bide.delays([PATIENCE]))
    assert steps == [0]


@pytest.mark.parametrize("form", [in_loop, decorated, called])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_disguised_interrupt_is_raised_again(form, guarded):
    breaker, shown = bide.CircuitBreaker(), []
    policy = bide.retrying(on=shown.append, breaker=breaker if guarded else None)
    with pytest.raises(KeyboardInterrupt) as caught:
        form(policy, disguise_an_interrupt)
    assert isinstance(caught.value.__cause__, OSError)
    assert (shown, breaker.statistics().calls) == ([], 0)


@pytest.mark.parametrize("form", [in_with, decorated])
@pytest.mark.parametrize("make", [partial(bide.Bulkhead, 1), meter, bide.CircuitBreaker])
def test_a_guard_tells_a_disguised_interrupt_from_an_error_in_cleanup(form, make):
    guard = make()
    with pytest.raises(KeyboardInterrupt):
        form(guard, disguise_an_interrupt)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(BaseException) as caught:
            form(guard, fail)
    assert caught.type is OSError
    assert_idle(guard)


async def test_blocking_forms_work_on_the_thread_of_a_loop():
    bucket, bulkhead, errors = bide.TokenBucket(500), bide.Bulkhead(1), [OSError(), OSError()]

    def flaky():
        if errors:
            raise errors.pop()
        return "done"

    policy = bide.retrying(on=OSError, backoff=[0.001] * 2, limiter=bucket, bulkhead=bulkhead)
    assert policy.call_sync(flaky) == "done"
    assert_idle(bucket, bulkhead)


async def test_the_thread_of_a_loop_may_wait_for_another_thread():
    bulkhead = bide.Bulkhead(1)
    holder = in_thread(
        in_with, bulkhead, lambda: wait_until(lambda: bulkhead.statistics().waiting == 1)
    )
    wait_until(lambda: bulkhead.statistics().in_use == 1)
    assert enter_and_leave(bulkhead)
    join(holder)


@pytest.mark.parametrize("kind", ["bulkhead", "limiter", "breaker"])
async def test_a_blocking_form_refuses_to_wait_for_its_own_loop(kind):
    guard = {
        "bulkhead": bide.Bulkhead(1, max_wait=PATIENCE),
        "limiter": bide.TokenBucket(1, per=PATIENCE),
        "breaker": bide.CircuitBreaker(consecutive=1, open_for=0, max_wait=PATIENCE),
    }[kind]
    with pytest.raises(OSError):
        in_with(guard, fail)
    async with anyio.create_task_group() as group:
        group.start_soon(in_block, guard, anyio.sleep_forever)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match="async with"):
            enter_and_leave(guard)
        with pytest.raises(RuntimeError, match="async with"):
            called(bide.retrying(on=Exception, **{kind: guard}), fail)
        group.cancel_scope.cancel()
    assert_idle(guard)


@pytest.mark.parametrize("through_a_stack", [False, True])
def test_a_block_may_exit_on_another_thread(through_a_stack):
    """As a FastAPI dependency that yields does."""
    bulkhead, breaker = bide.Bulkhead(1), bide.CircuitBreaker(consecutive=1)

    @contextlib.contextmanager
    def dependency():
        with bulkhead, breaker:
            yield

    stack = contextlib.ExitStack()
    for manager in [bulkhead, breaker] if through_a_stack else [dependency()]:
        join(in_thread(stack.enter_context, manager))
    with pytest.raises(OSError), stack:
        raise OSError
    assert breaker.state == "open"
    assert_idle(bulkhead, breaker)


def exit_code_of_a_fork(function):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        function()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.* may lead to deadlocks:DeprecationWarning")
def test_a_forked_child_can_use_guards_that_were_in_use():
    bulkhead, bucket = bide.Bulkhead(1), bide.TokenBucket(1000)
    breaker = bide.CircuitBreaker(consecutive=1, open_for=0, probe_timeout=1000)
    with pytest.raises(OSError):
        in_with(breaker, fail)
    policy = bide.retrying(on=(), bulkhead=bulkhead, limiter=bucket, breaker=breaker)
    done = threading.Event()

    def churn():
        while not done.is_set():
            bucket.acquire_sync()

    def child():
        called(policy, partial(time.sleep, 0))
        assert breaker.state == "closed"
        assert (bulkhead.statistics().in_use, bucket.statistics().waiting) == (0, 0)

    users = [in_thread(called, policy, done.wait)]
    try:
        wait_until(lambda: breaker.statistics().probes == 1)
        users += [in_thread(enter_and_leave, bulkhead), in_thread(churn), in_thread(churn)]
        wait_until(lambda: bulkhead.statistics().waiting == 1)
        assert [exit_code_of_a_fork(child) for _ in range(5)] == [0] * 5
    finally:
        done.set()
    join(*users)
    assert_idle(bulkhead, bucket, breaker)
