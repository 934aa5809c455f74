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
    """Remembers, through `replace`, which guards of a policy the user did not ask for."""

    def __init__(self, guards: dict[str, object]) -> None:
        self.guards = guards


def policy(**overrides: Any) -> Policy:
    """Make a `bide.policy()` for one HTTP service.

    Args:
        **overrides: Any of `bide.retrying()`'s arguments. `None` removes a guard, and `name`
            names the guards too.
    """
    on = overrides.pop("on", transient)
    unasked = [kind for kind in ("breaker", "limiter") if kind not in overrides]
    if overrides.get("pool") is None and "breaker" in unasked:
        # A status that the user adds to `on`, such as 404, is no outage.
        overrides["breaker"] = CircuitBreaker(overrides.get("name"), on=outage)
    made = defaults.policy(on=transient, throttled=throttled, **overrides).replace(on=on)
    inner_of(made).operation = _Made({kind: getattr(made, kind) for kind in unasked})
    return made


def with_pool(policy: Policy, pool: Pool) -> Policy:
    """Add a pool, whose targets' own health and limiters take the place of the default guards."""
    operation = inner_of(policy).operation
    unasked = operation.guards if isinstance(operation, _Made) else {}
    removed = {kind: None for kind, guard in unasked.items() if getattr(policy, kind) is guard}
    return policy.replace(pool=pool, **removed)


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
