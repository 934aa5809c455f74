"""The clock that bide goes by: real time, or a test's."""

import functools
import sys
import time
import weakref
from asyncio import _get_running_loop
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

library: Any
try:
    from sniffio import thread_local as library  # trio sets its name while it runs
except ImportError:  # trio requires sniffio, so there is no trio either
    library = SimpleNamespace(name=None)

Clock: TypeAlias = Callable[[], float]

# Seconds below which a wait is over. Without it, rounding would spin under virtual time.
EPSILON = 1e-9

# freezegun replaces every module global that is `time.monotonic`. It does not look in a partial.
monotonic = functools.partial(time.monotonic)


class real_time:
    """`monotonic` for the paths where a partial costs too much."""

    read = time.monotonic


def is_frozen() -> bool:
    """Whether a test has replaced the loops' clock, as freezegun does, so that no timer fires."""
    return time.monotonic is not real_time.read


def trio() -> Any:
    """The trio module, which is loaded wherever this is called."""
    return sys.modules["trio"]


class FakeClock:
    """A clock that can jump, as tests use. Guards tell clocks apart by identity."""

    def __init__(self, read: Clock, jump: Callable[[float], None]) -> None:
        self._read = read
        self.jump = jump

    def __call__(self) -> float:
        return self._read()

    async def park(self, parker: Any, timeout: float, certain: bool) -> None:
        timeout = max(timeout, 1e-6)  # enough to move a large float
        # If a thread parks, the loop that would move this clock is the one that is blocked.
        if not (parker.blocks and certain):
            await parker.park(timeout)
        if parker.blocks and not parker.is_woken() and timeout < float("inf"):
            self.jump(timeout)


# `bide.testing` puts its clocks here: under a virtual asyncio loop, or under None for everyone.
fake_clocks: dict[object, FakeClock] = {}
_mock_clocks: "weakref.WeakKeyDictionary[object, FakeClock]" = weakref.WeakKeyDictionary()


def current_clock() -> Clock:
    if library.name == "trio":
        lowlevel = trio().lowlevel
        clock = lowlevel.current_clock()
        if hasattr(clock, "jump"):  # a MockClock; one that is reused counts as new in each run
            run = lowlevel.current_trio_token()
            if run not in _mock_clocks:
                _mock_clocks[run] = FakeClock(clock.current_time, clock.jump)
            return _mock_clocks[run]
    if fake_clocks:
        return fake_clocks.get(_get_running_loop()) or fake_clocks.get(None) or monotonic
    return monotonic


def read_clock() -> float:
    return current_clock()() if fake_clocks or library.name else real_time.read()
