import pytest

from bide import LimiterStatistics, SlidingWindow

from .support import later, near, pass_time, together


async def test_a_whole_quota_goes_at_once_yet_never_more_in_any_window():
    window = SlidingWindow(3, 10)
    assert window.statistics() == LimiterStatistics(rate=0.3, tokens=3, waiting=0, paused_for=0)
    _, times = await together(window.acquire(), *(later(9, window.acquire) for _ in range(6)))
    assert sorted(times) == near([0, 9, 9, 10, 19, 19, 20])


@pytest.mark.parametrize(("cost", "wait"), [(1, 0), (2, 7), (4, 7), (5, 8), (8, 9), (10, 9)])
async def test_a_cost_waits_for_just_enough_to_expire(cost, wait):
    window = SlidingWindow(10, 10)
    for _ in range(3):
        await window.acquire(3)
        pass_time(1)
    assert (await together(window.acquire(cost)))[1] == near([wait])


async def test_a_refusal_counts_the_whole_windows_that_the_queue_needs():
    window = SlidingWindow(3, 10, max_waiters=3)
    await window.acquire(3)
    pass_time(4)
    outcomes, times = await together(*map(window.acquire, (3, 3, 1, 2)))
    assert (times[:3], outcomes[3].retry_after) == (near([6, 16, 26]), near(26))


async def test_a_cost_above_the_limit_is_an_error():
    window = SlidingWindow(10, 1)
    for call in (window.take, window.try_acquire, window.acquire_sync):
        with pytest.raises(ValueError, match=r"cost.*at most 10.*11"):
            call(11)
    with pytest.raises(ValueError, match="cost"):
        await window.acquire(11)


async def test_a_waiter_whose_cost_the_limit_has_dropped_below_goes_alone():
    window = SlidingWindow(10, 10)
    await window.acquire()
    _, times = await together(window.acquire(10), later(1, window.set_rate, 5, 10))
    assert times[0] == near(10)


@pytest.mark.parametrize(
    ("after", "actual", "tokens"),
    [(4, 2, [8, 10]), (4, 0, [10, 10]), (4, 12, [-2, 4]), (10, 2, [10, 10]), (10, 7, [9, 9])],
)
async def test_a_refund_belongs_to_its_admission_and_a_surcharge_to_now(after, actual, tokens):
    window = SlidingWindow(10, 10)
    with window.take(6) as charge:
        pass_time(after)
    charge.settle(actual)
    seen = [window.statistics().tokens]
    pass_time(7)
    assert [*seen, window.statistics().tokens] == tokens


async def test_a_refund_that_comes_too_late_frees_nothing_of_a_later_window():
    window = SlidingWindow(10, 10)
    with window.take(6) as charge:
        pass_time(10)
    await window.acquire(10)
    charge.settle(0)
    assert window.statistics().tokens == 0


async def test_a_full_queue_refuses_nobody_while_there_is_enough_for_all():
    window = SlidingWindow(2, 10, max_waiters=1)
    await window.acquire(2)

    async def come_before_the_waiter_has_run():
        pass_time(10)
        await window.acquire()

    outcomes, times = await together(window.acquire(), later(1, come_before_the_waiter_has_run))
    assert (outcomes, times) == ([None, None], near([11, 11]))
