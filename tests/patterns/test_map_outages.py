"""A batch on the default policy, through outages and spent quotas, on virtual time."""

import collections
import itertools
import math

import anyio
import pytest

import bide
import bide.testing

from ..core.support import Stopwatch, http_error, near, pass_time


class Api:
    """Takes a second for a call. It is down for a span of time, and has a quota for each window."""

    def __init__(self, *, down=(0, 0), quota=math.inf, window=3600, hints=True):
        self.elapsed = Stopwatch()
        self.done = collections.Counter()
        self._down, self._quota, self._window, self._hints = down, quota, window, hints
        self._used = collections.Counter()

    def serve(self, item):
        now = self.elapsed()
        if self._down[0] <= now < self._down[1]:
            raise ConnectionError
        if self._used[now // self._window] >= self._quota:
            reset = str(math.ceil(self._window - now % self._window))
            raise http_error(429, {"retry-after": reset} if self._hints else {})
        self._used[now // self._window] += 1
        self.done[item] += 1
        return item

    async def __call__(self, item):
        await anyio.sleep(1)
        return self.serve(item)


TROUBLES = {
    "outage": ({"down": (3, 603)}, 680),
    "outage from the start": ({"down": (0, 600)}, 680),
    "quota": ({"quota": 60}, 3700),
    "quota without a hint": ({"quota": 60, "hints": False}, 3800),
}


@pytest.mark.parametrize(("concurrency", "tiers"), [(4, None), (16, (["a", "b"], ["c"]))])
@pytest.mark.parametrize("trouble", TROUBLES)
async def test_no_item_is_lost_or_done_twice(trouble, concurrency, tiers):
    settings, limit = TROUBLES[trouble]
    api = Api(**settings)
    ask = bide.policy(on=ConnectionError, pool=tiers and bide.Pool(*tiers))(api)
    async with bide.map(ask, range(100), concurrency=concurrency) as results:
        assert sorted([result.value async for result in results]) == list(range(100))
    assert api.done == dict.fromkeys(range(100), 1)
    assert api.elapsed() < limit + 100 / concurrency


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_lone_thread_loses_only_the_items_that_show_the_outage(trouble):
    def serve(item):
        pass_time(1)
        return api.serve(item)

    with bide.testing.instant():
        api = Api(**TROUBLES[trouble][0])
        ask = bide.policy(on=ConnectionError)(serve)
        with bide.map(ask, range(100), concurrency=1, max_wait=None) as results:
            failed = [result.item for result in results if result.error]
    assert len(failed) <= (3 if "outage" in trouble else 0)
    assert api.done == {item: 1 for item in range(100) if item not in failed}


async def run_until_it_stops(ask, **options):
    seen, items = [], itertools.count()
    with pytest.raises(bide.TotalTimeoutError, match="max_wait") as caught:
        async with bide.map(ask, items, **options) as results:
            async for result in results:
                seen.append(result)
    assert sorted([each.item for each in seen] + results.unfinished) == list(range(next(items)))
    return seen, caught.value


@pytest.mark.parametrize("max_wait", [10, 600])
async def test_an_outage_without_end_stops_the_batch_and_fails_no_item(max_wait):
    api = Api(down=(3, math.inf))
    ask = bide.policy(on=ConnectionError, name="api")(api)
    seen, error = await run_until_it_stops(ask, max_wait=max_wait)
    assert [each.error for each in seen] == [None] * 32
    assert (api.elapsed(), "'api'" in str(error)) == (near(3 + max_wait), True)


async def test_a_quota_that_is_spent_for_a_day_stops_the_batch_at_once():
    api = Api(quota=50, window=86_400)
    seen, _ = await run_until_it_stops(bide.policy(on=ConnectionError)(api))
    assert 50 <= len(seen) < 60
    assert api.elapsed() < 10


async def test_one_item_that_is_told_to_wait_a_day_only_fails_itself():
    @bide.policy(on=ConnectionError)
    async def ask(item):
        await anyio.sleep(1)
        if item % 50 == 7:
            raise http_error(429, {"retry-after": "86400"})

    async with bide.map(ask, range(1000)) as results:
        assert [each.item async for each in results if each.error] == list(range(7, 1000, 50))


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_items_that_always_fail_end_as_failures_and_hold_up_nothing(concurrency):
    @bide.policy(on=ConnectionError)
    async def ask(item):
        await anyio.sleep(1)
        if item % 20 == 19:
            raise ConnectionError

    elapsed = Stopwatch()
    async with bide.map(ask, range(200), concurrency=concurrency) as results:
        assert [each.item async for each in results if each.error] == list(range(19, 200, 20))
    assert elapsed() < 30 + 300 / concurrency


async def test_a_queue_behind_slow_calls_is_no_stall():
    ask = bide.policy(on=OSError, bulkhead=bide.Bulkhead(1))(anyio.sleep)
    async with bide.map(ask, [100] * 3, max_wait=10) as results:
        assert [each.error async for each in results] == [None] * 3


async def test_a_fallback_around_the_batch_does_not_stop_its_items_waiting():
    @bide.fallback(type, on=Exception)
    async def job():
        async with bide.map(bide.policy(on=OSError)(Api(down=(0, 100))), range(40)) as results:
            return [each.error async for each in results]

    assert await job() == [None] * 40


async def numbers(amount):
    for number in range(amount):
        yield number


@pytest.mark.parametrize(
    ("concurrency", "length", "items", "ordered"),
    [(16, 40, range, False), (4, 40, numbers, False), (16, 100, range, True)],
)
async def test_a_run_of_bad_items_does_not_stall_the_batch(concurrency, length, items, ordered):
    bad, done, running, peak = range(50, 50 + length), [], set(), 0

    @bide.policy(on=ConnectionError)
    async def ask(item):
        await anyio.sleep(0.1)
        if item in bad:
            raise ConnectionError
        done.append(item)

    async def watched(item):
        nonlocal peak
        running.add(item)
        peak = max(peak, len(running))
        try:
            await ask(item)
        finally:
            running.remove(item)

    elapsed = Stopwatch()
    async with bide.map(watched, items(400), concurrency=concurrency, ordered=ordered) as results:
        assert sorted([each.item async for each in results if each.error]) == list(bad)
    assert sorted([*done, *bad]) == list(range(400))
    assert elapsed() < 90
    assert peak <= concurrency + 3


async def test_a_bad_item_that_probes_an_outage_does_not_hide_the_recovery():
    api = Api(down=(0, 60))

    @bide.policy(on=ConnectionError)
    async def ask(item):
        if item == 16:
            raise ConnectionError
        await api(item)

    async with bide.map(ask, range(17)) as results:
        assert [each.item async for each in results if each.error] == [16]
    assert api.elapsed() < 80
