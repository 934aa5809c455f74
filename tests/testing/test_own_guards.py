"""The public protocol, `bide.guards`."""

import copy
import pickle
from datetime import timedelta

import anyio
import pytest

import bide
from bide import retrying
from bide.guards import Guard, Verdict

from ..core.support import (
    Service,
    Slow,
    Stopwatch,
    Throttled,
    async_decorator,
    async_with,
    blocking_decorator,
    blocking_with,
    every_form,
    for_at_most,
    later,
    near,
    note_on,
    outcome_of,
    together,
)
from ..threads.support import in_thread, join, wait_until
from .guards import Lease, Reserved, Spending, Switch


async def in_async_policy(guard, service):
    return await retrying(on=(), guards=[guard])(service)()


async def in_blocking_policy(guard, service):
    return retrying(on=(), guards=guard)(service.blocking)()


ASYNC = [async_with, async_decorator, in_async_policy]
async_ways = pytest.mark.parametrize("way", ASYNC)
ways = pytest.mark.parametrize(
    "way", [*ASYNC, blocking_with, blocking_decorator, in_blocking_policy]
)


class Recorder(Guard):
    def __init__(self):
        self.exits = []

    def try_enter(self, caller):
        caller.notes[self] = caller.notes.get(self, -1) + 1
        return caller.notes[self]  # the first is 0, which is a ticket like any other

    def exit(self, ticket, verdict, outcome):
        self.exits.append((ticket, verdict, outcome.result or type(outcome.error)))
        self.outcome = outcome


@ways
async def test_exit_gets_the_ticket_the_verdict_and_the_outcome(way):
    guard, service = Recorder(), Service("ok", OSError)
    assert await way(guard, service) == "ok"
    assert type(await outcome_of(way(guard, service))) is OSError
    result = type(None) if way in (async_with, blocking_with) else "ok"
    assert guard.exits == [(0, Verdict.SUCCESS, result), (0, Verdict.FAILURE, OSError)]


@async_ways
async def test_a_cancelled_call_is_neutral(way):
    guard = Recorder()
    assert await for_at_most(1, way(guard, Service(Slow(5)))) == "cancelled"
    assert guard.exits == [(0, Verdict.NEUTRAL, type(None))]


@every_form
async def test_notes_last_for_the_attempts_of_one_call(form):
    guard, service = Recorder(), Service(OSError, Throttled(3), "ok")
    policy = retrying(on=OSError, guards=[guard])
    assert [await form(policy, service) for _ in range(2)] == ["ok"] * 2
    assert [ticket for ticket, _, _ in guard.exits] == [0, 1, 2, 0]


async def test_an_outcome_has_what_the_policy_makes_of_the_error():
    guard = Recorder()
    policy = bide.policy(on=(), throttled=Throttled, attempts=1, guards=[guard])
    await outcome_of(policy.call(Service(Throttled(3))))
    assert (guard.outcome.hint, guard.outcome.is_retryable, guard.outcome.is_throttling) == (
        3,
        True,
        True,
    )


async def test_judge_sees_results_too():
    class Picky(Recorder):
        def judge(self, outcome):
            return Verdict.FAILURE if outcome.result == "bad" else Verdict.NEUTRAL

    guard, service = Picky(), Service("bad", OSError)
    assert await guard(service)() == "bad"
    await outcome_of(guard(service)())
    assert [verdict for _, verdict, _ in guard.exits] == [Verdict.FAILURE, Verdict.NEUTRAL]


@async_ways
async def test_waiters_go_by_priority_and_leave_at_their_deadline(way):
    guard, service = Reserved(2, reserved=1), Service(Slow(1))

    async def call(level, deadline=None):
        with bide.priority(level), bide.deadline(deadline):
            return await way(guard, service)

    calls = (
        call("normal"),
        call("background"),
        call("normal", 0.5),
        call("normal"),
        call("critical"),
    )
    outcomes, times = await together(*calls)
    assert (type(outcomes[2]), times) == (bide.TotalTimeoutError, near([1, 3, 0.5, 2, 1]))
    assert (guard.free, repr(guard)) == (2, "<Reserved: 0 in use, 0 waiting>")


@ways
async def test_a_caller_sleeps_until_the_guard_is_ready(way):
    guard, service = Spending(1), Service(1)
    await way(guard, service)
    await way(guard, service)
    assert service.times == near([0, 3600])


@ways
async def test_a_known_wait_above_max_wait_is_refused_at_once(way, events):
    guard, service = Spending(1, name="spend", max_wait=timedelta(minutes=1)), Service(1)
    await way(guard, service)
    refusal = await outcome_of(way(guard, service))
    assert (type(refusal), refusal.name, refusal.retry_after) == (
        bide.RejectedError,
        "spend",
        near(3600),
    )
    assert (events, service.elapsed()) == ([bide.events.Rejected("spend", "custom", near(3600))], 0)


async def test_a_guard_can_charge_by_the_result():
    guard, service = Spending(10), Service(6)
    for _ in range(3):
        await guard(service)()
    assert service.times == near([0, 0, 3600])


