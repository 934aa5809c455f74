"""`Pool`: replicas, regions, keys or providers that stand in for each other."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, Self

from ..._args import label
from ..._callables import callback
from ..._facade import inner_of
from ..._runtime.lock import LOCK
from ..adaptive_bucket import AdaptiveTokenBucket
from ..shells import OwnGuard, Shell
from .gate import InnerPool
from .machine import Guards, Tiers

GuardFactory = Callable[[Any], Any]


@dataclass(frozen=True)
class TargetStatistics:
    """One target of a pool at one instant.

    Attributes:
        target: The target itself. It is left out of the `repr`, as it may be a secret.
        position: The index of its tier, and its index in that tier.
        state: `"down"` if it gets only probes; `"paused"` by a hint, a quota or a full bulkhead.
        latency: The recent mean of its successes, in seconds. `None` before the first.
        error_rate: The recent share of its calls that raised, throttling aside.
        in_flight: The calls that it is serving.
        calls: The calls that it has been given.
        failures: Those that raised, throttling aside.
    """

    target: Any = field(repr=False)
    position: tuple[int, int]
    state: Literal["up", "paused", "down"]
    latency: float | None
    error_rate: float
    in_flight: int
    calls: int
    failures: int


def _checked(tiers: tuple[Iterable[Hashable], ...]) -> Tiers:
    """No message shows a target, which may be a secret."""
    checked: list[tuple[Hashable, ...]] = []
    seen: set[Hashable] = set()
    for rank, tier in enumerate(tiers):
        if isinstance(tier, str | bytes) or not isinstance(tier, Iterable):
            raise TypeError(
                f"tier {rank} must be a list of targets, as in Pool([a, b], [backup]), "
                f"not {type(tier).__name__}"
            )
        targets = list(tier)
        try:
            checked.append(tuple(each for each in dict.fromkeys(targets) if each not in seen))
        except TypeError as error:
            raise TypeError(f"the targets in tier {rank} must be hashable: {error}") from None
        seen.update(targets)
    if not seen:
        raise ValueError("a pool needs at least one target")
    return tuple(checked)


class Pool(OwnGuard[InnerPool]):
    """Gives each attempt of a policy a target, preferring the quick, idle and succeeding ones.

    Pass it to a policy as `pool=`, and read `attempt.target`.

    Args:
        targets: The first tier: any hashable objects. A duplicate counts once.
        backups: Further tiers. Each serves when no target above it can within a second.
        limiter: Makes a target's limiter, or a list of them. If unset, under `bide.policy` each
            target has one that learns its quota.
        bulkhead: Makes a target's bulkhead.
        name: The name in errors, events and metrics.
    """

    def __init__(
        self,
        targets: Iterable[Hashable],
        *backups: Iterable[Hashable],
        limiter: GuardFactory | None = None,
        bulkhead: GuardFactory | None = None,
        name: str | None = None,
    ) -> None:
        self._factories = {"bulkhead": bulkhead, "limiter": limiter}
        for kind, factory in self._factories.items():
            if isinstance(factory, Shell):
                raise TypeError(f"{kind} must be a function that makes a target's {kind}")
            if factory is not None:
                callback(kind, factory)
        super().__init__(InnerPool(name, has_own_guards=bool(limiter or bulkhead)))
        self._guards: dict[Hashable, list[Shell[Any]]] = {}
        self.update(targets, *backups)

    @property
    def name(self) -> str | None:
        """The name in errors, events and metrics."""
        return self._inner.name

    @name.setter
    def name(self, name: str | None) -> None:
        with LOCK:
            self._inner.name = label(name)
            self._name_limiters()

    @property
    def tiers(self) -> tuple[tuple[Any, ...], ...]:
        """The targets, tier by tier. Each `update` makes a new tuple."""
        return self._inner.machine.tiers

    def update(self, *tiers: Iterable[Hashable]) -> None:
        """Replace the targets, and keep what is known of those that stay."""
        checked, known = _checked(tiers), self._guards
        guards = {}
        for target in itertools.chain(*checked):
            guards[target] = known[target] if target in known else self._make(target)
        inner = {target: Guards([inner_of(each) for each in own]) for target, own in guards.items()}
        with LOCK:
            self._guards = guards
            self._inner.update(checked, inner)
            self._name_limiters()

    def _name_limiters(self) -> None:
        if self._factories["limiter"] is None:
            for target, member in self._inner.machine.balancer.members.items():
                self._guards[target][-1].name = self._inner.label(member.position)

    def _make(self, target: Hashable) -> list[Shell[Any]]:
        guards = []
        for kind, factory in self._factories.items():
            made = None if factory is None else factory(target)
            for guard in made if isinstance(made, list | tuple) else [] if made is None else [made]:
                if not isinstance(guard, Shell) or inner_of(guard).kind != kind:
                    raise TypeError(f"{kind} must return a {kind}, not {type(guard).__name__}")
                guards.append(guard)
        if self._factories["limiter"] is None:
            guards.append(AdaptiveTokenBucket(on=()))
        return guards

    def statistics(self) -> tuple[TargetStatistics, ...]:
        """Return a frozen snapshot of each target, in order of position."""
        with LOCK:
            now = self._inner.line.queue.now()
            return tuple(
                TargetStatistics(
                    each.target,
                    each.position,
                    "down" if each.is_down else "paused" if each.busy_until > now else "up",
                    each.health.latency or None,
                    each.health.error_rate,
                    each.health.in_flight,
                    each.health.calls,
                    each.health.failures,
                )
                for each in self._inner.machine.balancer.members.values()
            )

    def __copy__(self) -> Self:
        limiter, bulkhead = self._factories["limiter"], self._factories["bulkhead"]
        return type(self)(*self.tiers, limiter=limiter, bulkhead=bulkhead, name=self.name)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "a pool gives its targets to attempts: pass it to a policy as `pool=`, "
            "and read `attempt.target`"
        )

    __enter__ = __aenter__ = __call__ = _refuse  # type: ignore[assignment]
