"""What one call has met in a pool."""

from enum import Enum, auto

from .tier import Member


class Result(Enum):
    """What a call showed about its target."""

    SUCCESS = auto()
    THROTTLED = auto()
    REFUSAL = auto()  # an error that is not retried, such as a 404
    FAILURE = auto()
    TIMEOUT = auto()
    SPENT = auto()  # it has no credit left
    CUT_SHORT = auto()  # by its caller's deadline
    ABANDONED = auto()  # its caller left, or a hedge's other copy won
    UNUSED = auto()


class History:
    """What one call has tried, and until when each target asked it to stay away."""

    __slots__ = ("has_restarted", "hints", "tries")

    def __init__(self) -> None:
        self.tries: dict[Member, int] = {}
        self.hints: dict[Member, float] = {}
        self.has_restarted = False

    def restart(self, latest: Member) -> None:
        """The call has made progress, so its earlier failures say nothing any more."""
        self.tries, self.has_restarted = {latest: 1}, True


# A member, and whether the call is a probe.
Pick = tuple[Member, bool]
