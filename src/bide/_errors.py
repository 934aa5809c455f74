"""bide's errors, and the note that it leaves on the user's."""

from typing import Any, ClassVar, Literal, TypeAlias

from ._args import Duration, duration

GuardKind: TypeAlias = Literal["breaker", "limiter", "bulkhead"]


class BideError(Exception):
    """The base of all of bide's errors."""


class RejectedError(BideError):
    """A guard refused a call, which was therefore not made.

    Attributes:
        name: The guard's name.
        retry_after: Seconds until it is worth asking again, or `None` if that is unknown.
    """

    _kind: ClassVar[GuardKind] = "limiter"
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

    _kind = "breaker"
    _problem = "the circuit is open"


class RateLimitedError(RejectedError):
    """The limiter cannot admit the call in time."""

    _problem = "the rate limit is reached"


class BulkheadFullError(RejectedError):
    """The bulkhead had no free slot in time."""

    _kind = "bulkhead"
    _problem = "the bulkhead is full"


class AttemptTimeoutError(BideError, TimeoutError):
    """`attempt_timeout` cancelled an attempt, which may have taken effect."""


class TotalTimeoutError(BideError, TimeoutError):
    """`total_timeout` cut short an attempt, or a wait in a guard's queue."""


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


GAVE_UP = "bide gave up"


def plural(amount: float, noun: str) -> str:
    return f"{amount:.15g} {noun}{'' if amount == 1 else 's'}"


def note_giving_up(error: BaseException, detail: str, *, replace: bool = True) -> None:
    """Leave one note on `error`, which may have one from an inner policy or an earlier call."""
    notes = getattr(error, "__notes__", ())
    others = [note for note in notes if not note.startswith(GAVE_UP)]
    if replace or len(others) == len(notes):
        # Not add_note(): it fails on exceptions that are frozen dataclasses.
        vars(error)["__notes__"] = [*others, f"{GAVE_UP} {detail}"]


def was_given_up_on(error: BaseException) -> bool:
    """Whether a policy gave up on `error`, on one of its causes, or on a member of its group."""
    return any(
        note.startswith(GAVE_UP)
        for link in related(error, context=False)
        for note in getattr(link, "__notes__", ())
    )


def related(
    error: BaseException, *, context: bool = True, stop: BaseException | None = None
) -> list[BaseException]:
    """List `error` and all that it was raised from or groups, short of `stop`."""
    found = [error]
    seen = {id(error), id(stop), id(None)}
    for link in found:
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for other in (link.__cause__, link.__context__ if context else None, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found
