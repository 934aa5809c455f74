"""Guards as users would write them."""

from dataclasses import dataclass

import anyio

from bide.guards import Guard, Verdict


class Reserved(Guard):
    """A concurrency limit that keeps its last slots for critical calls."""

    def __init__(self, limit=2, reserved=0, **options):
        super().__init__(**options)
        self.free, self.reserved = limit, reserved

    def try_enter(self, caller):
        if self.free <= (0 if caller.priority == "critical" else self.reserved):
            return None
        self.free -= 1
        return True

    def exit(self, ticket, verdict, outcome):
        self.free += 1


class Spending(Guard):
    """Caps the hourly sum of the results. A call reserves 1 until its price is known."""

    def __init__(self, cap=3, **options):
        super().__init__(**options)
        self.cap, self.spent, self.resets_at = cap, 0, float("-inf")

    def try_enter(self, caller):
        if self.now() >= self.resets_at:
            self.spent, self.resets_at = 0, self.now() + 3600
        if self.spent >= self.cap:
            return None
        self.spent += 1
        return self.resets_at

    def ready_in(self):
        return self.resets_at - self.now() if self.spent >= self.cap else 0

    def exit(self, ticket, verdict, outcome):
        if ticket == self.resets_at:
            self.spent += -1 if verdict is Verdict.UNUSED else (outcome.result or 1) - 1


@dataclass
class Switch(Guard):
    is_on: bool = True

    def try_enter(self, caller):
        return self.is_on

    def exit(self, ticket, verdict, outcome):
        pass


class Lease(Guard):
    """A lock on a server, which takes a round trip to take and to give back."""

    def __init__(self, trip=0.01, **options):
        super().__init__(**options)
        self.trip, self.holder = trip, None

    def try_enter(self, caller):
        return None

    async def enter(self, caller):
        try:
            while not await self.ask(caller):
                await caller.sleep(0.25)
        except BaseException:  # the server may have granted it
            self.drop(caller)
            raise
        return caller

    async def ask(self, caller):
        self.holder = self.holder or caller
        await self.travel(caller)
        return self.holder is caller

    async def travel(self, caller):
        if caller.is_async:
            await anyio.sleep(self.trip)

    def drop(self, caller):
        if self.holder is caller:
            self.holder = None

    async def exit(self, ticket, verdict, outcome):
        await self.travel(ticket)
        self.drop(ticket)
