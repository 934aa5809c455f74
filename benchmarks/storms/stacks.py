"""The clients under test. Each wraps a server's call, with a timeout of 1 s on an attempt."""

import asyncio
import functools
import logging
import time

import bide

from .world import Throttled, Unavailable

RETRYABLE = (Unavailable, Throttled, TimeoutError)


def bide_stack(call, *, hedged=False):
    return bide.retrying(
        on=RETRYABLE,
        attempt_timeout=1,
        breaker=bide.CircuitBreaker(on=Unavailable),
        limiter=bide.AdaptiveTokenBucket(on=Throttled),
        budget=bide.RetryBudget(),
        hedge=bide.Hedge() if hedged else None,
    )(call)


def _with_timeout(call):
    async def timed():
        async with asyncio.timeout(1):
            await call()

    return timed


class _IgnoreThrottling:
    def is_failure(self, *, result, exception):
        return exception is not None and not isinstance(exception, Throttled)


@functools.cache
def all_stacks():
    """Every stack by name. This points `time.monotonic` at the running loop, for the peers."""
    real = time.monotonic

    def monotonic():
        loop = asyncio._get_running_loop()
        return real() if loop is None else loop.time()

    time.monotonic, time.monotonic_ns = monotonic, lambda: int(monotonic() * 1e9)
    logging.disable(logging.CRITICAL)

    import interlock
    import pyresilience
    import stamina
    import tenacity

    retry = tenacity.retry(
        retry=tenacity.retry_if_exception_type(RETRYABLE),
        stop=tenacity.stop_after_attempt(5),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=10),
        reraise=True,
    )

    def with_interlock(**config):
        def stack(call, **_):
            breaker = interlock.CircuitBreaker(
                name="storm", config=interlock.Config(**config), classifier=_IgnoreThrottling()
            )
            return retry(breaker(_with_timeout(call)))

        return stack

    def with_pyresilience(call, **_):
        return pyresilience.resilient(
            retry=pyresilience.RetryConfig(5, 0.1, max_delay=10, retry_on=RETRYABLE),
            circuit_breaker=pyresilience.CircuitBreakerConfig(
                recovery_timeout=5, sliding_window_size=100, minimum_calls=20, ignore_on=[Throttled]
            ),
            retry_budget=pyresilience.RetryBudgetConfig(),
        )(_with_timeout(call))

    tuned = {"window_size": 100, "minimum_number_of_calls": 20}
    return {
        "tenacity": lambda call, **_: retry(_with_timeout(call)),
        "stamina": lambda call, **_: stamina.retry(on=RETRYABLE)(_with_timeout(call)),
        "tenacity + interlock-cb": with_interlock(),
        "the same, 5 s open": with_interlock(**tuned, wait_duration_in_open=5),
        "the same, with bide's timing": with_interlock(
            **tuned,
            permitted_calls_in_half_open=1,
            wait_duration_in_open=0.5,
            wait_duration_backoff_multiplier=2,
            wait_duration_in_open_max=1.5,
        ),
        "pyresilience, 5 s open": with_pyresilience,
        "bide": bide_stack,
    }
