"""`map`: one function over many items, with a result for each."""

import functools
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Generic, Self, overload

from .._args import Duration, count, flag, time_limit
from .._callables import callback, is_async, name_of, refuse_generator
from .._errors import MisuseError
from .._match import On, matcher
from .._runtime import BLOCKING, Runtime, async_runtime, run_blocking
from .batch import Batch, Item, Result, Value
from .progress import Bar


class Results(Generic[Item, Value]):
    """What `map` returns. Its block runs the batch, and iterating it there gives each `Result`."""

    def __init__(self, fn: Any, items: Any, start: Callable[[Runtime], Batch]) -> None:
        self._fn, self._items, self._start = fn, items, start
        self._batch: Batch | None = None

    @property
    def unfinished(self) -> list[Item]:
        """The items that were taken and whose results were not handed over, in their order."""
        return [] if self._batch is None else list(self._batch.taken.values())

    def drain(self) -> list[Result[Item, Value]]:
        """Hand over the results that are ready, as some are after a `break` or a cancellation."""
        if (batch := self._batch) is None:
            return []
        results = list(iter(batch.poll, None))
        for result in results:
            del batch.taken[result.index]
        return results

    def _enter(self, runtime: Runtime) -> Self:
        if self._batch is not None:
            raise MisuseError("a map runs once: call bide.map() again")
        self._batch = self._start(runtime)
        return self

    def _running(self, is_async: bool) -> Batch:
        if self._batch is None or self._batch.runtime.is_async != is_async:
            raise MisuseError(
                "iterate a map inside its block: `async with bide.map(...) as results` and "
                "`async for`, or for a blocking function `with` and `for`"
            )
        return self._batch

    async def __aenter__(self) -> Self:
        return self._enter(async_runtime())

    async def __aexit__(self, *exc_info: object) -> None:
        await self._running(True).close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result[Item, Value]:
        batch = self._running(True)
        if (result := batch.poll() or await batch.wait()) is None:
            raise StopAsyncIteration
        del batch.taken[result.index]
        return result

    def __enter__(self) -> Self:
        if is_async(self._fn):
            raise MisuseError(f"{name_of(self._fn)} is async: use `async with bide.map(...)`")
        if not isinstance(self._items, Iterable):
            raise MisuseError("async items need `async with bide.map(...)` and an async function")
        return self._enter(BLOCKING)

    def __exit__(self, *exc_info: object) -> None:
        run_blocking(self._running(False).close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result[Item, Value]:
        batch = self._running(False)
        if (result := batch.poll() or run_blocking(batch.wait())) is None:
            raise StopIteration
        # Python runs signal handlers at calls and loops. None may lie between this and the caller.
        del batch.taken[result.index]
        return result

    def __repr__(self) -> str:
        return f"<map of {name_of(self._fn)}: {len(self.unfinished)} unfinished>"


@overload
def map(
    fn: Callable[[Item], Awaitable[Value]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    concurrency: int = ...,
    ordered: bool = ...,
    stop_on: On = ...,
    max_wait: Duration | None = ...,
    progress: bool = ...,
) -> Results[Item, Value]: ...
@overload
def map(
    fn: Callable[[Item], Value],
    items: Iterable[Item],
    *,
    concurrency: int = ...,
    ordered: bool = ...,
    stop_on: On = ...,
    max_wait: Duration | None = ...,
    progress: bool = ...,
) -> Results[Item, Value]: ...
def map(
    fn: Callable[[Item], Any],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    concurrency: int = 16,
    ordered: bool = False,
    stop_on: On = (),
    max_wait: Duration | None = 3600,
    progress: bool = False,
) -> Results[Item, Any]:
    """Call `fn(item)` for each item. Use `async with` for an async `fn`, and `with` for threads.

    An item's error goes into its result, and the batch goes on. The policies that `fn` uses wait
    out an outage or a spent quota. A batch that has to stop hands over the results that it has,
    and then raises.

    Args:
        fn: Is given one item.
        items: An iterable or an async iterable, which is read as the work advances.
        concurrency: The most calls to run at once. An outage adds up to three, as probes.
        ordered: Give the results in the order of `items`, not as they finish.
        stop_on: Errors that stop the batch, such as a revoked key. Their items are unfinished.
        max_wait: Stop with `TotalTimeoutError` when policies have waited this long and nothing has
            got through.
        progress: Draw a progress bar on a terminal. It needs the `progress` extra.
    """
    refuse_generator(callback("fn", fn, may_be_async=True))
    if not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be an iterable or an async iterable, not {items!r}")
    start = functools.partial(
        Batch,
        fn=fn,
        items=items,
        concurrency=count("concurrency", concurrency),
        ordered=flag("ordered", ordered),
        stop_on=matcher(stop_on, "stop_on"),
        max_wait=time_limit("max_wait", max_wait),
        bar=Bar() if flag("progress", progress) else None,
    )
    return Results(fn, items, start)
