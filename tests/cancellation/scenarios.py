"""What the sweep runs. Durations are whole seconds, so that many things fall in the same tick."""

import contextlib
from functools import partial

import anyio

import bide
from bide._run.operation import Operation
from bide._run.perform import perform

SCENARIOS = {}


def scenario(**variants):
    """Register a scenario, once for each named tuple of arguments."""

    def register(function):
        for name, args in (variants or {"": ()}).items():
            SCENARIOS[f"{function.__name__}-{name}".rstrip("-")] = partial(function, *args)
        return function

    return register


async def in_block(guard, body):
    async with guard:
        await body()


async def in_exit_stack(guard, body):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(guard)
        await body()


async def decorated(guard_or_policy, body):
    @guard_or_policy
    async def function():
        await body()

    await function()


async def in_loop(policy, body):
    async for attempt in policy:
        async with attempt:
            await body()


async def in_plain_with(policy, body):
    async for attempt in policy:
        with attempt:
            await body()


async def called(policy, body):
    await policy.call(body)


def script(trial, *steps, disguise=False):
    """A body whose nth call takes `steps[n]` seconds. All but the last fail."""
    left = list(steps)

    async def body():
        seconds = left.pop(0) if left else 1
        await trial.call(seconds, OSError() if left else None, disguise=disguise)

    return body


def assert_idle(*guards):
    for guard in guards:
        statistics = guard.statistics()
        assert statistics.waiting == 0
        assert getattr(statistics, "in_use", 0) == getattr(statistics, "probes", 0) == 0
        assert not (guard._inner.queue.lanes or guard._inner.queue.line or guard._blocks)


def meter():
    """A limiter that never makes anyone wait, and never forgets what it was paid."""
    return bide.SlidingWindow(1000, per=1e6)


def paid(meter):
    return 1000 - meter.statistics().tokens


async def trip(breaker):
    with contextlib.suppress(OSError):
        async with breaker:
            raise OSError


@scenario(
    block=(partial(bide.Bulkhead, 1), in_block, False),
    disguised=(partial(bide.Bulkhead, 1), in_block, True),
    decorator=(partial(bide.Bulkhead, 1), decorated, True),
    adaptive=(partial(bide.AdaptiveBulkhead, start=1), in_exit_stack, True),
)
async def bulkhead(make, form, disguise, trial):
    guard, inside = make(), []

    async def body():
        assert not inside
        inside.append(1)
        try:
            await trial.call(1, disguise=disguise)
        finally:
            inside.pop()

    use = partial(form, guard, body)
    began = anyio.current_time()
    await trial.run(use, use, use)
    assert anyio.current_time() - began <= trial.calls, "a free slot went unused"
    assert_idle(guard)


@scenario(
    bucket=(partial(bide.TokenBucket, 1), in_block),
    window=(partial(bide.SlidingWindow, 1, 1), decorated),
    adaptive=(partial(bide.AdaptiveTokenBucket, on=OSError, start_rate=1, max_rate=1), in_block),
    charge=(partial(bide.TokenBucket, 2), lambda bucket, body: in_block(bucket.take(2), body)),
)
async def limiter(make, form, trial):
    guard, began, times = make(), anyio.current_time(), []

    async def body():
        times.append(anyio.current_time() - began)
        await trial.call(1, disguise=True)

    use = partial(form, guard, body)
    await trial.run(use, use, use)
    assert [round(time, 1) for time in times] == [0, 1, 2][: trial.calls], "a token was lost"
    assert guard.statistics().paused_for == 0
    assert_idle(guard)


@scenario(block=(in_block,), decorator=(decorated,))
async def breaker_probe(form, trial):
    """The victim waits for the breaker to reopen, and is its probe."""
    guard = bide.CircuitBreaker(on=trial.on, consecutive=1, open_for=1, max_wait=None)
    await trip(guard)
    use = partial(form, guard, partial(trial.call, 1, disguise=True))

    async def follow():
        await anyio.sleep(0.5)
        await use()

    began = anyio.current_time()
    await trial.run(use, follow, gated=False)
    assert anyio.current_time() - began <= 3, "the probe was not freed"
    assert (guard.state, guard.statistics().failures) == ("closed", 0)
    assert_idle(guard)


