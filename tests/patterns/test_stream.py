"""`policy.stream`, on virtual time. A scenario is written once, and run async and blocking."""

import asyncio
import contextlib
import gc
import random
import threading
import weakref

import anyio
import pytest

import bide
from bide._telemetry import report

from ..core.support import Stopwatch, near, outcome_of, pass_time, together

PAUSE = object()


class Feed:
    """Gives 0, 1, 2 and so on. Each connection follows a script: how many items, then what error.

    After the scripts, a connection gives all that is left.
    """

    def __init__(self, *scripts, length=5, gap=0):
        self._scripts, self._length, self._gap = list(scripts), length, gap
        self.starts, self.connected = [], 0

    def _steps(self, last):
        self.starts.append(last)
        amount, error = self._scripts.pop(0) if self._scripts else (self._length, None)
        for item in range(0 if last is None else last + 1, self._length)[:amount]:
            yield from (PAUSE, item)
        if error is not None:
            raise error

    def blocking(self, last=None):
        self.connected += 1
        try:
            for step in self._steps(last):
                pass_time(self._gap) if step is PAUSE else (yield step)
        finally:
            self.connected -= 1

    async def __call__(self, last=None):
        self.connected += 1
        try:
            for step in self._steps(last):
                await anyio.sleep(self._gap) if step is PAUSE else (yield step)
        finally:
            self.connected -= 1


async def read_async(policy, feed, handle, *, resumes=True):
    async with policy.stream(feed, feed if resumes else None) as items:
        async for item in items:
            if handle(item):
                break


async def read_timed(policy, feed, handle, **options):
    await read_async(policy.replace(attempt_timeout=1000), feed, handle, **options)


async def read_blocking(policy, feed, handle, *, resumes=True):
    def read():
        with policy.stream(feed.blocking, feed.blocking if resumes else None) as items:
            for item in items:
                if handle(item):
                    break

    read()


every_form = pytest.mark.parametrize("read", [read_async, read_timed, read_blocking])
RETRY = bide.retrying(on=OSError, backoff=1)


@every_form
async def test_it_starts_again_before_the_first_item_and_resumes_after_it(read):
    feed, seen = Feed((0, OSError), (2, OSError), (0, OSError), (1, OSError)), []
    await read(RETRY, feed, seen.append)
    assert (seen, feed.starts, feed.connected) == ([0, 1, 2, 3, 4], [None, None, 1, 1, 2], 0)


@every_form
@pytest.mark.parametrize("kind", [OSError, bide.TryAgain])
async def test_without_resume_a_failure_after_an_item_is_raised(read, kind):
    feed, seen = Feed((0, kind), (2, error := kind())), []
    assert await outcome_of(read(RETRY, feed, seen.append, resumes=False)) is error
    assert (seen, len(feed.starts)) == ([0, 1], 2)
    assert kind is not OSError or "has no resume" in error.__notes__[0]


@every_form
async def test_each_item_starts_the_attempts_and_the_backoff_again(read, events):
    policy = bide.retrying(on=OSError, attempts=3, backoff=[1, 2])
    feed = Feed(*[(1, OSError), (0, OSError)] * 3, (0, OSError))
    assert "gave up" in (await outcome_of(read(policy, feed, lambda _: None))).__notes__[0]
    assert [each.delay for each in events[:-1]] == [1, 2] * 3


@every_form
async def test_a_feed_that_drops_after_every_item_goes_on_under_the_default_policy(read):
    policy, seen = bide.policy(on=OSError), []
    elapsed = Stopwatch()
    await read(policy, Feed(*[(1, OSError)] * 200, length=200, gap=1), seen.append)
    assert seen == list(range(200))
    assert elapsed() < 220


