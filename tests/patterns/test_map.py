"""`bide.map` on tasks, on virtual time."""

import asyncio
import contextvars
import itertools
import random
import weakref

import anyio
import pytest

import bide

from ..core.support import Stopwatch, near


async def nap(seconds):
    await anyio.sleep(seconds)
    return seconds


async def slowly(items, gap=0):
    for item in items:
        await anyio.sleep(gap)
        yield item


def noting(taken, items):
    for item in items:
        taken.append(item)
        yield item


async def collect(fn, items, **options):
    async with bide.map(fn, items, **options) as results:
        found = [result async for result in results]
    assert results.unfinished == []
    return found


@pytest.mark.parametrize("source", [list, iter, slowly])
@pytest.mark.parametrize(("ordered", "expected"), [(False, [1, 2, 3]), (True, [3, 1, 2])])
async def test_results_come_as_they_finish_or_in_order(source, ordered, expected):
    results = await collect(nap, source([3, 1, 2]), ordered=ordered)
    assert [(each.item, each.value, each.error) for each in results] == [
        (item, item, None) for item in expected
    ]
    assert await collect(nap, source([])) == []


async def test_an_error_is_a_result_and_the_batch_goes_on():
    async def invert(number):
        return 1 / number

    bad, good = await collect(invert, [0, 2])
    assert (good.index, repr(good)) == (1, "Result(item=2, value=0.5)")
    with pytest.raises(ZeroDivisionError) as caught:
        _ = bad.value
    assert caught.value is bad.error


@pytest.mark.parametrize("source", [list, slowly])
async def test_concurrency_is_reached_and_not_passed(source):
    elapsed = Stopwatch()
    await collect(nap, source([1] * 100), concurrency=10)
    assert elapsed() == near(10)


@pytest.mark.parametrize("source", [iter, slowly])
@pytest.mark.parametrize(("ordered", "most"), [(False, 9), (True, 300)])
async def test_an_endless_source_is_read_only_a_little_ahead(source, ordered, most):
    taken = []
    items = source(noting(taken, itertools.chain([100], itertools.repeat(0))))
    async with bide.map(nap, items, concurrency=4, ordered=ordered) as results:
        await anext(results)
        await anyio.sleep(1000)
    assert len(results.unfinished) + 1 == len(taken) <= most


async def test_items_and_values_are_let_go_once_handed_over():
    class Thing:
        pass

    async def make(item):
        alive.add(value := Thing())
        return value

    def things():
        for _ in range(500):
            alive.add(thing := Thing())
            yield thing

    alive = weakref.WeakSet()
    async with bide.map(make, things(), concurrency=2) as results:
        assert max([len(alive) async for _ in results]) <= 12


async def test_a_source_may_wait_for_the_consumer():
    send, receive = anyio.create_memory_object_stream(10)
    with send, receive:
        send.send_nowait(3)
        async with bide.map(nap, receive) as results:
            async for result in results:
                send.send_nowait(result.value - 1) if result.value else send.close()
    assert result.value == 0


async def test_a_source_with_a_task_group_is_closed_after_a_break():
    log = []

    async def source():
        async with anyio.create_task_group():
            try:
                while True:
                    yield 1
            except GeneratorExit:
                await anyio.sleep(1)
                log.append("closed")

    async with bide.map(nap, source()) as results:
        await anext(results)
    assert log == ["closed"]


@pytest.mark.parametrize("source", [iter, slowly])
async def test_a_failing_source_raises_after_the_results_of_what_it_gave(source):
    seen = []
    with pytest.raises(ZeroDivisionError):
        async with bide.map(nap, source(2 / n for n in (1, 2, 0, 4))) as results:
            async for result in results:
                seen.append(result.value)
    assert (seen, results.unfinished) == ([1, 2], [])


@pytest.mark.parametrize("ordered", [False, True])
async def test_stop_on_hands_over_what_finished_and_then_raises(ordered):
    async def work(seconds):
        if await nap(seconds) == 3:
            raise PermissionError

    seen, elapsed = [], Stopwatch()
    with pytest.raises(PermissionError):
        async with bide.map(work, [9, 1, 3, 2], ordered=ordered, stop_on=OSError) as results:
            async for result in results:
                seen.append(result.item)
    assert (seen, results.unfinished, elapsed()) == ([1, 2], [9, 3], near(3))


async def test_an_error_of_the_consumer_comes_out_bare_and_the_rest_can_be_drained():
    with pytest.raises(KeyError):
        async with bide.map(nap, [1, 9, 2, 3]) as results:
            await anext(results)
            await anyio.sleep(5)
            raise KeyError
    assert results.unfinished == [9, 2, 3]
    assert ([each.value for each in results.drain()], results.unfinished) == ([2, 3], [9])


