"""What the shells owe any guard: each ticket goes back once, to its own guard, with a verdict."""

import contextlib

import anyio
import pytest

import bide
from bide import retrying
from bide._guards.protocol import (
    BLOCKING_CALLER,
    NEUTRAL,
    SUCCESS,
    InnerGuard,
)
from bide._guards.shells import Shell
from bide._run.admission import Admission
from bide._run.operation import Operation
from bide._run.perform import perform
from bide._runtime import run_blocking
from bide._telemetry import report as _report

from .support import (
    Service,
    Slow,
    async_forms,
    every_form,
    for_at_most,
    guard_forms,
    hedged_forms,
    later,
    near,
    outcome_of,
    pass_time,
    together,
)


class _Distant(InnerGuard):
    kind = "limiter"
    rejected_error = bide.RateLimitedError
    is_remote = True

    def __init__(self, refuse_after, verdicts):
        super().__init__(None, None)
        self.refuse_after, self.verdicts = refuse_after, verdicts

    async def enter(self, caller):
        if self.refuse_after is not None:
            await caller.sleep(self.refuse_after)
            raise self.rejection(1)
        return "ticket"

    async def exit(self, ticket, verdict, outcome):
        self.verdicts.append(verdict)


class Distant(Shell):
    """A guard that, like one on a server, finishes its exits only if they are awaited."""

    def __init__(self, refuse_after=None):
        self.verdicts = []
        super().__init__(_Distant(refuse_after, self.verdicts), is_listed=False)


class Serving(Operation):
    def __init__(self, service):
        self.service, self.is_async, self.discarded = service, True, []

    async def start(self, attempt):
        return await self.service() if self.is_async else self.service.blocking()

    async def discard(self, result):
        self.discarded.append(result)


async def run_async(policy, operation):
    return await perform(policy._inner, operation, is_async=True)


async def run_sync(policy, operation):
    operation.is_async = False
    return run_blocking(perform(policy._inner, operation, is_async=False))


class Interrupt(BaseException):
    pass


@every_form
async def test_a_policy_awaits_the_exits_of_its_guards(form):
    guards = [Distant(), Distant()]
    await form(retrying(on=OSError, limiter=guards), Service(OSError, "ok"))
    assert [guard.verdicts for guard in guards] == [[NEUTRAL, SUCCESS]] * 2


@guard_forms
async def test_a_lone_guards_exit_is_awaited(form):
    guard, service = Distant(), Service("ok", Interrupt)
    await form(guard, service)
    with pytest.raises(Interrupt):
        await form(guard, service)
    assert guard.verdicts == [SUCCESS, NEUTRAL]


@async_forms
async def test_exits_are_awaited_after_a_timeout(form):
    guard, breaker = Distant(), bide.CircuitBreaker()
    with pytest.raises(bide.TotalTimeoutError):
        policy = retrying(on=(), limiter=guard, breaker=breaker, total_timeout=1)
        await form(policy, Service(Slow(9)))
    assert (guard.verdicts, breaker.statistics().failures) == ([NEUTRAL], 1)


async def test_the_exit_of_a_hedges_loser_is_awaited():
    guard = Distant()
    await retrying(on=(), limiter=guard, hedge=bide.Hedge(1)).call(Service(Slow(9), "ok"))
    assert guard.verdicts == [NEUTRAL, SUCCESS]


@every_form
async def test_a_token_that_is_given_back_late_makes_no_burst(form):
    bucket = bide.TokenBucket(10)
    with pytest.raises(bide.RateLimitedError):
        await form(retrying(on=(), limiter=[Distant(refuse_after=1), bucket]), Service())
    assert bucket.statistics().tokens == near(1)


async def test_a_blocking_form_that_would_have_to_await_says_so():
    with pytest.raises(TypeError, match="use the async form"):
        run_blocking(anyio.lowlevel.checkpoint())


