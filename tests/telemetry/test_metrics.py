import contextlib
import importlib
import json
import sys
import weakref

import anyio
import pytest

import bide
from bide._telemetry import report as _report

from ..core.support import Service, Slow, http_error, later, together
from .readers import OpenTelemetry, Prometheus
from .test_events import failing


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def reader(request):
    return request.param()


@pytest.fixture
def instrument(reader):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.callback(reader.instrument(**options))


@pytest.fixture
def metrics(reader, instrument):
    instrument(max_names=100_000)  # other tests' guards may still exist
    return reader


async def test_each_call_has_one_outcome(metrics):
    breaker = bide.CircuitBreaker("db")
    policy = bide.retrying(on=OSError, attempts=2, backoff=3, breaker=breaker, name="api")
    await policy.call(failing())
    await policy.call(failing(OSError()))
    for errors in [(OSError(), OSError()), (json.JSONDecodeError("", "", 0),)]:
        with pytest.raises(type(errors[0])):
            await policy.call(failing(*errors))
    with anyio.move_on_after(1):
        await policy.call(anyio.sleep_forever)
    breaker.force_open()
    with pytest.raises(bide.CircuitOpenError):
        await policy.call(failing())

    assert metrics.of("api", "calls") == {"success": 2, "gave_up": 1, "error": 1, "rejected": 1}
    assert metrics.of("api", "retries") == {"backoff OSError": 2}
    assert metrics.of("api", "retry_delay_sum") == {"": 6}
    assert metrics.of("api", "give_ups") == {"OSError attempts": 1}
    assert metrics.of("db", "rejections") == {"breaker": 1}
    assert metrics.of("db", "breaker_transitions") == {"open": 1}


def test_every_blocking_form_counts_its_successes(metrics):
    policy = bide.retrying(on=OSError, name="api")
    policy(lambda: None)()
    policy.call_sync(int)
    for attempt in policy:
        with attempt:
            pass
    bide.retrying(on=OSError).call_sync(int)
    assert metrics.of("api", "calls") == {"success": 3}
    assert metrics.of("unnamed", "calls") == {"success": 1}


async def test_waits_timeouts_hedges_and_fallbacks(metrics):
    limiter, latencies = bide.TokenBucket(1, per=4, name="quota"), [10, 1, 10, 10]
    await limiter.acquire()
    await limiter.acquire()

    @bide.fallback(lambda error: None, on=TimeoutError)
    @bide.retrying(on=(), hedge=bide.Hedge(1), attempt_timeout=5, name="api")
    async def fetch():
        await anyio.sleep(latencies.pop(0))

    await fetch()
    await fetch()
    assert metrics.of("quota", "wait_duration_sum") == {"limiter": pytest.approx(4)}
    assert metrics.of("quota", "wait_duration_count") == {"limiter": 1}
    assert metrics.of("api", "hedges") == {"": 2}
    assert metrics.of("api", "hedge_wins") == {"": 1}
    assert metrics.of("api", "timeouts") == {"attempt_timeout": 1}
    assert metrics.of(fetch.__qualname__, "fallbacks") == {"bide.AttemptTimeoutError": 1}


def test_gauges_cover_guards_made_before_and_after(reader, instrument):
    before, limiter = bide.CircuitBreaker("g-before"), bide.TokenBucket(120, 60, name="g-quota")
    before.force_open()
    instrument(max_names=100_000)
    after, pool = bide.CircuitBreaker("g-after"), bide.Bulkhead(7, name="g-pool")
    assert reader.of(before.name, "breaker_state") == {"open": 1}
    assert reader.of(after.name, "breaker_state") == {"closed": 1}
    assert reader.of(limiter.name, "limiter_rate") == {"": 2}
    assert reader.of(pool.name, "bulkhead_limit") == {"": 7}

    before.reset()
    limiter.set_rate(5)
    assert reader.of(before.name, "breaker_state") == {"closed": 1}
    assert reader.of(limiter.name, "limiter_rate") == {"": 5}


def test_an_unlimited_rate_recovers_and_logs_nothing(metrics, caplog):
    limiter = bide.AdaptiveTokenBucket(on=OSError, name="g-learner")
    expected = {"": float("inf")} if isinstance(metrics, Prometheus) else {}
    assert metrics.of("g-learner", "limiter_rate") == expected
    limiter.set_rate(3)
    assert metrics.of("g-learner", "limiter_rate") == {"": 3}
    assert caplog.text == ""


def test_guards_with_one_name_add_up_and_evicted_ones_leave(metrics):
    breakers = bide.Keyed(lambda host: bide.CircuitBreaker("g-hosts"), max_keys=3)
    for host in range(3):
        breakers[host].force_open()
    assert metrics.of("g-hosts", "breaker_state") == {"open": 3}
    first = weakref.ref(breakers.items()[0][1])
    assert breakers["new"].state == "closed"
    assert first() is None
    assert metrics.of("g-hosts", "breaker_state") == {"open": 2, "closed": 1}


