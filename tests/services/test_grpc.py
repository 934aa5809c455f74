"""`bide.grpc` against a real grpcio server, through blocking and async channels."""

import asyncio
import contextlib
import gc

import pytest

grpc = pytest.importorskip("grpc")

import bide  # noqa: E402
import bide.grpc  # noqa: E402
from bide._timing.hints import code_of  # noqa: E402

from ..cancellation.harness import WAYS, sweep  # noqa: E402
from ..redis.server import free_port, wait_until  # noqa: E402
from .grpc_server import OK, STREAM, UNARY, Answer, Server, on_asyncio  # noqa: E402

Code = grpc.StatusCode
STALL = Answer(stalls=True)
BOTH = b"one two"
HEDGE = bide.Hedge(0.02, max_load=1)
QUICK_RECONNECT = [(f"grpc.{name}_reconnect_backoff_ms", 100) for name in ("initial", "max")]


@pytest.fixture
def server():
    with Server() as running:
        yield running


def quick(**overrides):
    return bide.grpc.policy(**{"backoff": 0, "limiter": None} | overrides)


@contextlib.contextmanager
def channel_to(address, policy=None, idempotent=False, options=()):
    with grpc.insecure_channel(address, options) as channel:
        yield grpc.intercept_channel(channel, *bide.grpc.interceptors(policy, idempotent))


def aio_channel_to(address, policy=None, idempotent=False, options=()):
    interceptors = bide.grpc.aio_interceptors(policy, idempotent)
    return grpc.aio.insecure_channel(address, options, interceptors=interceptors)


def unary(*arguments, timeout=None, **settings):
    with channel_to(*arguments, **settings) as channel:
        return channel.unary_unary(UNARY)(b"", timeout=timeout)


def future(*arguments, timeout=None, **settings):
    with channel_to(*arguments, **settings) as channel:
        return channel.unary_unary(UNARY).future(b"", timeout=timeout).result()


def stream(*arguments, timeout=None, **settings):
    with channel_to(*arguments, **settings) as channel:
        return b" ".join(channel.unary_stream(STREAM)(b"", timeout=timeout))


def aio_unary(*arguments, timeout=None, **settings):
    async def main():
        async with aio_channel_to(*arguments, **settings) as channel:
            return await channel.unary_unary(UNARY)(b"", timeout=timeout)

    return asyncio.run(main())


def aio_stream(*arguments, timeout=None, **settings):
    async def main():
        async with aio_channel_to(*arguments, **settings) as channel:
            call = channel.unary_stream(STREAM)(b"", timeout=timeout)
            return b" ".join([item async for item in call])

    return asyncio.run(main())


every_call = pytest.mark.parametrize("call", [unary, future, stream, aio_unary, aio_stream])


def outcome_of(call, *arguments, **settings):
    try:
        return call(*arguments, **settings)
    except grpc.RpcError as error:
        assert code_of(error) == error.code().name
        return error.code()


@every_call
@pytest.mark.parametrize(
    ("answer", "if_idempotent", "otherwise"),
    [
        (Answer(Code.UNAVAILABLE), True, False),
        (Answer(Code.UNAVAILABLE, pushback="1"), True, False),
        (Answer(Code.DEADLINE_EXCEEDED), True, False),
        (Answer(Code.RESOURCE_EXHAUSTED), True, True),
        (Answer(Code.RESOURCE_EXHAUSTED, pushback="-1"), False, False),
        (Answer(Code.UNAVAILABLE, pushback="soon"), False, False),
        (Answer(Code.UNAVAILABLE, "failed to connect to all addresses; relayed"), True, False),
        (Answer(Code.NOT_FOUND), False, False),
        (Answer(Code.INTERNAL), False, False),
    ],
)
def test_what_is_retried(server, call, answer, if_idempotent, otherwise):
    for idempotent, is_retried in [(True, if_idempotent), (False, otherwise)]:
        server.script(answer, OK)
        server.seen.clear()
        outcome = outcome_of(call, server.address, quick(), idempotent)
        assert (outcome, len(server.seen)) == ((BOTH, 2) if is_retried else (answer.code, 1))


@pytest.mark.parametrize("call", [unary, future, stream, aio_unary])
@pytest.mark.parametrize("code", [Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED])
def test_headers_commit_a_call(server, call, code):
    server.script(Answer(code, headers=[("committed", "yes")]), OK)
    assert (outcome_of(call, server.address, quick(), True), len(server.seen)) == (code, 1)


