"""What one attempt of a stream reads from: how it is opened, read and closed."""

import contextvars
import inspect
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any, TypeAlias, TypeVar

import anyio

from .._callables import name_of
from .._errors import MisuseError
from .._runtime import Runtime
from .._runtime.job import Job, finish, in_context

T = TypeVar("T")
Streamable: TypeAlias = (
    AsyncIterable[T]
    | Iterable[T]
    | Awaitable[AsyncIterable[T]]
    | AbstractAsyncContextManager[AsyncIterable[T]]
    | AbstractContextManager[Iterable[T]]
)

END: Any = object()
_ITERATION: dict[bool, tuple[Any, Any]] = {True: (AsyncIterable, aiter), False: (Iterable, iter)}


class Source:
    """The iterable that `connect` returns, perhaps through an awaitable or a context manager."""

    def __init__(self, runtime: Runtime, connect: Callable[[], Any]) -> None:
        self._is_async, self._connect = runtime.is_async, connect
        self._closers = AsyncExitStack()
        self._iterator: Any = None

    async def read(self) -> Any:
        """Return the next item, or `END`."""
        if self._iterator is None:
            self._iterator = await self._open()
        if not self._is_async:
            return next(self._iterator, END)
        try:
            return await self._iterator.__anext__()
        except StopAsyncIteration:
            return END

    async def close(self, error: BaseException | None) -> None:
        """A context manager is shown `error`, but cannot swallow it."""
        try:
            await self._closers.__aexit__(
                None if error is None else type(error), error, getattr(error, "__traceback__", None)
            )
        except BaseExceptionGroup as group:  # a generator's task group wraps its GeneratorExit
            if (rest := group.split(GeneratorExit)[1]) is not None:
                raise rest from None

    async def _open(self) -> Any:
        made = self._connect()
        kind, iterate = _ITERATION[self._is_async]
        if self._is_async and inspect.isawaitable(made) and not isinstance(made, kind):
            made = await made
        if self._is_async and isinstance(made, AbstractAsyncContextManager):
            made = await self._closers.enter_async_context(made)
        elif not self._is_async and isinstance(made, AbstractContextManager):
            made = self._closers.enter_context(made)
        else:
            self._closers.push_async_callback(self._dispose, made)
        if not isinstance(made, kind):
            raise self._wrong_form(made)
        if (iterator := iterate(made)) is not made:
            self._closers.push_async_callback(self._dispose, iterator)
        return iterator

    async def _dispose(self, thing: object) -> None:
        # A gRPC call has only `cancel`.
        for name in ("aclose", "close", "cancel")[not self._is_async :]:
            if (close := getattr(thing, name, None)) is not None:
                if inspect.isawaitable(closing := close()) and self._is_async:
                    await closing
                return

    def _wrong_form(self, made: object) -> MisuseError:
        if isinstance(made, Iterable):
            advice = "use a plain `with` and `for`"
        elif not self._is_async and (isinstance(made, AsyncIterable) or inspect.isawaitable(made)):
            advice = "use `async with` and `async for`"
        else:
            advice = "a stream needs an iterable, such as a generator"
        return MisuseError(f"{name_of(self._connect)} gave a {type(made).__name__}: {advice}")


class SourceInTask:
    """Reads a source in a task of its own, one item for each `read`.

    A source may hold a task group open between items, as WebSocket clients do. In one task, that
    group's cancel scope could not be nested in the timers of single reads.
    """

    def __init__(self, runtime: Runtime, source: Source) -> None:
        self._runtime, self._source = runtime, source
        self._asked, self._answered = runtime.parker(), runtime.parker()
        self._item: Any = END
        self._error: BaseException | None = None  # the source's, for `read` or `close` to raise
        self._cause: BaseException | None = None  # of the closing
        self._is_reading = self._is_closing = self._has_ended = False
        context, reader = contextvars.copy_context(), anyio.get_current_task()
        self._job = Job(runtime, lambda: in_context(context, self._serve(), reader))
        self._job.start()

    async def read(self) -> Any:
        await self._ask()
        self._raise_error()
        item, self._item = self._item, END
        return item

    async def close(self, error: BaseException | None) -> None:
        self._is_closing, self._cause = True, error
        try:
            if not self._is_reading:
                await self._ask()
        finally:
            self._asked.wake()
            try:
                await finish(self._runtime, [self._job])
            finally:
                self._cause = None
                if not isinstance(self._error, Exception) or self._error is error:
                    self._error = None  # the job's own cancellation
                self._raise_error()

    async def _ask(self) -> None:
        if not self._has_ended:
            self._answered, self._is_reading = self._runtime.parker(), True
            self._asked.wake()
            await self._answered.park(math.inf)

    def _raise_error(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None

    async def _serve(self) -> None:
        try:
            try:
                while await self._is_asked_for_more():
                    self._item = await self._source.read()
                    self._is_reading = False
                    self._answered.wake()
            except BaseException as error:
                await self._source.close(error)
                raise
            await self._source.close(self._cause)
        except BaseException as error:
            self._error = error
        finally:
            self._has_ended = True
            self._answered.wake()

    async def _is_asked_for_more(self) -> bool:
        # A cancellation by the source's own task group must arrive inside the source.
        with anyio.CancelScope(shield=True):
            await self._asked.park(math.inf)
        self._asked = self._runtime.parker()
        return not self._is_closing
