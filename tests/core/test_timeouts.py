import anyio
import pytest

import bide
from bide import AttemptTimeoutError, TotalTimeoutError, retrying

from .support import (
    Service,
    Slow,
    async_forms,
    blocking_forms,
    every_form,
    for_at_most,
    near,
    note_on,
    outcome_of,
    pass_time,
    together,
)

HANG = Slow(1000)


@async_forms
async def test_a_timed_out_attempt_is_retried_if_on_accepts_it(form):
    service = Service(HANG)
    policy = retrying(on=TimeoutError, attempts=3, backoff=1, attempt_timeout=2, total_timeout=60)
    error = await outcome_of(form(policy, service))
    assert type(error) is AttemptTimeoutError
    assert str(error) == "attempt 3 was cut short by attempt_timeout=2"
    assert "3 attempts in 8 s" in note_on(error)
    assert service.times == near([0, 3, 6])


@async_forms
async def test_otherwise_its_note_says_how_to_have_it_retried(form):
    service = Service(HANG)
    error = await outcome_of(form(retrying(on=ConnectionError, attempt_timeout=2), service))
    assert (type(error), service.calls) == (AttemptTimeoutError, 1)
    assert "add TimeoutError to `on`" in note_on(error)


@async_forms
@pytest.mark.parametrize("attempt_timeout", [None, 4])
async def test_total_timeout_cuts_an_attempt_short(form, attempt_timeout):
    service = Service(Slow(1, OSError), HANG)
    policy = retrying(on=OSError, backoff=1, total_timeout=5, attempt_timeout=attempt_timeout)
    error = await outcome_of(form(policy, service))
    assert type(error) is TotalTimeoutError
    assert isinstance(error, TimeoutError)
    assert "2 attempts in 5 s: total_timeout" in note_on(error)


@async_forms
async def test_total_timeout_cuts_queueing_short(form):
    bulkhead, service = bide.Bulkhead(1), Service(Slow(1, first := OSError()))
    policy = retrying(on=OSError, backoff=1, total_timeout=5, bulkhead=bulkhead)
    hog, newcomer = bulkhead(Service(Slow(9))), Service()
    outcomes, times = await together(form(policy, service), hog(), form(policy, newcomer))
    assert list(map(type, outcomes)) == [TotalTimeoutError, str, TotalTimeoutError]
    assert (outcomes[0].__cause__, outcomes[2].__cause__) == (first, None)
    assert "1 attempt in" in note_on(outcomes[0])
    assert times == near([5, 10, 5])


@async_forms
async def test_total_timeout_cuts_before_retry_short(form):
    service = Service(OSError)
    policy = retrying(on=OSError, total_timeout=5, before_retry=lambda _: anyio.sleep_forever())
    error = await outcome_of(form(policy, service))
    assert type(error) is OSError
    assert "1 attempt in 5 s: total_timeout" in note_on(error)


@every_form
async def test_no_attempt_starts_after_the_deadline(form):
    service = Service(OSError)
    policy = retrying(on=OSError, total_timeout=5, before_retry=lambda _: pass_time(6))
    assert "total_timeout" in note_on(await outcome_of(form(policy, service)))
    assert service.calls == 1


@async_forms
async def test_the_bodys_own_timeout_error_is_not_relabelled(form):
    own = TimeoutError()
    policy = retrying(on=(), attempt_timeout=2, total_timeout=5)
    assert await outcome_of(form(policy, Service(Slow(1, own)))) is own
    assert await outcome_of(form(policy, Service(lambda: pass_time(9) or own))) is own


@async_forms
async def test_a_timeout_that_cleanup_turns_into_another_error_is_still_one(form):
    async def disguise():
        try:
            await anyio.sleep_forever()
        finally:
            raise ConnectionError

    error = await outcome_of(form(retrying(on=ConnectionError, attempt_timeout=1), disguise))
    assert (type(error), type(error.__cause__)) == (AttemptTimeoutError, ConnectionError)


@every_form
async def test_a_body_that_finished_late_keeps_its_result(form):
    assert await form(retrying(on=(), total_timeout=1), Service(lambda: pass_time(2) or 7)) == 7


@blocking_forms
async def test_blocking_code_is_not_interrupted_but_not_retried_either(form):
    service = Service(Slow(9, OSError))
    error = await outcome_of(form(retrying(on=OSError, total_timeout=5), service))
    assert type(error) is OSError
    assert "1 attempt in 9 s: total_timeout" in note_on(error)


@async_forms
async def test_an_enclosing_deadline_is_obeyed_and_not_second_guessed(form):
    service = Service(OSError)
    assert await for_at_most(5, form(retrying(on=OSError, backoff=60), service)) == "cancelled"
    assert service.elapsed() == near(5)


async def test_time_left():
    seen = []
    async for attempt in retrying(on=OSError, backoff=1, attempt_timeout=4, total_timeout=6):
        async with attempt:
            seen.append(attempt.time_left)
            await anyio.sleep(2)
            seen.append(attempt.time_left)
            if attempt.number == 1:
                raise OSError
    assert seen == near([4, 2, 3, 1])
    for attempt in retrying(on=(), total_timeout=6):
        with attempt:
            pass_time(2)
            assert attempt.time_left == near(4)
            pass_time(9)
            assert attempt.time_left == 0


@async_forms
async def test_queueing_is_not_timed_as_the_call(form):
    bucket, breaker = bide.TokenBucket(1), bide.CircuitBreaker(slow_after=2, consecutive=1)
    bucket.pause(10)
    policy = retrying(on=(), attempt_timeout=2, limiter=bucket, breaker=breaker)
    assert await form(policy, Service(Slow(1))) == "ok"
    assert breaker.state == "closed"


@async_forms
async def test_an_error_grouped_with_the_timeouts_cancellation_is_not_lost(form):
    async def fail_in_cleanup():
        try:
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class() as cancelled:
            raise BaseExceptionGroup("", [cancelled, KeyError()]) from None

    error = await outcome_of(form(retrying(on=(), attempt_timeout=1), fail_in_cleanup))
    assert list(map(type, error.exceptions)) == [KeyError]


@async_forms
async def test_an_error_of_shielded_work_that_outlasts_the_timeout_is_not_relabelled(form):
    service = Service(Slow(3, own := ValueError()))

    async def shielded():
        with anyio.CancelScope(shield=True):
            await service()

    assert await outcome_of(form(retrying(on=(), attempt_timeout=1), shielded)) is own