def test_labels_stay_bounded_under_keyed(reader, instrument):
    instrument(max_names=5)
    policies = bide.Keyed(
        lambda host: bide.retrying(on=(), breaker=bide.CircuitBreaker(host), name=host)
    )
    for number in range(50):
        policies[f"host-{number}"].call_sync(int)
    assert len(reader.series("calls")) <= 6 * 4
    assert reader.of("other", "calls") == {"success": 45}
    names = {name for name, _ in reader.series("breaker_state")}
    assert len(names - {"other", "unnamed"}) == 5
    assert reader.of("other", "breaker_state")["closed"] >= 45


def test_guards_do_not_use_up_the_names_of_policies(reader, instrument):
    instrument(max_names=2)
    breakers = [bide.CircuitBreaker(f"host-{number}") for number in range(5)]
    reader.series("breaker_state")
    bide.retrying(on=(), breaker=breakers[0], name="api").call_sync(int)
    assert reader.of("api", "calls") == {"success": 1}


def test_a_name_stays_text(metrics):
    bide.retrying(on=(), name='a"} 1\nb\ud800').call_sync(int)
    assert metrics.of('a"} 1\nb\\ud800', "calls") == {"success": 1}


def test_undoing_and_instrumenting_again(reader, instrument):
    registries = _report.listeners, _report.call_observers, _report.guard_observers
    before = [each.copy() for each in registries]
    undo = instrument()
    with pytest.raises(RuntimeError, match="already instrumented"):
        instrument()
    undo()
    undo()
    assert list(registries) == before

    pool = bide.Bulkhead(3, name="g-again")
    bide.retrying(on=(), name="api").call_sync(int)
    assert not list(reader.samples())
    instrument(max_names=100_000)
    bide.retrying(on=(), name="api").call_sync(int)
    assert reader.of("api", "calls") == {"success": 1}
    assert reader.of(pool.name, "bulkhead_limit") == {"": 3}


def test_bad_arguments_are_named(reader):
    with pytest.raises(ValueError, match="max_names"):
        reader.instrument(max_names=0)
    with pytest.raises(TypeError, match="registry must be"):
        bide.prometheus.instrument(None)
    with pytest.raises(TypeError, match="meter_provider must be"):
        bide.otel.instrument("provider")


@pytest.mark.parametrize(
    ("extra", "library"), [("otel", "opentelemetry"), ("prometheus", "prometheus_client")]
)
def test_a_missing_extra_names_the_install_command(monkeypatch, extra, library):
    monkeypatch.delitem(sys.modules, f"bide.{extra}")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf'pip install "bide\[{extra}\]"'):
        importlib.import_module(f"bide.{extra}")


async def test_a_502_does_not_look_like_a_429(metrics):
    errors = http_error(502), http_error(429), http_error(502)
    with pytest.raises(OSError):
        await bide.retrying(on=OSError, attempts=3, name="api").call(failing(*errors))
    assert metrics.of("api", "retries") == {"backoff 502 OSError": 1, "backoff 429 OSError": 1}
    assert metrics.of("api", "give_ups") == {"502 OSError attempts": 1}


@pytest.mark.parametrize(("durations", "expected"), [(True, {"success": 5}), (False, {})])
async def test_a_calls_duration_includes_its_waits(reader, instrument, durations, expected):
    instrument(durations=durations)
    policy = bide.retrying(on=OSError, backoff=3, name="api")
    await policy(Service(Slow(1, OSError), Slow(1)))()
    assert reader.of("api", "call_duration_sum") == pytest.approx(expected)


async def test_gauges_show_slots_in_use_and_waiters(metrics):
    policy = bide.retrying(on=(), bulkhead=bide.Bulkhead(2, name="g-slots"))

    def read():
        return metrics.of("g-slots", "in_use"), metrics.of("g-slots", "waiting")

    calls = [policy.call(anyio.sleep, 2) for _ in range(5)]
    outcomes, _ = await together(*calls, later(1, read))
    assert outcomes[-1] == ({"bulkhead": 2}, {"bulkhead": 3})
    assert read() == ({}, {})


async def test_gauges_count_a_pools_targets_and_never_name_them(metrics):
    policy = bide.policy(on=OSError, pool=bide.Pool(["sk-a"], ["sk-b", "sk-c"], name="g-keys"))
    for _ in range(200):
        async for attempt in policy:
            async with attempt:
                if attempt.target == "sk-a":
                    raise OSError
    assert metrics.of("g-keys", "pool_targets") == {"up": 2, "down": 1}
    assert "sk-" not in repr(list(metrics.samples()))


async def test_the_sleeps_of_a_loop_are_counted(metrics):
    assert len([delay async for delay in bide.delays(1, attempts=3)]) == 3
    assert metrics.of("unnamed", "delays") == {"backoff": 2}
