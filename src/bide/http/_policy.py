"""The default policy, and a policy for one request."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .._facade import inner_of
from .._guards.breaker import CircuitBreaker
from .._guards.pool import Pool
from .._run import defaults
from .._run.operation import Operation
from .._run.policy import Policy, retrying
from ._rules import blameless, outage, throttled, transient

# From the origin's policy to the request's.
chosen: ContextVar[Callable[[Policy], Policy] | None] = ContextVar("bide.http.using", default=None)


class Errors(Operation):
    """What holds for any HTTP call."""

    def is_local(self, error: Exception) -> bool:
        return blameless(error)


class _Made(Errors):
    """Remembers, through `replace`, the limiter that the user did not ask for."""

    def __init__(self, limiter: object) -> None:
        self.limiter = limiter


def policy(**overrides: Any) -> Policy:
    """Make a `bide.policy()` for one HTTP service.

    Args:
        **overrides: Any of `bide.retrying()`'s arguments. `None` removes a guard, and `name`
            names the guards too.
    """
    on = overrides.pop("on", transient)
    if "breaker" not in overrides:
        # A status that the user adds to `on`, such as 404, is no outage.
        overrides["breaker"] = CircuitBreaker(overrides.get("name"), on=outage)
    made = defaults.policy(on=transient, throttled=throttled, **overrides).replace(on=on)
    inner_of(made).operation = _Made(None if "limiter" in overrides else made.limiter)
    return made


def with_pool(policy: Policy, pool: Pool) -> Policy:
    """Add a pool, whose targets' own limiters take the place of the default one."""
    made = inner_of(policy).operation
    is_default = isinstance(made, _Made) and made.limiter is policy.limiter
    return policy.replace(pool=pool, limiter=None if is_default else policy.limiter)


@contextlib.contextmanager
def using(policy: Policy | None = None, /, **changes: Any) -> Iterator[None]:
    """Give the requests made in this `with` block a policy of their own.

    Args:
        policy: The policy to use in place of the origin's. The client's pool still applies.
        **changes: Arguments of `bide.retrying()` to change. The policy's guards stay shared.
    """
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, not {policy!r}")
    (policy or retrying(on=transient)).replace(**changes)  # so that a mistake shows here
    outer = chosen.get()

    def choose(usual: Policy) -> Policy:
        base = usual if outer is None else outer(usual)
        if policy is not None:
            has_lost_pool = policy.pool is None and base.pool is not None
            base = with_pool(policy, base.pool) if has_lost_pool else policy
        return base.replace(**changes) if changes else base

    token = chosen.set(choose)
    try:
        yield
    finally:
        chosen.reset(token)
