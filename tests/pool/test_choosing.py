from collections import Counter

import anyio
import pytest

import bide
from bide import Pool, retrying

from ..core.support import (
    Service,
    Slow,
    Stopwatch,
    async_forms,
    every_form,
    hedged_forms,
    later,
    near,
    outcome_of,
    pass_time,
    together,
)
from .support import Targets, steadily


def states(pool):
    return {each.target: each.state for each in pool.statistics()}


@every_form
async def test_equal_targets_take_turns(form):
    targets, policy = Targets(a="a", b="b", c="c"), retrying(on=OSError, pool=Pool(["a", "b", "c"]))
    assert Counter([await form(policy, targets) for _ in range(30)]) == {"a": 10, "b": 10, "c": 10}


async def test_a_loops_attempt_has_the_target():
    async for attempt in bide.policy(on=OSError, pool=Pool(["a"], ["b"])):
        async with attempt:
            if attempt.target == "a":
                raise OSError
    assert (attempt.number, attempt.target) == (2, "b")


@every_form
async def test_a_retry_goes_at_once_to_a_new_target_and_backs_off_before_a_repeat(form):
    service = Service(OSError)
    targets = Targets(a=service, b=service, c=service)
    policy = retrying(on=OSError, backoff=[1, 2, 4, 8], pool=Pool(["a", "b", "c"]))
    assert type(await outcome_of(form(policy, targets))) is OSError
    assert service.times == near([0, 0, 0, 1, 3])
    assert (len(set(targets.picked[:3])), len(set(targets.picked[3:]))) == (3, 2)


@async_forms
async def test_retries_back_off_in_a_blip_that_all_targets_share(form):
    service = Service(lambda: "ok" if service.elapsed() > 1 else OSError())
    targets = Targets(**dict.fromkeys("abcde", service))
    policy = retrying(on=OSError, backoff=0.4, pool=Pool(list("abcde")))
    outcomes, _ = await together(*(form(policy, targets) for _ in range(20)))
    assert outcomes.count("ok") >= 19


@every_form
@pytest.mark.parametrize(
    ("attempts", "times"), [({}, [0] * 5 + [1, 2, 3, 4]), ({"attempts": 5}, [0] * 5)]
)
async def test_failovers_leave_an_unset_attempts_its_whole_backoff(form, attempts, times):
    service = Service(OSError)
    await outcome_of(
        form(bide.policy(on=OSError, backoff=1, pool=Pool(range(5)), **attempts), service)
    )
    assert service.times == near(times)


@pytest.mark.parametrize("fault", [OSError, Slow(3600), Slow(1)], ids=["dead", "hung", "slow"])
async def test_a_bad_target_gets_few_calls_and_comes_back_by_itself(fault):
    well = Slow(0.02)
    targets = Targets(a=well, b=well, c=well)
    policy = bide.policy(on=OSError, attempt_timeout=2, pool=Pool(["a", "b", "c"]))
    await steadily(2, policy.call, targets)
    targets.set(a=fault)
    assert set(await steadily(10, policy.call, targets)) == {"ok"}
    assert targets["a"].calls <= 8
    targets.set(a=well)
    await steadily(6, policy.call, targets)
    await steadily(3, policy.call, targets)
    assert targets.picked[-60:].count("a") == 20


async def test_an_idle_target_is_preferred():
    targets = Targets(a=Slow(1), b=Slow(1))
    policy = retrying(on=OSError, pool=Pool(["a", "b"]))
    await together(*(policy.call(targets) for _ in range(20)))
    assert targets["a"].calls == targets["b"].calls == 10


async def test_a_target_that_only_refuses_loses_its_turns():
    targets = Targets(revoked=PermissionError, good=Slow(0.02))
    policy = retrying(on=ConnectionError, pool=Pool(["revoked", "good"]))
    await steadily(10, policy.call, targets)
    assert targets["revoked"].calls <= 12


async def test_a_target_that_often_fails_fast_is_not_forgiven_for_each_lucky_probe():
    well = Slow(0.03)
    flaky = Service(*[OSError, *[well] * 6] * 50)
    policy = retrying(on=OSError, pool=Pool(["a", "b", "c"]))
    await steadily(10, policy.call, Targets(a=flaky, b=well, c=well), rate=50)
    assert flaky.calls < 60


async def test_targets_that_are_all_flaky_all_stay_in_use():
    targets = Targets(**{name: Service(*[OSError, OSError, "ok"] * 400) for name in "abc"})
    await steadily(10, bide.policy(on=OSError, pool=Pool(list("abc"))).call, targets)
    assert min(Counter(targets.picked).values()) > len(targets.picked) / 6


