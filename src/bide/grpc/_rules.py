"""What a gRPC status means, and the policy that follows from it. No I/O."""

from typing import Any

import grpc

from .._errors import AttemptTimeoutError
from .._facade import inner_of
from .._run import defaults
from .._run.operation import Operation
from .._run.policy import Policy
from .._timing.hints import meaning_of
from .._timing.replies import Reply, chain
from .._timing.services import Meaning

# How grpcio's channel words its own failure to find a connection.
_UNCONNECTED = (
    "failed to connect to all addresses",
    "connections to all backends failing",
    "errors resolving",
    "dns resolution failed",
    "address lookup failed",
    "empty address list",
)


def _meaning(error: BaseException) -> Meaning | None:
    is_grpcs = any(isinstance(link, grpc.RpcError) for link in chain(error))
    return meaning_of(error) if is_grpcs else None


def throttled(error: BaseException) -> bool:
    """Whether `error` says "slow down": `RESOURCE_EXHAUSTED`, or `UNAVAILABLE` with a pushback.

    False for a message that is too large, and for a negative pushback.
    """
    return _meaning(error) is Meaning.THROTTLED


def transient(error: BaseException) -> bool:
    """Whether another attempt might succeed. It does not say that another is safe.

    True of `UNAVAILABLE`, `DEADLINE_EXCEEDED`, `attempt_timeout` and throttling. False of a bad
    certificate, and after a negative pushback.
    """
    is_timeout = isinstance(error, AttemptTimeoutError)
    return is_timeout or _meaning(error) in (Meaning.OUTAGE, Meaning.THROTTLED)


def has_code(error: BaseException, code: grpc.StatusCode) -> bool:
    return isinstance(error, grpc.RpcError) and code.name in Reply(error).codes


def says_unconnected(error: BaseException) -> bool:
    """Whether the status is a channel's failure to connect. A server may be passing one on."""
    return has_code(error, grpc.StatusCode.UNAVAILABLE) and is_unconnected_text(Reply(error).body)


def is_unconnected_text(details: str | None) -> bool:
    return (details or "").lower().startswith(_UNCONNECTED)


class _Channel(Operation):
    def weight(self, error: Exception) -> float:
        # A channel fails every call at once until it reconnects, a second or more later.
        return 0.5 if says_unconnected(error) else 1.0


def policy(**overrides: Any) -> Policy:
    """Make a `bide.policy()` for one gRPC service.

    Args:
        **overrides: Any of `bide.policy()`'s arguments.
    """
    made = defaults.policy(**{"on": transient, "throttled": throttled} | overrides)
    if "on" in overrides and "throttled" not in overrides:
        made = made.replace(on=overrides["on"])
    inner_of(made).operation = _Channel()
    return made