async def test_blocks_that_interleave_in_one_task_keep_their_own_tickets():
    breaker = bide.CircuitBreaker(slow_after=2)

    async def stream():
        async with breaker:
            yield

    slow, quick = stream(), stream()
    await anext(slow)
    pass_time(3)
    await anext(quick)
    await anext(slow, None)
    assert breaker.statistics().failures == 1
    await anext(quick, None)
    assert (breaker.statistics().calls, breaker.statistics().failures) == (2, 1)


async def test_blocks_entered_through_exit_stacks_keep_their_own_tickets():
    breaker = bide.CircuitBreaker(slow_after=2)

    async def call(seconds):
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(breaker)
            await anyio.sleep(seconds)
        return breaker.statistics().failures

    outcomes, _ = await together(call(9), later(3, call, 1))
    assert outcomes == [1, 0]


async def test_an_exit_stack_may_be_closed_by_another_task():
    breaker, bulkhead, stack = bide.CircuitBreaker(), bide.Bulkhead(1), contextlib.AsyncExitStack()

    async def close():
        async with stack:
            raise OSError

    await together(stack.enter_async_context(bulkhead), stack.enter_async_context(breaker))
    assert type(await outcome_of(close())) is OSError
    assert (bulkhead.statistics().in_use, breaker.statistics().failures) == (0, 1)


@contextlib.contextmanager
def interrupted_listener():
    def listener(event):
        raise Interrupt

    unsubscribe = bide.subscribe(listener)
    try:
        with pytest.raises(Interrupt):
            yield
    finally:
        unsubscribe()


@guard_forms
async def test_an_interrupt_in_a_listener_loses_neither_a_probe_nor_a_token(form):
    breaker, bucket = bide.CircuitBreaker(consecutive=1, open_for=0), bide.TokenBucket(1)
    await outcome_of(form(breaker, Service(OSError)))
    bucket.try_acquire()
    for guard in (breaker, bucket):
        with interrupted_listener():
            await form(guard, Service())
    assert (breaker.statistics().probes, bucket.statistics().tokens) == (0, near(1))


@hedged_forms
@pytest.mark.parametrize("copies", [[Slow(2, Interrupt), Slow(9)], [Slow(9), Interrupt]])
async def test_an_interrupt_in_a_hedged_copy_does_not_become_a_group(form, copies):
    with pytest.raises(Interrupt):
        await form(retrying(on=(), hedge=bide.Hedge(1)), Service(*copies))


async def test_a_copys_error_that_an_adapter_calls_local_is_neutral():
    class Local(Serving):
        def is_local(self, error):
            return True

    breaker = bide.CircuitBreaker()
    policy = retrying(on=(), breaker=breaker, hedge=bide.Hedge(1))
    await run_async(policy, Local(Service(Slow(2), OSError)))
    assert (breaker.statistics().calls, breaker.statistics().failures) == (1, 0)


@every_form
async def test_each_call_is_counted_even_if_another_observer_is_broken(form, monkeypatch, caplog):
    seen = []
    observers = [lambda *_: 1 / 0, lambda name, outcome, started: seen.append(outcome)]
    monkeypatch.setattr(_report, "call_observers", observers)
    assert await form(retrying(on=()), Service()) == "ok"
    assert seen == ["success"]
    assert "ZeroDivisionError" in caplog.text


async def test_a_rejection_under_a_plain_with_is_a_checkpoint():
    breaker = bide.CircuitBreaker()
    breaker.force_open()
    with anyio.CancelScope() as scope:
        scope.cancel()
        async for attempt in retrying(on=(), breaker=breaker):
            with attempt:
                pass
    assert scope.cancelled_caught


async def test_a_loop_that_is_cancelled_between_attempts_gives_no_warning(recwarn):
    async def loop():
        async for attempt in retrying(on=OSError):
            async with attempt:
                raise OSError
            await anyio.sleep(9)

    assert await for_at_most(1, loop()) == "cancelled"
    assert not recwarn


