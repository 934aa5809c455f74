"""The default policy, and which policy a client uses for each origin."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from .._callables import callback
from .._guards.adaptive_bucket import AdaptiveTokenBucket
from .._guards.breaker import CircuitBreaker
from .._patterns.keyed import Keyed
from .._run.budget import RetryBudget
from .._run.forms import check_blocking
from .._run.policy import Policy, retrying
from ._rules import outage, throttled, transient

Policies: TypeAlias = Policy | Callable[[str], Policy] | Keyed[str, Policy] | None
Idempotent: TypeAlias = bool | Callable[[Any], object]
Address: TypeAlias = tuple[str, str | bytes | None, int | None]  # scheme, host and port

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def policy(**overrides: Any) -> Policy:
    """Make a policy for one HTTP service, with a breaker, an adaptive limiter and a retry budget.

    Args:
        **overrides: Any of `bide.retrying()`'s arguments. `None` removes a guard, and `name`
            names the guards too.
    """
    name = overrides.get("name")
    defaults: dict[str, Any] = {
        "on": transient,
        "breaker": CircuitBreaker(name, on=outage),
        "limiter": AdaptiveTokenBucket(on=throttled, name=name),
        "budget": RetryBudget(name=name),
    }
    return retrying(**defaults | overrides)


_make_policy: object = policy  # for where an argument hides its name


def _default(origin: str) -> Policy:
    return policy(name=origin)


def _origin(address: Address) -> str:
    scheme, raw_host, port = address
    host = raw_host.decode("ascii") if isinstance(raw_host, bytes) else raw_host or ""
    origin = f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{origin}:{port}"


class Settings:
    """The arguments that bide adds to a client."""

    def __init__(self, policy: Policies, idempotent: Idempotent, *, blocking: bool) -> None:
        if not isinstance(idempotent, bool):
            if not callable(idempotent):
                raise TypeError(
                    f"idempotent must be a bool or a function of the request, not {idempotent!r}"
                )
            callback("idempotent", idempotent)
        self.idempotent = idempotent
        self.is_blocking = blocking
        self._given = policy
        self._policies: Policy | Keyed[str, Policy]
        if isinstance(policy, Policy):
            self._policies = self._check(policy)
        elif isinstance(policy, Keyed):
            self._policies = policy
        elif policy is _make_policy:
            raise TypeError("policy must be a Policy: call it, as in policy=bide.http.policy()")
        elif policy is None or callable(policy):
            self._policies = Keyed(callback("policy", policy or _default))
        else:
            raise TypeError(
                f"policy must be a Policy, or a function from origin to Policy, not {policy!r}"
            )
        self._latest: tuple[Address, Policy] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A requests session can be pickled. Its copy starts with guards of its own."""
        return partial(Settings, blocking=self.is_blocking), (self._given, self.idempotent)

    def policy_for(self, address: Address) -> Policy:
        policies, latest = self._policies, self._latest
        if latest is not None and latest[0] == address:  # most clients talk to one origin
            return latest[1]
        found = policies if isinstance(policies, Policy) else policies[_origin(address)]
        self._latest = (address, self._check(found))
        return found

    def _check(self, policy: object) -> Policy:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must give a Policy for each origin, not {policy!r}")
        if self.is_blocking:
            check_blocking(policy._plan)
        return policy
