import threading
from datetime import timedelta

import anyio
import pytest

import bide

from .support import Stopwatch, for_at_most, later, near, pass_time, together

DOUBLING = bide.Exponential(1, 100, jitter="none")


async def async_steps(delays):
    async for delay in delays:
        yield delay


async def blocking_steps(delays):
    def steps():  # a plain `for` in a coroutine refuses to wait
        yield from delays

    for delay in steps():
        yield delay


@pytest.fixture(params=[async_steps, blocking_steps])
def walk(request):
    async def walk(delays, bodies=None):
        """Return what each step yielded. `bodies` says what to do after which step, from 1."""
        yielded, slept = [], Stopwatch()
        async for delay in request.param(delays):
            assert slept() == near(delay)
            yielded.append(delay)
            (bodies or {}).get(len(yielded), lambda: None)()
            slept = Stopwatch()
        assert slept() == 0, "no sleep after the last step"
        return yielded

    return walk


@pytest.mark.parametrize(
    ("backoff", "limits", "expected"),
    [
        (DOUBLING, {"attempts": 4}, [0, 1, 2, 4]),
        (DOUBLING, {"attempts": 1}, [0]),
        (DOUBLING, {"total_timeout": 5}, [0, 1, 2]),
        (DOUBLING, {"total_timeout": timedelta(seconds=7)}, [0, 1, 2, 4]),
        ([3, timedelta(seconds=1), 0], {}, [0, 3, 1, 0]),
        ([], {}, [0]),
        (2, {"attempts": 3}, [0, 2, 2]),
    ],
    ids=str,
)
async def test_steps(walk, backoff, limits, expected):
    assert await walk(bide.delays(backoff, **limits)) == expected


async def test_the_body_counts_towards_total_timeout(walk):
    delays = bide.delays(1, total_timeout=5)
    pass_time(60)  # but not the time before the first step
    assert await walk(delays, {2: lambda: pass_time(3.5)}) == [0, 1]


async def test_a_loop_that_ended_stays_so_until_it_is_reset(walk):
    delays = bide.delays([1, 9, 1], total_timeout=5, reset_after=20)
    assert await walk(delays) == [0, 1]
    assert await walk(delays) == []
    pass_time(30)
    assert await walk(delays) == []
    delays.reset()
    assert await walk(delays) == [1]


async def test_reset_restarts_the_schedule_and_the_count(walk):
    delays = bide.delays(DOUBLING, attempts=3)
    delays.reset()  # too early to change anything
    assert await walk(delays, {3: delays.reset}) == [0, 1, 2, 1, 2, 4]


async def test_a_connection_that_outlives_total_timeout_after_a_reset_is_reconnected(walk):
    delays = bide.delays(DOUBLING, total_timeout=5)

    def stay_connected():
        delays.reset()
        pass_time(3600)

    assert await walk(delays, {2: stay_connected}) == [0, 1, 1, 2]


@pytest.mark.parametrize(("lasts", "expected"), [(9, [0, 1, 2]), (10.1, [0, 1, 2, 1, 2, 4])])
async def test_reset_after_a_long_pass(walk, lasts, expected):
    delays = bide.delays(DOUBLING, attempts=3, reset_after=10)
    assert await walk(delays, {3: lambda: pass_time(lasts)}) == expected


async def test_a_long_sleep_is_not_a_long_pass(walk):
    assert await walk(bide.delays(DOUBLING, attempts=4, reset_after=0.5)) == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("hints", "expected"),
    [
        ([5], [0, 5, 2]),
        ([0.5], [0, 1, 2]),
        ([timedelta(seconds=5), 3, None], [0, 5, 2]),
        ([60], [0]),
    ],
)
async def test_a_hint_is_a_floor_under_the_next_sleep(walk, hints, expected):
    delays = bide.delays(DOUBLING, attempts=3, total_timeout=30)
    assert await walk(delays, {1: lambda: [delays.hint(hint) for hint in hints]}) == expected


async def test_a_hint_before_the_first_step_is_kept(walk):
    delays = bide.delays([1])
    delays.hint(4)
    assert await walk(delays) == [0, 4]


async def test_a_one_shot_schedule_works_but_cannot_be_reset(walk):
    delays = bide.delays(iter([1, 2]))
    assert await walk(delays) == [0, 1, 2]
    with pytest.raises(TypeError, match="one-shot"):
        delays.reset()


async def test_by_default_it_is_endless():
    steps = []

    async def poll():
        async for delay in bide.delays():
            steps.append(delay)

    assert await for_at_most(300, poll()) == "cancelled"
    assert len(steps) > 30
    assert 5 < max(steps) <= 10


async def test_each_sleep_is_an_event(walk, events):
    delays = bide.delays(DOUBLING, attempts=3, name="feed")
    await walk(delays, {2: lambda: delays.hint(7)})
    scheduled = bide.events.DelayScheduled
    assert events == [scheduled("feed", 1, 1, "backoff"), scheduled("feed", 2, 7, "hint")]


async def test_no_step_is_made_once_stop_is_set(walk):
    stop = threading.Event()
    assert await walk(bide.delays(DOUBLING, stop=stop), {2: stop.set}) == [0, 1]
    assert await walk(bide.delays(DOUBLING, stop=stop)) == []
    with pytest.raises(TypeError, match="stop must be an event"):
        bide.delays(stop=True)


@pytest.mark.parametrize("kind", [anyio.Event, threading.Event])
async def test_stop_ends_a_sleep(kind):
    async def loop():
        return [delay async for delay in bide.delays(100, stop=stop)]

    stop = kind()
    (slept, _), (ended, _) = await together(loop(), later(1, stop.set))
    assert (slept, ended) == ([0], pytest.approx(1, abs=0.03))


def test_stop_ends_the_sleep_of_a_thread():
    stop, slept = threading.Event(), []
    for delay in bide.delays(3600, stop=stop):
        slept.append(delay)
        threading.Timer(0.01, stop.set).start()
    assert slept == [0]


@pytest.mark.parametrize("seconds", [0, 5])
async def test_a_deadline_raises(walk, seconds):
    elapsed = Stopwatch()
    with pytest.raises(bide.TotalTimeoutError), bide.deadline(seconds):
        await walk(bide.delays(DOUBLING))
    assert elapsed() == near(seconds)


async def test_inside_an_attempt_it_is_the_attempt_that_times_out():
    async def poll():
        async for _ in bide.delays(DOUBLING):
            if bide.current_attempt().number == 2:
                return elapsed()

    elapsed, policy = Stopwatch(), bide.retrying(on=TimeoutError, attempt_timeout=5, backoff=0)
    assert await policy.call(poll) == near(5)


async def test_a_loop_outlives_a_deadline_that_ends_with_its_block():
    async def loop():
        slept.extend([delay async for delay in bide.delays([10])])

    slept = []
    async with anyio.create_task_group() as group:
        with bide.deadline(5):
            group.start_soon(loop)
            await anyio.sleep(1)
    assert slept == [0, 10]
