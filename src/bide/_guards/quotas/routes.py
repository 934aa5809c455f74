"""Which quota a request will be charged to, as learned from the replies to others like it.

Only a reply names its quota. So each reply marks its path and the beginnings of that path, and a
new request follows its longest marked beginning. A beginning speaks for paths that it has not seen
once two different ones beneath it agree. Credentials and paths may be secrets, so only their hashes
are kept.
"""

import re
from collections import OrderedDict
from collections.abc import Hashable
from typing import Protocol

from ..._timing.replies import Headers
from .readings import Reading

_DEPTH = 4
_MOST_MARKS = 4096
# A mark that replies have disagreed on is believed again after so many that agree.
_AGREEMENTS_NEEDED = 8
# The start of a path that all of an API's resources share, and the rest.
_PATH = re.compile(r"/*(?:(?:api|rest|v\d[\w.]*)/+)*(.*)", re.DOTALL)
_ID = re.compile(r"[^/]*\d[^/]*")


class Route(Protocol):
    """Who sends a request, and for what."""

    @property
    def credential(self) -> str: ...

    @property
    def path(self) -> str: ...


class _Mark:
    __slots__ = ("doubts", "only_path", "quota", "silences")

    def __init__(self, quota: Hashable, only_path: int | None) -> None:
        self.quota = quota
        self.only_path = only_path  # the next longer beginning, while just one has been seen
        self.doubts = self.silences = 0


class Routes:
    """A quota is known by a key. `None` stands for no quota, or one that is not known."""

    def __init__(self) -> None:
        self._marks: OrderedDict[int, _Mark] = OrderedDict()

    def quota_of(self, route: Route | None) -> Hashable:
        longer = None
        for beginning in reversed(_beginnings(route)):
            mark = self._marks.get(beginning)
            if mark is not None and mark.only_path in (None, longer):
                return None if mark.doubts else mark.quota
            longer = beginning
        return None

    def learn(self, route: Route | None, headers: Headers, readings: list[Reading]) -> Hashable:
        """Note the quota that a reply to `route` was charged to, and return it."""
        resource = resource_in(headers, route)
        # Where the server names no resource, a different limit still means a different quota.
        name = resource or tuple(each.limit for each in readings if each.counts_calls)
        quota = hash((route and route.credential, name)) if readings else None
        beginnings = _beginnings(route)
        for index, beginning in enumerate(beginnings):
            longer = beginnings[index + 1] if index + 1 < len(beginnings) else None
            # Only a quota of the whole credential covers paths that are unlike this one.
            if index or longer is None or (readings and not resource):
                self._mark(beginning, quota, longer if index and readings else None)
        return quota

    def _mark(self, beginning: int, quota: Hashable, path: int | None) -> None:
        marks = self._marks
        mark = marks.setdefault(beginning, _Mark(quota, path))
        marks.move_to_end(beginning)
        if len(marks) > _MOST_MARKS:
            marks.popitem(last=False)
        if quota is None and mark.quota is not None and mark.silences < _AGREEMENTS_NEEDED:
            mark.silences += 1  # a cache, say, may answer without the headers
            return
        if mark.only_path != path:
            mark.only_path = None
        if mark.quota != quota:
            mark.doubts = 0 if mark.quota is None else _AGREEMENTS_NEEDED
        elif mark.doubts:
            mark.doubts -= 1
        mark.quota, mark.silences = quota, 0


def resource_in(headers: Headers, route: Route | None) -> str | None:
    """The server's own name for the quota that a reply was charged to."""
    if bucket := headers.get("x-ratelimit-bucket"):
        # Discord's name leaves out the channel, guild or webhook, each of which has its own quota.
        owner = _ID.search(_rest_of(route.path)) if route else None
        return f"{bucket} {owner and owner[0]}"
    return headers.get("x-ratelimit-resource")


def _rest_of(path: str) -> str:
    return _PATH.sub(r"\1", path, count=1)


def _beginnings(route: Route | None) -> list[int]:
    """The hashes of the credential with ever more of the path."""
    if route is None:
        return [0]
    first, *rest = _rest_of(route.path).split("/", _DEPTH)[:_DEPTH]
    beginnings = [hash(route.credential)]
    # Paths that start with an id, such as /17 and /18, are alike.
    for segment in ("0" if _ID.fullmatch(first) else first, *rest):
        beginnings.append(hash((beginnings[-1], segment)))
    return beginnings