@on_asyncio
async def test_headers_commit_an_async_stream(server):
    # grpc.aio drops the headers if it hears of the status first, so the server waits.
    server.script(Answer(Code.UNAVAILABLE, headers=[("committed", "yes")], stalls=True), OK)
    policy = quick()
    async with aio_channel_to(server.address, policy, True) as channel:
        call = channel.unary_stream(STREAM)(b"")
        assert (await call.initial_metadata())["committed"] == "yes"
        server.resume.set()
        with pytest.raises(grpc.RpcError):
            await call.read()
    assert len(server.seen) == policy.breaker.statistics().consecutive_failures == 1


@every_call
def test_until_judges_the_response_of_an_idempotent_unary_call(server, call):
    server.script(Answer(items=[b"pending"]), OK)
    policy = quick(until=lambda response: response != b"pending")
    assert call(server.address, policy, True) == (b"pending" if "stream" in call.__name__ else BOTH)


@every_call
def test_the_last_error_comes_out_when_the_attempts_are_spent(server, call):
    server.script(Code.UNAVAILABLE)
    methods = []
    policy = quick(attempts=3)
    outcome = outcome_of(call, server.address, policy, lambda method: not methods.append(method))
    assert (outcome, len(server.seen)) == (Code.UNAVAILABLE, 3)
    assert set(methods) in ({UNARY}, {STREAM})


@every_call
def test_no_policy_repeats_a_call_that_may_have_been_handled(server, call):
    server.script(Code.UNAVAILABLE, OK)
    policy = bide.retrying(on=Exception, backoff=0)
    assert (outcome_of(call, server.address, policy), len(server.seen)) == (Code.UNAVAILABLE, 1)


@every_call
def test_a_reply_that_is_too_large_is_not_throttling(server, call):
    options = [("grpc.max_receive_message_length", 1)]
    outcome = outcome_of(call, server.address, quick(), True, options=options)
    assert (outcome, len(server.seen)) == (Code.RESOURCE_EXHAUSTED, 1)


@every_call
def test_a_call_that_found_no_server_is_repeated(call):
    port, servers = free_port(), []
    with contextlib.ExitStack() as stack:

        def start_the_server(event):
            servers[:] = servers or [stack.enter_context(Server(port))]

        policy = bide.retrying(
            on=bide.grpc.transient, attempts=1000, backoff=0.02, before_retry=start_the_server
        )
        assert call(f"127.0.0.1:{port}", policy, options=QUICK_RECONNECT) == BOTH
    assert len(servers[0].seen) == 1


def test_the_default_policy_outlasts_the_channels_wait_to_reconnect(events):
    with bide.testing.instant():
        assert outcome_of(unary, f"127.0.0.1:{free_port()}") == Code.UNAVAILABLE
    assert sum(each.delay for each in events if isinstance(each, bide.events.RetryScheduled)) > 3


@every_call
def test_pushback_is_a_floor_under_the_wait(server, call, events):
    server.script(Answer(Code.RESOURCE_EXHAUSTED, pushback="10"), OK)
    assert call(server.address, quick()) == BOTH
    (retry,) = [each for each in events if isinstance(each, bide.events.RetryScheduled)]
    assert 0.01 <= retry.delay <= 0.02


@pytest.mark.parametrize("call", [stream, aio_stream])
def test_a_stream_is_not_repeated_after_its_first_item(server, call):
    server.script(Answer(Code.UNAVAILABLE, items=[b"one"]), OK)
    policy = quick(bulkhead=bide.Bulkhead(1))
    assert outcome_of(call, server.address, policy, True) == Code.UNAVAILABLE
    assert len(server.seen) == 1
    wait_until(lambda: policy.bulkhead.statistics().in_use == 0)


@every_call
def test_the_stubs_timeout_spans_the_attempts_and_ends_as_grpcs_own_error(server, call):
    server.script(Code.UNAVAILABLE, OK)
    assert call(server.address, quick(backoff=0.02), True, timeout=20) == BOTH
    assert server.seen[1] < 21

    server.script(STALL)
    assert outcome_of(call, server.address, quick(), True, timeout=0.05) == Code.DEADLINE_EXCEEDED
    assert outcome_of(call, server.address, quick(), True, timeout=0) == Code.DEADLINE_EXCEEDED
    assert len(server.seen) <= 3


