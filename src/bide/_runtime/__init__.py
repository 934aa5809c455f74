"""All that differs between asyncio, trio and threads, and what a call inherits from its callers."""

from .cancellation import (
    BLOCKING,
    AsyncRuntime,
    Runtime,
    async_runtime,
    cancel_requests,
    is_task_cancelled,
    loop_thread,
    run_blocking,
    running_loop,
)
from .clock import EPSILON, Clock, FakeClock, current_clock, fake_clocks, monotonic, read_clock
from .parking import Parker, park

__all__ = [
    "BLOCKING",
    "EPSILON",
    "AsyncRuntime",
    "Clock",
    "FakeClock",
    "Parker",
    "Runtime",
    "async_runtime",
    "cancel_requests",
    "current_clock",
    "fake_clocks",
    "is_task_cancelled",
    "loop_thread",
    "monotonic",
    "park",
    "read_clock",
    "run_blocking",
    "running_loop",
]
