"""The `on` argument: which errors something applies to."""

import typing
from collections.abc import Callable, Collection, Iterator
from types import UnionType
from typing import Any, TypeAlias

from ._callables import callback, name_of

# Predicates take Any so that one written for a narrower type of error passes type checkers.
Predicate: TypeAlias = Callable[[Any], object]
On: TypeAlias = (
    type[BaseException] | UnionType | Predicate | Collection[type[BaseException] | Predicate]
)
Matcher: TypeAlias = tuple[type[BaseException] | Predicate, ...]


def matcher(on: Any, name: str = "on") -> Matcher:
    """Flatten every accepted form of `on` into one tuple of types and predicates."""
    if isinstance(on, type):
        if issubclass(on, BaseException):
            return (on,)
    elif isinstance(on, tuple | list | set | frozenset):
        flat: Matcher = ()
        for part in on:
            flat += matcher(part, name)
        return flat
    elif typing.get_origin(on) in (UnionType, typing.Union):
        return matcher(typing.get_args(on))
    elif callable(on):
        return (callback(name, on),)
    raise TypeError(f"{name} must be exception types or a predicate, not {on!r}")


def matches(on: Matcher, error: BaseException) -> bool:
    """Whether `on` accepts `error`, or all the leaves of a group. Predicates see only leaves."""
    is_group = isinstance(error, BaseExceptionGroup)
    for test in on:
        if isinstance(error, test) if isinstance(test, type) else not is_group and test(error):
            return True
    return is_group and all(matches(on, leaf) for leaf in leaves(error))


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def describe(on: Matcher) -> str:
    names = ", ".join(map(name_of, on))
    return names if len(on) == 1 else f"({names})"