@every_call
def test_a_deadline_reaches_the_server_and_bounds_the_call(server, call):
    with bide.deadline(20):
        assert call(server.address, timeout=1000) == BOTH
    assert server.seen[0] < 21

    server.script(STALL)
    with bide.deadline(0.05), pytest.raises(bide.TotalTimeoutError):
        call(server.address)
    with pytest.raises(bide.TotalTimeoutError):
        call(server.address, quick(total_timeout=0.05))


@every_call
def test_a_handler_without_a_deadline_passes_on_none(server, call):
    call(server.address)
    with bide.deadline(server.seen[0]):  # what `time_remaining()` gave
        assert call(server.address) == BOTH
    assert server.seen[1] > 1e6


@every_call
def test_a_rejection_is_raised_as_it_is(server, call):
    policy = quick()
    policy.breaker.force_open()
    with pytest.raises(bide.CircuitOpenError):
        call(server.address, policy)
    assert server.seen == []


@pytest.mark.parametrize("call", [aio_unary, aio_stream])
@pytest.mark.parametrize("settings", [{"attempt_timeout": 0.1}, {"hedge": HEDGE}], ids=" ".join)
def test_a_slow_call_is_replaced_only_if_it_is_idempotent(server, call, settings):
    server.script(STALL, OK)
    assert call(server.address, quick(attempts=100, **settings), True, timeout=20) == BOTH

    with Server() as other, pytest.raises(TimeoutError):
        other.script(STALL, OK)
        call(other.address, quick(total_timeout=0.15, **settings))
    assert len(other.seen) <= 1


def test_a_future_and_a_stream_start_without_blocking_and_can_be_cancelled(server):
    server.script(STALL)
    policy, ended = quick(bulkhead=bide.Bulkhead(2)), []
    with channel_to(server.address, policy, True) as channel:
        calls = [channel.unary_unary(UNARY).future(b""), channel.unary_stream(STREAM)(b"")]
        wait_until(lambda: len(server.seen) == 2)
        for call in calls:
            call.add_done_callback(ended.append)
            assert (call.done(), call.running(), call.is_active()) == (False, True, True)
            with pytest.raises(grpc.FutureTimeoutError):
                call.result(timeout=0)
            assert call.cancel()
            assert (call.cancelled(), call.code()) == (True, Code.CANCELLED)
            with pytest.raises(grpc.FutureCancelledError):
                call.result()
        wait_until(lambda: server.hangups == 2 and policy.bulkhead.statistics().in_use == 0)
    wait_until(lambda: len(ended) == 2)
    assert set(ended) == set(calls)
    assert len(server.seen) == 2


def test_a_future_that_is_cancelled_while_it_waits_is_not_sent_again(server, events):
    server.script(Code.UNAVAILABLE)
    with channel_to(server.address, quick(backoff=1000), True) as channel:
        call = channel.unary_unary(UNARY).future(b"")
        wait_until(lambda: events)
        assert call.cancel()
        assert call.code() == Code.CANCELLED
    assert len(server.seen) == 1


def test_an_idle_stream_gives_its_headers_and_holds_its_slot_until_it_is_dropped(server):
    server.script(Answer(headers=(), stalls=True))
    policy = quick(bulkhead=bide.Bulkhead(1))
    with channel_to(server.address, policy) as channel:
        call = channel.unary_stream(STREAM)(b"")
        assert call.initial_metadata() == ()
        assert policy.bulkhead.statistics().in_use == 1
        del call
        gc.collect()
        wait_until(lambda: server.hangups == 1 and policy.bulkhead.statistics().in_use == 0)


@on_asyncio
async def test_an_idle_async_stream_does_the_same_until_it_is_cancelled(server):
    server.script(Answer(headers=(), stalls=True))
    policy = quick(bulkhead=bide.Bulkhead(1), attempt_timeout=20)
    async with aio_channel_to(server.address, policy) as channel:
        call = channel.unary_stream(STREAM)(b"")
        assert len(await call.initial_metadata()) == 0
        assert server.seen[0] > 1000  # an attempt's timeout is no limit on the stream
        assert policy.bulkhead.statistics().in_use == 1
        assert call.cancel()
        async with asyncio.timeout(20), policy.bulkhead:
            assert await call.code() == Code.CANCELLED