@every_form
@pytest.mark.parametrize("seed", range(15))
async def test_no_pattern_of_failures_gives_a_gap_or_a_repeat(read, seed):
    rng = random.Random(seed)
    errors = [OSError] * 30 + [bide.TryAgain, KeyError]
    scripts = [
        (rng.choice([0, 0, 1, 1, 2, 5]), rng.choice(errors)) for _ in range(rng.randint(0, 20))
    ]
    feed, seen, bulkhead = Feed(*scripts, length=20, gap=rng.choice([0, 1])), [], bide.Bulkhead(1)
    attempts, resumes, wanted = rng.randint(1, 5), rng.random() < 0.9, rng.randint(1, 40)

    # A model of how far it gets, and whether it fails there.
    expected, used, fails = 0, 0, False
    for amount, error in [*scripts, (20, None)]:
        gain = min(amount, 20 - expected)
        expected, used = expected + gain, 1 if gain else used + 1
        if expected >= wanted or error is None:
            break
        if fails := bool(error is KeyError or used >= attempts or (expected and not resumes)):
            break

    def handle(item):
        seen.append(item)
        return len(seen) == wanted

    policy = bide.retrying(on=OSError, attempts=attempts, bulkhead=bulkhead)
    outcome = await outcome_of(read(policy, feed, handle, resumes=resumes))
    assert (seen, outcome is not None) == (list(range(min(expected, wanted))), fails)
    assert feed.connected == bulkhead.statistics().in_use == 0


@every_form
@pytest.mark.parametrize("ending", ["the end", "break", OSError, KeyboardInterrupt])
async def test_the_guards_are_held_until_the_block_ends_and_its_error_is_not_the_feeds(
    read, ending
):
    bulkhead, breaker, feed = bide.Bulkhead(2), bide.CircuitBreaker(consecutive=1), Feed()

    def handle(item):
        assert bulkhead.statistics().in_use == feed.connected == 1
        if item == 2 and not isinstance(ending, str):
            raise ending
        return item == 2 and ending == "break"

    with contextlib.nullcontext() if isinstance(ending, str) else pytest.raises(ending):
        await read(RETRY.replace(bulkhead=bulkhead, breaker=breaker), feed, handle)
    assert (bulkhead.statistics().in_use, feed.connected, len(feed.starts)) == (0, 0, 1)
    assert breaker.state == "closed"


@every_form
async def test_a_stream_that_is_the_probe_closes_the_breaker_at_its_first_item(read):
    breaker, states = bide.CircuitBreaker(consecutive=1, open_for=0.5), []
    policy = RETRY.replace(breaker=breaker)
    await read(policy, Feed((0, OSError), length=2), lambda _: states.append(breaker.state))
    assert states == ["closed"] * 2


@every_form
async def test_the_consumer_is_outside_the_attempt_and_its_time_does_not_count(read):
    def handle(item):
        assert bide.time_left() is None
        with pytest.raises(RuntimeError, match="no policy is running"):
            bide.current_attempt()
        seen.append(item)
        pass_time(5000)

    seen = []
    await read(RETRY.replace(total_timeout=10), Feed((2, OSError), gap=1), handle)
    assert seen == [0, 1, 2, 3, 4]


@every_form
@pytest.mark.parametrize("limit", ["total_timeout", "deadline"])
async def test_an_overall_limit_ends_an_endless_feed(read, limit):
    policy = RETRY.replace(total_timeout=10.5) if limit == "total_timeout" else RETRY
    feed, elapsed = Feed(length=10**9, gap=1), Stopwatch()
    with bide.deadline(10.5 if limit == "deadline" else None):
        error = await outcome_of(read(policy, feed, lambda _: None))
    assert (type(error), feed.connected) == (bide.TotalTimeoutError, 0)
    assert elapsed() == near(11 if read is read_blocking else 10.5)


async def test_a_deadline_may_cover_one_item():
    async with RETRY.stream(Feed(gap=2)) as items:
        with bide.deadline(3):
            await anext(items)
        assert [await anext(items), await anext(items)] == [1, 2]
        with pytest.raises(bide.TotalTimeoutError), bide.deadline(1):
            await anext(items)


