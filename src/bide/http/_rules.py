"""What an error from an HTTP client or an SDK means. No I/O, and no client is imported."""

from .._timing.hints import is_throttling, meaning_of, status_of
from .._timing.replies import chain
from .._timing.services import Meaning
from ._faults import Fault, fault_of


def _has_error_status(error: BaseException) -> bool:
    response = getattr(error, "response", None)  # the clients' own errors need no search
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    return (status if isinstance(status, int) else status_of(error) or 0) >= 400


def _judge(error: BaseException) -> Meaning:
    meaning = meaning_of(error)
    if meaning is None or (meaning is Meaning.OUTAGE and not _has_error_status(error)):
        # An SDK has one error for every failed connection, so what it wraps decides.
        fault = next(filter(None, map(fault_of, chain(error))), None)
        if fault is Fault.PERMANENT:
            return Meaning.PERMANENT
        if fault is not None:
            return Meaning.CONFLICT if fault is Fault.POOL else Meaning.OUTAGE
    return meaning or Meaning.PERMANENT


def throttled(error: BaseException) -> bool:
    """Whether `error` says "slow down".

    True of status 429, a 503 with a hint, a 403 with a hint or a spent quota, and the throttling
    codes of the SDKs. False if the credit is spent, or the server says not to retry.
    """
    return is_throttling(error)


def transient(error: BaseException) -> bool:
    """Whether another attempt might succeed. It does not say that another is safe.

    True of connection failures, timeouts, throttling, statuses 408, 500, 502, 503, 504 and 529,
    a CDN's gateway errors, and what an SDK would retry by itself. It knows the errors of httpx,
    httpx2, requests, aiohttp, urllib, botocore, openai, anthropic, stripe, azure-core and Google's
    clients. False of certificate failures, local mistakes, spent credit, and when the server says
    not to retry.
    """
    return _judge(error) not in (Meaning.PERMANENT, Meaning.SPENT)


def blameless(error: BaseException) -> bool:
    """Whether `error` is transient, and yet says nothing about the server's health or quota."""
    return _judge(error) is Meaning.CONFLICT


def outage(error: BaseException) -> bool:
    """Whether `error` counts against the server's health."""
    return _judge(error) is Meaning.OUTAGE
