"""`retrying()` and the `Policy` that it makes."""

import functools
import inspect
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from .._args import UNSET, Duration, Unset, count_limit, flag, label, time_limit
from .._callables import callback, decorate
from .._facade import Facade, inner_of
from .._guards.protocol import InnerBreaker, InnerGuard
from .._guards.shells import Shell
from .._match import On, describe, matcher
from .._runtime import BLOCKING, async_runtime, read_clock
from .._runtime.frames import runtime_of_loop
from .._runtime.stopping import Stop, check_stop
from .._timing import hints
from .._timing.backoff import DEFAULT_BACKOFF, Backoff, schedule
from ..events import RetryScheduled
from . import forms
from .admission import Lineup
from .attempt import Attempt, AttemptLoop
from .budget import RetryBudget
from .call import Call
from .explain import explain
from .hedge import Hedge
from .plan import Plan
from .trial import Try

if TYPE_CHECKING:
    from .source import Streamable
    from .stream import Stream

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_EXAMPLES = {
    "breaker": "bide.CircuitBreaker()",
    "limiter": "bide.TokenBucket(100)",
    "bulkhead": "bide.Bulkhead(10)",
    "pool": 'bide.Pool(["a", "b"])',
    "guards": "a subclass of bide.guards.Guard",
    "budget": "bide.RetryBudget()",
    "hedge": "bide.Hedge()",
}


def _readable(name: str, doc: str) -> Any:
    return property(lambda policy: getattr(inner_of(policy), name), doc=doc)


class Policy(Facade[Plan]):
    """How to make a call. Made by `policy()` or `retrying()`; immutable, and safe to share.

    Iterate over it, decorate a function with it, or pass a function to `call` or `call_sync`. Its
    guards can be read as `breaker`, `limiter`, `bulkhead`, `guards`, `pool`, `budget` and `hedge`.
    """

    __slots__ = ("__weakref__", "_inner")

    def __init__(self, plan: Plan) -> None:
        self._inner = plan

    breaker: Any = _readable("breaker", "The circuit breaker, or `None`.")
    bulkhead: Any = _readable("bulkhead", "The concurrency limit, or `None`.")
    guards: tuple[Any, ...] = _readable("guards", "The guards of your own.")
    pool: Any = _readable("pool", "The pool, or `None`.")
    budget: RetryBudget | None = _readable("budget", "The retry budget, or `None`.")
    hedge: Hedge | None = _readable("hedge", "The hedge, or `None`.")

    @property
    def limiter(self) -> Any:
        """The rate limiter, a tuple if there are several, or `None`."""
        limiters = self._inner.limiter
        return limiters[0] if len(limiters) == 1 else limiters or None

    @property
    def name(self) -> str | None:
        """The name in events, logs and metrics."""
        return self._inner.name

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return AttemptLoop(self._inner)

    def __iter__(self) -> Iterator[Attempt]:
        if not self._inner.is_plain:
            forms.check_blocking(self._inner)
        return AttemptLoop(self._inner, runtime_of_loop(sys._getframe(1)))

    if not TYPE_CHECKING:  # so that type checkers still see the mistake

        def __enter__(self, *_):
            raise TypeError(
                "a `with` block cannot run twice: write `async for attempt in policy:` with "
                "`async with attempt:` inside (in blocking code, `for` and `with`)"
            )

        __exit__ = __aenter__ = __aexit__ = __enter__

    def __call__(self, fn: F) -> F:
        """Apply the policy to every call of a function, async or blocking."""
        wrap_async = functools.partial(forms.wrap_async, self._inner)
        wrap_blocking = functools.partial(forms.wrap_blocking, self._inner)
        return cast(F, decorate(fn, wrap_async, wrap_blocking))

    async def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `fn(*args, **kwargs)` under the policy."""
        if not callable(fn):
            raise _not_callable(fn)
        call = Call(self._inner, async_runtime(), self._inner.name, read_clock(), args, kwargs)
        result: T = await forms.run(call, fn, Try(call))
        return result

    def call_sync(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the blocking `fn(*args, **kwargs)` under the policy."""
        if not callable(fn):
            raise _not_callable(fn)
        forms.check_blocking(self._inner)
        call = Call(self._inner, BLOCKING, self._inner.name, read_clock(), args, kwargs)
        result: T = forms.run_sync(call, fn, Try(call))
        return result

    def stream(
        self,
        start: "Callable[[], Streamable[T]]",
        resume: "Callable[[T], Streamable[T]] | None" = None,
    ) -> "Stream[T]":
        """Retry an iterator, and never repeat an item. Enter the result, and iterate over it.

        Each item is progress, `attempt_timeout` bounds the wait for each, and the guards are held
        until the end.

        Args:
            start: Returns the items. It is called again after a failure before the first item.
            resume: Is given the last item after a later failure, and returns those that follow it.
                Without it, such a failure is raised.
        """
        from .stream import Stream

        return Stream(self._inner, start, resume)

    def replace(self, **changes: Any) -> "Policy":
        """Return a policy with some of `retrying()`'s arguments changed. Guards stay shared."""
        derived = retrying(**given_arguments(self._inner) | changes)
        inner_of(derived).operation = self._inner.operation
        inner_of(derived).add_throttled(self._inner.throttled)
        return derived

    def explain(self) -> str:
        """Describe the order of the guards, the range of each wait, and the worst case."""
        return explain(self._inner)

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        plan = self._inner
        given = given_arguments(plan).items()
        shown = {name: value for name, value in given if value != getattr(Plan, name)}
        shown |= {"on": None, "attempts": plan.most_attempts}
        settings = [
            f"{name}={describe(plan.on) if name == 'on' else repr(_as_given(shown[name]))}"
            for name in _ARGUMENTS
            if name in shown
        ]
        return f"retrying({', '.join(settings)})"


