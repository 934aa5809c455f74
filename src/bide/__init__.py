"""Retries, circuit breakers and rate limits on one scheduler, for asyncio, trio and threads."""

from . import events, guards
from ._errors import (
    AttemptTimeoutError,
    BideError,
    BulkheadFullError,
    CircuitOpenError,
    GaveUpError,
    RateLimitedError,
    RejectedError,
    TotalTimeoutError,
    TryAgain,
)
from ._guards.adaptive_bucket import AdaptiveTokenBucket
from ._guards.adaptive_bulkhead import AdaptiveBulkhead
from ._guards.breaker import BreakerStatistics, CircuitBreaker
from ._guards.bucket import TokenBucket
from ._guards.bulkhead import Bulkhead, BulkheadStatistics
from ._guards.charge import Charge
from ._guards.limiter import LimiterStatistics
from ._guards.pool import Pool, TargetStatistics
from ._guards.shells import live_guards
from ._guards.window import SlidingWindow
from ._patterns.batch import Result
from ._patterns.cached import cached
from ._patterns.delays import Delays, delays
from ._patterns.fallback import fallback
from ._patterns.keyed import Keyed
from ._patterns.map import Results, map
from ._run.attempt import Attempt
from ._run.budget import BudgetStatistics, RetryBudget
from ._run.defaults import policy
from ._run.forms import current_attempt
from ._run.hedge import Hedge
from ._run.policy import Policy, retrying
from ._runtime.context import deadline, priority, time_left
from ._telemetry.report import subscribe
from ._timing.backoff import Constant, Decorrelated, Exponential, Fibonacci, Linear
from .events import BreakerState

__all__ = [
    "AdaptiveBulkhead",
    "AdaptiveTokenBucket",
    "Attempt",
    "AttemptTimeoutError",
    "BideError",
    "BreakerState",
    "BreakerStatistics",
    "BudgetStatistics",
    "Bulkhead",
    "BulkheadFullError",
    "BulkheadStatistics",
    "Charge",
    "CircuitBreaker",
    "CircuitOpenError",
    "Constant",
    "Decorrelated",
    "Delays",
    "Exponential",
    "Fibonacci",
    "GaveUpError",
    "Hedge",
    "Keyed",
    "LimiterStatistics",
    "Linear",
    "Policy",
    "Pool",
    "RateLimitedError",
    "RejectedError",
    "Result",
    "Results",
    "RetryBudget",
    "SlidingWindow",
    "TargetStatistics",
    "TokenBucket",
    "TotalTimeoutError",
    "TryAgain",
    "cached",
    "current_attempt",
    "deadline",
    "delays",
    "events",
    "fallback",
    "guards",
    "live_guards",
    "map",
    "policy",
    "priority",
    "retrying",
    "subscribe",
    "time_left",
]
