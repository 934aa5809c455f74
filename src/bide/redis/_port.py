"""Running scripts on the user's client: the only file that knows one client from another.

Clients and their errors are known by the names of their classes, so none has to be imported.
"""

import binascii
import hashlib
import json
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeAlias

from .._errors import BideError, related

Result: TypeAlias = list[Any] | Exception  # what a script returned, decoded

_LOGIN_ERRORS = {"AuthenticationError", "AuthenticationWrongNumberOfArgsError"}
_MISTAKES = {"ResponseError", "AuthorizationError", "DataError", *_LOGIN_ERRORS}
# Replies of a server that is unwell or failing over, by class or else by their text. Redis 6 puts
# the error of a command in a script after a preamble and a dash.
_UNWELL = {"ClusterDownError", "TryAgainError", "AskError", "ReadOnlyError", "OutOfMemoryError"}
_UNWELL_TEXT = re.compile(
    r"(^|: -)(BUSY|CLUSTERDOWN|LOADING|MASTERDOWN|MISCONF|NOREPLICAS|OOM|READONLY)\b"
    r"|max number of clients"
)
# A `RuntimeError` is a mistake only if the client is on the wrong loop, or has not been entered.
# uvloop also raises one for a write to a connection that was reset.
_MISUSE_TEXT = re.compile(r"loop|context manager")
_CLUSTER_SLOTS = 16384
_DECODER = json.JSONDecoder()


class StoreError(BideError):
    """Redis or its client refused a guard, for a reason that waiting will not fix.

    The client's own error is the `__cause__`.
    """


class Script:
    """A guard's Lua file, after the part that all of them share."""

    def __init__(self, kind: str, *suffixes: str) -> None:
        files = resources.files(__package__)
        self.kind = kind
        self.suffixes = ("fleet", "state", "claims", *suffixes)
        self.source = "".join((files / f"{name}.lua").read_text() for name in ("batch", kind))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class ScriptCall(NamedTuple):
    script: Script
    keys: Sequence[str]
    args: Sequence[str]


class Port:
    __slots__ = ("_client", "_is_coredis", "is_async", "is_cluster", "pool")

    def __init__(self, client: Any) -> None:
        if not hasattr(client, "evalsha"):
            # Only the type: a URL may hold a password.
            raise TypeError(
                "client must be a redis, valkey or coredis client, such as "
                f"redis.Redis.from_url(url), not a {type(client).__name__}"
            )
        classes = type(client).__mro__
        self._client = client
        self._is_coredis = any(kind.__module__.startswith("coredis.") for kind in classes)
        self.is_async = hasattr(client, "__aenter__")
        self.is_cluster = any(kind.__name__.endswith("Cluster") for kind in classes)
        # What owns the connections. Clients with the same pool are interchangeable.
        self.pool: Any = getattr(client, "connection_pool", client)

    def node_of(self, key: str) -> str | None:
        """The Cluster node that the client would send `key` to, if it knows yet. No I/O."""
        try:
            if self._is_coredis:
                tag = key.partition("{")[2].partition("}")[0]
                slot = binascii.crc_hqx(tag.encode(), 0) % _CLUSTER_SLOTS
                return str(self.pool.cluster_layout.node_for_slot(slot).name)
            return str(self._client.get_node_from_key(key).name)
        except Exception:  # each client has its own error for a slot that it has no node for
            return None

    async def run(self, calls: Sequence[ScriptCall]) -> list[Result]:
        """Run `calls` in one round trip if the server knows their scripts, and never raise.

        With a blocking client, this never suspends.
        """
        results = await self._send([(call, False) for call in calls])
        while unknown := [index for index, result in enumerate(results) if _is_unknown(result)]:
            # The first call of each script carries its source, which the server then remembers.
            carriers = {calls[index].script: index for index in reversed(unknown)}.values()
            again = await self._send([(calls[index], index in carriers) for index in unknown])
            for index, result in zip(unknown, again, strict=True):
                results[index] = result
        return results

    async def _send(self, calls: list[tuple[ScriptCall, bool]]) -> list[Result]:
        client = self._client
        try:
            if len(calls) == 1:
                reply = self._command(client, *calls[0])
                replies = [await reply if self.is_async else reply]
            elif self._is_coredis:
                async with client.pipeline(transaction=False, raise_on_error=False) as pipeline:
                    for call in calls:
                        self._command(pipeline, *call)
                replies = pipeline.results
            else:
                pipeline = client.pipeline(transaction=False)
                for call in calls:
                    self._command(pipeline, *call)
                reply = pipeline.execute(raise_on_error=False)
                replies = await reply if self.is_async else reply
            return [each if isinstance(each, Exception) else _decode(each) for each in replies]
        except Exception as error:
            return [error] * len(calls)

    def _command(self, target: Any, call: ScriptCall, with_source: bool) -> Any:
        script, keys, args = call
        name, text = ("EVAL", script.source) if with_source else ("EVALSHA", script.sha)
        if self._is_coredis:
            return getattr(target, name.lower())(text, keys, args)
        # A Cluster's pipeline refuses the `eval` methods, but routes the commands.
        return target.execute_command(name, text, len(keys), *keys, *args)


def find_mistake(error: BaseException) -> BaseException | None:
    """The link of `error` that shows a mistake in the set-up, or None if this is an outage."""
    for link in related(error, context=False):
        names, text = _names(link), str(link)
        if names & _MISTAKES and not (names & _UNWELL or _UNWELL_TEXT.search(text)):
            return link
        if isinstance(link, RuntimeError) and _MISUSE_TEXT.search(text):
            return link
    return None


def is_about_login(mistake: BaseException) -> bool:
    return bool(_names(mistake) & _LOGIN_ERRORS)


def _decode(reply: bytes | str) -> list[Any]:
    decoded: list[Any] = _DECODER.raw_decode(reply if isinstance(reply, str) else reply.decode())[0]
    return decoded


def _is_unknown(result: Result) -> bool:
    return isinstance(result, Exception) and "NoScriptError" in _names(result)


def _names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}
