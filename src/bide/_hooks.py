"""What an adapter, such as an HTTP client, can add to one call under a policy."""

from typing import Any

from ._guards.base import NEUTRAL, SUCCESS, Ticket, exit_all
from ._plan import Plan


class Hooks:
    """These are the answers for an ordinary call. An adapter passes a subclass to `_forms`."""

    may_hedge = True

    def may_retry(self, error: Exception) -> bool:
        """Whether this call can be repeated after an error that `on` accepts."""
        return True

    def is_local(self, error: Exception) -> bool:
        """Whether the error says nothing about the dependency, and so is neutral to the guards."""
        return False

    def keep(self, result: Any, held: "Held") -> bool:
        """Return True to release the guards of a successful attempt later, through `held`."""
        return False

    async def discard(self, result: Any) -> None:
        """Dispose of a result that the caller will not get. It may run in a cancelled scope."""


NO_HOOKS = Hooks()


class Held:
    """The guards of an attempt whose work outlasts the call, such as a streamed response."""

    def __init__(self, plan: Plan, tickets: list[Ticket]) -> None:
        self._plan = plan
        self._tickets = tickets

    async def release(self, error: BaseException | None = None) -> None:
        """Exit the guards, if that is still to do. Only remote guards make this suspend."""
        if isinstance(error, Exception):
            await self._plan.release(self._tickets, error)
        elif pending := exit_all(
            self._plan.guards, self._tickets, SUCCESS if error is None else NEUTRAL
        ):
            await pending
