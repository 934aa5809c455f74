"""`with` blocks that end in another place than they began."""

import asyncio
import contextlib
import gc
import sys
import weakref

import anyio
import pytest

import bide

from ..core.support import pass_time
from ..threads.support import in_thread, join, wait_until
from .support import async_shells, bulkheads, in_blocking_block


def trip(breaker):
    with pytest.raises(OSError), breaker:
        raise OSError
    pass_time(10)


@pytest.mark.parametrize("probe_in_a_stack", [False, True])
async def test_an_old_exit_stack_does_not_take_the_probes_ticket(probe_in_a_stack):
    breaker, old = bide.CircuitBreaker(consecutive=1, open_for=10), contextlib.ExitStack()
    old.enter_context(breaker)
    trip(breaker)
    with pytest.raises(OSError):
        if probe_in_a_stack:
            with contextlib.ExitStack() as probe:
                probe.enter_context(breaker)
                old.close()
                raise OSError
        with breaker:
            old.close()
            raise OSError
    assert breaker.state == "open"


@pytest.mark.parametrize("probe_in_a_stack", [False, True])
async def test_an_old_async_exit_stack_does_not_take_the_probes_ticket(probe_in_a_stack):
    breaker, old = bide.CircuitBreaker(consecutive=1, open_for=10), contextlib.AsyncExitStack()
    await old.enter_async_context(breaker)
    trip(breaker)
    with pytest.raises(OSError):
        if probe_in_a_stack:
            async with contextlib.AsyncExitStack() as probe:
                await probe.enter_async_context(breaker)
                await old.aclose()
                raise OSError
        async with breaker:
            await old.aclose()
            raise OSError
    assert breaker.state == "open"


async def test_an_old_exit_stack_that_fails_does_not_undo_a_probes_success():
    breaker, old = bide.CircuitBreaker(consecutive=1, open_for=10), contextlib.ExitStack()
    old.enter_context(breaker)
    trip(breaker)
    with breaker, pytest.raises(OSError), old:
        raise OSError
    assert breaker.state == "closed"


@bulkheads
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_slot_that_another_thread_gave_back_is_not_taken_for_the_loops(make, backend):
    bulkhead = make(2)
    holders = []

    def hold_until_someone_waits():
        with bulkhead:
            holders.append(True)
            wait_until(lambda: bulkhead.statistics().waiting or "done" in holders)

    async def main():
        # The first block keeps the bulkhead from ever being idle.
        threads = [in_thread(hold_until_someone_waits)]
        wait_until(lambda: len(holders) == 1)
        for _ in range(2):
            stack = contextlib.ExitStack()
            stack.enter_context(bulkhead)
            join(in_thread(stack.close))
        threads.append(in_thread(hold_until_someone_waits))
        wait_until(lambda: len(holders) == 2)
        try:
            return in_blocking_block(bulkhead, lambda: "ok")
        finally:
            holders.append("done")
            join(*threads)

    assert anyio.run(main, backend=backend) == "ok"
    assert bulkhead.statistics().in_use == 0


class Payload:
    pass


@bulkheads
@async_shells
def test_an_abandoned_task_gives_back_its_slot_and_its_frames(make, shell, monkeypatch):
    bulkhead, payloads, unraisable = make(1), weakref.WeakSet(), []
    monkeypatch.setattr(sys, "unraisablehook", lambda failure: unraisable.append(failure.exc_value))

    async def hang():
        payloads.add(payload := Payload())
        await asyncio.Future()
        return payload

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # "destroyed but it is pending"
    task = loop.create_task(shell(bulkhead, hang))
    loop.run_until_complete(asyncio.sleep(0))
    assert bulkhead.statistics().in_use == 1
    loop.close()
    del task
    gc.collect()
    assert (bulkhead.statistics().in_use, len(payloads), unraisable) == (0, 0, [])


@bulkheads
@async_shells
def test_closing_a_coroutine_with_no_loop_gives_back_its_slot(make, shell):
    bulkhead = make(1)

    async def begin():
        coroutine = shell(bulkhead, asyncio.Future)
        coroutine.send(None)
        return coroutine

    coroutine = asyncio.run(begin())
    assert bulkhead.statistics().in_use == 1
    coroutine.close()
    assert bulkhead.statistics().in_use == 0


@async_shells
def test_closing_a_coroutine_with_no_loop_gives_back_its_probe(shell):
    breaker = bide.CircuitBreaker(consecutive=1, open_for=0.001)

    async def begin():
        with pytest.raises(OSError), breaker:
            raise OSError
        await asyncio.sleep(0.01)
        coroutine = shell(breaker, asyncio.Future)
        while coroutine.send(None) is None:  # a checkpoint, not yet the future
            pass
        return coroutine

    coroutine = asyncio.run(begin())
    assert breaker.statistics().probes == 1
    coroutine.close()
    assert breaker.statistics().probes == 0
