"""What a blocking stub returns while there is no one call of grpcio's to return."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Self

import grpc

_CANCELLED = grpc.StatusCode.CANCELLED


class Failure(grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """A call that ended in the client. Like grpcio's, it is both the error and a finished call."""

    _error: BaseException | None = None

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """A call that ended with an error that is not gRPC's, such as a rejection."""
        failure = cls(grpc.StatusCode.INTERNAL, str(error))
        failure._error = error
        return failure

    def code(self) -> Any:
        return self.args[0]

    def details(self) -> Any:
        return self.args[1]

    debug_error_string = details

    def initial_metadata(self) -> Any:
        return ()

    trailing_metadata = initial_metadata

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    running = is_active = cancel

    def cancelled(self) -> bool:
        return self.code() is _CANCELLED

    def time_remaining(self) -> Any:
        return None

    def add_callback(self, callback: Any) -> bool:
        return False

    def add_done_callback(self, fn: Any) -> None:
        fn(self)

    def exception(self, timeout: float | None = None) -> Any:
        if self.cancelled():
            raise grpc.FutureCancelledError
        return self if self._error is None else self._error

    def traceback(self, timeout: float | None = None) -> Any:
        return self.exception().__traceback__

    def result(self, timeout: float | None = None) -> Any:
        raise self.exception()

    def __next__(self) -> Any:
        raise self if self._error is None else self._error

    def __str__(self) -> str:
        return f"{self.code().name}: {self.details()}"


def _once_settled(name: str) -> Any:
    return lambda pending: getattr(pending.settled(), name)()


def _within_timeout(name: str) -> Any:
    def method(pending: "PendingCall", timeout: float | None = None) -> Any:
        began = time.monotonic()
        call = pending.settled(timeout)
        left = None if timeout is None else max(0.0, began + timeout - time.monotonic())
        return getattr(call, name)(left)

    return method


class PendingCall(grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """A future or a stream whose attempts run in a thread. It stands for the last attempt."""

    def __init__(
        self, outcome: "Future[Any]", on_cancel: Callable[[], None], timeout: float | None
    ) -> None:
        self._outcome, self._on_cancel = outcome, on_cancel
        self._due = math.inf if timeout is None else time.monotonic() + timeout

    def settled(self, timeout: float | None = None) -> Any:
        try:
            return self._outcome.result(timeout)
        except TimeoutError:
            raise grpc.FutureTimeoutError from None

    code = _once_settled("code")
    details = _once_settled("details")
    debug_error_string = _once_settled("debug_error_string")
    initial_metadata = _once_settled("initial_metadata")
    trailing_metadata = _once_settled("trailing_metadata")
    __next__ = next = _once_settled("__next__")
    result = _within_timeout("result")
    exception = _within_timeout("exception")
    traceback = _within_timeout("traceback")

    def __iter__(self) -> Self:
        return self

    def done(self) -> bool:
        return self._outcome.done() and self.settled().done()

    def running(self) -> bool:
        return not self.done()

    is_active = running

    def time_remaining(self) -> Any:
        return None if self._due == math.inf else max(0.0, self._due - time.monotonic())

    def cancelled(self) -> bool:
        return self._outcome.done() and self.settled().cancelled()

    def cancel(self) -> bool:
        try:
            self._outcome.set_result(Failure(_CANCELLED, "Locally cancelled by application!"))
        except InvalidStateError:
            return bool(self.settled().cancel())
        self._on_cancel()
        return True

    def add_done_callback(self, fn: Any) -> None:
        self._outcome.add_done_callback(
            lambda outcome: outcome.result().add_done_callback(lambda _: fn(self))
        )

    def add_callback(self, callback: Any) -> bool:
        if self.done():
            return False
        self.add_done_callback(lambda _: callback())
        return True

    def __del__(self) -> None:
        if not self.done():  # as grpcio does with its own
            self.cancel()
