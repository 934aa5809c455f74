"""Where a guard's state is, and what the guard does while that cannot be reached."""

from typing import Literal, NoReturn, TypeAlias, get_args

from .._args import UNSET, Duration, Unset, duration
from ._port import Port

FORMAT = 1

OnStoreError: TypeAlias = Literal["local", "allow", "deny"]


class Address:
    __slots__ = ("key", "on_store_error", "port", "timeout")

    def __init__(
        self,
        client: object,
        key: str,
        on_store_error: OnStoreError,
        store_timeout: Duration | Unset,
    ) -> None:
        self.port = Port(client)
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {key!r}")
        if not key:
            raise ValueError("key must not be empty")
        if on_store_error not in get_args(OnStoreError):
            raise ValueError(
                f"on_store_error must be 'local', 'allow' or 'deny', not {on_store_error!r}"
            )
        self.key, self.on_store_error = key, on_store_error
        self.timeout: float | None = None
        if store_timeout is not UNSET:
            self.timeout = duration("store_timeout", store_timeout, positive=True)

    def prefix(self, kind: str) -> str:
        # The braces keep a guard's keys on one node of a Cluster, whatever `key` holds.
        return f"bide:{FORMAT}:{{{kind}:{self.key}}}:"

    def __deepcopy__(self, memo: object) -> "Address":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"the Redis guard for {self.key!r} holds a client, and cannot be pickled: "
            "make it in each process"
        )
