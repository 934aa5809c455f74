"""Which scarce permits the calls further out on this path hold.

A breaker may be met twice on one path. If the inner call had to wait for the outer one's permit,
the probe could never succeed.
"""

from contextvars import ContextVar

_held: ContextVar[tuple[tuple[int, object], ...]] = ContextVar("bide.permits", default=())
# The ids of the permits that are out. A task that the holder started may outlive it.
_out: dict[int, object] = {}


def hold(guard: object, permit: object) -> None:
    _out[id(permit)] = permit
    still_held = (each for each in _held.get() if id(each[1]) in _out)
    _held.set((*still_held, (id(guard), permit)))


def release(permit: object) -> None:
    _out.pop(id(permit), None)


def holds(guard: object) -> bool:
    if not (held := _held.get()):
        return False
    return any(owner == id(guard) and id(permit) in _out for owner, permit in held)
