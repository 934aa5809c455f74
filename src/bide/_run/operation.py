"""What an adapter, such as an HTTP client, tells a policy about one call."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .admission import Admission
    from .attempt import Attempt


class Operation:
    """These are the answers for an ordinary function. An adapter passes a subclass to `perform`.

    The coroutines serve blocking adapters too, where they never suspend. A plan may also have an
    operation of its own, for the questions about errors.
    """

    may_hedge = True
    may_poll = True  # whether `until` applies
    may_outlast = False  # whether `outlasts` is asked
    route: Any = None  # where the call goes, for limiters that keep a quota for each place

    async def start(self, attempt: "Attempt") -> Any:
        """Make one attempt, or one hedged copy of it."""
        raise NotImplementedError

    # Errors.

    def may_repeat(self, error: Exception) -> bool:
        """Whether the call can be repeated after an error that `on` accepts."""
        return True

    def is_local(self, error: Exception) -> bool:
        """Whether the error says nothing about the dependency, and so is neutral to the guards."""
        return False

    def is_timeout(self, error: Exception) -> bool:
        """Whether the error is from a timeout that the adapter capped with `attempt.time_left`."""
        return False

    def weight(self, error: Exception) -> float:
        """The share of an unset `attempts` that the failure uses."""
        return 1.0

    # Results.

    def error_in(self, result: Any) -> Exception | None:
        """The failure that a result stands for, such as a 503. Giving up returns the result."""
        return None

    def outlasts(self, result: Any) -> bool:
        """Whether the work goes on after the call, as that of a streamed response does."""
        return False

    def keep(self, result: Any, admission: "Admission") -> None:
        """Arrange to call `admission.end` when a result that outlasts its call is done."""
        raise NotImplementedError

    async def discard(self, result: Any) -> None:
        """Dispose of a result that the caller will not get. It may run in a cancelled scope."""

    async def before_wait(self) -> None:
        """Hear that a retry follows. A guard may yet refuse it."""


ORDINARY = Operation()
