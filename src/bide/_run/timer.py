"""A try's time limit: the scope that enforces it, and the deadline for the code inside."""

import math
import threading
from typing import TYPE_CHECKING, Any, cast

from .._errors import TotalTimeoutError
from .._guards.protocol import TIMER_ERROR
from .._runtime import AsyncRuntime, current_clock, running_loop
from .._runtime.clock import is_frozen, monotonic
from .._runtime.context import Limit
from .call import Call, TimeLimit

if TYPE_CHECKING:
    from anyio import CancelScope


class Timer:
    _limit: Limit | None = None
    _scope: "CancelScope | None" = None
    _alarm: threading.Timer | None = None
    _followed: tuple[Limit, ...] = ()

    def __init__(self, call: Call) -> None:
        self._call, self._clock = call, current_clock()
        now = self._clock()
        self._due = now + call.plan.attempt_timeout
        own = min(self._due, call.deadline) - now
        if own < math.inf:
            self._limit = Limit(own, self._clock, is_enforced=call.is_async)
        if call.is_async:
            seconds = own if call.ambient is None else self.time_left()
            self._scope = cast(AsyncRuntime, call.runtime).cancel_after(seconds)
            self._scope.__enter__()
            if is_frozen():
                self._set_alarm(self._scope, seconds)
            if call.ambient is not None:
                self._loop, self._followed = call.runtime.loop(), tuple(call.ambient.in_force())
                for limit in self._followed:
                    limit.on_end.add(self._extend)

    def _set_alarm(self, scope: "CancelScope", seconds: float) -> None:
        """Time the scope on a thread, as the loop cannot."""

        def ring() -> None:
            if self._alarm is not None and self.time_left() <= TIMER_ERROR:
                scope.cancel()

        if self._clock is monotonic and seconds < threading.TIMEOUT_MAX:
            runtime = cast(AsyncRuntime, self._call.runtime)
            self._alarm = threading.Timer(seconds, runtime.call_soon, (runtime.loop(), ring))
            self._alarm.daemon = True
            self._alarm.start()

    def _extend(self) -> None:
        """A deadline has ended with its block, and this task goes on."""
        runtime = cast(AsyncRuntime, self._call.runtime)
        if running_loop() is not self._loop:
            runtime.call_soon(self._loop, self._extend)
        elif self._scope is not None:
            self._scope.deadline = runtime.scope_time() + self.time_left()

    def time_left(self) -> float:
        return min(self._due - self._clock(), self._call.seconds_left())

    def which(self) -> TimeLimit:
        """The limit that comes first."""
        is_own = self._due - self._clock() < self._call.seconds_left() - TIMER_ERROR / 2
        return "attempt_timeout" if is_own else self._call.overall_limit()

    def _lift(self) -> None:
        if self._limit is not None:
            self._limit.end()
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        for limit in self._followed:
            limit.on_end.discard(self._extend)

    def stop(self) -> None:
        self._lift()
        if self._scope is not None:
            self._scope.__exit__(None, None, None)

    def stop_on(self, raised: BaseException, baseline: Any) -> tuple[BaseException | None, bool]:
        """Return what is left of `raised` without the timer's cancellation, and if time ran out."""
        self._lift()
        call, scope, error = self._call, self._scope, raised
        runtime = cast(AsyncRuntime, call.runtime)
        if scope is not None and (rest := runtime.leave(scope, raised, baseline)) is not raised:
            return rest, rest is None
        if not isinstance(error, Exception):
            return error, False
        # An inner policy or a client, which was given this limit, may have been the quicker.
        is_passed_on = isinstance(error, TotalTimeoutError) or call.operation.is_timeout(error)
        if is_passed_on and self.time_left() <= TIMER_ERROR:
            return (error, False) if runtime.is_interrupted(error, baseline) else (None, True)
        # Cleanup may have turned the cancellation into an error of its own.
        return error, (
            scope is not None
            and scope.cancel_called
            and not isinstance(error, TimeoutError)
            and runtime.stems_from_cancellation(error)
            and not runtime.is_interrupted(error, baseline)
        )
