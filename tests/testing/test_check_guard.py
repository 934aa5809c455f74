import asyncio
import contextlib
from functools import cache, partial

import anyio
import pytest

import bide
from bide.guards import Verdict
from bide.testing import check_guard

from .guards import Lease, Reserved, Spending, Switch


@pytest.mark.parametrize(
    "factory",
    [Reserved, partial(Reserved, max_wait=0), Spending, Lease],
    ids=["slots", "impatient", "spending", "lease"],
)
def test_a_sound_guard_passes(factory):
    assert check_guard(factory) is None


class KeepsACancelledSlot(Reserved):
    def exit(self, ticket, verdict, outcome):
        self.free += verdict is not Verdict.NEUTRAL


class KeepsAFailedSlot(Reserved):
    def __init__(self):
        super().__init__(1)

    def exit(self, ticket, verdict, outcome):
        self.free += verdict is not Verdict.FAILURE


class NeverRefunds(Spending):
    def exit(self, ticket, verdict, outcome):
        pass


class RefundsTwice(Reserved):
    def exit(self, ticket, verdict, outcome):
        self.free += 1 + (verdict is Verdict.UNUSED)


class RaisesInExit(Reserved):
    def exit(self, ticket, verdict, outcome):
        self.free += 1
        if verdict is not Verdict.SUCCESS:
            self.latest = outcome.error.args


class ForgetsItsVerdict(Reserved):
    def judge(self, outcome):
        pass


class LosesAGrant(Lease):
    async def enter(self, caller):
        while not await self.ask(caller):
            await caller.sleep(0.25)
        return caller


class Polling(Reserved):
    async def enter(self, caller):
        while not self.try_enter(caller):
            await self.pause(caller)
        return True


class Swallows(Polling):
    async def pause(self, caller):
        with contextlib.suppress(asyncio.CancelledError), anyio.CancelScope(shield=True):
            await caller.sleep(0.1)


class Shields(Polling):
    async def pause(self, caller):
        with anyio.CancelScope(shield=True):
            await caller.sleep(10)


class OnlyAsync(Polling):
    async def pause(self, caller):
        await anyio.sleep(0.1)


class OnlyAsyncio(Polling):
    async def pause(self, caller):
        await asyncio.sleep(0.1)


@pytest.mark.parametrize(
    ("factory", "problem"),
    [
        (KeepsACancelledSlot, "cancelled by a cancel scope at its step 0: the guard leaked"),
        (partial(KeepsACancelledSlot, max_wait=0), "the guard leaked: it admits 1 at once"),
        (KeepsAFailedSlot, "after a caller failed: .* never got in"),
        (NeverRefunds, r"Verdict.UNUSED\): the guard leaked"),
        (RefundsTwice, "gave back too much"),
        (RaisesInExit, "judge or exit raised AttributeError"),
        (ForgetsItsVerdict, "judge must return a Verdict"),
        (LosesAGrant, "was cancelled .* never got in"),
        (Swallows, "the cancellation was swallowed"),
        (Shields, "the cancellation was held up"),
        (OnlyAsync, "In blocking code: the guard raised"),
        (OnlyAsyncio, "On trio.* the guard raised"),
        (partial(Switch, False), "admits nobody"),
    ],
)
def test_a_broken_guard_is_caught(factory, problem):
    with pytest.raises(AssertionError, match=problem):
        check_guard(factory)


async def test_a_guard_may_serve_one_runtime_only_and_be_checked_from_an_async_test():
    assert check_guard(partial(OnlyAsyncio, 1), runtimes=["asyncio"]) is None


@pytest.mark.parametrize("factory", [Reserved(), partial(bide.Bulkhead, 1), cache(Reserved)])
def test_the_factory_must_make_new_guards(factory):
    with pytest.raises(TypeError, match="factory must make a new"):
        check_guard(factory)


def test_an_unknown_runtime_is_refused():
    with pytest.raises(ValueError, match="runtimes"):
        check_guard(Reserved, runtimes=["curio"])
