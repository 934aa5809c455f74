import dataclasses
import functools
import random
import threading
import traceback
import weakref
from datetime import timedelta

import anyio
import pytest

import bide

from ..core.support import Service, Slow, for_at_most, later, near, outcome_of, pass_time, together
from ..threads.support import PATIENCE, in_thread, join, wait_until

sharing = bide.cached(on=OSError, stale_for=0)
keeping = bide.cached(on=OSError, fresh_for=3600, stale_for=0)


@pytest.fixture(params=["async", "blocking"])
def wrap(request):
    def wrap(service, **options):
        if request.param == "async":
            return bide.cached(on=OSError, **options)(service)
        blocking = bide.cached(on=OSError, **options)(service.blocking)
        return lambda: later(0, blocking)

    return wrap


async def test_a_thousand_overlapping_calls_make_one():
    service, answers = Service(Slow(1, "first"), "second"), []
    read = sharing(service)

    async def ask():
        answers.append(await read())

    async with anyio.create_task_group() as group:
        for _ in range(1000):
            group.start_soon(ask)
    assert (answers, service.calls, await read()) == (["first"] * 1000, 1, "second")


async def test_an_error_is_shared_and_not_kept():
    service = Service(Slow(1, OSError), "ok")
    read = keeping(service)
    errors, _ = await together(*(read() for _ in range(50)))
    assert errors == [errors[0]] * 50
    assert len(traceback.extract_tb(errors[0].__traceback__)) < 15
    assert (await read(), service.calls) == ("ok", 2)


async def test_a_result_is_fresh_and_then_stale_and_then_gone(wrap, events):
    service = Service(None, OSError)
    read = wrap(service, fresh_for=10, stale_for=timedelta(minutes=1))
    for seconds, calls in [(0, 1), (9, 1), (2, 2), (58, 3)]:
        pass_time(seconds)
        assert (await read(), service.calls) == (None, calls)
    pass_time(2)
    assert isinstance(await outcome_of(read()), OSError)
    assert [type(event) for event in events] == [bide.events.FallbackUsed] * 2


async def test_a_stale_result_stands_in_for_a_rejection_but_not_for_any_error(wrap):
    read = wrap(Service("old", bide.CircuitOpenError(), KeyError, "new", OSError), stale_for=None)
    outcomes = [await outcome_of(read()) for _ in range(5)]
    assert isinstance(outcomes.pop(2), KeyError)
    assert outcomes == ["old", "old", "new", "new"]


async def test_a_cancelled_caller_takes_nobody_with_it():
    service = Service(Slow(5))
    read = sharing(service)
    outcomes, times = await together(for_at_most(1, read()), read())
    assert (outcomes, times, service.calls) == (["cancelled", "ok"], near([1, 5]), 1)


async def test_the_call_is_cancelled_with_its_last_caller():
    service = Service(Slow(5))
    read = sharing(service)
    await together(for_at_most(1, read()), for_at_most(2, read()))
    assert (service.running, service.elapsed()) == (0, near(2))
    assert await read() == "ok"


async def test_a_function_may_call_itself_with_the_same_key():
    @sharing
    async def read():
        return await read() if tries.pop() else "ok"

    tries = [False, True]
    assert await read() == "ok"


@dataclasses.dataclass(frozen=True)
class Query:
    limit: object


def test_equal_arguments_of_different_types_share_nothing():
    echo = keeping(lambda *args, **kwargs: repr((args, kwargs)))
    values = [1, True, 1.0, "1", b"1", None, (), (int, 1), (bool, True)]
    for shape in (lambda x: x, lambda x: (x,), lambda x: frozenset([(x,)]), Query):
        for value in map(shape, values):
            assert echo(value) == repr(((value,), {}))
            assert echo(x=value) == repr(((), {"x": value}))
            assert echo(("x", value)) == repr(((("x", value),), {}))


def test_the_spelling_of_a_call_does_not_matter():
    @keeping
    @bide.retrying(on=OSError)
    def read(a, b=2, *, c=3, d=[]):  # noqa: B006
        return object()

    assert len({read(1), read(1, 2), read(b=2, a=1), read(1, c=3)}) == 1
    assert len({read(1), read(1, 3), read(1, c=2), read(2, 1)}) == 4


def test_a_decorator_that_adds_an_argument_does_not_confuse_the_key():
    def read(connection, x=5, y=7):
        return x, y

    connected = keeping(functools.wraps(read)(lambda *args: read(None, *args)))
    assert (connected(1), connected(1, 5)) == ((1, 7), (1, 5))


