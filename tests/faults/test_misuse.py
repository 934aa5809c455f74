"""Code that bide cannot protect is told so."""

import ast
import contextlib
import functools
import warnings

import anyio
import pytest

import bide
from bide import retrying

from ..core.support import Service, guard_forms

WRAPPERS = {
    "policy": lambda: retrying(on=OSError),
    "guarded policy": lambda: retrying(on=OSError, breaker=bide.CircuitBreaker()),
    "breaker": bide.CircuitBreaker,
    "bucket": lambda: bide.TokenBucket(100),
    "bulkhead": lambda: bide.Bulkhead(1),
    "fallback": lambda: bide.fallback(lambda error: None, on=OSError),
}
wrappers = pytest.mark.parametrize("make", WRAPPERS.values(), ids=WRAPPERS)
real_loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@contextlib.contextmanager
def connection():
    yield


@contextlib.asynccontextmanager
async def async_connection():
    yield


def rows():
    yield


async def async_rows():
    yield


class ServerStream:
    """Like a streaming call of grpcio, which fails only when it is read."""

    def __iter__(self):
        return self

    def __next__(self):
        raise OSError

    def add_done_callback(self, callback): ...
    def cancel(self): ...
    def code(self): ...
    def initial_metadata(self): ...
    def is_active(self): ...
    def time_remaining(self): ...


@wrappers
@pytest.mark.parametrize(
    "fn",
    [connection, async_connection, lambda: rows(), lambda: async_rows()],
    ids=["contextmanager", "asynccontextmanager", "generator", "async generator"],
)
def test_a_decorator_refuses_work_that_runs_after_the_call(make, fn):
    with pytest.raises(TypeError, match="after the call"):
        make()(fn)()


@pytest.mark.parametrize("fn", [connection, async_connection, lambda: ServerStream()])
def test_call_sync_refuses_work_that_runs_after_the_call(fn):
    with pytest.raises(TypeError, match="after the call"):
        retrying(on=OSError).call_sync(fn)


@wrappers
def test_a_function_may_still_return_an_open_file_or_an_iterator(make):
    with make()(lambda: open(__file__))() as file:
        assert file.readline()
    assert list(make()(lambda: iter([1]))()) == [1]
    with retrying(on=OSError).call_sync(open, __file__) as file:
        assert file.readline()


@wrappers
def test_a_function_may_still_use_up_the_generator_that_it_wraps(make):
    def listed():
        return list(rows())

    listed.__wrapped__ = rows  # as `functools.wraps` leaves it
    assert make()(listed)() == [None]


def complaints(main, backend):
    """The warnings and the error that running `main` gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            anyio.run(main, backend=backend)
        except (TypeError, RuntimeError) as error:
            return [str(error)]
    return [str(warning.message) for warning in caught]


async def plain_for_over_a_policy():
    for attempt in retrying(on=OSError, backoff=10):
        with attempt:
            await anyio.sleep(0)
            if attempt.number == 1:
                raise OSError


async def plain_for_over_delays():
    for _ in bide.delays(10, attempts=2):
        await anyio.sleep(0)


@real_loops
@pytest.mark.parametrize("main", [plain_for_over_a_policy, plain_for_over_delays])
def test_a_plain_for_in_a_coroutine_says_to_write_async_for(main, backend):
    [complaint] = complaints(main, backend)
    assert "async for" in complaint


CELL = """
for attempt in bide.retrying(on=OSError, backoff=0.001):
    with attempt:
        if attempt.number == 1:
            raise OSError
steps = 0
for _ in bide.delays(0.001, attempts=2):
    steps += 1
"""


@real_loops
def test_a_plain_for_works_in_a_notebooks_cell(backend):
    names = {"bide": bide}

    async def kernel():
        exec(compile(CELL, "<cell>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)

    assert complaints(kernel, backend) == []
    assert (names["attempt"].number, names["steps"]) == (2, 2)


@guard_forms
@pytest.mark.parametrize("base", [bide.TokenBucket, bide.SlidingWindow])
async def test_an_override_of_acquire_is_used_or_refused(form, base):
    seen = []
    try:

        class Counting(base):
            async def acquire(self, cost=1):
                seen.append(cost)
                await super().acquire(cost)

            def acquire_sync(self, cost=1):
                seen.append(cost)
                super().acquire_sync(cost)

        await form(Counting(10, 1), Service())
    except TypeError as refusal:
        assert "acquire" in str(refusal)
    else:
        assert seen == [1]


@wrappers
def test_a_function_may_open_something_and_return_the_generator_that_reads_it(make):
    opened = []

    def download():
        opened.append("response")
        return rows()

    assert list(make()(download)()) == [None]
    assert opened == ["response"]


@wrappers
@pytest.mark.parametrize("fn", [rows, async_rows, connection])
def test_a_generator_function_behind_another_decorator_is_refused(make, fn):
    @functools.wraps(fn)
    def logged():
        repr(fn)
        return fn()

    with pytest.raises(TypeError, match="after the call"):
        make()(logged)()
