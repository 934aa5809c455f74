"""Retrying without guards."""

import dataclasses
import functools
import inspect
import typing
from datetime import timedelta

import anyio
import pytest

import bide
from bide import GaveUpError, TryAgain, retrying

from .support import (
    Service,
    Slow,
    Throttled,
    async_forms,
    async_loop,
    every_form,
    function_forms,
    group,
    near,
    note_on,
    outcome_of,
    together,
)

policy = retrying(on=OSError, backoff=1)


@every_form
@pytest.mark.parametrize("failures", [0, 1, 3])
async def test_it_retries_on_the_schedule_until_a_success(form, failures):
    service = Service(*[OSError] * failures, "ok")
    assert await form(retrying(on=OSError, backoff=[1, 0, timedelta(0, 4)]), service) == "ok"
    assert service.gaps == near([1, 0, 4][:failures])
    assert service.elapsed() == service.times[-1]


@every_form
@pytest.mark.parametrize(
    ("settings", "attempts", "note"),
    [
        ({}, 5, "5 attempts in 4 s: no attempts are left"),
        ({"attempts": 1}, 1, "1 attempt in 0 s: no attempts are left"),
        ({"attempts": None, "backoff": [1] * 7}, 8, "8 attempts in 7 s: the backoff schedule ran"),
        ({"total_timeout": 5, "backoff": [1, 2, 4]}, 3, "3 attempts in 3 s: total_timeout"),
    ],
)
async def test_giving_up_raises_the_last_error_itself(form, settings, attempts, note):
    errors = [OSError(n) for n in range(attempts)]
    service = Service(*errors)
    error = await outcome_of(form(policy.replace(**settings), service))
    assert error is errors[-1]
    assert note_on(error).startswith(f"bide gave up after {note}")
    assert error.__context__ is None
    assert (service.calls, service.elapsed()) == (attempts, service.times[-1])


async def test_the_default_backoff_is_exponential_with_full_jitter():
    assert retrying(on=OSError).explain() == policy.replace(backoff=bide.Exponential()).explain()


async def test_an_error_keeps_its_own_notes_and_gets_only_one_more():
    error = OSError()
    error.add_note("mine")
    for attempts in (2, 3):
        await outcome_of(policy.replace(attempts=attempts).call(Service(error)))
    assert error.__notes__[0] == "mine"
    assert ["3 attempts" in note for note in error.__notes__[1:]] == [True]


@every_form
async def test_a_frozen_error_gets_its_note_too(form):
    @dataclasses.dataclass(frozen=True)
    class Frozen(OSError):
        pass

    assert "5 attempts" in note_on(await outcome_of(form(policy, Service(Frozen))))


@every_form
@pytest.mark.parametrize("failures", [0, 1])
async def test_an_error_that_on_rejects_passes_through_untouched(form, failures):
    error = ValueError()
    service = Service(*[OSError] * failures, error)
    assert await outcome_of(form(policy, service)) is error
    assert service.calls == failures + 1
    assert not hasattr(error, "__notes__")
    assert error.__context__ is None


@pytest.mark.parametrize(
    "on",
    [
        (OSError, KeyError),
        [OSError, KeyError],
        {OSError, KeyError},
        OSError | KeyError,
        typing.Union[OSError, KeyError],  # noqa: UP007
        ((OSError,), [KeyError | BrokenPipeError]),
        lambda error: isinstance(error, OSError | KeyError),
        (OSError, lambda error: isinstance(error, KeyError)),
    ],
)
async def test_forms_of_on(on):
    service = Service(ConnectionError, KeyError, group(OSError(), group(KeyError())), ValueError)
    with pytest.raises(ValueError):
        await retrying(on=on).call(service)
    assert service.calls == 4


@every_form
@pytest.mark.parametrize(
    ("on", "error", "calls"),
    [
        ((), OSError(), 1),
        (OSError, group(OSError(), group(OSError())), 2),
        (OSError, group(OSError(), group(ValueError())), 1),
        (lambda error: error.errno == 1, group(OSError(1, "")), 2),
        (ExceptionGroup, group(ValueError()), 2),
    ],
)
async def test_a_group_matches_when_all_its_leaves_do(form, on, error, calls):
    service = Service(error)
    assert await outcome_of(form(retrying(on=on, attempts=2), service)) is error
    assert service.calls == calls


