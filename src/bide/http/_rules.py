"""What an HTTP error means. No I/O, and no client is imported: their errors are known by name."""

from .._timing.hints import is_throttling, status_of
from ._faults import Fault, fault_of, wrapped

_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 529})


def _with_status(error: BaseException) -> BaseException | None:
    return next((link for link in wrapped(error) if status_of(link) is not None), None)


def throttled(error: BaseException) -> bool:
    """Whether `error` says "slow down": status 429, or 403 with a spent quota or a hint."""
    return is_throttling(_with_status(error))


def transient(error: BaseException) -> bool:
    """Whether another attempt might succeed. It does not say that another is safe.

    True of connection failures, timeouts, throttling, and statuses 408, 500, 502, 503, 504 and 529,
    as raised by httpx, httpx2, requests, aiohttp and the SDKs built on them. False of certificate
    failures and local mistakes.
    """
    status = status_of(_with_status(error))
    if status is not None and status >= 400:
        return status in _TRANSIENT_STATUSES or throttled(error)
    return fault_of(error) not in (None, Fault.PERMANENT)


def outage(error: BaseException) -> bool:
    """Whether `error` counts against the server's health."""
    return transient(error) and not throttled(error) and fault_of(error) is not Fault.POOL
