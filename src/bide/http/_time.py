"""How the deadline in force bounds a client, which knows nothing of it."""

import anyio

from .._errors import TotalTimeoutError
from .._guards.protocol import TIMER_ERROR
from .._runtime.context import seconds_left, time_left
from ._adapter import Reader
from ._faults import is_timeout

_LATE = "the deadline passed while the body was being read"


def capped(timeout: float | None) -> float | None:
    """A blocking client's own timeout, or less, since nothing else can interrupt it."""
    if (left := time_left()) is None:
        return timeout
    left = max(left, 0.001)  # a socket takes 0 to mean non-blocking
    return left if timeout is None else min(timeout, left)


async def read_in_time(reader: Reader) -> bytes | None:
    if (left := time_left()) is None:
        return await reader.read()
    if left and reader.is_blocking:
        try:
            return await reader.read()
        except Exception as error:
            if is_timeout(error) and seconds_left() <= TIMER_ERROR:
                raise TotalTimeoutError(_LATE) from error
            raise
    if left:
        with anyio.move_on_after(left):
            return await reader.read()
    raise TotalTimeoutError(_LATE)
