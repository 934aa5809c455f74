"""Guards together in one policy: their order, several limiters, and weighted calls."""

import pytest

import bide
from bide import Bulkhead, CircuitBreaker, SlidingWindow, TokenBucket, retrying

from .support import (
    Service,
    Slow,
    Throttled,
    async_forms,
    every_form,
    for_at_most,
    later,
    near,
    note_on,
    outcome_of,
    pass_time,
    together,
)

policy = retrying(on=OSError, backoff=0)


@every_form
async def test_every_retry_pays_a_token(form):
    service = Service(OSError)
    await outcome_of(form(policy.replace(limiter=TokenBucket(1), backoff=[0, 3, 0.5]), service))
    assert service.gaps == near([1, 3, 1])


@async_forms
async def test_backoff_holds_no_slot(form):
    patient = policy.replace(bulkhead=Bulkhead(1), backoff=10)
    calls = form(patient, Service(Slow(1, OSError), "ok")), form(patient, Service(Slow(1)))
    assert (await together(*calls))[1] == near([11, 2])


@async_forms
async def test_the_rate_holds_at_the_wire_when_slots_come_free_together(form):
    guarded = policy.replace(bulkhead=Bulkhead(2), limiter=TokenBucket(1))
    service = Service(Slow(10), Slow(9), "ok")
    await together(*(form(guarded, service) for _ in range(4)))
    assert service.times == near([0, 1, 10, 11])


@every_form
async def test_an_open_breaker_fails_fast_without_queueing(form):
    breaker, bucket, service = CircuitBreaker(), TokenBucket(1), Service()
    breaker.force_open()
    bucket.pause(60)
    with pytest.raises(bide.CircuitOpenError):
        await form(policy.replace(breaker=breaker, limiter=bucket), service)
    assert (service.calls, service.elapsed()) == (0, 0)


@async_forms
@pytest.mark.parametrize("max_wait", [0, None])
@pytest.mark.parametrize("kind", [TokenBucket, SlidingWindow])
async def test_a_breaker_that_opens_meanwhile_makes_a_call_give_back_all(form, max_wait, kind):
    breaker, bulkhead = CircuitBreaker(max_wait=max_wait), Bulkhead(1)
    limiters = [kind(1, 100), kind(1, 100)]
    limiters[0].pause(2)

    def held():
        return [bulkhead.statistics().in_use, *(1 - each.statistics().tokens for each in limiters)]

    outcomes, _ = await together(
        form(policy.replace(breaker=breaker, bulkhead=bulkhead, limiter=limiters), Service()),
        later(1, breaker.force_open),
        later(3, held),
        later(4, breaker.reset),
    )
    assert outcomes[2] == near([0, 0, 0])
    assert type(outcomes[0]) is (bide.CircuitOpenError if max_wait == 0 else str)


async def test_a_refused_call_gets_back_tokens_that_were_saved_above_burst():
    bucket, gate, breaker = TokenBucket(100, per=1000), TokenBucket(1), CircuitBreaker()
    with bucket.take(50) as charge:
        pass_time(1000)
    charge.settle(0)
    gate.pause(2)
    guarded = policy.replace(limiter=[bucket.take(20), gate], breaker=breaker)
    await together(guarded.call(Service()), later(1, breaker.force_open))
    assert bucket.statistics().tokens == pytest.approx(51, abs=0.3)


@every_form
async def test_a_call_that_the_limiter_refuses_gives_back_its_slot(form):
    bulkhead, bucket = Bulkhead(1), TokenBucket(1)
    bucket.pause(10)
    service = Service()
    with pytest.raises(bide.RateLimitedError):
        await form(policy.replace(bulkhead=bulkhead, limiter=bucket, total_timeout=5), service)
    assert (bulkhead.statistics().in_use, service.elapsed()) == (0, 0)


@every_form
@pytest.mark.parametrize(
    ("max_wait", "total_timeout", "reason"), [(1, None, "rate limiter"), (None, 5, "total_timeout")]
)
async def test_a_retry_that_the_limiter_cannot_admit_in_time(form, max_wait, total_timeout, reason):
    service = Service(error := OSError())
    limiters = [TokenBucket(100), TokenBucket(1, 10, max_wait=max_wait).take(1)]
    guarded = policy.replace(limiter=limiters, total_timeout=total_timeout, backoff=1)
    assert await outcome_of(form(guarded, service)) is error
    assert reason in note_on(error)
    assert service.elapsed() == 0


@every_form
async def test_a_backoff_as_long_as_the_pace_is_not_refused_through_rounding(form):
    service = Service(OSError)
    guarded = policy.replace(limiter=TokenBucket(3, 0.9, max_wait=0), backoff=0.3, attempts=20)
    await outcome_of(form(guarded, service))
    assert service.calls == 20


@async_forms
async def test_a_retry_that_is_refused_on_arrival_raises_the_last_error(form):
    bulkhead, error = Bulkhead(1, max_wait=0), OSError()
    call = form(policy.replace(bulkhead=bulkhead, backoff=2), Service(error))
    outcomes, _ = await together(call, later(1, bulkhead(Service(Slow(5)))))
    assert outcomes[0] is error
    assert note_on(error).endswith("1 attempt in 2 s: the bulkhead is full")
    assert error.__context__ is None


@every_form
@pytest.mark.parametrize("own", [True, False])
async def test_only_other_guards_rejections_are_retried(form, own):
    bucket = TokenBucket(1, max_wait=0)
    service = Service(bucket.acquire_sync, "ok")
    if not own:
        bucket.try_acquire()
    guarded = retrying(on=Exception, limiter=bucket.take(1) if own else TokenBucket(100))
    outcome = await outcome_of(form(guarded, service))
    assert type(outcome) is (bide.RateLimitedError if own else str)
    assert own or service.times[1] >= 1, "its retry_after is a hint"


