"""What went wrong below HTTP. No I/O, and no client is imported: their errors are known by name."""

import functools
import re
from enum import Enum, auto

from .._errors import RejectedError

# httpx and http.client give a proxy's answer to CONNECT only as text.
_TUNNEL_DENIED = re.compile(r"(Tunnel connection failed: )?40[137]\b")


class Fault(Enum):
    """What went wrong below HTTP."""

    PERMANENT = auto()  # a certificate, a local mistake or a rejection
    POOL = auto()  # no connection was free here, so nothing was sent
    UNSENT = auto()
    BROKEN = auto()  # the request may have arrived


_NAMES = {
    Fault.PERMANENT: """
        ssl.SSLError urllib3.CertificateError urllib3.ClosedPoolError
        httpx.LocalProtocolError httpx.UnsupportedProtocol aiohttp.ServerFingerprintMismatch
    """,
    Fault.POOL: "httpx.PoolTimeout urllib3.EmptyPoolError",
    # urllib3's NewConnectionError is a ConnectTimeoutError.
    Fault.UNSENT: """
        httpx.ConnectError httpx.ConnectTimeout httpx.ProxyError
        requests.ConnectTimeout urllib3.ConnectTimeoutError
        aiohttp.ClientConnectorError aiohttp.ConnectionTimeoutError
    """,
    Fault.BROKEN: """
        builtins.ConnectionError builtins.TimeoutError
        ssl.SSLEOFError ssl.SSLZeroReturnError ssl.SSLSyscallError ssl.SSLWantReadError
        httpx.TransportError
        requests.ConnectionError requests.Timeout requests.ChunkedEncodingError
        urllib3.ProtocolError urllib3.TimeoutError
        aiohttp.ClientConnectionError aiohttp.ClientPayloadError
    """,
}
_FAULTS = {name: fault for fault, names in _NAMES.items() for name in names.split()}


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

    Not `__context__`, which may be any error that the caller happened to be handling.
    """
    found = [error]
    for link in found:
        for inner in (link.__cause__, *link.args):
            if isinstance(inner, BaseException) and not any(inner is each for each in found):
                found.append(inner)
    return found


def fault_of(error: BaseException) -> Fault | None:
    """Classify a transport error. A vague one, such as requests' own, by what it wraps."""
    links = wrapped(error)
    kinds: list[type] = [type(link) for link in links]
    if any(kind.__name__ == "ProxyError" for kind in kinds) and any(
        _TUNNEL_DENIED.match(str(link)) for link in links
    ):
        return Fault.PERMANENT
    faults = set(map(_fault_of_type, kinds))
    return next((fault for fault in Fault if fault in faults), None)