async def test_an_exit_stack_frees_a_slot_while_another_task_enters_in_its_cleanup():
    bulkhead, stack = bide.Bulkhead(2), contextlib.AsyncExitStack()
    await stack.enter_async_context(bulkhead)

    async def clean_up():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                async with bulkhead:
                    await anyio.sleep(5)

    async def close():
        await stack.aclose()
        return bulkhead.statistics().in_use

    outcomes, _ = await together(for_at_most(1, clean_up()), later(2, close))
    assert (outcomes[1], bulkhead.statistics().in_use) == (1, 0)


@pytest.mark.parametrize("released", [True, False])
async def test_guards_that_outlast_a_call_await_their_exit_only_if_they_are_released(released):
    guard = Distant()
    policy = retrying(on=(), limiter=guard, bulkhead=(bulkhead := bide.Bulkhead(1)))
    admission = Admission(policy._inner.lineup, BLOCKING_CALLER)
    await admission.enter()
    held = admission.detach()
    if released:
        await held.end()
    del held
    assert (guard.verdicts, bulkhead.statistics().in_use) == ([SUCCESS] * released, 0)


@pytest.mark.parametrize("run", [run_async, run_sync])
async def test_an_adapter_discards_only_the_results_that_the_caller_does_not_get(run):
    operation = Serving(Service(*"abc"))
    assert await run(retrying(on=(), until=lambda result: result == "c"), operation) == "c"
    assert operation.discarded == ["a", "b"]


@pytest.mark.parametrize("run", [run_async, run_sync])
async def test_an_error_that_an_adapter_calls_local_is_neutral(run):
    class Local(Serving):
        def is_local(self, error):
            return isinstance(error, ValueError)

    breaker = bide.CircuitBreaker()
    policy = retrying(on=Exception, breaker=breaker)
    assert await run(policy, Local(Service(ValueError, OSError, "ok"))) == "ok"
    assert (breaker.statistics().calls, breaker.statistics().failures) == (2, 1)


@pytest.mark.parametrize("run", [run_async, run_sync])
async def test_a_result_is_discarded_if_until_raises(run):
    operation = Serving(Service("a"))
    with pytest.raises(ValueError):
        await run(retrying(on=(), until=int), operation)
    assert operation.discarded == ["a"]


@pytest.mark.parametrize("run", [run_async, run_sync])
@pytest.mark.parametrize("keeps", [True, False])
async def test_a_slot_outlasts_the_call_only_if_an_adapter_keeps_it(run, keeps):
    class Streaming(Serving):
        may_outlast = True

        def outlasts(self, result):
            return keeps

        def keep(self, result, admission):
            self.held = admission

    bulkhead, operation = bide.Bulkhead(1), Streaming(Service())
    await run(retrying(on=(), bulkhead=bulkhead), operation)
    assert bulkhead.statistics().in_use == keeps
    if keeps:
        await operation.held.end()
        assert bulkhead.statistics().in_use == 0


async def test_an_async_exit_without_an_entry_is_an_error():
    with pytest.raises(RuntimeError, match="exited more often"):
        await bide.CircuitBreaker().__aexit__(None, None, None)


class _Interrupting(InnerGuard):
    kind = "limiter"

    def __init__(self, step):
        super().__init__(None, None)
        self.step = step

    def try_enter(self, caller):
        if self.step == "enter":
            raise Interrupt
        return "ticket"

    def exit(self, ticket, verdict, outcome):
        raise Interrupt


@every_form
@pytest.mark.parametrize(("step", "outcome"), [("enter", "ok"), ("exit", "ok"), ("exit", OSError)])
async def test_an_interrupt_in_one_guard_frees_the_others(form, step, outcome):
    bulkhead, limiter = bide.Bulkhead(1), Shell(_Interrupting(step), is_listed=False)
    with pytest.raises(Interrupt):
        await form(retrying(on=(), bulkhead=bulkhead, limiter=limiter), Service(outcome))
    assert bulkhead.statistics().in_use == 0