async def test_a_few_healthy_targets_among_many_dead_get_the_calls():
    pool = Pool(range(100))

    @retrying(on=OSError, attempts=None, backoff=0.01, pool=pool)
    async def call():
        if bide.current_attempt().target % 25:
            raise OSError
        return bide.current_attempt().number

    await steadily(4, call, rate=50)
    assert (await steadily(4, call, rate=50)).count(1) >= 180


@every_form
async def test_a_backup_is_left_alone_while_the_primary_works(form):
    targets = Targets(a=OSError, b=Slow(5), spare="ok")
    policy = retrying(on=OSError, pool=Pool(["a", "b"], ["spare"]))
    assert [await form(policy, targets) for _ in range(20)] == ["ok"] * 20
    assert targets["spare"].calls == 0


@every_form
async def test_a_call_reaches_the_backup_of_a_large_dead_tier(form):
    targets = Targets(**dict.fromkeys("abcdefgh", OSError), spare="ok")
    policy = bide.policy(on=OSError, pool=Pool(list("abcdefgh"), ["spare"]))
    assert [await form(policy, targets) for _ in range(20)] == ["ok"] * 20


async def test_a_primary_goes_down_and_comes_back(events):
    targets, pool = Targets(main=OSError, spare="spare"), Pool(["main"], ["spare"], name="db")
    policy = retrying(on=OSError, pool=pool)
    await steadily(5, policy.call, targets)
    assert states(pool) == {"main": "down", "spare": "up"}
    targets.set(main="main")
    assert (await steadily(6, policy.call, targets))[-20:] == ["main"] * 20
    changes = [each for each in events if isinstance(each, bide.events.BreakerStateChanged)]
    assert [(each.name, each.new) for each in changes] == [
        ("db[0][0]", "open"),
        ("db[0][0]", "closed"),
    ]


async def test_a_backup_that_was_down_long_ago_is_tried_when_it_is_needed():
    targets, pool = Targets(main=OSError, spare=OSError), Pool(["main"], ["spare"])
    policy = retrying(on=OSError, attempts=2, pool=pool)
    await steadily(1, policy.call, targets)
    targets.set(main="main")
    await steadily(60, policy.call, targets, rate=0.1)
    assert states(pool) == {"main": "up", "spare": "down"}
    targets.set(main=OSError, spare="spare")
    assert await policy.call(targets) == "spare"


async def test_a_silent_primary_is_passed_over_before_any_timeout():
    targets = Targets(main=Slow(0.02), spare="ok")
    policy = retrying(on=OSError, attempt_timeout=60, pool=Pool(["main"], ["spare"]))
    await steadily(1, policy.call, targets)
    targets.set(main=Slow(3600))
    await steadily(10, policy.call, targets)
    assert targets["main"].calls <= 10


async def test_a_stall_of_our_own_process_takes_no_target_down(events):
    targets = Targets(main=Slow(0.05), spare="ok")
    policy = retrying(on=OSError, pool=Pool(["main"], ["spare"]))
    await steadily(1, policy.call, targets)

    async def stall_then_call():
        pass_time(2)
        await together(*(policy.call(targets) for _ in range(5)))

    await together(*(policy.call(targets) for _ in range(10)), stall_then_call())
    assert (targets["spare"].calls, events) == (0, [])


@pytest.mark.parametrize("tiers", [(["a", "b"],), (["a"], ["b"])])
async def test_a_target_that_never_answered_goes_down_on_deadlines_alone(tiers):
    targets, policy = Targets(a=Slow(3600), b=Slow(0.02)), retrying(on=OSError, pool=Pool(*tiers))

    async def call():
        with bide.deadline(2):
            return await policy.call(targets)

    outcomes = [await outcome_of(call()) for _ in range(60)]
    assert outcomes.count("ok") >= 54


async def test_one_bad_request_takes_no_target_down():
    pool = Pool(["main"], ["spare"])
    await outcome_of(retrying(on=OSError, attempts=9, pool=pool).call(Service(OSError)))
    assert states(pool) == {"main": "up", "spare": "up"}


async def test_without_retries_any_error_counts_against_a_target():
    targets, policy = (
        Targets(main=ValueError, spare="ok"),
        retrying(on=(), pool=Pool(["main"], ["spare"])),
    )
    assert (await steadily(2, policy.call, targets)).count("ok") >= 34


async def test_a_connection_that_made_progress_goes_back_to_the_first_tier_after_a_backoff():
    picked, elapsed = [], Stopwatch()
    async for attempt in retrying(on=OSError, backoff=1, pool=Pool(["a", "b"], ["spare"])):
        async with attempt:
            picked.append(attempt.target)
            attempt.progress()
            if len(picked) < 5:
                raise OSError
    assert (set(picked), elapsed()) == ({"a", "b"}, near(3))