async def test_attempt_timeout_bounds_the_wait_for_each_item_and_never_the_consumer():
    async def source(last=-1):
        for item in range(last + 1, 4):
            await anyio.sleep(1000 if (last, item) == (-1, 2) else 2)
            yield item

    seen, elapsed = [], Stopwatch()
    async with RETRY.replace(attempt_timeout=3).stream(source, source) as items:
        async for item in items:
            seen.append(item)
            await anyio.sleep(10)
    assert (seen, elapsed()) == ([0, 1, 2, 3], near(4 * 12 + 3 + 1))


@pytest.mark.parametrize("wanted", [3, 9])
async def test_a_timed_source_may_hold_a_task_group_that_fails_while_the_consumer_works(wanted):
    async def ping(fails):
        await anyio.sleep(5 if fails else 1000)
        raise OSError

    async def source(last=-1):
        async with anyio.create_task_group() as group:
            group.start_soon(ping, last < 0)
            for item in range(last + 1, 4):
                await anyio.sleep(1)
                yield item
            group.cancel_scope.cancel()

    seen = []
    async with RETRY.replace(attempt_timeout=3).stream(source, source) as items:
        async for item in items:
            await anyio.sleep(10)
            seen.append(item)
            if len(seen) == wanted:
                break
    assert seen == [0, 1, 2, 3][:wanted]


@pytest.mark.parametrize("attempt_timeout", [None, 100])
async def test_a_cancelled_wait_does_not_look_like_the_end(attempt_timeout):
    feed = Feed(gap=2)
    async with RETRY.replace(attempt_timeout=attempt_timeout).stream(feed, feed) as items:
        with anyio.move_on_after(1):
            await anext(items)
        with pytest.raises(TypeError, match="cancellation of the wait"):
            await anext(items)
    assert (feed.connected, len(feed.starts)) == (0, 1)


@pytest.mark.parametrize("attempt_timeout", [None, 100])
async def test_each_item_may_be_awaited_by_another_task_but_not_by_two_at_once(attempt_timeout):
    feed = Feed((1, OSError), gap=1)
    async with RETRY.replace(attempt_timeout=attempt_timeout).stream(feed, feed) as items:
        for expected in range(3):
            (item, refusal), _ = await together(anext(items), anext(items))
            assert (item, "another task" in str(refusal)) == (expected, True)


class Reply:
    """As an SDK's stream: an iterable that has to be closed."""

    def __init__(self, log):
        self.log = log

    async def __aiter__(self):
        try:
            yield None
            raise OSError
        finally:
            self.log.append("iterator")


class Closable(Reply):
    async def close(self):
        self.log.append("closed")


class Cancellable(Reply):
    def cancel(self):
        self.log.append("closed")


async def awaited(log):
    return Closable(log)


@contextlib.asynccontextmanager
async def managed(log):
    with contextlib.suppress(OSError):  # which must not cut the stream short in silence
        yield Reply(log)
    log.append("closed")


@pytest.mark.parametrize("attempt_timeout", [None, 100])
@pytest.mark.parametrize("make", [Closable, Cancellable, awaited, managed])
async def test_every_kind_of_source_is_closed_before_the_next_is_opened(make, attempt_timeout):
    log, policy = [], RETRY.replace(attempt_timeout=attempt_timeout)
    async with policy.stream(lambda: make(log), lambda last: make(log)) as items:
        assert [await anext(items), await anext(items)] == [None, None]
        assert log == ["iterator", "closed"]
    assert log == ["iterator", "closed"] * 2


