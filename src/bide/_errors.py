"""bide's errors, and the note that it leaves on the user's."""

from typing import Any, Literal, TypeAlias

from ._args import Duration, duration

GuardKind: TypeAlias = Literal["breaker", "limiter", "bulkhead", "pool", "custom"]


class BideError(Exception):
    """The base of all of bide's errors."""


class RejectedError(BideError):
    """A guard refused a call, which was therefore not made.

    Attributes:
        name: The guard's name.
        retry_after: Seconds until it is worth asking again, or `None` if that is unknown.
    """

    _problem = "call rejected"
    _guard_id = 0  # lets a policy know its own guards' rejections without keeping the guard alive

    def __init__(self, name: str | None = None, retry_after: float | None = None) -> None:
        self.args = self.name, self.retry_after = name, retry_after

    def __str__(self) -> str:
        who = "" if self.name is None else f"{self.name!r}: "
        when = "" if self.retry_after is None else f"; try again in {self.retry_after:.3g} s"
        return f"{who}{self._problem}{when}"


class CircuitOpenError(RejectedError):
    """The circuit breaker is open, or its probes are taken."""

    _problem = "the circuit is open"


class RateLimitedError(RejectedError):
    """The limiter cannot admit the call in time."""

    _problem = "the rate limit is reached"


class BulkheadFullError(RejectedError):
    """The bulkhead had no free slot in time."""

    _problem = "the bulkhead is full"


class AttemptTimeoutError(BideError, TimeoutError):
    """`attempt_timeout` cancelled an attempt, which may have taken effect."""


class TotalTimeoutError(BideError, TimeoutError):
    """`total_timeout` or a deadline cut short an attempt, or a wait in a guard's queue."""


class GaveUpError(BideError):
    """The retries ran out on `until` or `TryAgain`.

    Attributes:
        result: The last result that `until` refused; `None` after `TryAgain`.
        attempts: The number of attempts made.
    """

    def __init__(self, result: Any, attempts: int) -> None:
        super().__init__(result, attempts)
        self.result = result
        self.attempts = attempts

    def __str__(self) -> str:
        return f"no acceptable result in {plural(self.attempts, 'attempt')}"


class TryAgain(BideError):
    """Raise this in an attempt to ask for a retry, no sooner than `after` seconds if given."""

    def __init__(self, after: Duration | None = None) -> None:
        self.after = None if after is None else duration("after", after)
        super().__init__(self.after)

    def __str__(self) -> str:
        return "" if self.after is None else f"after {self.after:g} s"


class MisuseError(BideError, TypeError):
    """A mistake in how bide was called, found during a call. It is never retried or counted."""


class OutOfTime(Exception):
    """The caller's own time ran out in a queue, before the guard's `max_wait` did."""


def sign(rejection: RejectedError, guard: object) -> RejectedError:
    """Record which guard a rejection is from, unless one further in has signed it."""
    rejection._guard_id = rejection._guard_id or id(guard)
    return rejection


def is_signed_by(rejection: RejectedError, guard: object) -> bool:
    return rejection._guard_id == id(guard)


def plural(amount: float, noun: str) -> str:
    return f"{amount:.15g} {noun}{'' if amount == 1 else 's'}"


GAVE_UP = "bide gave up"
NO_RETRY = "bide did not retry: this came after attempt.no_retry()"


class Note(str):
    """A note that knows where it was left, since one error object may be raised by many calls.

    Pickled, it is a plain string.
    """

    origin: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def leave_note(holder: object, topic: str, detail: str = "", origin: object = None) -> None:
    """Leave one note on `topic`, in place of an inner policy's or an earlier call's."""
    note = Note(topic + detail)
    note.origin = origin
    others = [each for each in getattr(holder, "__notes__", ()) if not str(each).startswith(topic)]
    # Not add_note(): it fails on exceptions that are frozen dataclasses.
    vars(holder)["__notes__"] = [*others, note]


def notes_on(holder: object, topic: str) -> list[str]:
    notes = getattr(holder, "__notes__", None)
    return [each for each in notes if str(each).startswith(topic)] if type(notes) is list else []


def find_notes(error: BaseException, topic: str) -> list[str]:
    """The notes on `topic` that `error`, its causes, its members and their responses have."""
    found: list[str] = []
    for link in related(error, context=False):
        found += notes_on(link, topic) + notes_on(getattr(link, "response", None), topic)
    return found


def related(
    error: BaseException, *, context: bool = True, stop: BaseException | None = None
) -> list[BaseException]:
    """List `error` and all that it was raised from or groups, short of `stop`."""
    found = [error]
    if error.__cause__ is error.__context__ is None and not isinstance(error, BaseExceptionGroup):
        return found
    seen = {id(error), id(stop), id(None)}
    for link in found:
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for other in (link.__cause__, link.__context__ if context else None, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found
