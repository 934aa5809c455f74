"""A policy in words."""

import itertools
import math

from .._args import UNSET, duration
from .._errors import plural
from .._facade import inner_of
from .._guards.protocol import MAX_RETRY_AFTER
from .._match import describe
from .._timing.backoff import Schedule, delay_range
from .plan import Plan

_WAITS_SHOWN = 10
_WAITS_SUMMED = 10_000


def explain(plan: Plan) -> str:
    waits = _wait_ranges(plan)
    attempts = plan.most_attempts if len(waits) == _WAITS_SUMMED else len(waits) + 1
    lines = [
        f"Policy{'' if plan.name is None else f' {plan.name!r}'}",
        f"Retries on: {describe(plan.on) if plan.on else 'no error'}"
        + (", and results that `until` refuses" if plan.until else ""),
        "Each attempt: " + " -> ".join(_steps(plan)),
    ]
    for number, (least, most) in enumerate(waits[:_WAITS_SHOWN], 2):
        span = f"{most:g}" if least == most else f"{least:g} to {most:g}"
        lines.append(f"Wait before attempt {number}: {span} s")
    if len(waits) > _WAITS_SHOWN:
        lines.append(f"Later waits: up to {max(most for _, most in waits[_WAITS_SHOWN:]):g} s")
    if waits and plan.retry_after is not None:
        most = MAX_RETRY_AFTER if plan.max_retry_after is UNSET else plan.max_retry_after
        condition = f", if it is {most:g} s or less" if most < math.inf else ""
        lines.append(f"A server's hint lengthens a wait{condition}")
    if plan.budget:
        lines.append(f"Retries are paid from {plan.budget!r}")
    if plan.hedge:
        lines.append(f"Slow attempts are copied by {plan.hedge!r}")
    lines.append(f"Worst case: {_worst_case(plan, attempts, sum(most for _, most in waits))}")
    return "\n".join(lines)


def _wait_ranges(plan: Plan) -> list[tuple[float, float]]:
    count = int(min(plan.most_attempts - 1, _WAITS_SUMMED))
    if isinstance(plan.backoff, Schedule):
        return [delay_range(plan.backoff, n) for n in range(count)]
    delays = (duration("backoff", delay) for delay in itertools.islice(plan.backoff, count))
    return [(delay, delay) for delay in delays]


def _steps(plan: Plan) -> list[str]:
    steps = [
        plan.breaker and f"breaker check {plan.breaker!r}",
        plan.bulkhead and f"bulkhead {plan.bulkhead!r}",
        "limiter " + " and ".join(map(repr, plan.limiter)) if plan.limiter else None,
        *(f"guard {guard!r}" for guard in plan.guards),
        plan.pool and f"pool {plan.pool!r}",
        plan.breaker and "breaker permit",
        f"timeout of {plan.attempt_timeout:g} s" if plan.attempt_timeout < math.inf else None,
        "the call",
    ]
    return [step for step in steps if isinstance(step, str)]


def _worst_case(plan: Plan, attempts: float, waiting: float) -> str:
    calls = attempts * (1 + (inner_of(plan.hedge).extra if plan.hedge else 0))
    amount = "any number of calls" if calls == math.inf else plural(calls, "call")
    if attempts > _WAITS_SUMMED:
        waiting *= (attempts - 1) / _WAITS_SUMMED if waiting else 0
    own = waiting + attempts * plan.attempt_timeout
    if plan.total_timeout < math.inf:
        shorter = f" ({own:g} s without hints and queueing)" if own < plan.total_timeout else ""
        return f"{amount} in {plan.total_timeout:g} s{shorter}"
    if own < math.inf:
        return f"{amount} in {own:g} s, plus hints and queueing"
    backoff = f", {waiting:g} s of backoff" if waiting < math.inf else ""
    return f"{amount}{backoff}, and no limit on the time (set total_timeout)"
