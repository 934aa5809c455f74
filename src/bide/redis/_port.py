"""Running a script on the user's client: the only file that knows one client from another.

Clients and their errors are known by the names of their classes, so none has to be imported.
"""

import hashlib
import inspect
from collections.abc import Sequence
from importlib import resources
from typing import Any

from .._errors import BideError, related

_LOGIN_ERRORS = {"AuthenticationError", "AuthenticationWrongNumberOfArgsError"}
_MISTAKES = {"ResponseError", "AuthorizationError", "DataError", "RuntimeError", *_LOGIN_ERRORS}
# Replies of a server that is unwell or failing over, by class or else by their first word.
_UNWELL = {"ClusterDownError", "TryAgainError", "AskError", "ReadOnlyError", "OutOfMemoryError"}
_UNWELL_CODES = ("BUSY", "MASTERDOWN", "MISCONF", "NOREPLICAS", "OOM")


class StoreError(BideError):
    """Redis or its client refused a guard, for a reason that waiting will not fix.

    The client's own error is the `__cause__`.
    """


class Script:
    """A guard's Lua file, after the part that all of them share."""

    def __init__(self, kind: str) -> None:
        files = resources.files(__package__)
        self.kind = kind
        self.source = "".join((files / f"{name}.lua").read_text() for name in ("batch", kind))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class Port:
    def __init__(self, client: Any) -> None:
        if not hasattr(client, "evalsha"):
            # Only the type: a URL may hold a password.
            raise TypeError(
                "client must be a redis, valkey or coredis client, such as "
                f"redis.Redis.from_url(url), not a {type(client).__name__}"
            )
        self._client = client
        self._is_coredis = any(kind.__module__.startswith("coredis.") for kind in _classes(client))
        self.is_async = inspect.iscoroutinefunction(client.execute_command)
        self.is_cluster = any(kind.__name__.endswith("Cluster") for kind in _classes(client))

    async def run(self, script: Script, keys: Sequence[str], args: Sequence[str]) -> str | bytes:
        """Run `script`. With a blocking client, this never suspends."""
        try:
            return await self._send(self._client.evalsha, script.sha, keys, args)
        except Exception as error:
            if "NoScriptError" not in _names(error):
                raise
        return await self._send(self._client.eval, script.source, keys, args)

    async def _send(
        self, command: Any, script: str, keys: Sequence[str], args: Sequence[str]
    ) -> str | bytes:
        if self._is_coredis:
            reply = command(script, keys, args)
        else:
            reply = command(script, len(keys), *keys, *args)
        text: str | bytes = await reply if self.is_async else reply
        return text


def find_mistake(error: BaseException) -> BaseException | None:
    """The link of `error` that shows a mistake in the set-up, or None if this is an outage."""
    for link in related(error, context=False):
        names = _names(link)
        if names & _MISTAKES and not (names & _UNWELL or str(link).startswith(_UNWELL_CODES)):
            return link
    return None


def is_about_login(mistake: BaseException) -> bool:
    return bool(_names(mistake) & _LOGIN_ERRORS)


def _classes(value: object) -> tuple[type, ...]:
    return type(value).__mro__


def _names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in _classes(error)}