@every_form
async def test_a_hint_that_the_policy_accepts_is_awaited_though_it_is_above_max_pause(form):
    service = Service(Throttled(300), "ok")
    assert await form(policy.replace(limiter=TokenBucket(1), max_retry_after=600), service) == "ok"
    assert service.times[1] >= 300


@async_forms
async def test_other_calls_give_up_at_once_on_a_limiter_that_refuses_everyone(form):
    guarded = policy.replace(limiter=TokenBucket(1, burst=2))
    calls = (
        form(guarded, Service(Slow(1, Throttled(300)))),
        form(guarded, Service(Slow(2, OSError))),
    )
    outcomes, times = await together(*calls)
    assert times == near([1, 2])
    assert "rate limiter" in note_on(outcomes[1])


@pytest.mark.parametrize(("reader", "pause"), [(None, 0), (lambda error: 9, 9)])
async def test_the_limiter_reads_hints_as_its_policy_does(reader, pause):
    bucket = TokenBucket(1)
    await outcome_of(
        retrying(on=(), limiter=bucket, retry_after=reader).call(Service(Throttled(3)))
    )
    assert bucket.statistics().paused_for == near(pause)


@every_form
async def test_each_of_several_limiters_judges_an_error_for_itself(form):
    limiters = [TokenBucket(9, on=kind, penalty=5) for kind in (KeyError, Throttled)]
    breaker = CircuitBreaker()
    guarded = policy.replace(attempts=1, limiter=limiters, breaker=breaker)
    await outcome_of(form(guarded, Service(Throttled)))
    assert [each.statistics().paused_for for each in limiters] == near([0, 5])
    assert breaker.statistics().failures == 0


@async_forms
async def test_several_limiters_are_debited_at_one_instant(form):
    quick, slow, service = TokenBucket(1), TokenBucket(1, burst=9), Service()
    slow.pause(5)
    guarded = policy.replace(limiter=(quick, slow))
    await together(for_at_most(2, form(guarded, service)), *(form(guarded, service) for _ in "ab"))
    assert service.times == near([5, 6])


@async_forms
async def test_a_paused_tenant_does_not_block_a_shared_quota_and_keeps_its_seniority(form):
    shared, paused, other = TokenBucket(1), TokenBucket(100), TokenBucket(100)
    paused.pause(2.5)
    calls = [
        form(policy.replace(limiter=[own, shared]), Service()) for own in [paused] + [other] * 5
    ]
    assert (await together(*calls))[1] == pytest.approx([3, 0, 1, 2, 4, 5], abs=0.01)


async def test_a_call_that_needs_two_busy_limiters_is_not_starved():
    one, two = TokenBucket(1), TokenBucket(1)

    async def keep_busy(bucket):
        for _ in range(20):
            await bucket.acquire()

    both = policy.replace(limiter=[one, two])
    calls = keep_busy(one), later(0.5, keep_busy, two), later(0.7, both.call, Service())
    assert (await together(*calls))[1][2] < 4


@every_form
@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("last", ["ok", ValueError])
async def test_each_attempt_pays_a_charge_and_the_latest_is_settled_once(form, alone, last):
    tokens = SlidingWindow(1000, 60)
    charge = tokens.take(100)
    guarded = policy.replace(limiter=charge if alone else [TokenBucket(10), charge])
    await outcome_of(form(guarded, Service(OSError, last)))
    charge.settle(30)
    assert tokens.statistics().tokens == 870
    with pytest.raises(RuntimeError, match="once"):
        charge.settle(30)


async def test_a_charge_that_was_settled_in_its_block_or_never_paid_cannot_be_settled():
    charge = TokenBucket(1).take(5)
    with pytest.raises(RuntimeError, match="after the call is admitted"):
        charge.settle(1)
    async with charge:
        charge.settle(1)
    with pytest.raises(RuntimeError, match="once"):
        charge.settle(1)


async def test_a_retry_that_was_never_made_leaves_the_attempt_before_to_be_settled():
    tokens, breaker = SlidingWindow(1000, 60), CircuitBreaker()
    charge = tokens.take(100)
    guarded = policy.replace(limiter=charge, breaker=breaker, backoff=1)
    interruptions = later(0.5, tokens.pause, 2), later(2, breaker.force_open)
    await together(guarded.call(Service(OSError)), *interruptions)
    charge.settle(30)
    assert tokens.statistics().tokens == 970


async def test_a_caller_that_cannot_queue_may_use_what_the_waiters_leave_spare():
    shared, slow = TokenBucket(1, burst=5), TokenBucket(2)
    slow.try_acquire()
    waiter = policy.replace(limiter=[shared, slow])
    impatient = policy.replace(limiter=[shared, TokenBucket(1, max_wait=0)])
    outcomes, times = await together(waiter.call(Service()), later(0.1, impatient.call, Service()))
    assert (outcomes, times) == (["ok", "ok"], near([0.5, 0.1]))


@every_form
async def test_a_retry_does_not_wait_while_one_token_is_left(form):
    service = Service(OSError, "ok")
    assert await form(policy.replace(limiter=SlidingWindow(2, 10)), service) == "ok"
    assert service.times == near([0, 0])


async def test_a_caller_of_several_limiters_goes_after_a_waiter_that_has_yet_to_run():
    window, order = SlidingWindow(2, 10), []
    both = policy.replace(limiter=[window, SlidingWindow(2, 10)])
    await window.acquire(2)

    async def come_late():
        pass_time(10)
        await both.call(Service(lambda: order.append("newcomer")))

    await together(window(Service(lambda: order.append("waiter")))(), later(1, come_late))
    assert order == ["waiter", "newcomer"]