@scenario()
async def refused_after_waiting(trial):
    guard = bide.Bulkhead(1, max_wait=1)

    async def victim():
        await anyio.sleep(1)
        await in_block(guard, trial.call)

    holder = partial(in_block, guard, partial(trial.call, 3))
    await trial.run(victim, holder, expected=bide.BulkheadFullError)
    assert trial.victim_calls == 0
    assert_idle(guard)


@scenario()
async def delays(trial):
    async def victim():
        async for _ in bide.delays([0, 1, 1]):
            await trial.call(1)

    await trial.run(victim)


@scenario(
    loop=(in_loop, True),
    plain_with=(in_plain_with, True),
    decorator=(decorated, True),
    call=(called, False),
)
async def retries(form, disguise, trial):
    policy = bide.retrying(on=trial.on, backoff=[0, 1])
    await trial.run(partial(form, policy, script(trial, 1, 1, 1, disguise=disguise)), gated=False)
    assert trial.landed or trial.calls == 3


@scenario(loop=(in_loop, False), disguised=(decorated, True))
async def timeouts(form, disguise, trial):
    """Attempts time out, one in the same tick as its own end, and then the total runs out."""
    breaker, budget = bide.CircuitBreaker(), bide.RetryBudget(window=1000)
    retried = []

    async def before_retry(event):
        retried.append(event)
        await anyio.sleep(0)

    policy = bide.retrying(
        on=trial.on,
        backoff=bide.Constant(1),
        attempt_timeout=2,
        total_timeout=7,
        breaker=breaker,
        budget=budget,
        before_retry=before_retry,
    )
    victim = partial(form, policy, script(trial, 5, 2, 5, disguise=disguise))
    await trial.run(victim, gated=False, expected=bide.TotalTimeoutError)
    assert budget.statistics().retries == max(0, trial.calls - 1)
    assert breaker.statistics().failures == len(retried)
    assert_idle(breaker)


@scenario()
async def until_and_fallback(trial):
    errors = iter([None, OSError(), OSError()])

    @bide.fallback(lambda error: trial.call(1), on=trial.on)
    @bide.retrying(on=trial.on, until=bool, backoff=[1, 1])
    async def victim():
        await trial.call(1, next(errors), disguise=True)

    await trial.run(victim, gated=False)


@scenario()
async def nested_policies(trial):
    inner = bide.retrying(on=trial.on, attempts=2, backoff=[1], attempt_timeout=2)
    outer = bide.retrying(on=trial.on, attempts=2, backoff=[1], attempt_timeout=4)
    body = partial(called, inner, script(trial, 1, 3, 1, disguise=True))
    await trial.run(partial(in_loop, outer, body), gated=False)


# How long each copy takes, and whether it fails.
@scenario(
    extra_wins=([(5, False), (1, False)], True),
    tie=([(3, False), (2, False), (1, False)], False),
    first_fails=([(2, True), (2, False)], True),
    all_fail=([(2, True), (2, True), (1, True)], True),
)
async def hedge(copies, disguise, trial):
    guards = bulkhead, tokens, breaker = bide.Bulkhead(3), meter(), bide.CircuitBreaker()
    budget, left = bide.RetryBudget(window=1000), list(copies)
    policy = bide.retrying(
        on=trial.on,
        attempts=1,
        hedge=bide.Hedge(1, extra=len(copies) - 1),
        bulkhead=bulkhead,
        limiter=tokens,
        breaker=breaker,
        budget=budget,
    )

    async def body():
        seconds, fails = left.pop(0)
        await trial.call(seconds, OSError() if fails else None, disguise=disguise)

    await trial.run(partial(called, policy, body), expected=OSError, keeps_disguise=False)
    assert paid(tokens) == trial.calls
    assert budget.statistics().retries == max(0, trial.calls - 1)
    assert breaker.statistics().failures <= len(trial.failures)
    assert_idle(*guards)


