"""Policies in generators, in tasks that outlive their parents, and across loops."""

import asyncio
import contextlib
import contextvars
import gc
import threading
import weakref

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling

import bide
import bide.otel
from bide import retrying

from ..core.support import Service, Slow, Stopwatch, outcome_of, pass_time

TIMED = retrying(on=OSError, attempt_timeout=1)


async def test_a_generator_may_yield_outside_its_attempt_but_inside_another_block():
    async def pages():
        async with contextlib.nullcontext():
            with contextlib.nullcontext():
                async for attempt in TIMED:
                    async with attempt:
                        page = await Service()()
                yield page
            async for attempt in TIMED:
                async with attempt:
                    page = await Service()()
            yield page

    assert [page async for page in pages()] == ["ok", "ok"]


async def test_a_yield_is_found_deep_in_an_attempt_that_is_inside_another_block():
    async def pages():
        async with contextlib.nullcontext():
            async for attempt in TIMED:
                async with attempt:
                    try:
                        await Service(OSError)()
                    except OSError:
                        with contextlib.nullcontext():
                            yield "stale"

    with pytest.raises(TypeError, match="yield"):
        await anext(pages())


async def test_tasks_that_each_start_the_next_do_not_keep_their_ancestors():
    alive, counts = weakref.WeakSet(), []

    async def crawl(page, left):
        alive.add(page)
        await anyio.sleep(1)
        if left:
            group.start_soon(retrying(on=OSError).call, crawl, Service(), left - 1)
            await anyio.sleep(0.5)
        else:
            gc.collect()
            counts.append(len(alive))

    async with anyio.create_task_group() as group:
        await crawl(Service(), 50)
    assert counts[0] < 10


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_deadline_that_ends_on_another_thread_no_longer_binds_a_task(backend):
    began = threading.Event()

    async def background():
        began.set()
        await anyio.sleep(bide.time_left() + 0.05)
        return "ok"

    with anyio.from_thread.start_blocking_portal(backend) as portal:
        with bide.deadline(0.5):
            future = portal.start_task_soon(retrying(on=OSError).call, background)
            began.wait(30)
        assert future.result() == "ok"


async def test_a_hedged_call_frees_its_arguments_without_the_collector():
    argument, service = Service(), Service(Slow(3))
    alive = weakref.ref(argument)
    gc.disable()
    try:
        await retrying(on=OSError, hedge=bide.Hedge(1)).call(lambda _: service(), argument)
        del argument
        await anyio.sleep(10)
        assert service.calls == 2
        assert alive() is None
    finally:
        gc.enable()


def test_a_stop_event_serves_one_loop_after_another():
    policy = retrying(on=OSError, backoff=0.002, stop=asyncio.Event())

    async def main():
        outcomes = iter([OSError(), None])

        async def flaky():
            if error := next(outcomes):
                raise error
            return "ok"

        return await policy.call(flaky)

    assert [asyncio.run(main()), asyncio.run(main())] == ["ok", "ok"]


async def test_many_waiters_share_the_polling_of_a_stop_event():
    class Counted(threading.Event):
        polls = 0

        def is_set(self):
            self.polls += 1
            return super().is_set()

    stop, elapsed = Counted(), Stopwatch()
    policy = retrying(on=OSError, backoff=bide.Constant(60), stop=stop)
    async with anyio.create_task_group() as group:
        group.start_soon(outcome_of, policy.replace(backoff=[0.5]).call(Service(OSError)))
        for _ in range(50):
            group.start_soon(outcome_of, policy.call(Service(OSError)))
        await anyio.sleep(2)
        stop.set()
    assert elapsed() < 2.1
    assert stop.polls < 500


async def test_after_stop_a_call_that_need_not_wait_is_made():
    stop, service = threading.Event(), Service()
    stop.set()
    policy = retrying(on=OSError, bulkhead=bide.Bulkhead(1), stop=stop)
    for _ in range(1000):
        await policy.call(service)
    assert service.calls == 1000


async def test_a_yield_is_found_when_an_exit_stack_enters_the_attempt():
    async def inside():
        async for attempt in TIMED:
            async with contextlib.AsyncExitStack() as stack:
                await stack.enter_async_context(attempt)
                yield "page"

    async def outside():
        async for attempt in TIMED:
            async with contextlib.AsyncExitStack() as stack:
                await stack.enter_async_context(attempt)
        yield "page"

    assert [page async for page in outside()] == ["page"]
    with pytest.raises(TypeError, match="yield"):
        await anext(inside())


