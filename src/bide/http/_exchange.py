"""One HTTP request under a policy: when it may be repeated, and what becomes of each response.

An adapter fills in the few things that differ between clients. They are coroutines for the blocking
clients too, where they never suspend.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import anyio

from .._errors import MisuseError, TryAgain
from .._match import matches
from .._run import forms
from .._run.hooks import Held, Hooks
from .._runtime import BLOCKING, async_runtime, run_blocking
from .._timing.hints import status_of
from ._faults import Fault, fault_of
from ._origins import Address, Settings
from ._rules import transient

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})

# The most of a streamed body that is read before its reader asks for it.
READ_AHEAD = 4 * 2**20
DROPPED = f"bide dropped the body of this error response, as it is over {READ_AHEAD >> 20} MiB"

# For each file in a body, the call that takes it back to where it was. None if there is no way.
Rewinds: TypeAlias = list[Callable[[], object]] | None

_declared_idempotent = ContextVar("bide.http.idempotent", default=False)


@contextlib.contextmanager
def idempotent() -> Iterator[None]:
    """Declare that the requests made in this `with` block are safe to repeat, even a POST."""
    token = _declared_idempotent.set(True)
    try:
        yield
    finally:
        _declared_idempotent.reset(token)


def attempts(response: object) -> int:
    """Return how many times a bide client tried the request that got `response`, hedges too."""
    return getattr(response, "_bide_attempts", 1)


def is_seekable(file: Any) -> bool:
    try:
        return not hasattr(file, "__aiter__") and bool(file.seekable())
    except (AttributeError, OSError, ValueError):
        return False


def rewinds_for(body: Any) -> Rewinds:
    """How to send `body` again, as httpx and requests take it."""
    if body is None or isinstance(body, bytes | str | bytearray | memoryview | list | tuple):
        return []
    if not is_seekable(body):
        return None
    try:
        start = body.tell()
    except OSError:  # a text file that is being iterated over
        return None
    return [lambda: body.seek(start)]


class Exchange(Hooks):
    """The state of one request. Subclasses set the attributes below, then call `run`."""

    settings: Settings
    request: Any
    rewinds: Rewinds
    is_streamed: bool

    _tries = 0

    # What an adapter supplies.

    def address(self) -> Address:
        raise NotImplementedError

    async def send(self) -> Any:
        """Make one attempt. Unless `is_streamed`, that includes reading the body."""
        raise NotImplementedError

    def status(self, response: Any) -> int:
        status: int = response.status_code
        return status

    def status_error(self, response: Any) -> Exception:
        """The error that the client's `raise_for_status` would raise, with `.response`."""
        raise NotImplementedError

    async def buffer(self, response: Any) -> None:
        """Free a streamed response's connection, leaving it to be read as if it were untouched."""
        raise NotImplementedError

    async def close(self, response: Any) -> None:
        response.close()

    def hold(self, response: Any, held: Held) -> bool:
        """If the response is still open, arrange to release `held` when it is closed."""
        raise NotImplementedError

    def is_about_the_request(self, error: Exception) -> bool:
        """Whether `error` concerns the request itself, rather than a redirect from it."""
        return True

    def failed(self, error: Exception) -> None:
        """Hear of the error that the caller is about to get."""

    # The rules.

    async def run(self) -> Any:
        policy = self._policy = self.settings.policy_for(self.address())
        plan = policy._plan
        self.may_keep = self.is_streamed
        if plan.until is not None and not (self.rewinds is not None and self._is_idempotent()):
            plan = policy.replace(until=None)._plan
        if plan.hedge is not None:  # copies could not share a file
            self.may_hedge = self.rewinds == [] and self._is_idempotent()
        try:
            if self.settings.is_blocking:
                first = forms.first_attempt(plan, BLOCKING, plan.name, self)
                response = forms.run_sync(first, self._attempt_blocking, (), {})
            else:
                first = forms.first_attempt(plan, async_runtime(), plan.name, self)
                response = await forms.run(first, self._attempt, (), {})
        except Exception as error:
            if not hasattr(error, "_bide_stands_for"):
                self.failed(error)
                raise
            response = error._bide_stands_for
        if self._tries > 1:
            response._bide_attempts = self._tries
        return response

    def _attempt_blocking(self) -> Any:
        return run_blocking(self._attempt())

    async def _attempt(self) -> Any:
        if self._tries:
            for rewind in self.rewinds or ():
                rewind()
        self._tries += 1
        try:
            response = await self.send()
        except TryAgain as error:  # from a hook of the user's; the policy would not ask `may_retry`
            if self.rewinds is None:
                raise MisuseError("TryAgain cannot resend a body that can be read once") from error
            raise
        if self.status(response) >= 400 and self._matters(self.status_error(response)):
            if self.is_streamed:
                # Whether this response is the last is known only after the wait for the next.
                try:
                    await self.buffer(response)
                except BaseException:
                    await self.discard(response)
                    raise
            raise self._failure(response)
        return response

    def _matters(self, error: Exception) -> bool:
        """Whether the policy or a guard cares about a status. Any other, like 404, is a result."""
        plan = self._policy._plan
        tests = [getattr(guard, "_on", None) or () for guard in (plan.breaker, plan.bulkhead)]
        return transient(error) or any(
            matches(on, error) for on in (plan.on, plan.throttling, *tests)
        )

    def _failure(self, response: Any) -> Exception:
        error = self.status_error(response)
        vars(error)["_bide_stands_for"] = response
        return error

    def _is_idempotent(self) -> bool:
        request, declared = self.request, self.settings.idempotent
        return bool(
            request.method in IDEMPOTENT_METHODS
            or request.headers.get("Idempotency-Key")
            or _declared_idempotent.get()
            or (declared(request) if callable(declared) else declared)
        )

    # The hooks.

    def may_retry(self, error: Exception) -> bool:
        is_direct = self.is_about_the_request(error)
        if is_direct and fault_of(error) in (Fault.UNSENT, Fault.POOL):
            return True
        if self.rewinds is None:
            return False
        return (is_direct and status_of(error) == 429) or self._is_idempotent()

    def is_local(self, error: Exception) -> bool:
        return fault_of(error) is Fault.POOL

    def keep(self, result: Any, held: Held) -> bool:
        if self.hold(result, held):
            held.outlive(self._policy)
            return True
        return False

    async def discard(self, result: Any) -> None:
        if self.settings.is_blocking:
            return await self.close(result)
        with anyio.CancelScope(shield=True):
            await self.close(result)
