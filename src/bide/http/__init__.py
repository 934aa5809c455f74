"""HTTP under a policy. The clients are in `bide.http.httpx`, `.httpx2`, `.requests`, `.aiohttp`."""

from .._timing.hints import retry_after
from ._exchange import attempts, idempotent
from ._policy import policy, using
from ._rules import throttled, transient

__all__ = ["attempts", "idempotent", "policy", "retry_after", "throttled", "transient", "using"]