def _as_given(value: object) -> object:
    return None if value == math.inf else value


def given_arguments(plan: Plan) -> dict[str, Any]:
    """The arguments of `retrying()` that make this plan again."""
    return {name: value for name, value in vars(plan).items() if name in _ARGUMENTS}


def _not_callable(fn: object) -> TypeError:
    return TypeError(
        f"pass the function and its arguments, as in call(fetch, url), not {fn!r}: "
        "each attempt must call it afresh"
    )


def retrying(
    *,
    on: On,
    attempts: int | Unset | None = UNSET,
    backoff: Backoff = DEFAULT_BACKOFF,
    attempt_timeout: Duration | None = None,
    total_timeout: Duration | None = None,
    until: Callable[[Any], object] | None = None,
    retry_after: hints.HintReader | None = hints.retry_after,
    max_retry_after: Duration | Unset | None = UNSET,
    breaker: Shell[InnerBreaker] | None = None,
    limiter: Shell[InnerGuard] | Sequence[Shell[InnerGuard]] | None = None,
    bulkhead: Shell[InnerGuard] | None = None,
    guards: Sequence[Shell[InnerGuard]] | None = None,
    pool: Shell[InnerGuard] | None = None,
    budget: RetryBudget | None = None,
    hedge: Hedge | None = None,
    stop: Stop | None = None,
    retry_exhausted: bool = True,
    before_retry: Callable[[RetryScheduled], object] | None = None,
    name: str | None = None,
) -> Policy:
    """Make a policy. When it gives up, it raises the last error itself, with a note.

    Args:
        on: The errors to retry: exception types, or a predicate. `()` for none.
        attempts: The most attempts, the first included. `None` for no limit. If unset, 5, not
            counting the refused probes of a spent quota.
        backoff: A schedule, or any re-iterable of seconds. The retries end when it does.
        attempt_timeout: Cancels one async attempt with `AttemptTimeoutError`, which is retried
            only if `on` accepts it.
        total_timeout: Bounds waits and attempts together. In blocking code, a running attempt is
            not interrupted.
        until: Retry until this accepts the result.
        retry_after: Reads the server's hint from an error. `None` ignores hints.
        max_retry_after: Give up on a hint longer than this. If unset, 120 s, or under `bide.map`
            the map's `max_wait`.
        breaker: A circuit breaker.
        limiter: A rate limiter, or several that are debited at one instant.
        bulkhead: A concurrency limit. No slot is held during backoff.
        guards: Guards of your own, which are entered after the limiters.
        pool: Gives each attempt a target, such as a replica or an API key.
        budget: Caps the retries of all the policies that share it.
        hedge: Starts extra copies of a slow async call.
        stop: An event. Once it is set, a wait ends at once and the last error is raised.
        retry_exhausted: If False, an error that an inner policy gave up on is not retried.
        before_retry: Called with a `RetryScheduled` before each backoff. It may be async in the
            async forms, and its errors propagate.
        name: The name in events, logs and metrics. A decorated function's own by default.
    """
    # Policies are often built inline, for one call, so an argument left alone costs one test.
    plan = Plan()
    plan.on = matcher(on)
    if attempts is not UNSET:
        plan.attempts = count_limit("attempts", attempts)
    if backoff is not DEFAULT_BACKOFF:
        plan.backoff = schedule("backoff", backoff)
    if retry_after is not hints.retry_after:
        plan.retry_after = None if retry_after is None else callback("retry_after", retry_after)
    if max_retry_after is not UNSET:
        plan.max_retry_after = time_limit("max_retry_after", max_retry_after)
    if retry_exhausted is not True:
        plan.retry_exhausted = plan.is_plain = flag("retry_exhausted", retry_exhausted)
    if name is not None:
        plan.name = label(name)
    if not (
        (attempt_timeout is None and total_timeout is None and until is None and stop is None)
        and (breaker is None and limiter is None and bulkhead is None and guards is None)
        and (pool is None and budget is None and hedge is None and before_retry is None)
    ):
        _set_the_rest(plan, locals())
    return Policy(plan)


