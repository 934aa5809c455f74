import anyio
import pytest

import bide
import bide.testing
from bide import fallback

from .support import Service, Slow, decorator_forms, for_at_most, group, later, outcome_of


def stale(error):
    return "stale"


@decorator_forms
@pytest.mark.parametrize(
    ("outcome", "expected"),
    [("ok", "ok"), (OSError, "stale"), (group(OSError()), "stale"), (error := KeyError(), error)],
)
async def test_it_answers_for_the_errors_in_on(form, outcome, expected):
    assert await outcome_of(form(fallback(stale, on=OSError), Service(outcome))) == expected


async def test_the_handler_gets_the_error_and_the_arguments():
    error = OSError()

    def handler(*args, **kwargs):
        return args, kwargs

    async def async_handler(*args, **kwargs):
        return args, kwargs

    def fetch(*args, **kwargs):
        raise error

    async def async_fetch(*args, **kwargs):
        raise error

    expected = (error, 1), {"b": 2}
    assert fallback(handler, on=OSError)(fetch)(1, b=2) == expected
    for each in (handler, async_handler):
        assert await fallback(each, on=OSError)(async_fetch)(1, b=2) == expected


@decorator_forms
async def test_a_handlers_error_keeps_the_original(form):
    service = Service(original := OSError())
    error = await outcome_of(form(fallback(lambda _: 1 / 0, on=Exception), service))
    assert (type(error), error.__context__) == (ZeroDivisionError, original)


async def test_it_answers_for_a_policy_that_gave_up_and_for_an_open_breaker():
    service = Service(OSError)
    policy = bide.retrying(on=OSError, backoff=0, breaker=bide.CircuitBreaker(consecutive=2))
    call = fallback(type, on=(OSError, bide.RejectedError))(policy(service))
    assert [await call(), await call(), service.calls] == [OSError, bide.CircuitOpenError, 2]


async def test_a_cancellation_is_not_answered_even_in_disguise():
    answer = fallback(stale, on=BaseException)
    assert await for_at_most(1, answer(Service(Slow(9)))()) == "cancelled"

    @answer
    async def disguise():
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError

    with pytest.raises(OSError):
        await for_at_most(1, disguise())


async def test_misuse_is_not_hidden():
    with pytest.raises(TypeError, match="plain handler"):
        fallback(Service(), on=OSError)(Service().blocking)
    with pytest.raises(TypeError, match="returned an awaitable"):
        fallback(lambda error: anyio.sleep(0), on=OSError)(Service(OSError).blocking)()
    with pytest.raises(TypeError, match="returned an awaitable"):
        fallback(stale, on=Exception)(bide.retrying(on=())(lambda: anyio.sleep(0)))()


def during_an_outage():
    """A policy whose breaker is open for 5 s."""
    policy = bide.retrying(on=OSError, breaker=bide.CircuitBreaker(consecutive=1, open_for=5))
    with pytest.raises(OSError), policy.breaker:
        raise OSError
    return policy


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("on", "expected", "waits"),
    [
        (bide.RejectedError, "stale", False),
        (lambda error: isinstance(error, bide.CircuitOpenError), "stale", False),
        (KeyError, "ok", True),
        (lambda error: error.response.status_code == 404, "ok", True),
    ],
)
def test_a_call_waits_for_a_breaker_unless_there_is_an_answer(is_async, on, expected, waits):
    with bide.testing.instant():
        policy, service = during_an_outage(), Service()
        inner = fallback(stale, on=ZeroDivisionError)
        call = fallback(stale, on=on)(inner(policy(service if is_async else service.blocking)))
        assert (anyio.run(call) if is_async else call()) == expected
        assert (service.elapsed() >= 4) == waits


@pytest.mark.parametrize("where", ["in the handler", "afterwards", "in a task that goes on"])
async def test_a_call_that_the_fallback_would_not_answer_for_still_waits(where):
    call, answers = during_an_outage()(Service()), []

    async def ask(*_):
        answers.append(await later(1, call))

    @fallback(ask, on=Exception)
    async def function():
        if where == "in the handler":
            raise KeyError
        if where == "in a task that goes on":
            tasks.start_soon(ask)

    async with anyio.create_task_group() as tasks:
        await function()
        if where == "afterwards":
            await ask()
    assert answers == ["ok"]