@every_form
@pytest.mark.parametrize("on", [BaseException, lambda error: pytest.fail("was asked")])
async def test_only_exceptions_reach_on(form, on):
    service = Service(SystemExit)
    with pytest.raises(SystemExit):
        await form(retrying(on=on), service)
    assert service.calls == 1


@every_form
async def test_a_broken_predicate_loses_neither_the_error_nor_a_slot(form):
    bulkhead, original = bide.Bulkhead(1), OSError()
    broken = retrying(on=lambda e: e.nope, bulkhead=bulkhead, breaker=bide.CircuitBreaker())
    error = await outcome_of(form(broken, Service(original)))
    assert (type(error), error.__context__) == (AttributeError, original)
    assert bulkhead.statistics().in_use == 0


@async_forms
async def test_each_use_has_fresh_state(form):
    services = [Service(Slow(0.1, OSError)) for _ in range(10)]
    await together(*(form(policy, service) for service in services))
    assert [service.calls for service in services] == [5] * 10


async def test_what_an_attempt_knows():
    errors, seen = [OSError(), OSError()], []
    service = Service(*errors, "ok")
    async for attempt in policy:
        async with attempt as entered:
            seen.append((entered.number, attempt.last_error, attempt.time_left))
            await service()
    assert seen == [(1, None, None), (2, errors[0], None), (3, errors[1], None)]


@pytest.mark.parametrize("error", [ValueError, OSError])
async def test_the_block_itself_raises_so_a_break_cannot_swallow_the_error(error):
    with pytest.raises(error):
        async for attempt in policy.replace(attempts=1):
            async with attempt:
                raise error
            break


@pytest.mark.parametrize("settings", [{}, {"attempt_timeout": 5, "breaker": bide.CircuitBreaker()}])
async def test_a_plain_with_works_in_the_async_loop(settings):
    service = Service(OSError, Slow(9, OSError), "ok")
    async for attempt in policy.replace(**settings):
        with attempt:
            await service()
    assert service.times == near([0, 1, 7 if settings else 11])


@function_forms
async def test_until_retries_on_a_result(form):
    service = Service(None, OSError, 0, 7)
    assert await form(policy.replace(until=bool), service) == 7
    assert service.gaps == near([1, 1, 1])


@function_forms
async def test_running_out_on_until(form):
    error = await outcome_of(form(policy.replace(until=bool, attempts=2), Service(None, [])))
    assert (type(error), error.result, error.attempts) == (GaveUpError, [], 2)
    assert "no attempts are left" in note_on(error)


@function_forms
async def test_an_error_of_until_is_not_retried(form):
    service = Service()
    with pytest.raises(AttributeError):
        await form(retrying(on=Exception, until=lambda result: result.nope), service)
    assert service.calls == 1


@every_form
@pytest.mark.parametrize("wrap", [lambda error: error, group], ids=["bare", "in a group"])
async def test_try_again(form, wrap):
    service = Service(wrap(TryAgain()), wrap(TryAgain(timedelta(seconds=5))))
    error = await outcome_of(form(retrying(on=(), attempts=3, backoff=1), service))
    assert (type(error), error.result, error.attempts) == (GaveUpError, None, 3)
    assert service.gaps[0] == near(1)
    assert 5 <= service.gaps[1] <= 10


@every_form
@pytest.mark.parametrize(("retry_exhausted", "calls"), [(True, 27), (False, 3)])
async def test_nested_policies(form, retry_exhausted, calls):
    layer = policy.replace(attempts=3, retry_exhausted=retry_exhausted)
    service = Service(OSError)
    error = await outcome_of(form(layer, Service(layer(layer(service.blocking)))))
    assert service.calls == calls
    assert "3 attempts" in note_on(error)


@pytest.mark.parametrize(("link", "calls"), [("cause", 5), ("group", 5), ("context", 25)])
async def test_an_exhausted_error_is_known_as_a_cause_but_not_as_a_context(link, calls):
    service = Service(OSError)

    async def translate():
        try:
            await policy.call(service)
        except OSError as error:
            if link == "cause":
                raise ConnectionError from error
            raise group(error) if link == "group" else ConnectionError from None

    error = await outcome_of(policy.replace(retry_exhausted=False).call(translate))
    assert service.calls == calls
    assert ("inner policy" in note_on(error)) == (calls == 5)


