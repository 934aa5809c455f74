"""The `Cookie` header of a later attempt, or of one that goes to another origin. No I/O."""

import re
from collections.abc import Collection
from typing import Any

# In `Set-Cookie` headers joined by commas. A date's comma is not followed by a name and "=".
_NAME = re.compile(r"(?:^|,)\s*([^=;,\s]+)=")


def names_set_by(set_cookie: str) -> list[str]:
    return _NAME.findall(set_cookie)


def _parse(header: str) -> dict[str, str]:
    """Each `name=value` by its name."""
    pairs = filter(None, map(str.strip, header.split(";")))
    return {pair.partition("=")[0]: pair for pair in pairs}


def renew(headers: Any, jar: str, names: Collection[str]) -> None:
    """Take the cookies with these names from the jar, which may have dropped some."""
    kept = {
        name: pair for name, pair in _parse(headers.get("Cookie", "")).items() if name not in names
    }
    _store(headers, kept | {name: pair for name, pair in _parse(jar).items() if name in names})


def exchange(headers: Any, jar_before: str, jar_after: str) -> None:
    """Swap the cookies of one origin for those of another. The caller's own stay."""
    before = _parse(jar_before)
    own = {
        name: pair for name, pair in _parse(headers.get("Cookie", "")).items() if name not in before
    }
    _store(headers, _parse(jar_after) | own)


def _store(headers: Any, cookies: dict[str, str]) -> None:
    headers.pop("Cookie", None)
    if cookies:
        headers["Cookie"] = "; ".join(cookies.values())
