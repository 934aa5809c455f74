"""One HTTP call under a policy: what each attempt sends, and when there may be another."""

import contextlib
import zlib
from collections.abc import Awaitable, Iterator
from contextvars import ContextVar
from typing import Any

import anyio

from .._errors import MisuseError, TotalTimeoutError, TryAgain
from .._match import matches
from .._run.admission import Admission
from .._run.attempt import Attempt
from .._run.perform import perform
from .._runtime import run_blocking
from .._runtime.context import deadline, time_left
from .._timing.hints import headers_of, retry_after, settle, status_of
from .._timing.replies import BODY_START
from .._timing.services import BODIES
from . import _cookies
from ._adapter import Adapter, Release
from ._body import Body
from ._faults import is_timeout
from ._origins import Address, address_of, origin_of
from ._policy import Errors
from ._rules import transient

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})

# The most of a streamed body that is read before its reader asks for it, in bytes and in seconds.
READ_AHEAD = 4 * 2**20
READ_AHEAD_FOR = 0.25
# How long a streamed error that cannot be judged without its body may be silent.
_PEEK_FOR = 2.0
_DROPPED = "bide dropped the body of this error response, which was too long to wait for"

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


class _StillRunning(TryAgain):
    """A 409 that says only that an earlier attempt with the same key has not ended."""


