import anyio
import pytest

import bide
from bide import fallback

from .support import Service, Slow, decorator_forms, for_at_most, group, outcome_of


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
