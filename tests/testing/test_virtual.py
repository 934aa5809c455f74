import asyncio
import time

import anyio
import pytest

import bide
from bide.testing import instant, run, virtual_backends

YEAR = 365 * 86_400

on_both = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def test_the_backends_are_asyncio_and_trio():
    assert [name for name, _ in virtual_backends] == ["asyncio", "trio"]


async def test_the_fixture_puts_bide_and_the_program_on_one_clock():
    limiter, began = bide.TokenBucket(1, per=3600), anyio.current_time()
    await limiter.acquire()
    await anyio.sleep(600)
    await limiter.acquire()
    assert anyio.current_time() - began == pytest.approx(3600)


@on_both
def test_run_starts_at_zero_and_passes_arguments_and_results(backend):
    async def main(seconds):
        with pytest.raises(bide.AttemptTimeoutError):
            await bide.retrying(on=(), attempt_timeout=seconds).call(anyio.sleep_forever)
        return anyio.current_time()

    assert [run(main, 3600, backend=backend) for _ in range(2)] == [3600, 3600]


@on_both
def test_timers_still_fire_after_years(backend):
    async def main():
        await anyio.sleep(2 * YEAR)
        limiter = bide.TokenBucket(3)
        for _ in range(7):
            await limiter.acquire()
        return anyio.current_time() - 2 * YEAR

    assert run(main, backend=backend) == pytest.approx(2, abs=1e-3)


@on_both
def test_a_blocking_form_moves_the_same_clock(backend):
    async def main():
        (lambda: list(bide.delays([3600])))()
        return anyio.current_time()

    assert run(main, backend=backend) == 3600


@on_both
def test_instant_only_seeds_the_jitter(backend):
    async def main():
        with instant(seed=3):
            slept = sum([delay async for delay in bide.delays(attempts=9)])
        assert anyio.current_time() == pytest.approx(slept)
        return slept

    assert run(main, backend=backend) == run(main, backend=backend)


@on_both
def test_a_global_breaker_starts_afresh_in_each_run(backend):
    breaker = bide.CircuitBreaker(consecutive=1, open_for=YEAR)

    async def main():
        with pytest.raises(OSError):
            async with breaker:
                raise OSError
        return breaker.state

    assert [run(main, backend=backend) for _ in range(2)] == ["open", "open"]


@on_both
def test_time_stands_still_while_only_a_thread_works(backend):
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            await anyio.to_thread.run_sync(time.sleep, 0.01)
            group.cancel_scope.cancel()
        return anyio.current_time()

    assert run(main, backend=backend) == 0


def test_the_default_executor_shuts_down_without_a_warning():
    async def main():
        return await asyncio.to_thread(int, "7")

    assert run(main) == 7


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="'curio'"):
        run(anyio.sleep, 1, backend="curio")
