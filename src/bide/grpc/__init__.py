"""gRPC calls under a policy: interceptors for grpcio's blocking and asyncio channels."""

from ._aio import aio_interceptors
from ._blocking import interceptors
from ._rules import policy, throttled, transient

__all__ = ["aio_interceptors", "interceptors", "policy", "throttled", "transient"]