def test_a_blocking_context_manager_is_exited(tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    with RETRY.stream(lambda: file) as lines:
        file = path.open()
        assert next(lines) == "a\n"
    assert file.closed


@pytest.mark.parametrize("attempt_timeout", [None, 100])
async def test_the_source_sees_its_attempt_at_every_item(attempt_timeout):
    async def source(last=None):
        for _ in range(2):
            yield bide.current_attempt().number, bide.current_attempt().target
        if last is None:
            raise OSError

    policy = RETRY.replace(attempt_timeout=attempt_timeout, pool=bide.Pool(["a"], ["b"]))
    async with policy.stream(source, source) as items:
        assert [item async for item in items] == [(1, "a"), (1, "a"), (2, "b"), (2, "b")]


@every_form
async def test_a_stream_is_one_call_and_each_connection_one_span(read):
    spans, calls = [], []
    stops = [
        report.register(report.tracers, lambda *_: spans.append),
        report.register(report.call_observers, lambda _, outcome, __: calls.append(outcome)),
    ]
    try:
        await read(RETRY, Feed((2, OSError)), lambda _: None)
    finally:
        for stop in stops:
            stop()
    assert (spans, calls) == ([None, None], ["success"])


@every_form
async def test_errors_do_not_pile_up_in_a_long_stream(read):
    class Dropped(OSError):
        def __init__(self):
            alive.add(self)

    alive, counts = weakref.WeakSet(), []
    gc.disable()
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, report.logger, "propagate", True)
            report.logger.propagate = False  # pytest keeps the records
            feed = Feed(*[(1, Dropped)] * 30, length=30)
            await read(RETRY, feed, lambda _: counts.append(len(alive)))
        assert max(counts) <= 2
        assert not alive
    finally:
        gc.enable()


async def test_mistakes_are_named():
    feed = Feed()
    with pytest.raises(TypeError, match="start must be a function"):
        RETRY.stream([1])
    with pytest.raises(TypeError, match="resume must be a function"):
        RETRY.stream(feed, resume=True)
    with pytest.raises(TypeError, match="until and hedge"):
        RETRY.replace(hedge=bide.Hedge()).stream(feed)
    with pytest.raises(TypeError, match="inside its block"):
        await anext(RETRY.stream(feed))
    with pytest.raises(TypeError, match="cannot interrupt blocking code"):
        RETRY.replace(attempt_timeout=1).stream(feed.blocking).__enter__()
    for start in (feed, lambda: asyncio.sleep(0)):
        with pytest.raises(TypeError, match="use `async with`"), RETRY.stream(start) as items:
            next(items)
    stream = RETRY.stream(Feed((0, OSError)).blocking)
    with pytest.raises(TypeError, match="would stop the whole event loop"), stream:
        next(stream)
    with pytest.raises(TypeError, match="runs once"), items:
        pass
    for start, advice in [(feed.blocking, "use a plain `with`"), (int, "needs an iterable")]:
        with pytest.raises(TypeError, match=advice):
            async with bide.retrying(on=Exception).stream(start) as items:
                await anext(items)


@every_form
async def test_stop_ends_a_healthy_stream_and_frees_its_guards(read):
    stop, feed, seen, slots = threading.Event(), Feed(), [], bide.Bulkhead(1)

    def handle(item):
        seen.append(item)
        if item == 1:
            stop.set()

    policy = RETRY.replace(stop=stop, bulkhead=slots, breaker=bide.CircuitBreaker(consecutive=1))
    error = await outcome_of(read(policy, feed, handle))
    assert (type(error), "stop event" in error.__notes__[0]) == (bide.GaveUpError, True)
    assert (seen, feed.connected, slots.statistics().in_use) == ([0, 1], 0, 0)
    assert policy.breaker.state == "closed"


@pytest.mark.parametrize("read", [read_async, read_timed])
async def test_stop_ends_the_wait_for_an_item(read):
    stop, feed, seen, elapsed = anyio.Event(), Feed(gap=100), [], Stopwatch()
    async with anyio.create_task_group() as group:

        async def shut_down():
            await anyio.sleep(150)
            stop.set()

        group.start_soon(shut_down)
        error = await outcome_of(read(RETRY.replace(stop=stop), feed, seen.append))
    assert (type(error), seen, feed.connected, elapsed()) == (bide.GaveUpError, [0], 0, near(150))


@every_form
async def test_a_stream_with_a_stop_that_is_never_set_resumes_as_usual(read):
    feed, seen = Feed((0, OSError), (2, OSError)), []
    await read(RETRY.replace(stop=threading.Event()), feed, seen.append)
    assert (seen, feed.starts, feed.connected) == ([0, 1, 2, 3, 4], [None, None, 1], 0)
