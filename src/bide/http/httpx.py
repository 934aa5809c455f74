"""Drop-in httpx clients that send every request under a policy."""

import httpx

from ._httpx import AsyncMixin, BlockingMixin

__all__ = ["AsyncClient", "Client"]


class AsyncClient(AsyncMixin, httpx.AsyncClient):
    """An `httpx.AsyncClient` that retries, paces itself and stops calling a dead origin.

    Args:
        policy: One policy for all origins, or a function or `Keyed` from origin to policy. By
            default each origin gets a `bide.http.policy()`.
        idempotent: Which other requests are safe to repeat: all, or those that a function accepts.
        pool: A `bide.Pool` of origins. A request to any of them goes to the one that it chooses.
        **options: The client's own arguments.
    """

    _library = httpx


class Client(BlockingMixin, httpx.Client):
    """The blocking `httpx.Client`, with the arguments of `AsyncClient`."""

    _library = httpx