async def test_system_exit_in_an_item_reaches_the_consumer():
    async def leave(item):
        raise SystemExit(item)

    with pytest.raises(SystemExit):
        await collect(leave, [1, 2])


async def test_a_cancellation_that_nobody_asked_for_fails_only_its_item():
    async def work(item):
        if item == 1:
            raise asyncio.CancelledError

    results = await collect(work, range(3), concurrency=1)
    assert [type(each.error) for each in results] == [type(None), RuntimeError, type(None)]


async def test_each_item_has_its_own_copy_of_the_context():
    variable = contextvars.ContextVar("variable")

    async def work(item):
        before = variable.get()
        variable.set(item)
        await anyio.sleep(1)
        return before, variable.get()

    variable.set("outside")
    results = await collect(work, range(5), concurrency=2, ordered=True)
    assert [each.value for each in results] == [("outside", item) for item in range(5)]


async def test_a_map_in_a_generator_can_be_closed_by_another_task():
    async def values():
        async with bide.map(nap, [1, 2, 50]) as results:
            async for result in results:
                yield result.value

    generator, elapsed = values(), Stopwatch()
    with anyio.move_on_after(10):
        assert await anext(generator) == 1
    async with anyio.create_task_group() as group:
        group.start_soon(generator.aclose)
    assert elapsed() == near(1)


async def test_a_consumer_may_time_out_its_own_wait_and_go_on():
    seen = []
    async with bide.map(nap, [1, 1, 1], concurrency=1) as results:
        while len(seen) < 3:
            with anyio.move_on_after(0.25):
                seen.append(await anext(results))
    assert [each.index for each in seen] == [0, 1, 2]


async def test_several_tasks_may_consume():
    async def consume():
        async for result in results:
            seen.append(result.index)
            await anyio.sleep(2)

    seen = []
    results = bide.map(nap, [1] * 20, concurrency=2)
    async with results, anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(consume)
    assert sorted(seen) == list(range(20))


async def test_a_slow_item_is_not_ended_by_max_wait():
    assert [each.value for each in await collect(nap, [100], max_wait=1)] == [100]


async def test_the_wrong_form_is_named():
    with pytest.raises(TypeError, match="is async: use `async with"), bide.map(nap, [1]):
        pass
    results = bide.map(lambda item: nap(item), [1])
    with pytest.raises(TypeError, match="returned an awaitable"), results:
        list(results)
    with pytest.raises(TypeError, match="use a plain `with`"):
        await collect(str, [1])
    with pytest.raises(TypeError, match="inside its block"):
        await anext(bide.map(nap, [1]))
    with pytest.raises(TypeError, match="async items"), bide.map(str, slowly([1])):
        pass
    with pytest.raises(TypeError, match="runs once"), results:
        pass


@pytest.mark.parametrize(
    "bad",
    [{"fn": 1}, {"items": 1}, {"concurrency": 0}, {"stop_on": 1}, {"max_wait": -1}, {"ordered": 1}],
    ids=lambda bad: next(iter(bad)),
)
def test_a_bad_argument_names_itself(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))} must"):
        bide.map(**{"fn": nap, "items": [], **bad})


@pytest.mark.parametrize("seed", range(40))
async def test_each_item_is_run_once_and_is_in_one_result_or_unfinished(seed):
    rng = random.Random(seed)
    taken, begun, seen = [], [], []
    ordered, concurrency, leave_after = rng.random() < 0.5, rng.randint(1, 6), rng.randint(1, 60)

    async def work(item):
        begun.append(item)
        await anyio.sleep(rng.choice([0, 0, 1, 2, 8]))
        if (luck := rng.random()) < 0.2:
            raise PermissionError if luck < 0.01 else ValueError
        return -item

    items = rng.choice([iter, slowly])(range(30))
    items = noting(taken, items) if hasattr(items, "__next__") else _anoting(taken, items)
    batch = bide.map(work, items, concurrency=concurrency, ordered=ordered, stop_on=OSError)
    try:
        with anyio.move_on_after(rng.randint(1, 80)):
            async with batch as results:
                async for result in results:
                    seen.append(result)
                    if len(seen) == leave_after:
                        break
                    await anyio.sleep(rng.choice([0, 0, 3]))
    except PermissionError:
        pass
    seen += results.drain() if rng.random() < 0.5 else []
    done = [each.item for each in seen]
    assert sorted(done + results.unfinished) == taken
    assert begun == taken[: len(begun)]
    assert all(each.error or each.value == -each.item for each in seen)
    assert not ordered or done == sorted(done)


async def _anoting(taken, items):
    try:
        async for item in items:
            taken.append(item)
            yield item
    finally:
        await items.aclose()