@every_form
async def test_a_refusal_from_try_enter_ends_the_retries_with_the_last_error(form, events):
    class OverBudget(bide.RejectedError):
        pass

    class Once(Recorder):
        def try_enter(self, caller):
            if self.exits:
                raise OverBudget
            return True

    service, slots = Service(OSError), bide.Bulkhead(1)
    policy = retrying(on=Exception, bulkhead=slots, guards=[Once()])
    error = await outcome_of(form(policy, service))
    assert (type(error), "a guard refused a retry" in note_on(error)) == (OSError, True)
    assert type(await outcome_of(form(policy, service))) is OverBudget
    assert (service.calls, slots.statistics().in_use) == (1, 0)


async def test_what_a_later_guard_refuses_was_unused():
    guard, closed = Recorder(), Switch(False)
    closed.max_wait = 0
    refusal = await outcome_of(retrying(on=(), guards=[guard, closed]).call(Service()))
    assert (type(refusal), guard.exits[0][1]) == (bide.RejectedError, Verdict.UNUSED)


@pytest.mark.parametrize(("wakes", "latest"), [(True, 1.0301), (False, 1.14)])
async def test_a_change_from_outside_is_noticed_and_at_once_after_wake(wakes, latest):
    guard, service = Switch(False), Service()

    def turn_on():
        guard.is_on = True
        if wakes:
            guard.wake()

    await together(async_with(guard, service), later(1.03, turn_on))
    assert 1.03 <= service.times[0] + 1e-6 <= latest


@ways
@pytest.mark.parametrize("method", ["judge", "exit"])
async def test_an_error_in_judge_or_exit_is_logged_and_takes_no_outcome(way, method, caplog):
    guard = type("Broken", (Reserved,), {method: lambda *_: 1 / 0})()
    service = Service("ok", OSError)
    assert await way(guard, service) == "ok"
    assert type(await outcome_of(way(guard, service))) is OSError
    assert caplog.text.count("raised ZeroDivisionError") == 2


@ways
async def test_an_async_exit_is_over_when_the_call_is(way):
    guard = Lease()
    assert (await way(guard, Service()), guard.holder) == ("ok", None)


@async_ways
async def test_an_async_exit_runs_to_its_end_in_a_cancelled_call(way):
    guard = Lease()
    assert (await for_at_most(1, way(guard, Service(Slow(5)))), guard.holder) == ("cancelled", None)


async def test_a_slow_exit_holds_up_its_call_for_a_second_and_then_goes_on_alone():
    guard, elapsed = Lease(trip=5), Stopwatch()
    assert (await async_with(guard, Service()), elapsed()) == ("ok", near(6))
    await anyio.sleep(4.1)
    assert guard.holder is None


@ways
@pytest.mark.parametrize(
    ("max_wait", "deadline", "kind"), [(2, 9, bide.RejectedError), (9, 2, bide.TotalTimeoutError)]
)
async def test_an_own_enter_is_held_to_max_wait_and_the_deadline(way, max_wait, deadline, kind):
    guard, elapsed = Lease(max_wait=max_wait), Stopwatch()
    guard.holder = "another process"
    with bide.deadline(deadline):
        assert (type(await outcome_of(way(guard, Service()))), elapsed()) == (kind, near(2))


@pytest.mark.parametrize("make", [lambda: Reserved(1), Lease])
async def test_a_hedged_copy_never_waits(make):
    service = Service(Slow(5), "copy")
    assert await retrying(on=(), hedge=bide.Hedge(1), guards=[make()]).call(service) == "ok"
    assert service.calls == 1


def test_threads_and_loops_share_a_guard():
    guard = Reserved(1)
    with guard:
        waiters = [
            in_thread(lambda name=name: anyio.run(async_with, guard, Service(), backend=name))
            for name in ("asyncio", "trio")
        ]
        waiters.append(in_thread(guard(lambda: "ok")))
        wait_until(lambda: "3 waiting" in repr(guard))
    assert (join(*waiters), guard.free) == (["ok"] * 3, 1)


@pytest.mark.parametrize("copied", [copy.copy, lambda guard: pickle.loads(pickle.dumps(guard))])
def test_a_copy_is_a_guard_of_its_own(copied):
    guard = Reserved(name="own")
    with copied(guard) as twin:
        assert (guard.free, twin.free, twin.name) == (2, 1, "own")
        assert copied(Switch(False)) == Switch(False)


def test_first_mistakes_are_named():
    class AsyncTry(Recorder):
        async def try_enter(self, caller):
            return True

    with pytest.raises(TypeError, match="try_enter must be a plain function"), AsyncTry():
        pass
    with pytest.raises(TypeError, match=r"abstract.*exit"):
        type("Half", (Guard,), {"try_enter": bool})()
    with pytest.raises(AttributeError, match="uses _inner itself"):
        Reserved()._inner = None
    with pytest.raises(AttributeError, match="uses _wrap_async itself"):
        type("Clash", (Reserved,), {"_wrap_async": None})
    with pytest.raises(ValueError, match="max_wait"):
        Reserved(max_wait=-1)
    with pytest.raises(TypeError, match="guards must be made like"):
        retrying(on=(), guards=[Reserved])
