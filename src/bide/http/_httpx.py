"""The clients of httpx and httpx2, which have the same shape but unrelated classes.

They override `send`. A transport would be bypassed by proxies and mounts, would make the client
ignore `verify` and `limits`, and would return before the body is read.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from .._runtime import run_blocking
from ._adapter import Adapter, Rewinds, is_first_sending, is_seekable, rewinds_for
from ._body import Body
from ._faults import Fault, fault_of, frames_of, wrapped
from ._fetch import Fetch
from ._httpx_io import BodyStream, OneShotStream, Reader, Timeouts
from ._origins import Address
from ._settings import Idempotent, Policies, Pools, Settings

_BODY = "bide.body"  # a request extension: the stream, and the arguments that it was made from


def _rewinds(library: Any, request: Any) -> Rewinds:
    if type(request.stream) is library.ByteStream:
        return []
    stream, content, files = request.extensions.get(_BODY, (None, None, None))
    if stream is not request.stream:
        return None
    if content is not None:
        return rewinds_for(content)
    if not isinstance(files, Mapping | list | tuple):
        return None
    for _, part in files.items() if isinstance(files, Mapping) else files:
        file = part[1] if isinstance(part, tuple) else part
        if not (isinstance(file, bytes | str) or is_seekable(file)):
            return None
    return [lambda: None]  # the client rewinds the files of a form itself


class _Adapter(Adapter):
    def __init__(
        self,
        client: Any,
        library: Any,
        settings: Settings,
        send: Callable[..., Any],
        request: Any,
        options: dict[str, Any],
    ) -> None:
        super().__init__(settings, request, _rewinds(library, request))
        self._client = client
        self._library = library
        self._send = send
        self.may_stream = options.pop("stream", False)
        self._options = options
        if self.rewinds is None:
            self.unsent["stream"] = OneShotStream.around(library, request.stream)

    def address(self) -> Address:
        url = self.unsent["url"]
        return url.scheme, url.raw_host.decode("ascii"), url.port

    def credentials(self) -> list[str]:
        # Auth adds its header only during the attempt. That of one request may be made afresh.
        auth = self._options.get("auth", self._library.USE_CLIENT_DEFAULT)
        if auth is self._library.USE_CLIENT_DEFAULT:
            auth = self._client.auth and id(self._client.auth)
        return super().credentials() + [repr(getattr(auth, "__dict__", None) or auth)] * bool(auth)

    def copy(self) -> Any:
        request = super().copy()
        request.extensions = dict(request.extensions)
        if self.rewinds and (file := request.extensions[_BODY][1]) is not None:
            # httpx2 will not read one stream twice, even if its file is rewound.
            request.stream = self._library.Request("PUT", request.url, content=file).stream
        return request

    def move(self, request: Any, address: Address) -> None:
        before = request.url
        request.url = before.copy_with(scheme=address[0], host=address[1], port=address[2])
        if request.headers.get("Host") == before.netloc.decode("ascii"):
            request.headers["Host"] = request.url.netloc.decode("ascii")

    def jar_cookies(self, request: Any) -> str:
        probe = self._library.Request("GET", request.url, cookies=self._client.cookies)
        header: str = probe.headers.get("Cookie", "")
        return header

    def is_body_untouched(self) -> bool:
        return not self.unsent["stream"].is_touched

    async def send(self, request: Any, is_capped: bool) -> Any:
        if is_capped:
            own = request.extensions.get("timeout") or self._client.timeout.as_dict()
            timeouts = request.extensions["timeout"] = Timeouts(own)
        try:
            sent = self._send(request, stream=True, **self._options)
            return sent if self.settings.is_blocking else await sent
        finally:
            if is_capped:
                timeouts.is_capped = False
            if self.rewinds is None and type(request.stream) is self._library.ByteStream:
                self.unsent["stream"], self.rewinds = request.stream, []  # auth has read it in

    def was_never_sent(self, request: Any, error: Exception) -> bool:
        if not isinstance(error, self._library.TransportError) or not (
            fault_of(error) is Fault.CONNECT
            or isinstance(error, self._library.PoolTimeout)
            or "ConnectionInputs.SEND_HEADERS" in str(error)  # h2 refused to begin
        ):
            return False
        frames = frames_of(*wrapped(error))
        names = [frame.f_code.co_name for frame in frames]
        if names.count("_send_handling_auth") != 1 or "_send_single_request" not in names:
            return False  # it is that of a call inside this one, or not a transport's
        if "__iter__" in names or "__aiter__" in names:
            return False  # the body raised it
        at = names.index("_send_single_request")
        failed, history = frames[at].f_locals["request"], frames[at - 1].f_locals["history"]
        involved = (frame.f_locals.get("request") for frame in frames[at:])
        if any(each is not failed for each in involved if isinstance(each, type(failed))):
            return False  # a transport made a request of its own
        return not history or is_first_sending(request, failed, history)

    def is_answer_in(self, request: Any, error: Exception) -> bool:
        return isinstance(error, self._library.HTTPStatusError) and error.request is request

    def is_local(self, error: Exception) -> bool:
        # When an HTTP/2 connection ends, httpcore gives one error to every request on it. That
        # counts as one failure.
        cause = error.__cause__
        if cause is None or not type(cause).__module__.startswith("httpcore"):
            return False
        return bool(vars(cause).setdefault("bide_counted_as", id(error)) != id(error))

    def status_error(self, response: Any) -> Exception:
        error: Exception = self._library.HTTPStatusError(
            f"status {response.status_code}", request=response.request, response=response
        )
        return error

    def read_error(self, message: str) -> Exception:
        error: Exception = self._library.ReadError(message, request=self.request)
        return error

    def quota_headers(self, response: Any) -> Any:
        names = b"".join([name for name, _ in response.headers.raw])  # decoding them is slow
        return response.headers if b"limit" in names.lower() else {}

    def is_open(self, response: Any) -> bool:
        return not response.is_closed

    def shares_connection(self, response: Any) -> bool:
        return bool(response.http_version == "HTTP/2")

    def reader(self, response: Any, *, decode: bool = False) -> Any:
        return Reader(self._library, response, decode, self.settings.is_blocking)

    def attach(self, response: Any, body: Body) -> None:
        response.stream = BodyStream.around(self._library, response.stream)
        response.stream.body = body

    async def close(self, response: Any) -> None:
        if self.settings.is_blocking:
            response.close()
        else:
            await response.aclose()


class Mixin:
    _library: Any
    _is_blocking: ClassVar[bool]

    def __init__(
        self,
        *,
        policy: Policies = None,
        idempotent: Idempotent = False,
        pool: Pools = None,
        **options: Any,
    ) -> None:
        self._bide = Settings(policy, idempotent, pool, blocking=self._is_blocking)
        super().__init__(**options)

    def _fetch(self, send: Callable[..., Any], request: Any, options: dict[str, Any]) -> Any:
        return Fetch(_Adapter(self, self._library, self._bide, send, request, options)).run()

    # Here and below, type checkers are left to see the client's own signatures.
    if not TYPE_CHECKING:

        def build_request(self, method, url, **options):
            # Only here is it public whether a body is a file that can be rewound.
            request = super().build_request(method, url, **options)
            if type(request.stream) is not self._library.ByteStream:
                source = (options.get("content"), options.get("files"))
                request.extensions[_BODY] = (request.stream, *source)
            return request


class BlockingMixin(Mixin):
    _is_blocking = True

    if not TYPE_CHECKING:

        def send(self, request, **options):
            return run_blocking(self._fetch(super().send, request, options))


class AsyncMixin(Mixin):
    _is_blocking = False

    if not TYPE_CHECKING:

        async def send(self, request, **options):
            return await self._fetch(super().send, request, options)
