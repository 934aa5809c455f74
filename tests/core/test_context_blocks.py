"""`deadline` and `priority` as objects that are kept, shared and nested without end."""

import asyncio

import anyio
import pytest

import bide
import bide.testing
from bide._runtime.context import changes, limits, situation


def test_a_block_may_be_entered_inside_itself():
    deadline, critical = bide.deadline(100), bide.priority("critical")
    with deadline, critical:
        with bide.deadline(None), bide.priority("background"), deadline, critical:
            assert (situation().priority, bide.time_left() > 0) == ("critical", True)
        assert (situation().priority, bide.time_left() > 0) == ("critical", True)
    assert (situation().priority, bide.time_left()) == ("normal", None)


async def test_tasks_that_share_a_block_each_have_their_own_entry():
    deadline, critical, seen = bide.deadline(10), bide.priority("critical"), []

    async def use(start, seconds):
        await anyio.sleep(start)
        with deadline, critical:
            await anyio.sleep(seconds)
            seen.append((situation().priority, round(bide.time_left())))
        seen.append((situation().priority, bide.time_left()))

    async with anyio.create_task_group() as group:
        group.start_soon(use, 0, 2)
        group.start_soon(use, 1, 4)
    assert seen == [("critical", 8), ("normal", None), ("critical", 6), ("normal", None)]


async def test_a_task_gets_back_the_priority_that_it_was_started_with():
    async def child():
        with bide.priority("background"):
            await anyio.sleep(2)
        assert situation().priority == "critical"

    async with anyio.create_task_group() as group:
        with bide.priority("critical"):
            group.start_soon(child)
            await anyio.sleep(1)


def test_blocks_that_end_out_of_order_leave_nothing():
    first, second = bide.priority("critical"), bide.priority("background")
    first.__enter__(), second.__enter__()
    first.__exit__(), second.__exit__()
    assert situation().priority == "normal"


@pytest.mark.parametrize("chain", [limits, changes], ids=["deadline", "priority"])
def test_tasks_that_each_start_the_next_build_no_chain(chain):
    async def main():
        last, tasks = asyncio.Future(), []

        async def page(number):
            with bide.deadline(50), bide.priority("background"):
                if number == 1200:
                    return last.set_result((chain.get(), bide.time_left()))
                tasks.append(asyncio.create_task(page(number + 1)))
                await asyncio.sleep(0)
                await asyncio.sleep(0)

        await page(0)
        return await last

    (link, left), length = bide.testing.run(main), 0
    while link is not None:
        link, length = link.outer, length + 1
    assert (left, length < 5) == (50, True)


@pytest.mark.parametrize("seconds", [9.2e18, float("inf")])
def test_a_huge_deadline_is_none(seconds):
    with bide.deadline(seconds):
        assert bide.time_left() is None


async def test_cleanup_after_a_timeout_may_set_a_deadline_of_its_own():
    seen = []

    async def work():
        try:
            await anyio.sleep(10)
        finally:
            with anyio.CancelScope(shield=True), bide.deadline(2):
                seen.append(bide.time_left())
                with pytest.raises(bide.TotalTimeoutError):
                    await bide.retrying(on=()).call(anyio.sleep, 100)

    began = anyio.current_time()
    with pytest.raises(bide.AttemptTimeoutError):
        await bide.retrying(on=(), attempt_timeout=1).call(work)
    assert (seen, anyio.current_time() - began) == ([pytest.approx(2)], pytest.approx(3))
