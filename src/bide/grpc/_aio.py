"""The interceptors of a `grpc.aio` channel."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc import aio

from .._run.admission import Admission
from .._run.attempt import Attempt
from .._run.policy import Policy
from ._rpc import Client, Idempotent, Rpc, ending

_END = object()


def aio_interceptors(policy: Policy | None = None, idempotent: Idempotent = False) -> list[Any]:
    """Make the `interceptors=` of a `grpc.aio` channel, from the arguments of `interceptors`."""
    client = Client(policy, idempotent)
    # A channel uses an interceptor for one kind of call only.
    return [_UnaryInterceptor(client), _StreamInterceptor(client)]


class _UnaryInterceptor(aio.UnaryUnaryClientInterceptor):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return await _AsyncRpc(self._client, continuation, details, request, is_stream=False).run()


class _StreamInterceptor(aio.UnaryStreamClientInterceptor):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def intercept_unary_stream(self, continuation: Any, details: Any, request: Any) -> Any:
        return await _AsyncRpc(self._client, continuation, details, request, is_stream=True).run()


class _AsyncRpc(Rpc):
    is_async = True

    async def send(self, method: Any, timeout: float | None) -> Any:
        given = self.details
        rest = given.metadata, given.credentials, given.wait_for_ready
        return await self.continuation(aio.ClientCallDetails(method, timeout, *rest), self.request)

    async def response_of(self, call: Any) -> Any:
        # Cancelled directly, a call raises a new CancelledError that no cancel scope knows.
        return await asyncio.shield(call)

    async def details_of(self, call: Any) -> Any:
        return await call.details()

    async def stream_of(self, call: Any, attempt: Attempt) -> "_Stream":
        has_headers = bool(await call.initial_metadata())
        stream = _Stream(call)
        if not has_headers:
            await asyncio.wait([stream.first], timeout=self.status_lag(attempt))
            if stream.first.done():
                stream.first.result()
        return stream

    def failure(self, code: grpc.StatusCode, details: str) -> Exception:
        return aio.AioRpcError(code, aio.Metadata(), aio.Metadata(), details)

    def keep(self, result: "_Stream", admission: Admission) -> None:
        result.hold(admission)


# Given a plain iterator, grpcio would send `cancel()` to the latest call, which may be a hedge's.
@aio.UnaryStreamCall.register
class _Stream:
    """A call whose first item is read ahead."""

    def __init__(self, call: Any) -> None:
        self._call, self._items = call, aiter(call)
        self.first = asyncio.ensure_future(_first_of(self._items))
        self.first.add_done_callback(_retrieve)
        self._next: asyncio.Future[Any] | None = self.first
        self._callbacks: list[Any] = []
        self._release: asyncio.Future[None] | None = None

    def hold(self, admission: Admission) -> None:
        if admission.tickets:
            self._release = asyncio.ensure_future(_release_at_end(self._call, admission))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def add_done_callback(self, callback: Any) -> None:
        """The call must not hold the channel's callback, or this stream could never be dropped."""
        self._callbacks.append(callback)
        if self._call.done():
            self._run_callbacks()
        else:
            run = weakref.WeakMethod(self._run_callbacks)
            self._call.add_done_callback(lambda _: (run() or bool)())

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks.pop(0)(self)

    def __del__(self) -> None:
        if not self.first.get_loop().is_closed() and self._call.cancel():
            self._run_callbacks()

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        ahead, self._next = self._next, None
        try:
            if (item := await (ahead or anext(self._items))) is _END:
                raise StopAsyncIteration
            return item
        except Exception:
            if self._release is not None and self._call.done():
                await asyncio.wait([self._release])  # so that the next call finds the slot free
            raise

    async def read(self) -> Any:
        return await anext(self, aio.EOF)


async def _first_of(items: AsyncIterator[Any]) -> Any:
    return await anext(items, _END)


def _retrieve(task: "asyncio.Future[Any]") -> None:
    """Keep asyncio from logging the error of a stream that nobody reads."""
    if not task.cancelled():
        task.exception()


async def _release_at_end(call: Any, admission: Admission) -> None:
    code, trailers, details = grpc.StatusCode.CANCELLED, aio.Metadata(), None
    try:
        code = await call.code()
        trailers, details = await call.trailing_metadata(), await call.details()
    finally:
        await admission.end(ending(code, aio.AioRpcError(code, aio.Metadata(), trailers, details)))
