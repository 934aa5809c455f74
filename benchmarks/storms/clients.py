"""The libraries, each with one configuration for every storm.

A client wraps a server's `answer`. It is told the timeout of an attempt, whether the calls may be
hedged, and whether the user is ready to wait for hours; only bide has a use for the last two.
"""

import asyncio
import contextlib
import types

import bide

from .world import Throttled, Unavailable

FAILURES = (Unavailable, ConnectionError)
TRANSIENT = (*FAILURES, Throttled, TimeoutError)


def bide_options(timeout, hedged=False, patient=False):
    options = {"on": TRANSIENT, "attempt_timeout": timeout}
    if hedged:
        options["hedge"] = bide.Hedge()
    if patient:
        options["max_retry_after"] = None
    return options


def bide_policy(answer, timeout=1, **wishes):
    return bide.policy(throttled=Throttled, **bide_options(timeout, **wishes))(answer)


def bide_guards(answer, timeout=1, **wishes):
    """A policy whose guards are spelled out."""
    guards = {
        "budget": bide.RetryBudget(),
        "limiter": bide.AdaptiveTokenBucket(on=Throttled),
        "breaker": bide.CircuitBreaker(on=FAILURES),
    }
    return bide.retrying(**guards, **bide_options(timeout, **wishes))(answer)


def no_library(answer, timeout=1, **_):
    async def call(key):
        async with asyncio.timeout(timeout):
            return await answer(key)

    return call


def tenacity_retries(answer, timeout=1, on=TRANSIENT, **_):
    """Plain retries: the same attempts and waits as bide's defaults."""
    import tenacity

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(on),
        wait=tenacity.wait_random_exponential(0.1, 10),
        stop=tenacity.stop_after_attempt(5),
        sleep=asyncio.sleep,
        reraise=True,
    ).wraps(answer if timeout is None else no_library(answer, timeout))


def stamina_retries(answer, timeout=1, **_):
    from stamina import instrumentation, retry

    instrumentation.set_on_retry_hooks(())
    return retry(on=TRANSIENT)(no_library(answer, timeout))


def tenacity_and_breaker(answer, timeout=1, **_):
    """interlock-cb, tuned to probe early and to ignore throttling. Its rejections are retried."""
    import interlock

    def is_failure(*, result, exception):
        return isinstance(exception, (*FAILURES, TimeoutError))

    breaker = interlock.CircuitBreaker(
        name="storm",
        classifier=types.SimpleNamespace(is_failure=is_failure),
        config=interlock.Config(
            window_size=100,
            minimum_number_of_calls=20,
            permitted_calls_in_half_open=1,
            wait_duration_in_open=0.5,
            wait_duration_backoff_multiplier=2,
            wait_duration_in_open_max=1.5,
        ),
    )
    guarded = breaker(no_library(answer, timeout))
    return tenacity_retries(guarded, None, on=(*TRANSIENT, interlock.CircuitOpenError))


def botocore_adaptive(answer, timeout=1, **_):
    """The rate limiter, retry quota and backoff of botocore's adaptive mode, with five attempts.

    botocore blocks its thread to wait, so the loop around those parts is written here.
    """
    from botocore import exceptions
    from botocore.retries import adaptive, bucket, quota, standard, throttling

    class Tokens(bucket.TokenBucket):
        def acquire(self):
            return super().acquire(block=False)

    clock = types.SimpleNamespace(current_time=asyncio.get_running_loop().time)
    events = types.SimpleNamespace(create_retry_context=lambda context: context)
    detector, tokens = standard.ThrottlingErrorDetector(events), Tokens(1, clock)
    curve = throttling.CubicCalculator(0, clock.current_time())
    pacer = adaptive.ClientRateLimiter(curve, adaptive.RateClocker(clock), tokens, detector, clock)
    allowance = standard.RetryQuotaChecker(quota.RetryQuota(), detector)
    backoff = standard.ExponentialBackoff(throttling_detector=detector)
    send, queue = no_library(answer, timeout), asyncio.Lock()

    async def take_token():
        while True:
            with contextlib.suppress(exceptions.CapacityNotAvailableError):
                return pacer.on_sending_request(None)
            shortfall = (1 - tokens.available_capacity) / tokens.max_rate
            await asyncio.sleep(min(shortfall + 1e-6, 0.1))  # the rate may rise meanwhile

    async def call(key):
        context = standard.RetryContext(attempt_number=0)
        while True:
            context.attempt_number += 1
            context.parsed_response = None
            async with queue:
                await take_token()
            try:
                await send(key)
            except TRANSIENT as error:
                if isinstance(error, Throttled):
                    context.parsed_response = {"Error": {"Code": "Throttling"}}
                pacer.on_receiving_response(context=context)
                if context.attempt_number == 5 or not allowance.acquire_retry_quota(context):
                    raise
            else:
                pacer.on_receiving_response(context=context)
                response = types.SimpleNamespace(status_code=200)
                return allowance.release_retry_quota(context.request_context, response)
            await asyncio.sleep(backoff.delay_amount(context))

    return call


PEERS = {
    "none": no_library,
    "tenacity": tenacity_retries,
    "stamina": stamina_retries,
    "botocore": botocore_adaptive,
    "breaker": tenacity_and_breaker,
}
PEER_PACKAGES = ("tenacity", "stamina", "botocore", "interlock-cb")
CLIENTS = {"bide": bide_policy, "bide-guards": bide_guards, **PEERS}
TITLES = {"none": "no library", "botocore": "botocore adaptive", "breaker": "tenacity + breaker"}