_ARGUMENTS = tuple(inspect.signature(retrying).parameters)


def _one(name: str, value: Any) -> Any:
    """Check a guard, a budget or a hedge."""
    if isinstance(value, Shell):
        getattr(value, "__bide_refuse__", bool)()
        is_right = inner_of(value).kind == ("custom" if name == "guards" else name)
    else:
        is_right = isinstance(value, {"budget": RetryBudget, "hedge": Hedge}.get(name, ()))
    if not is_right:
        hint = ": pick one with keyed[key]" if type(value).__name__ == "Keyed" else ""
        shown = f"a {type(value).__name__}" if name == "pool" else repr(value)  # it may hold keys
        raise TypeError(f"{name} must be made like {_EXAMPLES[name]}, not {shown}{hint}")
    return value


def _several(name: str, value: Any) -> tuple[Any, ...]:
    values = value if isinstance(value, list | tuple) else (value,)
    return tuple([_one(name, each) for each in values])


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "attempt_timeout": functools.partial(time_limit, positive=True),
    "total_timeout": functools.partial(time_limit, positive=True),
    "until": callback,
    "breaker": _one,
    "limiter": _several,
    "bulkhead": _one,
    "guards": _several,
    "pool": _one,
    "budget": _one,
    "hedge": _one,
    "stop": lambda _, stop: check_stop(stop),
    "before_retry": functools.partial(callback, may_be_async=True),
}


def _set_the_rest(plan: Plan, arguments: dict[str, Any]) -> None:
    for name, check in _CHECKS.items():
        if (value := arguments[name]) is not None:
            setattr(plan, name, check(name, value))
    plan.is_plain = False
    plan.is_timed = min(plan.attempt_timeout, plan.total_timeout) < math.inf
    if guards := [inner_of(shell) for shell in plan.shells()]:
        breaker = guards.pop(0) if plan.breaker is not None else None
        plan.lineup = Lineup(guards, breaker)
        plan.throttling += tuple(
            [test for each in plan.limiter for test in inner_of(each).on or ()]
        )