@on_asyncio
async def test_a_stream_that_is_dropped_frees_its_slot(server):
    server.script(Answer(items=[b"one"], stalls=True))
    policy = quick(bulkhead=bide.Bulkhead(1))
    async with aio_channel_to(server.address, policy) as channel:
        async for _ in channel.unary_stream(STREAM)(b""):
            break
        async with asyncio.timeout(20):
            while policy.bulkhead.statistics().in_use or not server.hangups:
                gc.collect()
                await asyncio.sleep(0.01)


@on_asyncio
async def test_an_outer_timeout_for_each_item_is_no_limit_on_the_stream(server):
    async with aio_channel_to(server.address) as channel:
        outer = bide.retrying(on=(), attempt_timeout=20)
        async with outer.stream(lambda: channel.unary_stream(STREAM)(b"")) as items:
            assert [item async for item in items] == [b"one", b"two"]
    assert server.seen[0] > 1000


def test_other_interceptors_may_stand_on_either_side(server):
    class Tracer(grpc.UnaryUnaryClientInterceptor):
        def __init__(self):
            self.codes = []

        def intercept_unary_unary(self, continuation, details, request):
            call = continuation(details, request)
            self.codes.append(call.code())
            return call

    outer, inner = Tracer(), Tracer()
    server.script(Code.UNAVAILABLE, OK)
    with grpc.insecure_channel(server.address) as plain:
        ours = bide.grpc.interceptors(quick(), True)
        call = grpc.intercept_channel(plain, outer, *ours, inner).unary_unary(UNARY)
        response, finished = call.with_call(b"")
        assert (response, finished.code()) == (BOTH, Code.OK)
        assert outcome_of(call, b"", timeout=0) == Code.DEADLINE_EXCEEDED
    assert outer.codes == [Code.OK, Code.DEADLINE_EXCEEDED]
    assert inner.codes == [Code.UNAVAILABLE, Code.OK]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", [UNARY, STREAM])
def test_cancelled_at_every_point(server, method, way):
    bulkhead = bide.Bulkhead(1)

    async def scenario(trial):
        server.script(Code.UNAVAILABLE, OK)

        async def use():
            if method == UNARY:
                return await trial.shared.unary_unary(UNARY)(b"")
            call = trial.shared.unary_stream(STREAM)(b"")
            try:
                return [item async for item in call]
            finally:
                call.cancel()

        await trial.run(use)
        async with asyncio.timeout(20), bulkhead:
            pass

    policy = quick(bulkhead=bulkhead, breaker=None, budget=None)
    around = lambda: aio_channel_to(server.address, policy, True)  # noqa: E731
    sweep(scenario, "asyncio", way, virtual=False, around=around)


# A policy around a plain channel.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"attempt_timeout": 0.02, "attempts": 1}, bide.AttemptTimeoutError),
        ({"total_timeout": 0.02}, bide.TotalTimeoutError),
    ],
)
@on_asyncio
async def test_a_timeout_is_not_hidden_by_grpcs_own_cancellation(server, settings, expected):
    server.script(STALL)
    async with grpc.aio.insecure_channel(server.address) as channel:

        @quick(**settings)
        async def call():
            return await channel.unary_unary(UNARY)(b"")

        with pytest.raises(expected):
            await call()
    assert asyncio.current_task().cancelling() == 0


@on_asyncio
async def test_nor_is_a_hedges_winner(server):
    server.script(STALL, OK)
    async with grpc.aio.insecure_channel(server.address) as channel:

        @quick(hedge=HEDGE)
        async def call():
            return await channel.unary_unary(UNARY)(b"")

        await channel.channel_ready()
        assert await call() == BOTH


def test_a_stream_that_would_run_after_the_call_is_refused(server):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(TypeError):
        quick().call_sync(channel.unary_stream(STREAM), b"")


@pytest.mark.parametrize("make", [bide.grpc.interceptors, bide.grpc.aio_interceptors])
def test_a_bad_argument_names_itself(make):
    with pytest.raises(TypeError, match=r"policy=bide\.grpc\.policy\(\)"):
        make(bide.grpc.policy)
    with pytest.raises(TypeError, match="idempotent"):
        make(idempotent="yes")
    with pytest.raises(ValueError, match="pool"):
        make(quick(pool=bide.Pool(["a", "b"])))


def test_a_blocking_channel_refuses_a_policy_that_only_async_code_can_use():
    with pytest.raises(TypeError, match="attempt_timeout"):
        bide.grpc.interceptors(quick(attempt_timeout=1))