@pytest.mark.parametrize("key", [None, lambda self, sku: sku])
@pytest.mark.parametrize("kind", [{}, {"frozen": True}, {"slots": True}])
def test_methods_of_different_objects_share_nothing(key, kind):
    @dataclasses.dataclass(**kind)
    class Shop:
        name: int = dataclasses.field(compare=False)

        @bide.cached(on=OSError, fresh_for=3600, stale_for=0, key=key)
        def stock(self, sku):
            return [self.name]

    assert [Shop(name).stock("a") for name in range(20)] == [[name] for name in range(20)]
    shop = Shop(1)
    assert shop.stock("a") is shop.stock("a")


def test_unhashable_arguments_need_a_key():
    with pytest.raises(TypeError, match=r"unhashable type: 'list'.*key="):
        keeping(lambda items: 0)([1])
    read = bide.cached(on=(), fresh_for=60, stale_for=0, key=tuple)(sorted)
    assert read([1]) is read([1])


@pytest.mark.parametrize("expire", [False, True])
async def test_memory_is_bounded(expire):
    @bide.cached(on=OSError, stale_for=10, max_keys=1000 if expire else 5)
    def read(number):
        alive.add(value := Query(number))
        return value

    alive = weakref.WeakSet()
    for number in range(100):
        pass_time(2.1 * expire)
        read(number)
    assert {each.limit for each in alive} == set(range(95, 100))


@pytest.mark.parametrize("interrupted", [False, True])
def test_threads_share_a_call_and_outlive_its_interrupt(interrupted, monkeypatch):
    calls, waiting, go = [], [], threading.Event()
    parker = bide._runtime.BLOCKING.parker
    monkeypatch.setattr(bide._runtime.BLOCKING, "parker", lambda: waiting.append(1) or parker())

    @keeping
    def read():
        calls.append(1)
        assert go.wait(PATIENCE)
        if interrupted and len(calls) == 1:
            raise KeyboardInterrupt
        return "ok"

    first = in_thread(read)
    wait_until(lambda: calls)
    others = [in_thread(read) for _ in range(8)]
    wait_until(lambda: len(waiting) == 8)
    go.set()
    assert (join(*others), len(calls)) == (["ok"] * 8, 1 + interrupted)
    assert isinstance(first.exception(PATIENCE), KeyboardInterrupt) == interrupted


@pytest.mark.parametrize("seed", range(20))
async def test_every_answer_is_for_its_key_and_young_enough(seed):
    rng, running, clock = random.Random(seed), set(), Service().elapsed

    @bide.cached(on=OSError, fresh_for=1, stale_for=3, max_keys=2)
    async def read(key):
        assert key not in running
        running.add(key)
        try:
            await anyio.sleep(rng.random() * 2)
        finally:
            running.remove(key)
        if rng.random() < 0.5:
            raise OSError
        return key, clock()

    async def ask(key):
        await anyio.sleep(rng.random() * 20)
        with anyio.move_on_after(rng.random() * 3):
            if not isinstance(outcome := await outcome_of(read(key)), OSError):
                assert outcome[0] == key
                assert clock() - outcome[1] < 4

    async with anyio.create_task_group() as group:
        for _ in range(40):
            group.start_soon(ask, rng.randrange(3))
    assert not running


async def within(seconds, read):
    with bide.deadline(seconds):
        return await read()


@pytest.mark.parametrize("first", [Slow(5), Slow(0.5, OSError)])
async def test_the_first_callers_deadline_is_not_that_of_the_others(first):
    service = Service(first, Slow(5))
    read = sharing(bide.retrying(on=OSError, backoff=2)(service))
    outcomes, times = await together(within(1, read), within(3, read), read())
    assert isinstance(outcomes[0], OSError)
    assert (type(outcomes[1]), outcomes[2], times[1]) == (bide.TotalTimeoutError, "ok", near(3))
    assert service.calls <= 3


async def test_a_call_waits_for_a_breaker_only_if_no_stale_result_can_stand_in():
    service, breaker = (
        Service("old", OSError, "new"),
        bide.CircuitBreaker(consecutive=1, open_for=5),
    )

    @bide.cached(on=OSError, stale_for=60)
    @bide.retrying(on=OSError, breaker=breaker)
    async def read(key):
        return await service()

    assert [await read("a"), await read("a"), await read("a")] == ["old"] * 3
    assert service.elapsed() == 0
    assert (await read("b"), service.elapsed()) == ("new", near(5))


def test_a_function_that_is_sent_to_another_process_starts_with_no_results():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Shop:
        @keeping
        def stock(self):
            return object()

    shop = Shop()
    before = shop.stock()
    copy = cloudpickle.loads(cloudpickle.dumps(Shop.stock))
    assert copy(shop) is copy(shop) is not before
    assert shop.stock() is before
