"""Which tasks a suspended task is waiting for, so that a deadlock can be told from a long wait.

Neither asyncio (before Python 3.14) nor trio has a public way to ask. If what is read here changes,
the answer is "none", and a deadlock goes unreported.
"""

from collections.abc import Iterable
from typing import Any


def awaited_tasks(task: Any) -> Iterable[Any]:
    """Tasks that must all end before `task` can go on."""
    coroutine: Any = task.get_coro() if hasattr(task, "get_coro") else getattr(task, "coro", None)
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        match frame.f_code.co_qualname:
            case "TaskGroup.__aexit__":  # asyncio's or anyio's
                if tasks := getattr(frame.f_locals["self"], "_tasks", None):
                    return tasks  # type: ignore[no-any-return]
            case "Nursery._nested_child_finished":
                return frame.f_locals["self"].child_tasks  # type: ignore[no-any-return]
        coroutine = coroutine.cr_await
    future = getattr(task, "_fut_waiter", None)  # a task, or the future of `gather`
    return getattr(future, "_children", [future] if hasattr(future, "get_coro") else [])
