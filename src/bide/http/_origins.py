"""Which policy and pool a client uses for each origin."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from .._callables import callback
from .._facade import inner_of
from .._patterns.keyed import Keyed
from .._run.forms import check_blocking
from .._run.plan import Plan
from .._run.policy import Policy
from ._policy import chosen
from ._policy import policy as make_policy

Pool = Any
Policies: TypeAlias = Policy | Callable[[str], Policy] | Keyed[str, Policy] | None
Pools: TypeAlias = "Pool | Sequence[str] | None"
Idempotent: TypeAlias = bool | Callable[[Any], object]
Address: TypeAlias = tuple[str, str, int | None]  # scheme, host and port

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def _default(origin: str) -> Policy:
    return make_policy(name=origin)


def origin_of(address: Address) -> str:
    scheme, host, port = address
    origin = f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{origin}:{port}"


class Settings:
    """The arguments that bide adds to a client."""

    def __init__(
        self, policy: Policies, idempotent: Idempotent, pool: Pools, *, blocking: bool
    ) -> None:
        if not isinstance(idempotent, bool):
            if not callable(idempotent):
                raise TypeError(
                    f"idempotent must be a bool or a function of the request, not {idempotent!r}"
                )
            callback("idempotent", idempotent)
        self.idempotent = idempotent
        self.is_blocking = blocking
        self._given = (policy, idempotent, pool)
        self._policies: Policy | Keyed[str, Policy]
        if isinstance(policy, Policy):
            self._policies = self._check(policy)
        elif isinstance(policy, Keyed):
            self._policies = policy
        elif cast(object, policy) is make_policy:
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
        return partial(Settings, blocking=self.is_blocking), self._given

    def plan_for(self, address: Address) -> Plan:
        latest = self._latest
        if latest is None or latest[0] != address:  # most clients talk to one origin
            policies = self._policies
            found = policies if isinstance(policies, Policy) else policies[origin_of(address)]
            latest = self._latest = (address, self._check(found))
        choose = chosen.get()
        return inner_of(latest[1] if choose is None else self._check(choose(latest[1])))

    def _check(self, policy: object) -> Policy:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must give a Policy for each origin, not {policy!r}")
        if self.is_blocking:
            check_blocking(inner_of(policy))
        return policy
