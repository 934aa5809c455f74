"""What an adapter, such as an HTTP client, can add to one call under a policy."""

import weakref
from typing import Any

from .._guards.base import NEUTRAL, SUCCESS, Ticket, exit_all
from .._runtime.lock import LOCK
from .plan import Plan


class Hooks:
    """These are the answers for an ordinary call. An adapter passes a subclass to `_forms`."""

    may_hedge = True
    may_keep = False  # whether `keep` is asked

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

    __slots__ = ("__weakref__", "_plan", "_policy", "_tickets")

    def __init__(self, plan: Plan, tickets: list[Ticket]) -> None:
        self._plan = plan
        self._tickets = tickets

    def outlive(self, policy: object) -> None:
        """Take charge of the guards: if this is dropped without a release, they are freed."""
        self._policy = policy  # kept alive, so that a `Keyed` knows that it is in use
        weakref.finalize(self, _abandon, self._plan, self._tickets).atexit = False

    @property
    def is_remote(self) -> bool:
        """Whether `release` may suspend."""
        return any(guard._is_remote for guard in self._plan.guards)

    async def release(self, error: BaseException | None = None) -> None:
        """Exit the guards, if that is still to do. An error that is no `Exception` is neutral."""
        with LOCK:  # one thread may close a stream while another reads it
            tickets = self._tickets.copy()
            self._tickets.clear()
        if isinstance(error, Exception):
            await self._plan.release(tickets, error)
        elif pending := exit_all(self._plan.guards, tickets, SUCCESS if error is None else NEUTRAL):
            await pending


def _abandon(plan: Plan, tickets: list[Ticket]) -> None:
    if pending := exit_all(plan.guards, tickets, NEUTRAL):
        pending.close()  # the collector cannot wait for a server, so a remote lease must expire
