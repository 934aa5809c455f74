"""One call on any channel: its deadline, and whether it may be sent again.

The rules on pushback and commitment are those of gRPC's retry proposal, A6.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc

from .._callables import callback
from .._errors import TotalTimeoutError
from .._facade import inner_of
from .._run.attempt import Attempt
from .._run.operation import Operation
from .._run.perform import perform
from .._run.policy import Policy
from .._runtime import read_clock
from .._runtime.context import deadline, limits
from .._timing.hints import PUSHBACK, as_number, headers_of
from . import _rules
from ._rules import has_code, says_unconnected, throttled

Idempotent: TypeAlias = bool | Callable[[str], object]
Code = grpc.StatusCode

_NO_SUCH_METHOD = "/bide.Connectivity/Check"
_CHECK_TIMEOUT = 1.0
# A handler whose call has no deadline is told of 9e18 s, which would overflow a timer.
_NEVER = 1e9
# grpcio shows a status that came without headers as empty headers, and the status just after them.
_STATUS_LAG = 0.25


class Client:
    """What the interceptors of one channel share."""

    def __init__(self, policy: Policy | None, idempotent: Idempotent) -> None:
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be made like policy=bide.grpc.policy(), not {policy!r}")
        if not (isinstance(idempotent, bool) or callable(idempotent)):
            raise TypeError(f"idempotent must be a bool or a function, not {idempotent!r}")
        self.plan = inner_of(_rules.policy() if policy is None else policy)
        if self.plan.pool is not None:
            raise ValueError(
                "policy has a pool, but a channel has one target: loop over the policy"
            )
        self._idempotent = (
            callback("idempotent", idempotent) if callable(idempotent) else idempotent
        )
        # The channel's latest failure to connect. Its text names the address.
        self.own_failure: str | None = None

    def is_idempotent(self, method: str) -> bool:
        return bool(self._idempotent(method) if callable(self._idempotent) else self._idempotent)


def _deadline_left() -> float:
    """Leave out an outer policy's timers: one may bound only the wait for a stream's next item."""
    limit = limits.get()
    in_force = () if limit is None else limit.in_force()
    return min((each.time_left() for each in in_force if not each.is_enforced), default=math.inf)


class Rpc(Operation):
    """A subclass does the I/O of one kind of channel."""

    is_async: bool

    def __init__(
        self, client: Client, continuation: Any, details: Any, request: Any, *, is_stream: bool
    ) -> None:
        self.plan, self.continuation = client.plan, continuation
        self.details, self.request = details, request
        self._client = client
        method = details.method.decode() if isinstance(details.method, bytes) else details.method
        self._is_idempotent = self.may_hedge = client.is_idempotent(method)
        self.may_poll, self.may_outlast = self._is_idempotent and not is_stream, is_stream
        # Read now, as a future or a stream may outlive the block that set the deadline.
        ambient, own = _deadline_left(), math.inf if details.timeout is None else details.timeout
        self._due = read_clock() + min(ambient, own)
        self._is_stubs_timeout = own < math.inf and own <= min(ambient, self.plan.total_timeout)
        self._is_unsent = False
        # The policy judges a unary call's response, but grpcio wants the call.
        self._answers: list[tuple[Any, Any]] = []

    async def send(self, method: Any, timeout: float | None) -> Any:
        """Start a call."""
        raise NotImplementedError

    async def response_of(self, call: Any) -> Any:
        raise NotImplementedError

    async def details_of(self, call: Any) -> str | None:
        """Wait for the end of a call, and return the text of its status."""
        raise NotImplementedError

    async def stream_of(self, call: Any, attempt: Attempt) -> Any:
        """Wait until a stream is committed, or raise the error that it ended with before."""
        raise NotImplementedError

    def failure(self, code: grpc.StatusCode, details: str) -> Exception:
        raise NotImplementedError

    async def run(self) -> Any:
        """Return the call that succeeded, or the stream."""
        try:
            if self._due == math.inf:
                result = await perform(self.plan, self, is_async=self.is_async)
            else:
                with deadline(self._due - read_clock()):
                    result = await perform(self.plan, self, is_async=self.is_async)
        except TotalTimeoutError as timeout:
            if not self._is_stubs_timeout:
                raise
            raise self.failure(Code.DEADLINE_EXCEEDED, "Deadline Exceeded") from timeout
        finally:
            self.continuation = None  # or a stream's guards would keep it from being dropped
        return next((call for response, call in self._answers if response is result), result)

    async def start(self, attempt: Attempt) -> Any:
        self._is_unsent = False
        # A policy's timeouts end with the attempt, and a stream goes on after it.
        timeout = self.timeout(None if self.may_outlast else attempt.time_left)
        call = await self.send(self.details.method, timeout)
        try:
            if self.may_outlast:
                return await self.stream_of(call, attempt)
            response = await self.response_of(call)
        except BaseException as error:
            call.cancel()
            if not self._is_idempotent and says_unconnected(error):
                self._is_unsent = await self._is_channels_own(error, attempt)
            raise
        self._answers.append((response, call))
        return response

    def timeout(self, *others: float | None) -> float | None:
        """The seconds until the call's deadline, or the shortest of `others` if that is sooner."""
        seconds = min(each for each in (self._due - read_clock(), *others) if each is not None)
        return None if seconds > _NEVER else max(0.0, seconds)

    async def _is_channels_own(self, error: Any, attempt: Attempt) -> bool:
        """A handler that passes on the failure of a call of its own gives the very same status.

        Only a channel without a connection also gives it for a method that does not exist.
        """
        if error.details() != self._client.own_failure:
            is_bytes = isinstance(self.details.method, bytes)
            method = _NO_SUCH_METHOD.encode() if is_bytes else _NO_SUCH_METHOD
            check = await self.send(method, self.timeout(_CHECK_TIMEOUT, attempt.time_left))
            try:
                if not _rules.is_unconnected_text(await self.details_of(check)):
                    return False
            finally:
                check.cancel()
            self._client.own_failure = error.details()
        return True

    def status_lag(self, attempt: Attempt) -> float:
        """How long to wait after empty headers for a status that came in their place."""
        left = attempt.time_left
        return _STATUS_LAG if left is None else min(_STATUS_LAG, left / 2)

    def may_repeat(self, error: Exception) -> bool:
        if isinstance(error, grpc.RpcError):
            pushback = headers_of(error).get(PUSHBACK, "0")
            if as_number(pushback) is None or getattr(error, "initial_metadata", tuple)():
                return False
        is_refused = has_code(error, Code.RESOURCE_EXHAUSTED) and throttled(error)
        return self._is_idempotent or is_refused or self._is_unsent

    def is_local(self, error: Exception) -> bool:
        return isinstance(error, grpc.FutureCancelledError) or has_code(error, Code.CANCELLED)

    def is_timeout(self, error: Exception) -> bool:
        return has_code(error, Code.DEADLINE_EXCEEDED)

    def weight(self, error: Exception) -> float:
        return self.plan.operation.weight(error)

    def outlasts(self, result: Any) -> bool:
        return True

    async def discard(self, result: Any) -> None:
        if self.may_outlast:
            result.cancel()
        else:
            latest = max(i for i, (each, _) in enumerate(self._answers) if each is result)
            del self._answers[latest]


def ending(code: grpc.StatusCode, error: Exception) -> BaseException | None:
    """How a committed stream ended, as `Admission.end` takes it."""
    # A stream that is watched until the caller's own time is up has not failed.
    if code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED):
        return GeneratorExit()
    return None if code is Code.OK else error
