"""`retrying()` and the `Policy` that it makes."""

import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from .._args import Duration, count_limit, flag, label, time_limit
from .._callables import callback, decorate
from .._guards.base import Activity, BreakerGuard, BulkheadGuard, LimiterGuard
from .._match import On, describe, matcher
from .._runtime import BLOCKING, async_runtime
from .._timing import hints
from .._timing.backoff import DEFAULT_BACKOFF, Backoff, schedule
from ..events import RetryScheduled
from . import forms
from .attempt import Attempt
from .budget import RetryBudget
from .explain import explain
from .hedge import Hedge
from .plan import ARGUMENTS, Plan

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_INF = math.inf
_UNSET = (None,) * 8
_ATTEMPTS = 5
_MAX_RETRY_AFTER = 120


class Policy:
    """How to make a call. Made by `retrying()`; immutable, and safe to share.

    Iterate over it, decorate a function with it, or pass a function to `call` or `call_sync`.
    """

    __slots__ = ("__weakref__", "_origin", "_plan")
    _origin: "Policy"  # set by `replace`

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def name(self) -> str | None:
        """The name in events, logs and metrics."""
        return self._plan.name

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return forms.AttemptLoop(self, self._plan)

    def __iter__(self) -> Iterator[Attempt]:
        forms.check_blocking(self._plan)
        return forms.AttemptLoop(self, self._plan)

    if not TYPE_CHECKING:  # so that type checkers still see the mistake

        def __enter__(self, *_):
            raise TypeError(
                "a `with` block cannot run twice: write `async for attempt in policy:` with "
                "`async with attempt:` inside (in blocking code, `for` and `with`)"
            )

        __exit__ = __aenter__ = __aexit__ = __enter__

    def __call__(self, fn: F) -> F:
        """Apply the policy to every call of a function, async or blocking."""
        wrap_async = functools.partial(forms.wrap_async, self)
        return cast(F, decorate(fn, wrap_async, functools.partial(forms.wrap_blocking, self)))

    async def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `fn(*args, **kwargs)` under the policy."""
        if not callable(fn):
            raise _not_callable(fn)
        attempt = forms.first_attempt(self._plan, async_runtime(), self._plan.name)
        result: T = await forms.run(attempt, fn, args, kwargs)
        return result

    def call_sync(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the blocking `fn(*args, **kwargs)` under the policy."""
        if not callable(fn):
            raise _not_callable(fn)
        forms.check_blocking(self._plan)
        attempt = forms.first_attempt(self._plan, BLOCKING, self._plan.name)
        result: T = forms.run_sync(attempt, fn, args, kwargs)
        return result

    def replace(self, **changes: Any) -> "Policy":
        """Return a policy with some of `retrying()`'s arguments changed. Guards stay shared."""
        derived = retrying(**{name: getattr(self._plan, name) for name in ARGUMENTS} | changes)
        # Kept alive, so that a `Keyed` knows that its guards are in use.
        derived._origin = getattr(self, "_origin", self)
        return derived

    def explain(self) -> str:
        """Describe the order of the guards, the range of each wait, and the worst case."""
        return explain(self._plan)

    def _activity(self) -> Activity:
        guards = (self._plan.breaker, self._plan.bulkhead, *self._plan.limiter)
        return max((guard._activity() for guard in guards if guard), default=Activity.AT_REST)

    def __repr__(self) -> str:
        plan, default = self._plan, retrying(on=())._plan
        settings = [f"on={describe(plan.on)}"]
        for name in ARGUMENTS[1:]:
            if (value := getattr(plan, name)) != getattr(default, name) or name == "attempts":
                settings.append(f"{name}={None if value == _INF else value!r}")
        return f"retrying({', '.join(settings)})"


def _not_callable(fn: object) -> TypeError:
    return TypeError(
        f"pass the function and its arguments, as in call(fetch, url), not {fn!r}: "
        "each attempt must call it afresh"
    )


def _instance(name: str, value: Any, kind: type[T], example: str) -> T:
    if not isinstance(value, kind):
        hint = ": pick one with keyed[key]" if type(value).__name__ == "Keyed" else ""
        raise TypeError(f"{name} must be made like bide.{example}, not {value!r}{hint}")
    return value