class Exchange(Errors):
    """A subclass says what an attempt does, and what becomes of a stream."""

    is_capped = (
        False  # whether the client's own timeouts are; an async attempt is cancelled instead
    )

    _is_unsent = False  # these three describe the latest attempt
    _is_refused = False
    _has_advanced = False
    _unresolved = 0  # attempts that the server may be running
    _failure: Any = None  # the latest response with an error status
    _is_endless = False  # whether such a response's body has outlasted reading ahead
    _body_start: bytes | None = None
    _set_cookies: frozenset[str] = frozenset()

    def __init__(self, adapter: Adapter, earlier: "Exchange | None" = None) -> None:
        """`earlier` is the call whose stream was cut, if this one is to make up for that."""
        self.adapter = self.route = adapter
        self.has_deadline = time_left() is not None
        if earlier is None:
            moved = adapter.redirected_to
            self.plan, self.is_pooled = adapter.settings.plan_for(
                moved or adapter.address(), is_redirect=moved is not None
            )
            self.is_declared = _declared_idempotent.get()
        else:
            self.plan, self.is_pooled = earlier.plan, earlier.is_pooled
            self.is_declared = earlier.is_declared

    def hold(self, response: Any, release: Release) -> None:
        """Arrange to call `release` when an open response ends."""
        raise NotImplementedError

    def returned(self, response: Any) -> None:
        """Hear of the response that the call ends with."""

    async def run(self, after: Exception | None = None) -> Any:
        adapter, plan = self.adapter, self.plan
        is_async = not adapter.settings.is_blocking
        self.is_capped = not is_async and (self.has_deadline or plan.is_timed)
        if plan.until is not None or plan.hedge is not None:
            self.may_poll &= adapter.rewinds is not None and self.is_idempotent()
            self.may_hedge = self.may_poll and not adapter.rewinds  # copies could not share a file
        try:
            response = await perform(plan, self, is_async=is_async, after=after)
        except Exception as error:
            adapter.finished(None, error)
            raise
        finally:
            self._failure = None
        if adapter.tries > 1:
            response._bide_attempts = adapter.tries
        adapter.finished(response, None)
        self.returned(response)
        return response

    def progress(self, attempt: Attempt) -> None:
        self._has_advanced = True
        attempt.progress()

    # Sending.

    async def send(self, attempt: Attempt, headers: dict[str, str] | None = None) -> Any:
        """Send the request once, with any extra `headers`, and return at the response's headers."""
        adapter = self.adapter
        target = address_of(attempt.target) if self.is_pooled else adapter.redirected_to
        is_as_given = not adapter.tries and target is None and not self.is_capped
        if is_as_given and adapter.rewinds is not None:
            request = adapter.request
        else:
            request = self._prepare(target, headers)
        adapter.tries += 1
        self._unresolved += 1
        self._is_unsent = self._is_refused = self._has_advanced = False
        try:
            response = await adapter.send(request, self.is_capped)
        except TryAgain as error:  # from a user's hook; the policy would not ask `may_repeat`
            if adapter.rewinds is None:
                raise MisuseError("TryAgain cannot resend a body that can be read once") from error
            raise
        except Exception as error:
            if adapter.was_never_sent(request, error):
                self._is_unsent = True
                self._unresolved -= 1
            elif adapter.is_answer_in(request, error):
                attempt.observe(headers_of(error))
                self._is_refused = status_of(error) == 429
                self._failure = getattr(error, "response", None)
            raise
        attempt.observe(adapter.quota_headers(response))
        if (status := adapter.status(response)) >= 400:
            self._is_refused = status == 429 and adapter.is_first_answer(request, response)
            self._unresolved -= status < 500
            if "Set-Cookie" in response.headers:
                names = _cookies.names_set_by(headers_of(response)["set-cookie"])
                self._set_cookies = self._set_cookies.union(names)
        return response

    def _prepare(self, target: Address | None, headers: dict[str, str] | None) -> Any:
        """Make the request that the client would send if it were called afresh."""
        adapter = self.adapter
        if adapter.tries:
            for rewind in adapter.rewinds or ():
                rewind()
        request = adapter.copy()
        if target is not None and origin_of(target) != origin_of(adapter.address()):
            before = adapter.jar_cookies(request)
            adapter.move(request, target)
            _cookies.exchange(request.headers, before, adapter.jar_cookies(request))
        if self._set_cookies:
            _cookies.renew(request.headers, adapter.jar_cookies(request), self._set_cookies)
        request.headers.update(headers or {})
        return request

    # Error statuses.

    async def peek(self, response: Any) -> Any:
        """Read ahead in a streamed error whose meaning only its JSON can tell."""
        adapter = self.adapter
        if (
            adapter.status(response) in BODIES
            and adapter.is_unread(response)
            and "json" in response.headers.get("Content-Type", "")
        ):
            try:
                body = await self._read_ahead(response, _PEEK_FOR)
            except BaseException:
                await self.discard(response)
                raise
            start = b"".join(body.chunks)[:BODY_START]
            with contextlib.suppress(zlib.error):  # it is not compressed, or has been decoded
                start = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(start, BODY_START)
            response.bide_body_start = start
        return response

    def error_in(self, response: Any) -> Exception | None:
        """The error for a status that the policy or a guard cares about. A 404 is a result."""
        adapter = self.adapter
        if (status := adapter.status(response)) < 400:
            return None
        error = adapter.status_error(response)
        if (start := getattr(response, "bide_body_start", None)) is not None:
            vars(error)["body"] = start
        settle(error)
        has_key = "Idempotency-Key" in adapter.request.headers
        if status == 409 and self._unresolved and has_key and adapter.rewinds is not None:
            error = _StillRunning(retry_after(response))
        elif not self._matters(error):
            return None
        self._failure = response
        return error

    def _matters(self, error: Exception) -> bool:
        plan = self.plan
        tests = [guard.on or () for guard in plan.lineup.guards] if plan.lineup else []
        return transient(error) or any(
            matches(on, error) for on in (plan.on, plan.throttling, *tests)
        )

    async def before_wait(self) -> None:
        """Free a failure's connection. Its body is kept, since a guard may refuse the retry."""
        adapter, response = self.adapter, self._failure
        if response is None or not adapter.is_open(response) or adapter.shares_connection(response):
            return
        body = await self._read_ahead(response, 0 if self._is_endless else READ_AHEAD_FOR)
        if body.is_open:
            await body.close(adapter.read_error(_DROPPED))

    async def _read_ahead(self, response: Any, patience: float) -> Body:
        with deadline(patience):
            body = Body(self.adapter.reader(response))
            self.adapter.attach(response, body)
            await body.read_ahead(READ_AHEAD, READ_AHEAD_FOR)
        is_late = isinstance(body.error, TotalTimeoutError)
        if is_late:
            body.error = self.adapter.read_error(_DROPPED)
        self._is_endless |= is_late or body.is_open
        return body

    # The rules.

    def is_idempotent(self) -> bool:
        request, declared = self.adapter.request, self.adapter.settings.idempotent
        return bool(
            request.method in IDEMPOTENT_METHODS
            or request.headers.get("Idempotency-Key")
            or self.is_declared
            or (declared(request) if callable(declared) else declared)
        )

    def may_repeat(self, error: Exception) -> bool:
        adapter = self.adapter
        if adapter.is_final(error):
            return False
        if adapter.rewinds is None:
            return self._is_unsent and adapter.is_body_untouched()
        return self._is_unsent or self._is_refused or self.is_idempotent()

    def is_local(self, error: Exception) -> bool:
        return self._has_advanced or isinstance(error, _StillRunning) or self._is_blameless(error)

    def _is_blameless(self, error: Exception) -> bool:
        return super().is_local(error) or self.adapter.is_local(error)

    def is_timeout(self, error: Exception) -> bool:
        return self.is_capped and is_timeout(error)

    # Results.

    def outlasts(self, result: Any) -> bool:
        return self.adapter.is_open(result)

    def keep(self, result: Any, admission: Admission) -> None:
        def release(error: BaseException | None) -> Awaitable[None] | None:
            if isinstance(error, TotalTimeoutError) or (
                isinstance(error, Exception) and self._is_blameless(error)
            ):
                error = GeneratorExit()  # which is neutral, like a cancellation
            ending = admission.end(error)
            return ending if admission.lineup.is_remote else run_blocking(ending)

        self.hold(result, release)

    async def discard(self, result: Any) -> None:
        await self.shielded(self.adapter.close(result))

    async def shielded(self, closing: Awaitable[None]) -> None:
        if self.adapter.settings.is_blocking:
            return await closing
        with anyio.CancelScope(shield=True):
            await closing
