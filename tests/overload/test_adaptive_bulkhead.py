import itertools
import random

import anyio
import pytest

import bide
import bide.testing
from bide._guards.adaptive_bulkhead import LimitLearner
from bide.events import LimitChanged

from ..core.support import Throttled
from .support import at_once, call


async def test_bulkhead_cuts_once_per_episode_down_to_its_least(events):
    bulkhead = bide.AdaptiveBulkhead(on=Throttled, start=20, min_limit=3, name="db")
    await at_once(20, bulkhead, Throttled)
    assert events == [LimitChanged("db", "bulkhead", 20, 15)]
    for _ in range(20):
        await anyio.sleep(0.01)
        await call(bulkhead, Throttled)
    assert bulkhead.statistics() == bide.BulkheadStatistics(3, 0, 0)


async def test_bulkhead_is_not_moved_by_light_load_or_other_errors():
    bulkhead = bide.AdaptiveBulkhead(on=Throttled)
    for seconds in itertools.islice(itertools.cycle([0.01, 1]), 200):
        await call(bulkhead, seconds=seconds)
    await at_once(200, bulkhead, ValueError)
    assert bulkhead.limit == 20


async def test_bulkhead_grows_to_its_most_while_latency_holds():
    bulkhead = bide.AdaptiveBulkhead(max_limit=40)
    await at_once(800, bulkhead)
    assert bulkhead.limit == 40


async def test_an_attempt_timeout_is_overload():
    bulkhead = bide.AdaptiveBulkhead()
    with pytest.raises(bide.AttemptTimeoutError):
        await bide.retrying(on=(), attempt_timeout=1, bulkhead=bulkhead).call(anyio.sleep, 2)
    assert bulkhead.limit < 20


def test_the_default_start_keeps_within_the_bounds():
    assert bide.AdaptiveBulkhead(max_limit=8).limit == 8
    assert bide.AdaptiveBulkhead(min_limit=50).limit == 50


def next_limit(learner, latency):
    """Keep the bulkhead full of calls of this latency until the limit moves."""
    before = learner.limit
    for _ in range(1000):
        learner.saturated = True
        learner.succeeded(latency)
        if learner.limit != before:
            break
    return learner.limit


def measured():
    """At a limit of 20, having seen that an unloaded call takes 1 s."""
    learner = LimitLearner(20, 1, 100_000)
    assert [next_limit(learner, 1), next_limit(learner, 1)] == [10, 20]
    return learner


def test_a_dip_goes_on_until_calls_get_no_faster():
    learner = LimitLearner(32, 1, 1000)
    assert [next_limit(learner, latency) for latency in (4, 2, 1, 1)] == [16, 8, 4, 8]


@pytest.mark.parametrize(("latency", "limit"), [(1, 26), (1.3, 21.1), (2, 17), (5, 10)])
def test_the_limit_follows_latency_and_dips_when_that_leaps(latency, limit):
    assert next_limit(measured(), latency) == pytest.approx(limit, abs=0.1)


def test_the_limit_dips_again_now_and_then():
    learner = measured()
    limits = [next_limit(learner, 1.4) for _ in range(30)]
    falls = [later / earlier for earlier, later in itertools.pairwise(limits) if later < earlier]
    assert falls == [0.5]


def test_calls_admitted_under_the_old_limit_are_not_measured():
    learner = measured()
    for _ in range(10):
        learner.succeeded(100)
    assert next_limit(learner, 1) == pytest.approx(26)


def test_calls_that_take_no_time_let_the_limit_grow():
    learner = LimitLearner(20, 1, 1000)
    assert [next_limit(learner, 0) for _ in range(3)] == pytest.approx([10, 20, 26])


async def test_keyed_keeps_a_bulkhead_that_has_learned_something():
    keyed = bide.Keyed(lambda _: bide.AdaptiveBulkhead(on=Throttled), max_keys=2)
    await call(keyed["learned"], Throttled)
    for key in range(5):
        await call(keyed[key])
    assert "learned" in keyed


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ({"start": 50, "max_limit": 10}, "start"),
        ({"start": 2, "min_limit": 5}, "start"),
        ({"min_limit": 5, "max_limit": 2}, "max_limit"),
    ],
)
def test_bad_arguments_are_named(arguments, culprit):
    with pytest.raises((TypeError, ValueError), match=f"^{culprit} must"):
        bide.AdaptiveBulkhead(**arguments)


@pytest.mark.parametrize("kind", [bide.Bulkhead, lambda limit: bide.AdaptiveBulkhead(start=limit)])
async def test_lowering_a_limit_from_five_to_four_never_lets_more_run(kind):
    bulkhead, running = kind(5), []

    async def work():
        async with bulkhead:
            running.append(bulkhead.statistics().in_use)
            await anyio.sleep(1)

    async with anyio.create_task_group() as group:
        for _ in range(17):
            group.start_soon(work)
        await anyio.sleep(0.5)
        bulkhead.set_limit(4)
    assert (max(running[:5]), max(running[5:]), len(running)) == (5, 4, 17)


def goodput(bulkhead, dependency, seconds, timeout=1):
    """Successes and timeouts a second, for 60 workers."""
    policy, counts = bide.retrying(on=(), attempt_timeout=timeout, bulkhead=bulkhead), [0, 0]

    async def work():
        while True:
            try:
                await policy.call(dependency)
                counts[0] += 1
            except bide.AttemptTimeoutError:
                counts[1] += 1

    async def main():
        with anyio.move_on_after(seconds):
            async with anyio.create_task_group() as group:
                for _ in range(60):
                    group.start_soon(work)

    bide.testing.run(main)
    return [count / seconds for count in counts]


@pytest.mark.parametrize(("share", "timeout"), [(0.02, 1), (0.02, 5), (0.2, 1)])
def test_calls_that_hang_whatever_the_load_leave_the_limit_alone(share, timeout):
    rng = random.Random(1)

    async def dependency():
        await anyio.sleep(1000 if rng.random() < share else 0.2)

    fixed = 20 * (1 - share) / (share * timeout + (1 - share) * 0.2)  # what Bulkhead(20) gives
    assert goodput(bide.AdaptiveBulkhead(), dependency, 20, timeout)[0] > 0.9 * fixed


def test_timeouts_that_load_causes_cut_the_limit():
    """The dependency shrinks from 20 workers to 2, which finish abandoned calls too."""
    bulkhead, free_at = bide.AdaptiveBulkhead(), [0.0] * 20

    async def dependency():
        now = anyio.current_time()
        workers = range(20 if now < 3 else 2)
        first = min(workers, key=free_at.__getitem__)
        free_at[first] = max(free_at[first], now) + 0.2
        await anyio.sleep_until(free_at[first])

    goodput(bulkhead, dependency, 60)
    assert bulkhead.limit <= 6
    assert max(free_at) < 61


def test_a_dip_is_brief_only_if_latencies_are_steady():
    lengths = []
    for latencies in ([1], [0.5, 1.5]):
        learner, limits = LimitLearner(10, 1, 1000), []
        for latency in itertools.islice(itertools.cycle(latencies), 150):
            learner.saturated = True
            learner.succeeded(latency)
            limits.append(learner.limit)
        lengths.append(limits.count(5))
    assert lengths == [20, 50]