async def test_a_cycle_of_causes_does_not_hang():
    error = OSError()
    error.__cause__ = error
    assert await policy.replace(retry_exhausted=False).call(Service(error, "ok")) == "ok"


@every_form
async def test_before_retry_runs_before_each_backoff(form):
    errors, seen = [OSError(), Throttled(2), OSError()], []
    service = Service(*errors)

    def hook(event):
        seen.append((event.attempt, event.error, event.cause))
        assert service.elapsed() == service.times[-1]

    await outcome_of(form(policy.replace(attempts=3, before_retry=hook), service))
    assert seen == [(1, errors[0], "backoff"), (2, errors[1], "hint")]


@async_forms
@pytest.mark.parametrize(("takes", "retry_at"), [(0.5, 1), (3, 3)])
async def test_an_async_before_retry_is_awaited_as_part_of_the_backoff(form, takes, retry_at):
    service = Service(OSError, "ok")
    await form(policy.replace(before_retry=lambda event: anyio.sleep(takes)), service)
    assert service.times == near([0, retry_at])


@every_form
async def test_an_error_of_before_retry_propagates_with_the_one_that_it_replaced(form):
    service = Service(original := OSError())

    def hook(event):
        raise PermissionError

    error = await outcome_of(form(policy.replace(before_retry=hook), service))
    assert (type(error), error.__context__, service.calls) == (PermissionError, original, 1)


async def test_before_retry_can_stop_the_call_by_raising_its_error():
    def hook(event):
        raise event.error

    error = await outcome_of(async_loop(policy.replace(before_retry=hook), Service(OSError)))
    assert (type(error), error.__context__) == (OSError, None)


async def test_replace_changes_only_what_it_is_given():
    bucket = bide.TokenBucket(1, 100, burst=9)
    original = retrying(on=OSError, attempts=2, backoff=0, limiter=bucket, name="a")
    derived, services = original.replace(attempts=3), [Service(OSError), Service(OSError)]
    await together(original.call(services[0]), derived.call(services[1]))
    assert [service.calls for service in services] == [2, 3]
    assert bucket.statistics().tokens == near(4)
    assert derived.name == "a"
    with pytest.raises(AttributeError):
        derived.name = "b"


@pytest.mark.parametrize("protect", [policy, policy.replace(total_timeout=9), bide.Bulkhead(1)])
async def test_decorated_functions_keep_their_arguments_and_metadata(protect):
    def blocking(a, *, fn=1):
        """Text."""
        return a, fn

    async def awaited(a, *, fn=1):
        return a, fn

    blocking.tag = "kept"
    wrapped = protect(blocking)
    assert wrapped(1, fn=2) == await protect(awaited)(1, fn=2) == (1, 2)
    assert policy.call_sync(blocking, 1, fn=2) == await policy.call(awaited, 1, fn=2) == (1, 2)
    assert (wrapped.__name__, wrapped.__doc__, wrapped.tag) == ("blocking", "Text.", "kept")
    assert inspect.signature(wrapped) == inspect.signature(blocking)
    assert inspect.iscoroutinefunction(protect(awaited))


async def test_every_kind_of_callable_is_protected():
    service = Service(*[OSError, "ok"] * 8)

    class Client:
        @policy
        async def method(self):
            return await service()

        @policy
        @classmethod
        async def of_class(cls):
            return await service()

        @policy
        @staticmethod
        async def static():
            return await service()

    async def later():
        await anyio.lowlevel.checkpoint()
        return await service()

    class Awaitable:
        def __await__(self):
            return later().__await__()

    for call in (
        Client().method,
        Client.of_class,
        Client().static,
        policy(functools.partial(Service.__call__, service)),
        policy(functools.partial(service)),
        lambda: policy.call(lambda: service()),
        lambda: policy.call(Awaitable),
    ):
        assert await call() == "ok"
    assert policy(functools.partial(service.blocking))() == "ok"
    assert not hasattr(policy(service), "times"), "a copy of the object's state would go stale"


@pytest.mark.parametrize("settings", [{}, {"breaker": bide.CircuitBreaker()}])
def test_stop_iteration_passes_through_blocking_code(settings):
    with pytest.raises(StopIteration):
        policy.replace(**settings)(lambda: next(iter(())))()
