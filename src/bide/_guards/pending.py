"""Joining what is left to do after several exits."""

from collections.abc import Awaitable

from .protocol import Pending


def both(first: Pending, second: Pending) -> Pending:
    """`second` runs even if `first` raises or is cancelled."""
    return in_turn(first, second) if first and second else first or second


async def in_turn(first: Awaitable[None], second: Awaitable[None]) -> None:
    try:
        await first
    finally:
        await second
