"""What the caller's own code shows: whether a block yields, or a plain `for` is in a coroutine."""

import dis
import functools
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FrameType
from typing import Any

from .._errors import MisuseError
from .cancellation import BLOCKING, Runtime
from .parking import Parker

GENERATOR = CO_GENERATOR | CO_ASYNC_GENERATOR
EXIT_STACKS = frozenset({"enter_context", "enter_async_context"})


def block_yields(frame: FrameType) -> bool:
    """Whether the `with` block that `frame` is entering has a `yield` in it.

    A cancel scope or a context variable must not be put around such a block, as it would apply to
    the generator's consumer.
    """
    is_stacked = frame.f_code.co_name in EXIT_STACKS
    if is_stacked and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    return bool(code.co_flags & GENERATOR) and _yields(code, frame.f_lasti, is_stacked)


@functools.lru_cache(maxsize=1024)
def _yields(code: CodeType, entry: int, is_stacked: bool) -> bool:
    """If `is_stacked`, the block is that of the `ExitStack`, which has already been entered."""
    bytecode: Any = dis.Bytecode(code)
    instructions = {each.offset: each for each in bytecode}
    handlers = bytecode.exception_entries

    def exits_a_with(offset: int) -> bool:
        return offset + 2 in instructions and instructions[offset + 2].opname == "WITH_EXCEPT_START"

    def handlers_of(offset: int) -> list[int]:
        """Where an error at `offset` would go, innermost first."""
        found: list[int] = []
        while caught := [
            h for h in handlers if h.start <= offset < h.end and h.target not in found
        ]:
            found.append(offset := caught[0].target)
        return found

    # The range of a `with` further out is in pieces, and one may begin just after the entry.
    around = handlers_of(entry)
    later = (h.target for h in handlers if h.start > entry and h.target not in around)
    own = next(filter(exits_a_with, around if is_stacked else later), None)
    # The argument of RESUME is 1 after `yield`, 2 after `yield from` and 3 after `await`.
    return any(
        each.opname == "RESUME" and each.arg & 3 in (1, 2) and own in handlers_of(offset)
        for offset, each in instructions.items()
    )


class _InCoroutine(Runtime):
    def parker(self) -> Parker:
        raise MisuseError(
            "a plain `for` in a coroutine would stop the whole event loop while it waits: "
            "write `async for`"
        )


_IN_COROUTINE = _InCoroutine()


def runtime_of_loop(frame: FrameType) -> Runtime:
    """The runtime for a plain `for` in `frame`. In a coroutine, it refuses to wait."""
    code = frame.f_code
    # A notebook's cell is a coroutine if it has an `await`, and is named like "<module>".
    is_coroutine = code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR) and code.co_name[0] != "<"
    return _IN_COROUTINE if is_coroutine else BLOCKING