@pytest.mark.parametrize("settings", [{}, {"total_timeout": 60}])
async def test_a_deadline_inside_the_loop_binds_every_attempt(settings):
    seen = []
    async for attempt in retrying(on=OSError, **settings):
        with bide.deadline(5):
            async with attempt:
                seen.append(round(attempt.time_left))
                if attempt.number < 3:
                    raise OSError
    assert seen == [5, 5, 5]


async def test_an_outer_attempt_in_a_variable_is_not_taken_for_the_current_one():
    def helper():
        return bide.current_attempt()

    @retrying(on=OSError, name="inner")
    async def inner(outer):
        return helper()

    async for attempt in retrying(on=OSError, name="outer"):
        async with attempt:
            assert "inner" in repr(await inner(attempt))
            assert helper() is attempt


async def test_a_deadline_that_passes_between_two_guards_leaks_no_slot():
    class Sluggish(bide.guards.Guard):
        def try_enter(self, caller):
            pass_time(2)

        async def enter(self, caller):
            return True

        def exit(self, ticket, verdict, outcome): ...

    bulkhead = bide.Bulkhead(1)
    policy = retrying(on=OSError, bulkhead=bulkhead, guards=[Sluggish()])
    with bide.deadline(1), pytest.raises(bide.TotalTimeoutError):
        await policy.call(Service())
    assert bulkhead.statistics().in_use == 0


def test_a_hedged_copy_that_awaits_a_cancelled_future_only_drops_out():
    async def main():
        copies, dropped = [], asyncio.Event()

        async def fetch():
            copies.append(None)
            if len(copies) == 2:
                dropped.set()
                raise asyncio.CancelledError
            await dropped.wait()
            await asyncio.sleep(0.01)
            return "ok"

        return await retrying(on=OSError, hedge=bide.Hedge(0.001)).call(fetch)

    assert asyncio.run(main()) == "ok"


async def test_a_timeout_that_the_body_turns_into_try_again_is_retried():
    service = Service(Slow(5), "ok")

    async def fetch():
        try:
            return await service()
        except BaseException as error:
            raise bide.TryAgain from error

    assert await TIMED.call(fetch) == "ok"


async def test_a_sampler_that_raises_costs_no_result_and_no_slot(caplog):
    class Broken(sampling.TraceIdRatioBased):
        def should_sample(self, *args, **kwargs):
            raise RuntimeError

    provider = TracerProvider(Broken(1), shutdown_on_exit=False)
    policy = TIMED.replace(bulkhead=bide.Bulkhead(1))
    undo = bide.otel.instrument(attempt_spans=True, tracer_provider=provider)
    try:
        assert await policy.call(Service()) == "ok"
    finally:
        undo()
    assert policy.bulkhead.statistics().in_use == 0
    assert "raised RuntimeError" in caplog.text


async def test_a_context_that_outlives_a_call_does_not_keep_its_arguments():
    async def connect(body):
        return contextvars.copy_context()  # as the transport of a pooled connection does

    body = Service()
    alive = weakref.ref(body)
    context = await TIMED.call(TIMED(connect), body)
    del body
    gc.collect()
    assert alive() is None
    assert context.run(bide.time_left) is None


@pytest.mark.parametrize("stops_at", [1, 60])
async def test_a_plain_with_waits_for_its_breaker_until_stop(stops_at):
    stop, service = anyio.Event(), Service(OSError, "ok")
    breaker = bide.CircuitBreaker(consecutive=1, open_for=5)

    async def loop():
        async for attempt in retrying(on=OSError, breaker=breaker, stop=stop):
            with attempt:
                await service()

    with contextlib.suppress(OSError), breaker:
        await service()
    async with anyio.create_task_group() as group:
        group.start_soon(outcome_of, loop())
        await anyio.sleep(stops_at)
        stop.set()
    assert service.calls == (2 if stops_at == 60 else 1)


@pytest.mark.parametrize("is_cached", [False, True])
async def test_an_inner_policy_in_a_shared_task_is_not_multiplied(is_cached):
    service = Service(Slow(1, OSError))
    inner = retrying(on=OSError, attempts=3)(service)
    outer = retrying(on=OSError, attempts=3, retry_exhausted=False)
    outcomes, done = [], anyio.Event()

    async def worker():
        await anyio.sleep(1)
        outcomes.append(await outcome_of(inner()))
        done.set()

    async def wait_for_worker():
        service.waits = getattr(service, "waits", 0) + 1
        await done.wait()
        raise outcomes[0]

    async with anyio.create_task_group() as group:
        if is_cached:
            shared = bide.cached(on=OSError, stale_for=1)(inner)
            group.start_soon(outcome_of, outer.call(shared))
            group.start_soon(outcome_of, outer.call(shared))
        else:
            group.start_soon(worker)
            await outcome_of(outer.call(wait_for_worker))
            assert service.waits == 1
    assert service.calls == 3
