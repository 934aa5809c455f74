"""Timeouts and hedges on a real loop that is frozen, or with a library that cancels for itself."""

import asyncio
import threading

import anyio
import freezegun
import pytest

import bide
from bide import retrying

from .support import without_hanging


def first_hangs(hang):
    calls = []

    async def fetch():
        calls.append(None)
        return await hang() if len(calls) == 1 else "ok"

    return fetch


LIMITS = pytest.mark.parametrize(
    "make",
    [
        lambda: retrying(on=TimeoutError, attempt_timeout=0.01, backoff=0),
        lambda: retrying(on=(), hedge=bide.Hedge(0.01)),
    ],
    ids=["timeout", "hedge"],
)


@LIMITS
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_call_that_hangs_is_ended_under_a_frozen_clock(make, backend):
    async def main():
        with freezegun.freeze_time("2020-01-01"):
            return await make().call(first_hangs(anyio.Event().wait))

    assert without_hanging(lambda: anyio.run(main, backend=backend)) == "ok"


def test_stop_ends_a_backoff_under_a_frozen_clock():
    stop = threading.Event()

    async def fail():
        threading.Timer(0.05, stop.set).start()
        raise OSError

    async def main():
        with freezegun.freeze_time("2020-01-01"), pytest.raises(OSError, match="stop event"):
            await retrying(on=OSError, backoff=bide.Constant(600), stop=stop).call(fail)

    without_hanging(asyncio.run, main())


@LIMITS
@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize("args", [(), ("cancelled locally",)])
def test_a_librarys_own_cancellation_neither_escapes_nor_hides_a_real_one(make, args, is_cancelled):
    async def hang():
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            if is_cancelled:
                asyncio.current_task().cancel()
                await asyncio.gather(asyncio.sleep(1), return_exceptions=True)
        raise asyncio.CancelledError(*args)

    async def main():
        task = asyncio.create_task(make().call(first_hangs(hang)))
        await asyncio.wait([task])
        return "cancelled" if task.cancelled() else task.result()

    assert asyncio.run(main()) == ("cancelled" if is_cancelled else "ok")


def test_a_hedge_passes_on_a_cancellation_that_came_during_an_inner_timeout():
    async def fetch():
        try:
            with anyio.move_on_after(0):
                try:
                    await asyncio.Future()
                except asyncio.CancelledError as error:
                    timeout = error
                    raise
            asyncio.current_task().cancel()
            await asyncio.Future()
        except asyncio.CancelledError as error:
            error.__context__ = timeout  # as when both arrive in one turn of the loop
            raise

    async def main():
        task = asyncio.create_task(retrying(on=(), hedge=bide.Hedge(60)).call(fetch))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
