"""The lines that events leave in the log."""

import logging
import math
from collections.abc import Hashable
from logging import DEBUG, INFO, WARNING

from .. import events
from .._runtime.clock import current_clock
from .._runtime.lock import LOCK
from .._timing.hints import code_of

logger = logging.getLogger("bide")

# So many lines of one kind are logged in so many seconds. The rest go to DEBUG, and are counted.
_LINES, _PERIOD = 10, 30.0
_MOST_KINDS = 1000
# For each kind of line: when its period began, and how many there have been since.
_periods: dict[Hashable, tuple[float, int]] = {}


def log(level: int, name: str | None, message: str, **fields: object) -> None:
    """Log `message`, a %-template over `fields`, which also become `bide_*` extras."""
    if logger.isEnabledFor(level):
        fields["name"] = "unnamed" if name is None else _escaped(name)
        extra = {f"bide_{key}": value for key, value in fields.items()}
        logger.log(level, "%(name)s: " + message, fields, extra=extra)


def _escaped(text: str) -> str:
    """So that it cannot start a line of its own, or steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _log_sparingly(
    level: int, name: str | None, message: str, lines: int = _LINES, /, **fields: object
) -> None:
    """For what every call may have to say in an outage."""
    if not logger.isEnabledFor(level):
        return
    clock = current_clock()
    kind = id(clock), name, message, fields.get("error_type"), fields.get("code")
    with LOCK:
        now, left_out = clock(), 0
        began, count = _periods.pop(kind, (-math.inf, 0))
        if not 0 <= now - began < _PERIOD:
            began, count, left_out = now, 0, count - lines
        if len(_periods) >= _MOST_KINDS:
            del _periods[next(iter(_periods))]
        _periods[kind] = began, count + 1
    if left_out > 0:
        message += " (%(left_out)d similar lines were left out)"
        fields["left_out"] = left_out
    elif count == lines - 1:
        message += " (similar lines will be left out for a while)"
    log(level if count < lines else DEBUG, name, message, **fields)


def _log_failure(name: str | None, message: str, error: Exception, **fields: object) -> None:
    """`message` has `{}` for the error: its type and code, and never its text."""
    shown = "%(error_type)s"
    if (code := code_of(error)) is not None:
        shown, fields["code"] = shown + " %(code)s", code
    _log_sparingly(WARNING, name, message.format(shown), error_type=type(error).__name__, **fields)


def log_event(event: events.Event) -> None:
    """Waits come in floods, and are left to metrics."""
    match event:
        case events.Rejected(name, guard):
            if guard != "breaker":  # which has said that it opened
                who = "guard" if guard == "custom" else guard
                _log_sparingly(WARNING, name, f"the {who} refused a call", 1, guard=guard)
        case events.RetryScheduled(name, attempt, delay, cause, error):
            message = "attempt %(attempt)d failed with {}; retrying in %(delay).3g s"
            _log_failure(name, message, error, attempt=attempt, delay=delay, cause=cause)
        case events.GaveUp(name, attempts, _, reason, error):
            message = "gave up on {} after attempt %(attempt)d (%(reason)s)"
            _log_failure(name, message, error, attempt=attempts, reason=reason)
        case events.SucceededAfterRetries(name, attempts):
            _log_sparingly(INFO, name, "succeeded at attempt %(attempt)d", attempt=attempts)
        case events.DelayScheduled(name, step, delay):
            message = "step %(step)d ended; the next is in %(delay).3g s"
            log(DEBUG, name, message, step=step, delay=delay)
        case events.BreakerStateChanged(name, _, "open", None):
            log(WARNING, name, "circuit forced %(state)s", state="open")
        case events.BreakerStateChanged(name, old_state, "open", delay, why):
            message = "circuit %(state)s for %(delay).3g s"
            if why not in (None, "failures"):
                message += " (%(reason)s)"
            if old_state == "half_open":  # a failed probe: the outage has been logged
                log(DEBUG, name, message, state="open", delay=delay, reason=why)
            else:
                _log_sparingly(WARNING, name, message, state="open", delay=delay, reason=why)
        case events.BreakerStateChanged(name, _, state):
            log(INFO if state == "closed" else DEBUG, name, "circuit %(state)s", state=str(state))
        case events.LimitChanged(name, guard, old, new):
            unit = "a second" if guard == "limiter" else "at a time"
            calls = "call" if f"{new:.3g}" == "1" else "calls"
            amount = "any number of calls" if new == math.inf else f"%(limit).3g {calls} {unit}"
            # A limit that is being learned changes all the time.
            level = INFO if math.inf in (old, new) else DEBUG
            _log_sparingly(level, name, f"the {guard} admits {amount}", limit=new)
        case events.LimiterPaused(name, cause, seconds):
            message = "the limiter holds all calls" + (" for %(delay).3g s" if seconds else "")
            _log_sparingly(WARNING, name, message + " (%(reason)s)", delay=seconds, reason=cause)
        case events.LimiterResumed(name, seconds):
            _log_sparingly(INFO, name, "calls get through again after %(delay).3g s", delay=seconds)
