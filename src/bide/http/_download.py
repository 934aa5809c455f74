"""When a body that was cut can go on from where it stopped (RFC 9110, 13.1.5 and 14). No I/O."""

import re
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import urlsplit

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})", re.ASCII | re.IGNORECASE)
_LENGTH = re.compile(r"\d{1,19}", re.ASCII)
# A file that changed within this many seconds of its `Date` could change again under the same time.
_SETTLED = 60


@dataclass(frozen=True)
class Download:
    """Which bytes of which version a response carries."""

    validator: tuple[str, str]  # a header's name and value
    path: str  # a validator means nothing at another, where a redirect may lead the next time
    start: int
    size: int | None  # of the response's body
    total: int | None  # of the whole file

    @classmethod
    def of(cls, status: int, response: Any) -> Self | None:
        """Describe the response to a GET, or return None if it cannot be resumed."""
        headers = response.headers
        validator = _strong_validator(headers)
        if validator is None or _is_encoded(headers) or headers.get("Accept-Ranges") == "none":
            return None
        path = _path(response)
        if status == 200:
            length = _LENGTH.fullmatch(headers.get("Content-Length", ""))
            size = int(length[0]) if length else None
            return cls(validator, path, 0, size, size)
        if status == 206 and (span := _span(headers)):  # the caller asked for a range
            return cls(validator, path, span[0], span[1] + 1 - span[0], span[2])
        return None

    def headers_after(self, received: int) -> dict[str, str]:
        """The headers that ask for the rest."""
        end = self.total if self.size is None else self.start + self.size
        last = "" if end is None or end == self.total else end - 1
        return {"Range": f"bytes={self.start + received}-{last}", "If-Range": self.validator[1]}

    def continued_by(self, status: int, response: Any, received: int) -> Self | None:
        """This download with its size known, if `response` goes on exactly where it stopped.

        The validator is checked here too, since some servers obey `Range` and ignore `If-Range`.
        """
        headers = response.headers
        if status != 206 or (span := _span(headers)) is None:
            return None
        first, last, total = span
        size = total if self.size is None else self.size
        is_next = (
            headers.get(self.validator[0]) == self.validator[1]
            and _path(response) == self.path
            and not _is_encoded(headers)
            and self.total in (None, total)
            and self.start + received == first <= last < self.start + size
            and headers.get("Content-Length") in (None, str(last + 1 - first))
        )
        return replace(self, size=size, total=total) if is_next else None

    @property
    def real_advance(self) -> int:
        """How many more bytes count as progress. Fewer must not keep a call alive for ever."""
        return 2**16 if self.size is None else max(16, min(2**16, self.size // 32))


def _strong_validator(headers: Any) -> tuple[str, str] | None:
    if (etag := headers.get("ETag")) is not None:
        return ("ETag", etag) if etag and etag.isascii() and not etag.startswith("W/") else None
    if (modified := headers.get("Last-Modified")) is None:
        return None
    try:
        age = parsedate_to_datetime(headers.get("Date")) - parsedate_to_datetime(modified)
    except (TypeError, ValueError, OverflowError):
        return None
    return ("Last-Modified", modified) if age.total_seconds() >= _SETTLED else None


def _is_encoded(headers: Any) -> bool:
    """A server that compresses on the fly need not give the same bytes twice."""
    return bool(headers.get("Content-Encoding", "identity").lower() != "identity")


def _span(headers: Any) -> tuple[int, int, int] | None:
    found = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    return found and (int(found[1]), int(found[2]), int(found[3]))


def _path(response: Any) -> str:
    return urlsplit(str(response.url)).path
