"""Each model plays a random list of steps on virtual time, on asyncio and on trio."""

import anyio
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
on_both_backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])

# Exact in binary, so that a model and a guard agree on what falls in the same instant.
durations = st.sampled_from([0.125, 0.25, 0.5, 1, 2, 8])
picks = st.integers(0, 7)


def step(name, *arguments):
    return st.tuples(st.just(name), *arguments)


def scripts(*steps):
    """A step that is listed twice is drawn twice as often."""
    return st.lists(st.sampled_from(steps).flatmap(lambda each: each), min_size=15, max_size=40)


async def settle():
    """Let every task run as far as it can, while no time passes."""
    for _ in range(12):
        await anyio.lowlevel.checkpoint()


async def play(model, script):
    with anyio.fail_after(100_000):  # nothing may hang
        async with anyio.create_task_group() as model.group:
            for name, *arguments in script:
                await getattr(model, name)(*arguments)
            await model.wind_down()
