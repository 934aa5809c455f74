"""A guard that a call meets twice on its path."""

import functools
import threading

import anyio
import pytest

import bide

from ..core.support import Service, Slow, for_at_most, later, near, outcome_of, pass_time, together
from ..threads.support import PATIENCE, in_thread
from .support import (
    ASYNC,
    BLOCKING,
    async_shells,
    blocking_shells,
    bulkheads,
    in_block,
    without_hanging,
)

PAIRS = [(shell, shell) for shell in ASYNC] + list(zip(ASYNC, ASYNC[1:] + ASYNC[:1], strict=True))
shell_pairs = pytest.mark.parametrize(("outer", "inner"), PAIRS)


async def in_children(count, fn):
    """Await `fn` in each of `count` child tasks. Raise the first error, or return the results."""
    outcomes, _ = await together(*(fn() for _ in range(count)))
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def tripped(**settings):
    breaker = bide.CircuitBreaker(consecutive=1, open_for=10, **settings)
    with pytest.raises(OSError), breaker:
        raise OSError
    pass_time(10)
    return breaker


def names_the_cause(error):
    return isinstance(error, Exception) and "slot" in str(error) and "hold" in str(error)


@shell_pairs
async def test_a_nested_breaker_recovers(outer, inner):
    breaker = tripped()
    assert await outer(breaker, functools.partial(inner, breaker, Service())) == "ok"
    assert breaker.state == "closed"


@pytest.mark.parametrize("outer", BLOCKING)
@pytest.mark.parametrize("inner", BLOCKING)
async def test_a_nested_breaker_recovers_in_blocking_code(outer, inner):
    breaker = tripped()
    assert outer(breaker, lambda: inner(breaker, lambda: "ok")) == "ok"
    assert breaker.state == "closed"


@async_shells
@pytest.mark.parametrize("max_wait", [0, None])
async def test_a_breaker_recovers_when_the_probes_children_meet_it(shell, max_wait):
    breaker = tripped(max_wait=max_wait)
    child = functools.partial(shell, breaker, Service(Slow(1)))
    probe = shell(breaker, functools.partial(in_children, 1, child))
    assert await for_at_most(5, probe) == ["ok"]
    assert breaker.state == "closed"


@async_shells
async def test_a_nested_probe_that_fails_opens_the_breaker_again(shell):
    breaker, service = tripped(), Service(OSError)
    error = await outcome_of(shell(breaker, functools.partial(shell, breaker, service)))
    assert (type(error), service.calls, breaker.state) == (OSError, 1, "open")


@async_shells
async def test_a_nested_probe_lets_no_stranger_in(shell):
    breaker, stranger = tripped(), Service()
    probe = shell(breaker, functools.partial(shell, breaker, Service(Slow(1))))
    outcomes, _ = await together(probe, later(0.5, shell, breaker, stranger))
    assert (outcomes[0], type(outcomes[1]), stranger.calls) == ("ok", bide.CircuitOpenError, 0)


@bulkheads
@shell_pairs
@pytest.mark.parametrize("limit", [1, 3])
async def test_holders_that_all_need_a_second_slot_get_an_error(make, outer, inner, limit):
    bulkhead = make(limit)

    async def needs_another():
        await anyio.sleep(1)
        return await inner(bulkhead, Service())

    calls = [for_at_most(60, outer(bulkhead, needs_another)) for _ in range(limit)]
    outcomes, _ = await together(*calls)
    errors = [outcome for outcome in outcomes if outcome != "ok"]
    assert errors
    assert all(map(names_the_cause, errors)), errors
    assert bulkhead.statistics() == bide.BulkheadStatistics(limit, 0, 0)


@bulkheads
@async_shells
async def test_holders_whose_children_all_need_a_slot_get_an_error(make, shell):
    bulkhead = make(2)

    async def fans_out():
        await anyio.sleep(1)
        await in_children(3, functools.partial(shell, bulkhead, Service()))
        return "ok"

    outcomes, _ = await together(*(for_at_most(60, shell(bulkhead, fans_out)) for _ in range(2)))
    errors = [outcome for outcome in outcomes if outcome != "ok"]
    assert errors
    assert all(map(names_the_cause, errors)), errors
    assert bulkhead.statistics() == bide.BulkheadStatistics(2, 0, 0)


@bulkheads
@async_shells
async def test_the_error_comes_when_the_last_free_holder_gives_its_slot_to_another_nester(
    make, shell
):
    bulkhead = make(2)

    async def needs_another():
        await anyio.sleep(1)
        return await shell(bulkhead, Service())

    bodies = [needs_another, Service(Slow(5)), needs_another, needs_another]
    outcomes, _ = await together(*(for_at_most(60, shell(bulkhead, body)) for body in bodies))
    assert all(outcome == "ok" or names_the_cause(outcome) for outcome in outcomes), outcomes
    assert bulkhead.statistics() == bide.BulkheadStatistics(2, 0, 0)


@bulkheads
@blocking_shells
def test_threads_that_all_need_a_second_slot_get_an_error(make, shell):
    bulkhead, both_hold = make(2), threading.Barrier(2)

    def needs_another():
        both_hold.wait(PATIENCE)
        return shell(bulkhead, lambda: "ok")

    threads = [in_thread(shell, bulkhead, needs_another) for _ in range(2)]
    errors = [error for thread in threads if (error := thread.exception(PATIENCE))]
    assert errors
    assert all(map(names_the_cause, errors)), errors
    assert without_hanging(shell, bulkhead, lambda: "ok") == "ok"


@bulkheads
@async_shells
async def test_a_holder_waits_for_a_second_slot_that_will_come_free(make, shell):
    bulkhead = make(2)
    nested = functools.partial(shell, bulkhead, Service())
    outcomes, times = await together(shell(bulkhead, Service(Slow(500))), shell(bulkhead, nested))
    assert (outcomes, times) == (["ok", "ok"], near([500, 500]))


@bulkheads
@async_shells
async def test_a_holders_children_take_turns_at_the_slot_that_is_left(make, shell):
    bulkhead = make(2)
    child = functools.partial(shell, bulkhead, Service(Slow(10)))
    assert await shell(bulkhead, functools.partial(in_children, 5, child)) == ["ok"] * 5


@bulkheads
@async_shells
async def test_a_task_that_a_holder_started_and_left_gets_the_holders_slot(make, shell):
    bulkhead, service = make(1), Service()
    async with anyio.create_task_group() as background:

        async def starts_a_task():
            background.start_soon(in_block, bulkhead, service)
            await anyio.sleep(0.1)

        await shell(bulkhead, starts_a_task)
    assert service.times == near([0.1])
