"""What the three shared guards have in common: each is one member of a fleet."""

from typing import Any

from .._args import Duration
from .._guards.protocol import InnerCaller, InnerGuard, Ticket
from ._address import Address
from ._channel import Channel
from ._port import Script
from ._request import Reply
from ._timetable import Duty


class Member(InnerGuard):
    is_remote = True

    def __init__(
        self, address: Address, script: Script, name: str | None, max_wait: Duration | None
    ) -> None:
        super().__init__(address.key if name is None else name, max_wait)
        self.channel = Channel(self, address, script)

    def try_enter(self, caller: InnerCaller, cost: float = 1) -> Ticket | None:
        self.channel.check_form(caller.is_async)
        return None

    def after_fork(self) -> None:
        self.channel.restart()

    # What the channel calls. All but `announce` are called under the lock.

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        """What the script is told with each batch. `after_loss`: some operation went missing."""
        raise NotImplementedError

    def apply_state(self, state: Reply, at: float) -> None:
        """Take in the shared state as it was at `at`, on this process's clock."""
        raise NotImplementedError

    def lose_store(self, mistake: BaseException | None) -> None:
        """Hear that the store was not reached."""
        raise NotImplementedError

    def announce(self) -> None:
        """Report what `apply_state` changed."""

    def duty(self) -> Duty | None:
        """How often a batch must go even if there is nothing to send."""
        raise NotImplementedError