@pytest.mark.parametrize(("workers", "size"), [(1, 3), (1, 20), (30, 20)])
async def test_a_blip_that_all_targets_share_loses_no_job(workers, size):
    elapsed = Stopwatch()

    @bide.policy(on=OSError, backoff=0.1, pool=Pool(range(size)))
    async def call():
        is_down = 0.2 < elapsed() < 0.5
        await anyio.sleep(0.002 if is_down else 0.03 + bide.current_attempt().target / 1000)
        if is_down:
            raise OSError

    async def work():
        return [await call() for _ in range(8)]

    outcomes, _ = await together(*(work() for _ in range(workers)))
    assert outcomes == [[None] * 8] * workers


async def test_a_batch_waits_out_an_outage_of_every_target_and_sends_it_few_calls():
    service = Service(lambda: "ok" if service.elapsed() > 20 else OSError())
    policy = bide.policy(on=OSError, pool=Pool(list("abcde")))
    outcomes, times = await together(*(policy.call(service) for _ in range(40)))
    assert (outcomes, max(times) < 24) == (["ok"] * 40, True)
    assert service.calls < 150


async def test_a_long_stream_is_load_but_neither_latency_nor_silence():
    pool = Pool(["main"], ["spare"])
    policy = retrying(on=OSError, pool=pool)

    async def source():
        for pause in (0.1, 60):
            await anyio.sleep(pause)
            yield pause

    async def read():
        async with policy.stream(source) as items:
            return [item async for item in items]

    outcomes, _ = await together(steadily(10, read, rate=2), later(30, pool.statistics))
    main, spare = outcomes[1]
    assert (main.state, main.in_flight, main.latency, spare.calls) == ("up", 20, near(0.1), 0)
    assert pool.statistics()[0].in_flight == 0


async def test_impatient_callers_do_not_take_a_primary_down():
    targets = Targets(main=Slow(0.1), spare="ok")
    policy = retrying(on=OSError, pool=Pool(["main"], ["spare"]))
    await steadily(1, policy.call, targets)
    for _ in range(20):
        with bide.deadline(0.05), pytest.raises(bide.TotalTimeoutError):
            await policy.call(targets)
    assert targets["spare"].calls == 0


@hedged_forms
async def test_a_hedged_copy_gets_another_target(form):
    service = Service(Slow(60), Slow(1, lambda: bide.current_attempt().target))
    targets, pool = Targets(a=service, b=service), Pool(["a", "b"])
    winner = await form(retrying(on=OSError, hedge=bide.Hedge(1), pool=pool), targets)
    assert (sorted(targets.picked), winner) == (["a", "b"], targets.picked[1])
    assert [each.in_flight for each in pool.statistics()] == [0, 0]


async def test_the_policys_breaker_opens_only_when_the_whole_pool_fails():
    targets = Targets(a=Slow(0.001, OSError), b=Slow(1))
    breaker = bide.CircuitBreaker(consecutive=5, open_for=60)
    policy = retrying(on=OSError, breaker=breaker, pool=Pool(["a", "b"]))
    outcomes, _ = await together(*(policy.call(targets) for _ in range(40)))
    assert (outcomes, breaker.state) == (["ok"] * 40, "closed")
    targets.set(b=OSError)
    await steadily(1, policy.call, targets)
    assert breaker.state == "open"


async def test_all_targets_come_back_together_after_a_shared_outage():
    targets, pool = Targets(**dict.fromkeys("abcde", OSError)), Pool(list("abcde"))
    policy = retrying(on=OSError, attempts=1, pool=pool)
    await steadily(5, policy.call, targets)
    assert set(states(pool).values()) == {"down"}
    targets.set(**dict.fromkeys("abcde", "ok"))
    await steadily(0.5, policy.call, targets)
    assert set(states(pool).values()) == {"up"}


async def test_update_keeps_what_is_known_of_the_targets_that_stay():
    targets, pool = Targets(a=OSError, b="b", c="c"), Pool(["a"], ["b"])
    policy = retrying(on=OSError, pool=pool)
    await steadily(1, policy.call, targets)
    pool.update(["c", "a"])
    assert (pool.tiers, states(pool)) == ((("c", "a"),), {"c": "up", "a": "down"})
    assert await policy.call(targets) == "c"


@async_forms
@pytest.mark.parametrize(("outcome", "result"), [("old", "old"), (OSError, "new")])
async def test_a_call_to_a_target_that_was_removed_ends_as_usual(form, outcome, result):
    targets, pool = Targets(old=Slow(2, outcome), new="new"), Pool(["old"])

    async def replace():
        await anyio.sleep(1)
        pool.update(["new"])

    outcomes, times = await together(form(retrying(on=OSError, pool=pool), targets), replace())
    assert (outcomes[0], times[0], list(states(pool))) == (result, near(2), ["new"])
