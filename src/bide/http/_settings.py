"""The arguments that bide adds to a client, and which policy they give a request."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from .._callables import callback
from .._facade import inner_of
from .._guards.pool import Pool
from .._patterns.keyed import Keyed
from .._run.forms import check_blocking
from .._run.plan import Plan
from .._run.policy import Policy
from ._origins import Address, Members, origin_of, origins_in
from ._policy import chosen, with_pool
from ._policy import policy as make_policy

Policies: TypeAlias = Policy | Callable[[str], Policy] | Keyed[str, Policy] | None
Pools: TypeAlias = Pool | Sequence[str] | None
Idempotent: TypeAlias = bool | Callable[[Any], object]


def _default(origin: str) -> Policy:
    return make_policy(name=origin)


def _policies(given: Policies) -> Policy | Keyed[str, Policy]:
    if isinstance(given, Policy | Keyed):
        return given
    if cast(object, given) is make_policy:
        raise TypeError("policy must be a Policy: call it, as in policy=bide.http.policy()")
    if given is not None and not callable(given):
        raise TypeError(
            f"policy must be a Policy, or a function from origin to Policy, not {given!r}"
        )
    return Keyed(callback("policy", given or _default))


def _pool(given: Pools) -> Pool | None:
    if given is None or isinstance(given, Pool):
        return given
    if not isinstance(given, list | tuple):
        raise TypeError(
            f"pool must be a bide.Pool or a list of origins, not {type(given).__name__}"
        )
    return Pool(given)


class Settings:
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
        self._policies = _policies(policy)
        self._latest: tuple[Address, Policy] | None = None
        # None for a pool of other things, such as the API keys that an `auth=` reads.
        self._members: weakref.WeakKeyDictionary[Pool, Members | None] = weakref.WeakKeyDictionary()
        self._pooled: Policy | None = None
        if isinstance(policy, Policy) and self._check(policy).pool is not None:
            self._members_of(policy.pool)
        if (pool := _pool(pool)) is not None:
            self._members[pool] = Members(pool.tiers)
            self._pooled = with_pool(self._policy_of(origins_in(pool.tiers)[0]), pool)

    def __reduce__(self) -> tuple[Any, ...]:
        """A requests session can be pickled. Its copy starts with guards of its own."""
        return partial(Settings, blocking=self.is_blocking), self._given

    def plan_for(self, address: Address, *, is_redirect: bool) -> tuple[Plan, bool]:
        """Return the plan of a request, and whether its pool chooses the origin."""
        latest, policy = self._latest, self._pooled
        if policy is None or is_redirect or not self._is_member(policy.pool, address):
            if latest is None or latest[0] != address:  # most clients talk to one origin
                latest = self._latest = (address, self._policy_of(origin_of(address)))
            policy = latest[1]
        if (choose := chosen.get()) is not None:
            policy = self._check(choose(policy))
        plan = inner_of(policy)
        if plan.pool is None or self._members_of(policy.pool) is None:
            return plan, False
        if not is_redirect and self._is_member(policy.pool, address):
            return plan, True
        return inner_of(policy.replace(pool=None)), False  # no target is to blame for this origin

    def _policy_of(self, origin: str) -> Policy:
        policies = self._policies
        return self._check(policies if isinstance(policies, Policy) else policies[origin])

    def _members_of(self, pool: Pool) -> Members | None:
        if pool not in self._members:
            try:
                self._members[pool] = Members(pool.tiers)
            except ValueError:
                self._members[pool] = None
        return self._members[pool]

    def _is_member(self, pool: Pool, address: Address) -> bool:
        members = self._members_of(pool)
        return members is not None and members.has(origin_of(address), pool.tiers)

    def _check(self, policy: object) -> Policy:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must give a Policy for each origin, not {policy!r}")
        if self.is_blocking:
            check_blocking(inner_of(policy))
        return policy
