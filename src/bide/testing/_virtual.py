"""Virtual time for a whole test: the clock jumps whenever every task is waiting."""

import asyncio
import importlib.util
import math
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import anyio

from .._runtime import FakeClock, fake_clocks

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def jump(self, seconds: float) -> None:
        self.now += seconds

    def select(self, timeout: float | None = None) -> list[Any]:
        ready = super().select(None if timeout is None else 0)
        if not ready and timeout is not None:
            self.jump(timeout)
            # asyncio runs the timers that are due before now + 1 ns, which a large float swallows.
            if self.now + 1e-9 == self.now:
                self.now = math.nextafter(self.now, math.inf)
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    """An asyncio loop whose time starts at 0 and jumps to the next timer."""

    def __init__(self) -> None:
        selector = self._jumping_selector = _JumpingSelector()
        super().__init__(selector)
        fake_clocks[self] = FakeClock(lambda: selector.now, selector.jump)

    def time(self) -> float:
        return self._jumping_selector.now

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if when == math.inf:  # scheduling it would make time race ahead for ever
            return asyncio.TimerHandle(when, callback, args, self, context)
        return super().call_at(when, callback, *args, context=context)

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        await super().shutdown_default_executor()  # a virtual timeout would expire at once

    def close(self) -> None:
        super().close()
        fake_clocks.pop(self, None)


def _options(backend: str) -> dict[str, Any]:
    if backend == "asyncio":
        return {"loop_factory": VirtualLoop}
    if backend == "trio":
        from trio.testing import MockClock

        return {"clock": MockClock(autojump_threshold=0)}
    raise ValueError(f"backend must be 'asyncio' or 'trio', not {backend!r}")


def run(async_fn: Callable[[*Args], Awaitable[T]], *args: *Args, backend: str = "asyncio") -> T:
    """Run `async_fn(*args)` on virtual time, which starts at 0, and return its result.

    Every sleep and timeout is virtual, the program's own too. Time does not wait for real I/O or
    for threads: use `instant()` with those.
    """
    return anyio.run(async_fn, *args, backend=backend, backend_options=_options(backend))


virtual_backends: list[tuple[str, dict[str, Any]]] = [
    (backend, _options(backend))
    for backend in ("asyncio", "trio")
    if importlib.util.find_spec(backend)
]
"""Parameters for anyio's `anyio_backend` fixture: asyncio and, if installed, trio."""
