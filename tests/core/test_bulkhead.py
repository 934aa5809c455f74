import contextlib
import contextvars
import threading

import pytest

import bide
from bide import Bulkhead, BulkheadFullError, BulkheadStatistics
from bide._guards.bulkhead import Slots

from .support import (
    Service,
    Slow,
    async_guard_forms,
    for_at_most,
    guard_forms,
    later,
    near,
    outcome_of,
    together,
)


@async_guard_forms
async def test_it_admits_limit_at_a_time_in_order(form):
    bulkhead = Bulkhead(2)
    calls = [form(bulkhead, Service(Slow(seconds))) for seconds in (3, 1, 1, 5, 1)]
    outcomes, times = await together(*calls, later(0.5, bulkhead.statistics))
    assert times[:5] == near([3, 1, 2, 7, 4])
    assert outcomes[5] == BulkheadStatistics(limit=bulkhead.limit, in_use=2, waiting=3)


@guard_forms
@pytest.mark.parametrize("outcome", ["ok", OSError])
async def test_the_slot_is_held_for_the_call_however_it_ends(form, outcome):
    bulkhead, seen = Bulkhead(1), []
    service = Service(lambda: seen.append(bulkhead.statistics().in_use) or outcome)
    await outcome_of(form(bulkhead, service))
    assert [*seen, bulkhead.statistics().in_use] == [1, 0]


@async_guard_forms
@pytest.mark.parametrize(
    ("settings", "refused_at"),
    [({"max_wait": 0}, 0), ({"max_wait": 2}, 2), ({"max_waiters": 0}, 0)],
)
async def test_refusal(form, settings, refused_at):
    bulkhead = Bulkhead(1, name="db", **settings)
    (_, error), times = await together(form(bulkhead, Service(Slow(5))), form(bulkhead, Service()))
    assert (type(error), error.name, error.retry_after) == (BulkheadFullError, "db", None)
    assert times[1] == near(refused_at)


async def test_a_cancelled_waiter_gives_up_its_place_in_a_bounded_queue():
    call = Bulkhead(1, max_waiters=1)(Service(Slow(5)))
    outcomes, _ = await together(call(), for_at_most(1, call()), later(2, call), later(3, call))
    assert outcomes[:3] == ["ok", "cancelled", "ok"]
    assert type(outcomes[3]) is BulkheadFullError


async def test_one_release_wakes_one_waiter(monkeypatch):
    call, looks = Bulkhead(1)(Service(Slow(1))), []
    delay = Slots.delay
    monkeypatch.setattr(Slots, "delay", lambda *args: looks.append(1) or delay(*args))
    await together(*(call() for _ in range(100)))
    assert len(looks) <= 300


async def test_a_blocking_caller_does_not_wait_for_its_own_loop():
    async with Bulkhead(1) as bulkhead:
        with pytest.raises(RuntimeError, match="async with"), bulkhead:
            pass


def test_a_block_may_exit_in_another_thread_and_context():
    bulkhead, breaker = Bulkhead(1), bide.CircuitBreaker(consecutive=1)

    @contextlib.contextmanager
    def dependency():
        with bulkhead, breaker:
            yield

    block = dependency()
    contextvars.copy_context().run(block.__enter__)
    thread = threading.Thread(target=block.__exit__, args=(OSError, OSError(), None))
    thread.start()
    thread.join()
    assert bulkhead.statistics().in_use == 0
    assert breaker.state != "closed"


async def test_blocks_may_nest_and_go_through_an_exit_stack():
    bulkhead, breaker = Bulkhead(2), bide.CircuitBreaker()
    async with contextlib.AsyncExitStack() as stack:
        for guard in (bulkhead, breaker) * 2:
            await stack.enter_async_context(guard)
        with breaker, breaker:
            assert bulkhead.statistics().in_use == 2
    assert (bulkhead.statistics().in_use, breaker.statistics().calls) == (0, 4)
    with pytest.raises(RuntimeError, match="exited more often"):
        breaker.__exit__(None, None, None)


async def test_a_blocking_caller_may_wait_if_its_loop_holds_only_some_of_the_slots():
    bulkhead = Bulkhead(2, max_wait=0.001)
    (thread := threading.Thread(target=bulkhead.__enter__)).start()
    thread.join()
    async with bulkhead:
        with pytest.raises(BulkheadFullError), bulkhead:
            pass
