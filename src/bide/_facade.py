"""Public objects hold an inner one, so that the inside can use plain names and still be private."""

import copy
import inspect
from typing import Generic, Self, TypeVar

T = TypeVar("T", covariant=True)


class Facade(Generic[T]):
    __slots__ = ()
    _inner: T

    def __copy__(self) -> Self:
        """A copy that shared the inner object would share its state."""
        return copy.deepcopy(self)


def inner_of(facade: Facade[T]) -> T:
    return facade._inner


class Frozen:
    """Refuses to have a setting assigned, which would silently have no effect."""

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and _is_setting(type(self), name):
            raise AttributeError(
                f"assigning to {name} would have no effect: make a new {type(self).__name__}, "
                "or use a method such as set_rate() or set_limit()"
            )
        object.__setattr__(self, name, value)


def _is_setting(kind: type, name: str) -> bool:
    member = getattr(kind, name, None)
    if callable(member) or getattr(member, "fset", None):  # a mock of a method, or `name`
        return False
    ours = next(base for base in kind.__mro__ if base.__module__.partition(".")[0] == "bide")
    # A user's subclass may have attributes of its own.
    return kind is ours or name in inspect.signature(ours).parameters
