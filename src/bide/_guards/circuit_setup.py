"""What a circuit is told: its breaker's arguments, and what each call's outcome means."""

import math

from .._args import UNSET, Duration, Unset, count, count_limit, number, time_limit
from .._errors import AttemptTimeoutError, TryAgain
from .._match import Matcher, matches
from .._timing.backoff import Backoff, Exponential, Ladder
from .._timing.hints import code_of
from .circuit import DEFAULT_OPEN_FOR, PROBE_TIMEOUT, Circuit, Rules
from .outage import Result
from .protocol import FAILURE, SUCCESS, InnerOutcome, Verdict

# Without the ramp, a breaker must not close as eagerly.
_OPEN_FOR_WITHOUT_RAMP = Exponential(0.5, 2.5, factor=1.3, jitter="equal")
_TIMEOUT_CODES = ("504", "DEADLINE_EXCEEDED")


def make_circuit(
    *,
    consecutive: int | Unset | None = UNSET,
    failure_rate: float | Unset | None = UNSET,
    window_calls: int | Unset = UNSET,
    window: Duration | None = None,
    min_calls: int | Unset = UNSET,
    slow_after: Duration | None = None,
    open_for: Backoff | Unset = UNSET,
    probes: int = 1,
    successes: int = 1,
    probe_timeout: Duration | Unset = UNSET,
) -> Circuit:
    """Check the arguments, which are `CircuitBreaker`'s."""
    size = 100 if window_calls is UNSET else count("window_calls", window_calls)
    if min_calls is UNSET:
        least = 20 if window is not None else min(20, size)
    elif (least := count("min_calls", min_calls)) > size and window is None:
        raise ValueError(f"min_calls must be at most window_calls ({size}), not {min_calls!r}")
    if failure_rate is UNSET:  # these arguments would mean nothing without a rate
        has_window = window is not None or window_calls is not UNSET or min_calls is not UNSET
        failure_rate = 0.5 if has_window or consecutive is None else None
    if failure_rate is not None:
        failure_rate = number("failure_rate", failure_rate, positive=True, most=1)
    is_automatic = consecutive is UNSET
    if probe_timeout is UNSET:
        longest_probe = None if is_automatic else PROBE_TIMEOUT
    else:
        longest_probe = time_limit("probe_timeout", probe_timeout, positive=True)
    rules = Rules(
        consecutive=None if consecutive is UNSET else count_limit("consecutive", consecutive),
        failure_rate=failure_rate or math.inf,
        window_calls=size,
        window=time_limit("window", window, positive=True),
        min_calls=least,
        slow_after=time_limit("slow_after", slow_after, positive=True),
        probes=count("probes", probes),
        successes=count("successes", successes),
        probe_timeout=longest_probe,
        fixed_open_time=open_for is not UNSET or not is_automatic,
    )
    if open_for is UNSET:
        open_for = DEFAULT_OPEN_FOR if is_automatic else _OPEN_FOR_WITHOUT_RAMP
    return Circuit(rules, Ladder("open_for", open_for))


def verdict_on(outcome: InnerOutcome, on: Matcher | None) -> Verdict:
    """Judge a call that raised. The circuit has the last word on one that was cut short."""
    error = outcome.error
    assert error is not None
    if outcome.is_cut_short or matches((AttemptTimeoutError,), error):
        return FAILURE
    if matches((TryAgain,), error):
        return SUCCESS
    if on is not None:
        return FAILURE if matches(on, error) else SUCCESS
    failed = (not outcome.rules.on or outcome.is_retryable) and not outcome.is_throttling
    return FAILURE if failed else SUCCESS


def result_of(verdict: Verdict, outcome: InnerOutcome) -> Result:
    """What to tell the circuit. It reads the user's error, so call it without the lock."""
    error = outcome.error
    if verdict is SUCCESS:
        return Result.SUCCESS if error is None else Result.REFUSAL
    if verdict is not FAILURE:
        return Result.NOTHING
    if outcome.is_cut_short:
        return Result.CUT_SHORT
    code = code_of(error)
    if code in _TIMEOUT_CODES or any("Timeout" in kind.__name__ for kind in type(error).__mro__):
        return Result.TIMEOUT
    return Result.REQUEST_FAILURE if code in ("500", "INTERNAL") else Result.FAILURE
