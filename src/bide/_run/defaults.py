"""`policy()`: the one configuration for a dependency."""

from typing import Any

from .._facade import inner_of
from .._guards.adaptive_bucket import AdaptiveTokenBucket
from .._guards.breaker import CircuitBreaker
from .._match import On, matcher
from .._timing.hints import is_throttling
from .budget import RetryBudget
from .policy import Policy, retrying


def policy(*, on: On, throttled: On | None = None, **overrides: Any) -> Policy:
    """Make the policy for one dependency: retries, a breaker, an adaptive limiter and a budget.

    Args:
        on: The transient errors, which are retried.
        throttled: The errors that mean "slow down". They are retried too. If unset, they are known
            by their status.
        **overrides: Any of `retrying()`'s arguments. `None` removes a guard, and `name` names the
            guards too.
    """
    name = overrides.get("name")
    slow_down = matcher(is_throttling if throttled is None else throttled, "throttled")
    # A guard is made only if it will be used, as each one shows in the metrics.
    if "breaker" not in overrides:
        overrides["breaker"] = CircuitBreaker(name)
    if "limiter" not in overrides and overrides.get("pool") is None:  # each target has its own
        overrides["limiter"] = AdaptiveTokenBucket(on=slow_down, name=name)
    overrides.setdefault("budget", RetryBudget(name=name))
    made = retrying(on=(*matcher(on), *slow_down), **overrides)
    inner_of(made).add_throttled(slow_down)
    return made
