"""One weighted call at a shared bucket."""

from typing import Any

from .._guards.base import Ticket
from .._guards.charge import BaseCharge


class Charge(BaseCharge):
    """A guard for one weighted call, from a shared bucket's `take(cost)`."""

    _is_remote = True

    def settle(self, actual: float) -> Any:
        """Refund or charge the difference to the real cost of the successful or latest attempt."""
        ticket, actual = self._claim(actual)
        ticket.is_settled = True
        return self._limiter._settle(ticket, actual)

    def _is_settled(self, ticket: Ticket) -> bool:
        return bool(ticket.is_settled)
