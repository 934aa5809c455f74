"""Finding the server's reply in any client's error or response, by the table of services."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from .._errors import RejectedError
from .services import ANY_CLIENT, BODIES, SERVICES, Meaning, Service

T = TypeVar("T")

# By lower-case name. The lines of a repeated header are joined with commas.
Headers: TypeAlias = dict[str, str]

BODY_START = 8192  # bytes
_MAX_CAUSES = 8  # which also ends a cycle
_ATTRIBUTES = ("response", "headers", "status", "status_code", "retry_after", "sqlstate", "pgcode")
_SERVICES = {name: service for service in SERVICES for name in service.errors.split()}


def cached_by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=256)(function)


def class_names(kind: type) -> list[str]:
    """Name `kind` and its bases as `package.Class`."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]


@cached_by_type
def _service_of(kind: type) -> Service:
    return next((_SERVICES[name] for name in class_names(kind) if name in _SERVICES), ANY_CLIENT)


@cached_by_type
def _is_bare_type(kind: type) -> bool:
    return (
        issubclass(kind, BaseException)
        and _service_of(kind) is ANY_CLIENT
        and not any(hasattr(kind, name) for name in (*_ATTRIBUTES, "__getattr__"))
    )


def is_bare(source: Any) -> bool:
    """Whether `source` is an error that plainly carries nothing. Most are, so this is quick."""
    return (
        _is_bare_type(type(source))
        and not source.__dict__
        and source.__cause__ is None
        and not (source.args and isinstance(source.args[0], BaseException))
    )


def chain(source: object) -> Iterator[Any]:
    """Yield `source`, then the error that it wraps, and so on. A rejection ends the chain."""
    for _ in range(_MAX_CAUSES):
        yield source
        if not isinstance(source, BaseException) or isinstance(source, RejectedError):
            return
        held = _follow(source, _service_of(type(source)).cause)
        inner = (source.__cause__, *held, *source.args)
        source = next((each for each in inner if isinstance(each, BaseException)), None)
        if source is None:
            return


@functools.cache
def _steps(paths: str) -> list[list[tuple[str, bool]]]:
    return [
        [(step.removesuffix("()"), step.endswith("()")) for step in path.split(".")]
        for path in paths.split()
    ]


def _follow(source: object, paths: str) -> Iterator[Any]:
    """Yield what each of `paths` leads to, if anything."""
    for path in _steps(paths):
        value: Any = source
        for name, is_call in path:
            value = getattr(value, name, value.get(name) if isinstance(value, dict) else None)
            if value is not None and is_call:
                method, value = value, None
                with contextlib.suppress(OSError, ValueError):  # a body that is cut, or closed
                    value = method()
            if value is None:
                break
        else:
            yield value


def _text(value: object) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip()


def normalize(headers: Any) -> Headers:
    """Copy any client's headers, or a list of pairs."""
    if hasattr(headers, "items"):
        # Those of websockets refuse to list a repeated header among their items.
        headers = getattr(headers, "raw_items", headers.items)()
    clean: Headers = {}
    with contextlib.suppress(TypeError, ValueError):  # something else that is called "headers"
        for raw_name, raw_value in headers:
            lines = raw_value if isinstance(raw_value, list) else [raw_value]  # as in grpc.aio
            name, value = _text(raw_name).lower(), ", ".join(map(_text, lines))
            clean[name] = f"{clean[name]}, {value}" if name in clean else value
    return clean


class Reply:
    """What one error or response carries."""

    def __init__(self, source: object) -> None:
        self.source = source
        self._service = service = _service_of(type(source))
        statuses = _follow(source, service.status)
        self.status = next((int(each) for each in statuses if _is_status(each)), None)
        self.codes = [str(code) for code in _follow(source, service.codes)]
        self._raw_headers = next(_follow(source, service.headers), None)

    def is_empty(self) -> bool:
        return self.status is None and self._raw_headers is None and self.meaning() is None

    @functools.cached_property
    def headers(self) -> Headers:
        return {} if self._raw_headers is None else normalize(self._raw_headers)

    @functools.cached_property
    def body(self) -> str:
        """The start of the body in lower case, if the client has it at hand."""
        bodies = _follow(self.source, self._service.body)
        body = next((each for each in bodies if isinstance(each, bytes | str)), "")
        return _text(body[:BODY_START]).lower()

    def body_rule(self) -> tuple[Meaning | None, float | None]:
        """What the body means, and the wait that goes with it."""
        rules = BODIES.get(self.status or next(iter(self.codes), ""), ())
        return next(((rule[1], rule[2]) for rule in rules if rule[0] in self.body), (None, None))

    def meaning(self) -> Meaning | None:
        """What the table says, or `None` if it has no word for this reply."""
        meanings = self._service.meanings
        known = (meanings[word] for word in self._words() if word in meanings)
        return self.body_rule()[0] or next(known, None)

    def _words(self) -> Iterator[str]:
        yield from self.codes
        if self.status is not None:
            yield str(self.status)
            yield f"{self.status // 100}xx"
            if self.status >= 400 and "retry-after" in self.headers:
                yield "retry-after"
        for base in type(self.source).__mro__:
            yield base.__name__


def _is_status(value: object) -> bool:
    return isinstance(value, int) and 100 <= value <= 599


def reply_of(source: object) -> Reply | None:
    """The reply in `source`, or else in the outermost error that it wraps and that has one."""
    if is_bare(source):
        return None
    return next((reply for reply in map(Reply, chain(source)) if not reply.is_empty()), None)
