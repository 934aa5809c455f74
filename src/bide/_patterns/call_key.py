"""The key by which `cached` knows that two calls have equal arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from inspect import Parameter
from typing import Any

from .._callables import AnyFunction, name_of
from .._errors import MisuseError

_UNAMBIGUOUS = frozenset({str, int, bytes, type(None)})
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class CallKeys:
    """Makes the keys of one function's calls."""

    def __init__(self, fn: AnyFunction, key: Callable[..., Hashable] | None) -> None:
        self._name = name_of(fn)
        self._key = key
        first = _parameters(inspect.unwrap(fn))[:1]
        self.is_method = any(parameter.name in ("self", "cls") for parameter in first)
        # Another library's decorator may add or move arguments, so only bide's are looked through.
        parameters = _parameters(inspect.unwrap(fn, stop=lambda wrapper: not _is_ours(wrapper)))
        self._positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._by_name = {each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY}
        self._defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }

    def make(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """A method's key has its object's `id`, since equal objects need not give equal answers."""
        owner = id(args[0]) if self.is_method and args else None
        if self._key is not None:
            values: Any = self._key(*args, **kwargs)
        else:
            values, named = args, ()
            if kwargs or len(args) < len(self._positional):
                values, named = self._in_one_spelling(args, kwargs)
            if owner is not None:
                values = values[1:]
            if not named and _UNAMBIGUOUS.issuperset(map(type, values)):
                return owner, values
            values = values, named
        try:
            hash(key := (owner, None, _typed(values)))
        except TypeError as error:
            advice = "key= must return something hashable" if self._key else "give cached a key="
            raise MisuseError(f"a call of {self._name} has no key ({error}): {advice}") from None
        return key

    def _in_one_spelling(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """So that `f(1)`, `f(1, 2)` and `f(b=2, a=1)` are one call of `def f(a, b=2)`."""
        values, named = list(args), kwargs.copy()
        for name in self._positional[len(args) :]:
            if name in named and name in self._by_name:
                values.append(named.pop(name))
            elif name in self._defaults and _is_hashable(self._defaults[name]):
                values.append(self._defaults[name])
            else:
                break
        for name in named.keys() & self._defaults.keys() & self._by_name:
            if named[name] is self._defaults[name] and name not in self._positional:
                del named[name]
        return tuple(values), tuple(sorted(named.items()))


def _typed(value: Any) -> Any:
    """Pair each part of `value` with its type, because `1`, `1.0` and `True` are equal."""
    if (kind := type(value)) in _UNAMBIGUOUS:
        return value
    if isinstance(value, tuple):
        is_plain = _UNAMBIGUOUS.issuperset(map(type, value))
        return kind, value[:] if is_plain else tuple(map(_typed, value))
    if isinstance(value, frozenset):
        return kind, frozenset(map(_typed, value))
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        fields = (getattr(value, each.name) for each in dataclasses.fields(kind) if each.compare)
        return kind, value, tuple(map(type, fields))
    return kind, value


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_ours(wrapper: Any) -> bool:
    return bool(getattr(wrapper, "__globals__", {}).get("__name__", "").startswith("bide."))


def _parameters(fn: AnyFunction) -> list[Parameter]:
    try:
        return list(inspect.signature(fn, follow_wrapped=False).parameters.values())
    except ValueError:  # some built-in functions have no signature
        return []
