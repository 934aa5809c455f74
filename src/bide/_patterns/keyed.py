"""One guard or policy for each host or tenant, in bounded memory."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from .._args import count
from .._callables import callback, name_of
from .._facade import Frozen, inner_of
from .._guards.protocol import Activity
from .._guards.shells import Shell
from .._run.budget import RetryBudget
from .._run.hedge import Hedge
from .._run.policy import Policy, given_arguments
from .._runtime.lock import LOCK
from .dropped import Dropped

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# How many of the least recently used are compared, which keeps eviction in constant time.
_CANDIDATES = 16
_STATEFUL = (Shell, RetryBudget, Hedge)


def _activity(value: object) -> Activity:
    shells = inner_of(value).shells() if isinstance(value, Policy) else [value]
    inners = [inner_of(each) for each in shells if isinstance(each, Shell)]
    return max([inner.activity() for inner in inners], default=Activity.AT_REST)


def _parts(value: object) -> dict[tuple[str, int], Any]:
    """What has state in a policy, by argument and position. `replace()` shares these."""
    arguments = given_arguments(inner_of(value)) if isinstance(value, Policy) else {}
    return {
        (name, index): part
        for name, given in arguments.items()
        for index, part in enumerate(given if type(given) is tuple else (given,))
        if isinstance(part, _STATEFUL)
    }


class Keyed(Frozen, Generic[K, V]):
    """`keyed[key]` gives the guard or policy for `key`, made by `factory(key)` on first use.

    Past `max_keys`, the least recently used is dropped, preferring one that is at rest. One that is
    still in use somewhere stays the one for its key, however many others there are. So do the
    guards of a policy, while one that was made from it with `replace()` is in use.
    """

    def __init__(self, factory: Callable[[K], V], *, max_keys: int = 10_000) -> None:
        self._factory = callback("factory", factory)
        self._max_keys = count("max_keys", max_keys)
        self._kept: OrderedDict[K, V] = OrderedDict()
        # A healthy call leaves no trace in a breaker, so being referenced is the test of use.
        self._dropped = Dropped()

    def __getitem__(self, key: K) -> V:
        with LOCK:
            if (value := self._find(key)) is not None:
                return value
        made = self._factory(key)
        if not isinstance(made, (Policy, *_STATEFUL)):
            raise TypeError(f"factory must return a guard or a policy, not {made!r}")
        with LOCK:
            value = self._find(key)  # another thread may have been quicker
            return self._keep(key, self._reunited(key, made)) if value is None else value

    def _find(self, key: K) -> V | None:
        if (value := self._kept.get(key)) is not None:
            self._kept.move_to_end(key)
        elif (value := self._dropped.take((key, None))) is not None:
            self._keep(key, value)
        return value

    def _reunited(self, key: K, made: Any) -> Any:
        """Give a new policy those guards of its predecessor that are still in use."""
        changes: dict[str, Any] = {}
        for (name, index), part in _parts(made).items():
            survivor = self._dropped.take((key, (name, index)))
            if survivor is not None and survivor is not part:
                given = changes.get(name) or given_arguments(inner_of(made))[name]
                is_several = type(given) is tuple
                changes[name] = (
                    (*given[:index], survivor, *given[index + 1 :]) if is_several else survivor
                )
        return made.replace(**changes) if changes else made

    def _keep(self, key: K, value: V) -> V:
        if len(self._kept) >= self._max_keys:
            self._drop_one()
        self._kept[key] = value
        return value

    def _drop_one(self) -> None:
        ranks: dict[K, Activity] = {}
        for key, value in itertools.islice(self._kept.items(), _CANDIDATES):
            ranks[key] = _activity(value)
            if ranks[key] is Activity.AT_REST:
                break
        for key in ranks:
            self._kept.move_to_end(key)  # so that the next search looks at others
        victim = min(ranks, key=ranks.__getitem__)
        value = self._kept.pop(victim)
        for slot, part in [(None, value), *_parts(value).items()]:
            self._dropped.add((victim, slot), part)

    def items(self) -> list[tuple[K, V]]:
        """Return a snapshot of the keys that are kept, each with its guard or policy."""
        with LOCK:
            return list(self._kept.items())

    def __contains__(self, key: K) -> bool:
        with LOCK:
            return key in self._kept

    def __iter__(self) -> Any:
        # Without this, Python would iterate by making keys 0, 1, 2 and so on, for ever.
        return (key for key, _ in self.items())

    def __len__(self) -> int:
        return len(self._kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), max_keys=self._max_keys), (self._factory,)

    def __repr__(self) -> str:
        return f"<Keyed by {name_of(self._factory)}: {len(self)} of {self._max_keys} keys>"
