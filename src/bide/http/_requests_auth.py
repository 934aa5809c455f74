"""requests runs `auth=` once, as it prepares a request. This runs it again for each attempt."""

from collections.abc import Callable
from typing import Any, TypeAlias

Changes: TypeAlias = dict[str, tuple[Any, Any]]  # by name: the value before, and the value after


def _changes(before: Any, after: Any) -> Changes:
    pairs = {name: (before.get(name), after.get(name)) for name in {*before, *after}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


class Signer:
    """An auth that notes what another did to a request, so that it can be undone."""

    def __init__(self, auth: Callable[[Any], Any]) -> None:
        self._auth = auth

    def __call__(self, request: Any) -> Any:
        url, body, headers = request.url, request.body, request.headers.copy()
        hooks = len(request.hooks["response"])
        signed = self._auth(request)
        self._fields = _changes(
            {"url": url, "body": body}, {"url": signed.url, "body": signed.body}
        )
        self._headers = _changes(headers, signed.headers)
        self._hooks = signed.hooks["response"][hooks:]
        request.bide_signer = self
        return signed

    def __reduce__(self) -> Any:
        """A pickled response holds its request, and the auth may hold a secret or a lock."""
        return type(None), ()

    def undo(self, request: Any) -> bool:
        """Undo what auth did to this copy, unless the caller has since overruled any of that."""
        if any(request.headers.get(name) != after for name, (_, after) in self._headers.items()):
            return False
        if any(getattr(request, name) != after for name, (_, after) in self._fields.items()):
            return False
        vars(request).update({name: before for name, (before, _) in self._fields.items()})
        for name, (before, _) in self._headers.items():
            request.headers.pop(name, None)
            if before is not None:
                request.headers[name] = before
        others = [hook for hook in request.hooks["response"] if hook not in self._hooks]
        request.hooks = request.hooks | {"response": others}
        return True

    def redo(self, request: Any) -> None:
        others, request.hooks["response"] = request.hooks["response"], []
        request.prepare_auth(Signer(self._auth))
        request.hooks["response"] += others  # those of auth come first