def retrying(
    *,
    on: On,
    attempts: int | None = _ATTEMPTS,
    backoff: Backoff = DEFAULT_BACKOFF,
    attempt_timeout: Duration | None = None,
    total_timeout: Duration | None = None,
    until: Callable[[Any], object] | None = None,
    retry_after: hints.HintReader | None = hints.retry_after,
    max_retry_after: Duration | None = _MAX_RETRY_AFTER,
    breaker: BreakerGuard | None = None,
    limiter: LimiterGuard | Sequence[LimiterGuard] | None = None,
    bulkhead: BulkheadGuard | None = None,
    budget: RetryBudget | None = None,
    hedge: Hedge | None = None,
    retry_exhausted: bool = True,
    before_retry: Callable[[RetryScheduled], object] | None = None,
    name: str | None = None,
) -> Policy:
    """Make a policy. When it gives up, it raises the last error itself, with a note.

    Args:
        on: The errors to retry: exception types, or a predicate. `()` for none.
        attempts: The most attempts, the first included. `None` for no limit.
        backoff: A schedule, or any re-iterable of seconds. The retries end when it does.
        attempt_timeout: Cancels one async attempt with `AttemptTimeoutError`, which is retried
            only if `on` accepts it.
        total_timeout: Bounds waits and attempts together. In blocking code, a running attempt is
            not interrupted.
        until: Retry until this accepts the result.
        retry_after: Reads the server's hint from an error. `None` ignores hints.
        max_retry_after: Give up on a hint longer than this.
        breaker: A circuit breaker.
        limiter: A rate limiter, or several that are debited at one instant.
        bulkhead: A concurrency limit. No slot is held during backoff.
        budget: Caps the retries of all the policies that share it.
        hedge: Starts extra copies of a slow async call.
        retry_exhausted: If False, an error that an inner policy gave up on is not retried.
        before_retry: Called with a `RetryScheduled` before each backoff. It may be async in the
            async forms, and its errors propagate.
        name: The name in events, logs and metrics. A decorated function's own by default.
    """
    # Policies are often built inline, for one call, so an argument left alone is not checked.
    plan = Plan()
    plan.on = matcher(on)
    plan.attempts = _ATTEMPTS if attempts is _ATTEMPTS else count_limit("attempts", attempts)
    plan.backoff = DEFAULT_BACKOFF if backoff is DEFAULT_BACKOFF else schedule("backoff", backoff)
    plan.max_retry_after = _MAX_RETRY_AFTER
    if max_retry_after is not _MAX_RETRY_AFTER:
        plan.max_retry_after = time_limit("max_retry_after", max_retry_after)
    if retry_after is not hints.retry_after and retry_after is not None:
        callback("retry_after", retry_after)
    if before_retry is not None:
        callback("before_retry", before_retry, may_be_async=True)
    plan.retry_after, plan.before_retry = retry_after, before_retry
    plan.retry_exhausted = retry_exhausted is True or flag("retry_exhausted", retry_exhausted)
    plan.name = None if name is None else label(name)

    plan.attempt_timeout = plan.total_timeout = _INF
    plan.until, plan.budget, plan.hedge = until, budget, hedge
    plan.breaker, plan.bulkhead = breaker, bulkhead
    plan.limiter = plan.guards = plan.throttling = ()
    plan.is_plain = True
    if (attempt_timeout, total_timeout, until, budget, hedge, breaker, limiter, bulkhead) != _UNSET:
        _check_the_rest(plan, attempt_timeout, total_timeout, limiter)
    return Policy(plan)


def _check_the_rest(plan: Plan, attempt_timeout: Any, total_timeout: Any, limiter: Any) -> None:
    plan.attempt_timeout = time_limit("attempt_timeout", attempt_timeout, positive=True)
    plan.total_timeout = time_limit("total_timeout", total_timeout, positive=True)
    if plan.until is not None:
        callback("until", plan.until)
    if plan.breaker is not None:
        _instance("breaker", plan.breaker, BreakerGuard, "CircuitBreaker()")
    if plan.bulkhead is not None:
        _instance("bulkhead", plan.bulkhead, BulkheadGuard, "Bulkhead(10)")
    if plan.budget is not None:
        _instance("budget", plan.budget, RetryBudget, "RetryBudget()")
    if plan.hedge is not None:
        _instance("hedge", plan.hedge, Hedge, "Hedge()")
    if limiter is not None:
        plan.limiter = tuple(limiter) if isinstance(limiter, list | tuple) else (limiter,)
        for each in plan.limiter:
            _instance("limiter", each, LimiterGuard, "TokenBucket(100)")
    plan.arrange_guards()
    plan.is_plain = plan.attempt_timeout == plan.total_timeout == _INF and not (
        plan.guards or plan.until or plan.budget or plan.hedge
    )
