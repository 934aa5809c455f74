"""Waits here are hours long, so a test that really slept would never end."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anyio
import pytest

import bide
from bide._runtime import current_clock, monotonic
from bide.testing import instant

HOUR = 3600


def hours(amount):
    return pytest.approx(amount * HOUR, abs=60)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def fail():
    raise OSError


def test_blocking_backoff_is_skipped_and_counts_against_the_time_limit():
    policy = bide.retrying(on=OSError, attempts=None, backoff=HOUR, total_timeout=3.5 * HOUR)
    with instant() as clock, pytest.raises(OSError) as caught:
        policy.call_sync(fail)
    assert "after 4 attempts" in caught.value.__notes__[0]
    assert clock.skipped == hours(3)


async def test_concurrent_waits_overlap_and_end_in_order():
    ended = []

    async def wait(length):
        async for _ in bide.delays([length * HOUR]):
            pass
        ended.append((length, clock.skipped))

    with instant() as clock:
        async with anyio.create_task_group() as group:
            for length in (3, 1, 2, 2):
                group.start_soon(wait, length)
    assert ended == [(length, hours(length)) for length in (1, 2, 2, 3)]


async def test_a_limiter_paces_concurrent_tasks():
    limiter, admitted = bide.TokenBucket(1, per=HOUR), []

    async def call():
        async with limiter:
            admitted.append(clock.skipped)

    with instant() as clock:
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(call)
    assert admitted == [hours(number) for number in range(20)]


def test_a_limiter_paces_threads():
    limiter = bide.TokenBucket(1, per=HOUR)
    with instant() as clock, ThreadPoolExecutor(4) as pool:
        list(pool.map(limiter.acquire_sync, [1] * 12))
    assert clock.skipped >= 11 * HOUR - 60


async def test_an_open_breaker_is_waited_out():
    breaker = bide.CircuitBreaker(consecutive=1, open_for=HOUR, max_wait=None)
    with instant() as clock:
        with pytest.raises(OSError), breaker:
            fail()
        async with breaker:
            assert clock.skipped == hours(1)
        assert breaker.state == "closed"


def test_jumping_by_hand():
    breaker = bide.CircuitBreaker(consecutive=1, open_for=HOUR)
    with instant() as clock:
        with pytest.raises(OSError), breaker:
            fail()
        assert breaker.state == "open"
        clock.jump(timedelta(hours=1))
        assert breaker.state == "half_open"
        with pytest.raises(ValueError, match="seconds"):
            clock.jump(-1)


async def test_real_io_goes_on_and_is_not_timed_out():
    async def reply_slowly(stream):
        async with stream:
            await anyio.sleep(0.01)
            await stream.send(b"busy" if (await stream.receive()) == b"1" else b"ok")

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        group.start_soon(listener.serve, reply_slowly)
        address = listener.extra(anyio.abc.SocketAttribute.local_address)
        with instant() as clock:
            async for attempt in bide.retrying(on=(), backoff=HOUR, attempt_timeout=60):
                async with attempt, await anyio.connect_tcp(*address) as stream:
                    await stream.send(b"%d" % attempt.number)
                    if await stream.receive() != b"ok":
                        raise bide.TryAgain
        group.cancel_scope.cancel()
    assert (attempt.number, clock.skipped) == (2, hours(1))


async def test_waiting_for_a_slot_is_not_skipped():
    bulkhead, holding = bide.Bulkhead(1, max_wait=HOUR), anyio.Event()

    async def hold():
        async with bulkhead:
            holding.set()
            await anyio.sleep(0.01)

    with instant() as clock:
        async with anyio.create_task_group() as group:
            group.start_soon(hold)
            await holding.wait()
            async with bulkhead:
                assert clock.skipped == 0


async def test_a_cancelled_wait_moves_no_time_and_holds_up_nobody():
    async def wait(length):
        async for _ in bide.delays([length * HOUR]):
            pass

    with instant() as clock:
        async with anyio.create_task_group() as group:
            group.start_soon(wait, 1)
            for _ in range(5):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
        assert clock.skipped == 0
        await wait(2)
    assert clock.skipped == hours(2)


def test_a_seed_fixes_the_jitter():
    def delays(seed):
        with instant(seed=seed):
            return list(bide.delays(attempts=5))

    assert delays(1) == delays(1) != delays(2)
    assert delays(None) != delays(None)


def test_a_global_guard_starts_afresh_in_each_block_and_after_it():
    limiter = bide.TokenBucket(1, per=HOUR)
    for _ in range(2):
        with instant() as clock:
            limiter.acquire_sync()
            limiter.acquire_sync()
        assert clock.skipped == hours(1)
    assert limiter.try_acquire()


def test_blocks_may_end_in_any_order():
    first, second = instant(), instant()
    first.__enter__()
    clock = second.__enter__()
    first.__exit__(None, None, None)
    assert current_clock() is clock
    second.__exit__(None, None, None)
    assert current_clock() is monotonic


def test_it_reaches_other_threads():
    with instant() as clock:
        thread = threading.Thread(target=list, args=[bide.delays([HOUR])], daemon=True)
        thread.start()
        thread.join(60)
    assert clock.skipped == hours(1)


def test_it_is_no_decorator():
    with pytest.raises(TypeError):
        instant()(fail)


UNDER_PYTEST_ASYNCIO = """
import asyncio, bide, bide.testing, pytest

@pytest.fixture
def clock():
    with bide.testing.instant() as clock:
        yield clock

@pytest.mark.asyncio
async def test_it(clock):
    limiter = bide.TokenBucket(1, per=3600)
    await asyncio.gather(*(limiter.acquire() for _ in range(4)))
    assert clock.skipped == pytest.approx(3 * 3600, abs=60)
"""


def test_extras_pytest_asyncio(tmp_path):
    (tmp_path / "test_it.py").write_text(UNDER_PYTEST_ASYNCIO)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_asyncio.plugin", "--assert=plain"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