@scenario(loop=(in_loop, None, True), hedged=(decorated, 1, True), untimed=(decorated, None, False))
async def full_stack(form, hedge_after, is_timed, trial):
    bulkhead, bucket, tokens = bide.Bulkhead(2), bide.TokenBucket(1), meter()
    breaker = bide.CircuitBreaker(consecutive=1, open_for=1, max_wait=None)
    policy = bide.retrying(
        on=trial.on,
        backoff=bide.Constant(1),
        attempt_timeout=3 if is_timed else None,
        total_timeout=60 if is_timed else None,
        breaker=breaker,
        bulkhead=bulkhead,
        limiter=[bucket, tokens.take(2)],
        budget=bide.RetryBudget(),
        hedge=hedge_after and bide.Hedge(hedge_after),
    )
    victim = partial(form, policy, script(trial, 1, 2, disguise=True))
    other = partial(called, policy.replace(hedge=None), partial(trial.call, 1))
    await trial.run(victim, other, other, keeps_disguise=not hedge_after)
    assert paid(tokens) == 2 * trial.calls
    assert_idle(bulkhead, bucket, tokens, breaker)


@scenario()
async def hedge_against_the_clock(trial):
    """An extra copy wins in the tick of the timeout, and the loser's cleanup takes steps."""
    bulkhead, durations = bide.Bulkhead(2), iter([5, 5, 5, 1, 1, 1])
    policy = bide.retrying(
        on=trial.on, backoff=[0, 0], attempt_timeout=2, hedge=bide.Hedge(1), bulkhead=bulkhead
    )

    async def body():
        try:
            await trial.call(next(durations), disguise=True)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0)

    await trial.run(partial(called, policy, body), keeps_disguise=False)
    assert_idle(bulkhead)


@scenario()
async def total_timeout_in_a_queue(trial):
    bulkhead, tokens, bucket = bide.Bulkhead(1), meter(), bide.TokenBucket(1)
    policy = bide.retrying(on=trial.on, bulkhead=bulkhead, limiter=[tokens, bucket])

    async def victim():
        await anyio.sleep(1)
        await called(policy.replace(total_timeout=2), trial.call)

    holder = partial(called, policy, partial(trial.call, 3))
    await trial.run(victim, holder, holder, expected=bide.TotalTimeoutError)
    assert paid(tokens) == trial.calls == 2
    assert_idle(bulkhead, tokens, bucket)


@scenario(call=(called,), decorator=(decorated,))
async def breaker_opens_during_a_queue(form, trial):
    """The breaker refuses an attempt that has paid the guards before it."""
    bulkhead, tokens = bide.Bulkhead(1), meter()
    breaker = bide.CircuitBreaker(consecutive=1, open_for=2, max_wait=10)
    policy = bide.retrying(on=trial.on, breaker=breaker, bulkhead=bulkhead, limiter=tokens)

    async def victim():
        await anyio.sleep(0.5)
        await form(policy, partial(trial.call, 1))

    await trial.run(victim, partial(called, policy, script(trial, 1, 1)))
    assert paid(tokens) == trial.calls
    assert breaker.state == "closed"
    assert_idle(bulkhead, tokens, breaker)


@scenario()
async def paused_tenant(trial):
    """The victim steps out of a shared limiter's line, and later back in."""
    shared, own, tokens = bide.TokenBucket(1), bide.TokenBucket(1), meter()
    own.pause(3)
    policy = bide.retrying(on=(), limiter=[shared, tokens])
    victim = partial(called, policy.replace(limiter=[own, shared, tokens]), trial.call)
    began, times = anyio.current_time(), []

    async def other():
        await called(policy, trial.call)
        times.append(round(anyio.current_time() - began, 1))

    await trial.run(victim, other, other, other, other)
    assert times[:3] == [0, 1, 2], "the paused tenant held up the others"
    assert times[3] <= 3 + trial.victim_calls
    assert paid(tokens) == trial.calls
    assert_idle(shared, own, tokens)


@scenario()
async def hedged_results_are_closed(trial):
    """Three copies finish together. Each result, like an HTTP response, is returned or closed."""
    bulkhead, durations, unclosed = bide.Bulkhead(3), [1, 2, 3], []
    policy = bide.retrying(on=trial.on, hedge=bide.Hedge(1, extra=2), bulkhead=bulkhead)

    class Closing(Operation):
        async def start(self, attempt):
            await trial.call(durations.pop())
            unclosed.append(result := object())
            return result

        async def discard(self, result):
            unclosed.remove(result)
            await anyio.sleep(0)

    async def victim():
        unclosed.remove(await perform(policy._inner, Closing(), is_async=True))

    await trial.run(victim)
    assert not unclosed
    assert_idle(bulkhead)
