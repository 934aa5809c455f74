"""Origins, and pools of them. No I/O."""

import functools
from collections.abc import Hashable
from typing import TypeAlias
from urllib.parse import urlsplit

Address: TypeAlias = tuple[str, str, int | None]  # scheme, host and port
Tiers: TypeAlias = tuple[tuple[Hashable, ...], ...]

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def origin_of(address: Address) -> str:
    scheme, host, port = address
    origin = f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{origin}:{port}"


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Address:
    url = urlsplit(text.strip())
    is_bare = url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc)
    if not (url.scheme in _DEFAULT_PORTS and url.hostname and is_bare):
        raise ValueError
    return url.scheme, url.hostname.encode("idna").decode(), url.port


def address_of(target: object, which: str = "a target") -> Address:
    """Read a pool's target, which may be any client's URL. No message shows it."""
    try:
        if "://" in (text := str(target)):  # or it may be a secret, which the cache would keep
            return _parse(text)
    except ValueError:
        pass
    raise ValueError(
        f'pool: {which} is not an origin such as "https://eu.example.com:8443", '
        "which has no path and no credentials"
    )


def origins_in(tiers: Tiers) -> list[str]:
    return [
        origin_of(address_of(target, f"target {index} of tier {rank}"))
        for rank, tier in enumerate(tiers)
        for index, target in enumerate(tier)
    ]


class Members:
    """The origins that a pool stands for: its targets, and the first ones, as in a `base_url`."""

    def __init__(self, tiers: Tiers) -> None:
        self._first = frozenset(origins_in(tiers))
        self._latest = tiers, self._first

    def has(self, origin: str, tiers: Tiers) -> bool:
        if tiers is not self._latest[0]:
            self._latest = tiers, self._first.union(origins_in(tiers))
        return origin in self._latest[1]
