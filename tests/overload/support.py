"""Calls through a lone adaptive guard."""

import contextlib

import anyio

from ..core.support import Throttled


async def call(guard, error=None, seconds=0.01):
    with contextlib.suppress(Throttled, ValueError):
        async with guard:
            await anyio.sleep(seconds)
            if error:
                raise error


async def at_once(count, *args, **kwargs):
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(lambda: call(*args, **kwargs))
