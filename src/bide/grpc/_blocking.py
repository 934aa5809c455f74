"""The interceptor of a blocking channel."""

import contextvars
import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from typing import Any

import grpc

from .._run.admission import Admission
from .._run.attempt import Attempt
from .._run.forms import check_blocking
from .._run.policy import Policy
from .._runtime import run_blocking
from ._futures import Failure, PendingCall
from ._rpc import Client, Code, Idempotent, Rpc, ending


def interceptors(policy: Policy | None = None, idempotent: Idempotent = False) -> list[Any]:
    """Make the interceptors for `grpc.intercept_channel(channel, *interceptors)`.

    Args:
        policy: The policy of every unary and server-streaming call. By default a new
            `bide.grpc.policy()`.
        idempotent: Which calls may be repeated although the server may have handled them: all, or
            those whose method, such as `"/shop.Stock/GetItem"`, a function accepts.
    """
    client = Client(policy, idempotent)
    check_blocking(client.plan)
    return [_Interceptor(client)]


class _Interceptor(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, client: Client) -> None:
        self._client = client

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        rpc = _BlockingRpc(self._client, continuation, details, request, is_stream=False)
        # Nothing else tells an interceptor that the caller does not want to block.
        if ".future." in getattr(continuation, "__qualname__", ""):
            return rpc.run_in_thread()
        return run_blocking(rpc.run())

    def intercept_unary_stream(self, continuation: Any, details: Any, request: Any) -> Any:
        rpc = _BlockingRpc(self._client, continuation, details, request, is_stream=True)
        return rpc.run_in_thread()


def _start_thread(work: Callable[[], None]) -> None:
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work,), name="bide.grpc", daemon=True).start()


class _BlockingRpc(Rpc):
    is_async = False
    _call: Any = None  # the latest
    _is_cancelled = False

    def run_in_thread(self) -> PendingCall:
        outcome: Future[Any] = Future()
        self._stop, self.plan = self.plan.stop, copy.copy(self.plan)
        self.plan.stop = self

        def work() -> None:
            try:
                call = run_blocking(self.run())
            except BaseException as error:
                call = error if isinstance(error, grpc.Future) else Failure.of(error)
            self._call = None
            try:
                outcome.set_result(call)
            except InvalidStateError:  # it was cancelled
                call.cancel()

        _start_thread(work)
        return PendingCall(outcome, self._cancel, self.details.timeout)

    def _cancel(self) -> None:
        self._is_cancelled = True
        if (call := self._call) is not None:
            call.cancel()

    def is_set(self) -> bool:
        """Be the policy's `stop` event, so that a cancellation ends its waits."""
        return self._is_cancelled or (self._stop is not None and self._stop.is_set())

    async def send(self, method: Any, timeout: float | None) -> Any:
        if self._is_cancelled:
            raise grpc.FutureCancelledError
        details = self.details._replace(method=method, timeout=timeout)
        call = self._call = self.continuation(details, self.request)
        if self._is_cancelled:
            call.cancel()
        return call

    async def response_of(self, call: Any) -> Any:
        return call.result()

    async def details_of(self, call: Any) -> Any:
        return call.details()

    async def stream_of(self, call: Any, attempt: Attempt) -> "_Stream":
        stream = _Stream(call)
        if not wait([stream.headers], self.timeout(attempt.time_left)).done:
            raise self.failure(Code.DEADLINE_EXCEEDED, "Deadline Exceeded")
        if not stream.headers.result() and wait([stream.first], self.status_lag(attempt)).done:
            error = stream.first.exception()
            if error is not None and not isinstance(error, StopIteration):
                raise error
        return stream

    def failure(self, code: grpc.StatusCode, details: str) -> Exception:
        return Failure(code, details)

    def keep(self, result: "_Stream", admission: Admission) -> None:
        result.hold(admission)


class _Stream:
    """A call whose headers and first item are read in a thread: grpcio's waits have no timeout."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self.headers: Future[Any] = Future()
        self.first: Future[Any] = Future()
        self._next: Future[Any] | None = self.first
        _start_thread(self._read_ahead)

    def _read_ahead(self) -> None:
        for future, read in (self.headers, "initial_metadata"), (self.first, "__next__"):
            try:
                future.set_result(getattr(self._call, read)())
            except Exception as error:
                future.set_exception(error)

    def hold(self, admission: Admission) -> None:
        self._admission = admission
        self._call.add_done_callback(self._release)

    def _release(self, call: Any) -> None:
        run_blocking(self._admission.end(ending(call.code(), call)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __next__(self) -> Any:
        ahead, self._next = self._next, None
        try:
            return next(self._call) if ahead is None else ahead.result()
        except Exception:
            if self._call.done():
                self._release(self._call)  # the callback may come after the caller's next call
            raise
