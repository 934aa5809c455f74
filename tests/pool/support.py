import anyio

import bide

from ..core.support import Service


class Targets:
    """A `Service` for each target. Calling it calls that of the current attempt."""

    def __init__(self, **services):
        self.services = {
            name: each if isinstance(each, Service) else Service(each)
            for name, each in services.items()
        }
        self.picked = []

    def __getitem__(self, name):
        return self.services[name]

    def set(self, **services):
        self.services |= Targets(**services).services

    def _pick(self):
        self.picked.append(bide.current_attempt().target)
        return self.services[self.picked[-1]]

    def blocking(self):
        return self._pick().blocking()

    async def __call__(self):
        return await self._pick()()


async def steadily(seconds, call, *args, rate=20):
    """Start calls at an even rate. Return their results or errors."""
    outcomes = []

    async def request():
        try:
            outcomes.append(await call(*args))
        except Exception as error:
            outcomes.append(error)

    async with anyio.create_task_group() as group:
        for _ in range(round(seconds * rate)):
            group.start_soon(request)
            await anyio.sleep(1 / rate)
    return outcomes
