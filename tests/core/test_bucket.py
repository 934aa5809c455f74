import pytest

from bide import LimiterStatistics, TokenBucket, _runtime

from .support import Stopwatch, later, near, pass_time, together


async def admissions(bucket, *costs):
    return (await together(*map(bucket.acquire, costs)))[1]


async def test_a_hundred_a_minute_never_means_two_hundred_in_the_first():
    assert await admissions(TokenBucket(100, per=60), *[1] * 101) == near(
        [0.6 * n for n in range(101)]
    )


async def test_an_idle_bucket_saves_up_its_burst_and_no_more():
    bucket = TokenBucket(2, burst=3)
    for _ in range(2):
        assert bucket.statistics() == LimiterStatistics(rate=2, tokens=3, waiting=0, paused_for=0)
        assert await admissions(bucket, *[1] * 5) == near([0, 0, 0, 0.5, 1])
        pass_time(100)


async def test_a_cost_above_burst_goes_when_the_bucket_is_full_and_leaves_debt():
    bucket = TokenBucket(1, burst=2)
    assert await admissions(bucket, 1, 10) == near([0, 1])
    assert bucket.statistics().tokens == near(-8)
    assert await admissions(bucket, 1) == near([9])


async def test_a_large_cost_is_not_starved_by_small_ones():
    times = await admissions(TokenBucket(1, burst=10), 10, 1, 10, 1, 1)
    assert times == near([0, 1, 11, 12, 13])


async def test_a_blocked_loop_releases_no_burst():
    bucket = TokenBucket(10)
    _, times = await together(*(bucket.acquire() for _ in range(5)), later(0.05, pass_time, 5))
    assert times[:5] == pytest.approx([0, 5.05, 5.15, 5.25, 5.35], abs=0.01)


async def test_a_backlog_gets_the_full_rate_although_timers_are_coarse(monkeypatch):
    park = _runtime.FakeClock.park
    monkeypatch.setattr(
        _runtime.FakeClock,
        "park",
        lambda clock, parker, timeout, certain: park(clock, parker, timeout + 0.004, certain),
    )
    bucket, elapsed = TokenBucket(1000), Stopwatch()

    async def work():
        for _ in range(100):
            await bucket.acquire()

    await together(work(), work(), work())
    assert 0.289 <= elapsed() <= 0.305


async def test_a_crumb_of_deficit_is_admitted():
    bucket = TokenBucket(1, burst=3, max_wait=0)
    for _ in range(30):
        await bucket.acquire(0.1)
    assert not bucket.try_acquire(0.001)


async def test_a_pause_saves_up_no_burst_but_pays_off_debt():
    bucket = TokenBucket(2, burst=5)
    bucket.pause(10)
    assert await admissions(bucket, 1, 1, 1) == near([10, 10.5, 11])
    pass_time(100)
    await bucket.acquire(25)
    bucket.pause(4)
    assert bucket.statistics().tokens == near(-12)
    assert await admissions(bucket, 1) == near([10.5])


async def test_a_refusal_counts_the_pause_the_queue_and_the_cost():
    bucket = TokenBucket(2, burst=4, max_waiters=1)
    bucket.pause(10)
    outcomes, times = await together(bucket.acquire(3), bucket.acquire(9))
    assert (times[0], outcomes[1].retry_after) == near((11, 13))


async def test_set_rate_keeps_what_was_earned_at_the_old_rate():
    bucket = TokenBucket(1, burst=10)
    await bucket.acquire(10)
    pass_time(4)
    bucket.set_rate(2)
    pass_time(1)
    assert bucket.statistics().tokens == near(6)


@pytest.mark.parametrize(("actual", "tokens"), [(500, -499), (4000, -3999), (5000, -4999), (0, 1)])
async def test_settle_refunds_or_charges_the_difference(actual, tokens):
    bucket = TokenBucket(10_000, per=60)
    async with bucket.take(4000) as charge:
        charge.settle(actual)
    assert bucket.statistics().tokens == near(tokens)


async def test_a_refund_is_kept_above_burst_up_to_rate():
    bucket, charges = TokenBucket(6000, per=60), []
    for _ in range(2):
        with bucket.take(4000) as charge:
            charges.append(charge)
        pass_time(60)
    for charge, tokens in zip(charges, [3501, 6000], strict=True):
        charge.settle(500)
        pass_time(1)
        assert bucket.statistics().tokens == near(tokens)
    bucket.set_rate(100, per=60)
    assert bucket.statistics().tokens == near(100)


async def test_a_refund_lets_a_waiter_go():
    bucket = TokenBucket(1)
    with bucket.take(100) as charge:
        pass
    _, times = await together(bucket.acquire(), later(2, charge.settle, 5))
    assert times == near([5, 2])


async def test_reserving_too_much_wastes_no_quota():
    bucket, elapsed, times = TokenBucket(60_000, per=60), Stopwatch(), []

    async def work():
        for _ in range(20):
            async with bucket.take(4000) as charge:
                times.append(elapsed())
                await later(3, charge.settle, 500)

    await together(*(work() for _ in range(15)))
    assert 200 * 500 / (times[260] - times[60]) == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize(
    ("cost", "rate", "wait"), [(1, 1, 4), (20, 1, 18), (20, 100, 4), (6, 0.5, 8), (6, 1, 4)]
)
async def test_the_rest_of_a_pause_pays_off_debt_at_a_new_rate(cost, rate, wait):
    bucket = TokenBucket(2)
    bucket.pause(50)
    await bucket.acquire(cost)
    bucket.pause(4)
    bucket.pause(5)
    pass_time(1)
    bucket.set_rate(1000)
    bucket.set_rate(rate)
    assert await admissions(bucket, 1, 1) == near([wait, wait + 1 / rate])


async def test_what_a_pause_could_not_keep_does_not_come_back_at_a_new_rate():
    bucket = TokenBucket(1)
    with bucket.take(1) as charge:
        bucket.pause(10)
    charge.settle(6)
    assert bucket.statistics().tokens == near(-4)
    bucket.set_rate(0.5)
    assert bucket.statistics().tokens == near(-4)


async def test_a_rate_that_is_set_in_a_pause_is_per_its_period():
    bucket = TokenBucket(2)
    await bucket.acquire(20)
    bucket.pause(4)
    bucket.set_rate(60, per=60)
    assert await admissions(bucket, 1) == near([20])
