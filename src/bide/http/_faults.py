"""What went wrong below HTTP. No I/O, and no client is imported: their errors are known by name."""

import functools
import re
import traceback
from enum import Enum, auto
from types import FrameType

from .._errors import RejectedError


class Fault(Enum):
    """Where an error and those that it wraps differ, the first of these holds."""

    PERMANENT = auto()  # a certificate, a proxy's denial, a local mistake or a rejection
    POOL = auto()  # the client had no connection to use, which says nothing of the server
    CONNECT = auto()
    BROKEN = auto()


_NAMES = {
    Fault.PERMANENT: """
        ssl.SSLCertVerificationError urllib3.CertificateError urllib3.ClosedPoolError
        httpx.LocalProtocolError httpx.UnsupportedProtocol aiohttp.ServerFingerprintMismatch
    """,
    Fault.POOL: "httpx.PoolTimeout urllib3.EmptyPoolError",
    # urllib3's NewConnectionError is a ConnectTimeoutError.
    Fault.CONNECT: """
        httpx.ConnectError httpx.ConnectTimeout httpx.ProxyError
        requests.ConnectTimeout urllib3.ConnectTimeoutError
        aiohttp.ClientConnectorError aiohttp.ConnectionTimeoutError
    """,
    Fault.BROKEN: """
        builtins.ConnectionError builtins.TimeoutError ssl.SSLError
        httpx.TransportError socksio.ProtocolError
        requests.ConnectionError requests.Timeout requests.ChunkedEncodingError
        urllib3.ProtocolError urllib3.TimeoutError
        aiohttp.ClientConnectionError aiohttp.ClientPayloadError
    """,
}
_FAULTS = {name: fault for fault, names in _NAMES.items() for name in names.split()}

# The clients give what a proxy said only as text: a 4xx to CONNECT, or a SOCKS server's refusal.
_PROXY_DENIED = re.compile(
    r"^(Tunnel connection failed: )?4(?!08|29)\d\d\b"
    r"|SOCKS5 authentication|Invalid username/password|from proxy server, but got"
    r"|not allowed by ruleset"
)
# After a GOAWAY, h2 refuses every frame on the connection, and httpx calls that a local mistake.
_RECYCLED = re.compile(r"in state ConnectionState\.CLOSED|<ConnectionTerminated error_code:0\b")
# OpenSSL's reasons. TLS 1.3 reports a refused client certificate only after the handshake.
_TLS_REFUSED = re.compile(r"CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED|HANDSHAKE_FAILURE")
_TLS_BROKE = re.compile(r"INTERNAL_ERROR|BAD_RECORD_MAC|USER_CANCELLED|UNEXPECTED_EOF|AFTER_CLOSE")


@functools.lru_cache(maxsize=256)
def _fault_of_type(kind: type) -> Fault | None:
    if issubclass(kind, RejectedError):
        return Fault.PERMANENT
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0].removesuffix("2")  # httpx2 has httpx's names
        if fault := _FAULTS.get(f"{package}.{base.__name__}"):
            return fault
    return None


def wrapped(error: BaseException) -> list[BaseException]:
    """List `error` and what it wraps, outermost first.

    Not `__context__`, which may be any error that the caller happened to be handling. urllib3 1.26
    keeps the cause only in `reason`.
    """
    found = [error]
    for link in found:
        for inner in (link.__cause__, *link.args, vars(link).get("reason")):
            if isinstance(inner, BaseException) and not any(inner is each for each in found):
                found.append(inner)
    return found


def frames_of(*errors: BaseException) -> list[FrameType]:
    """List the frames that these errors have left, outermost first."""
    return [frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)]


def fault_of(error: BaseException) -> Fault | None:
    """Classify a transport error. A vague one, such as requests' own, by what it wraps."""
    links = wrapped(error)
    kinds: list[type] = [type(link) for link in links]
    names = {kind.__name__ for kind in kinds}
    if any(name.endswith("ProtocolError") for name in names) and _RECYCLED.search(str(error)):
        return Fault.POOL
    if names & {"ProxyError", "NewConnectionError"} and any(
        _PROXY_DENIED.search(str(link)) for link in links
    ):
        return Fault.PERMANENT
    if any(map(_is_lasting_tls_failure, links)):
        return Fault.PERMANENT
    faults = set(map(_fault_of_type, kinds))
    return next((fault for fault in Fault if fault in faults), None)


def is_timeout(error: BaseException) -> bool:
    """Whether one of a client's own timeouts ran out."""
    return any("Timeout" in type(link).__name__ for link in wrapped(error))


def _is_lasting_tls_failure(error: BaseException) -> bool:
    """Whether the two sides cannot agree, as against a connection that broke."""
    kind = type(error)
    if (kind.__module__, kind.__name__) != ("ssl", "SSLError"):
        return False
    if _TLS_REFUSED.search(str(error)):
        return True
    # One reason, such as WRONG_VERSION_NUMBER, can mean a plain HTTP port or a damaged record.
    is_established = any(frame.f_code.co_name in ("read", "write") for frame in frames_of(error))
    return not (is_established or _TLS_BROKE.search(str(error)))
