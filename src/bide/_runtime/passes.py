"""Watching an event loop go round."""

import asyncio
import contextvars
from collections.abc import Callable

from .clock import library, trio


def each_pass(step: Callable[[], bool]) -> None:
    """Call `step` once in each pass of the running loop, from the next, until it returns False."""
    if library.name == "trio":
        trio().lowlevel.spawn_system_task(_repeat_on_trio, step, name="bide")
        return
    # Callbacks are cheaper than a task, and a loop that is closed early drops them silently.
    loop, context = asyncio.get_running_loop(), contextvars.Context()
    loop.call_soon(_repeat_on_asyncio, step, loop, context, context=context)


def _repeat_on_asyncio(
    step: Callable[[], bool], loop: asyncio.AbstractEventLoop, context: contextvars.Context
) -> None:
    if step():
        loop.call_soon(_repeat_on_asyncio, step, loop, context, context=context)


async def _repeat_on_trio(step: Callable[[], bool]) -> None:
    while step():
        await trio().lowlevel.checkpoint()
