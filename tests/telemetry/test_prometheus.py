import os
import subprocess
import sys

from prometheus_client import CollectorRegistry, generate_latest, multiprocess

import bide.prometheus

# As under a pre-forking server: instrumented in the parent, used in the workers.
SERVER = """
import contextlib, os, bide, bide.prometheus

early = bide.CircuitBreaker("early")
bide.prometheus.instrument()
policy = bide.retrying(on=(), name="api")
policy.call_sync(int)

for worker in range(2):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        print(pid)
        continue
    policy.call_sync(int)
    guards = [
        bide.CircuitBreaker("late"),
        bide.TokenBucket(1, name="quota"),
        bide.AdaptiveTokenBucket(on=OSError, start_rate=9, name="learner"),
        bide.Bulkhead(4, name="pool"),
        bide.AdaptiveBulkhead(start=20, on=OSError, name="elastic"),
    ]
    if worker == 0:
        early.force_open()
        guards[1].set_rate(5)
        with contextlib.suppress(OSError), guards[4]:
            raise OSError
        assert guards[4].limit < 20
    os._exit(0)
"""


def test_multiprocess_mode(tmp_path):
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SERVER]
    first, second = subprocess.check_output(command, env=environment, text=True, timeout=60).split()
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, tmp_path)

    def value(metric, name, **labels):
        return registry.get_sample_value(f"bide_{metric}", {"name": name, **labels})

    def in_workers(metric, name, **labels):
        return [value(metric, name, pid=pid, **labels) for pid in (first, second)]

    assert value("calls_total", "api", outcome="success") == 3
    assert in_workers("breaker_state", "early", state="open") == [1, 0]
    assert in_workers("breaker_state", "early", state="closed") == [0, 1]
    assert in_workers("breaker_state", "late", state="closed") == [1, 1]
    assert in_workers("limiter_rate_per_second", "quota") == [5, 1]
    assert in_workers("limiter_rate_per_second", "learner") == [9, 9]
    assert in_workers("bulkhead_limit", "pool") == [4, 4]
    cut, untouched = in_workers("bulkhead_limit", "elastic")
    assert 0 < cut < untouched == 20

    multiprocess.mark_process_dead(first, tmp_path)
    assert in_workers("breaker_state", "early", state="open") == [None, 0]


def test_names_follow_the_conventions():
    registry = CollectorRegistry()
    undo = bide.prometheus.instrument(registry)
    try:
        bide.retrying(on=(), name="api").call_sync(int)
        lines = generate_latest(registry).decode().splitlines()
    finally:
        undo()
    assert {
        "# TYPE bide_calls_total counter",
        "# TYPE bide_wait_duration_seconds histogram",
        "# TYPE bide_limiter_rate_per_second gauge",
        'bide_calls_total{name="api",outcome="success"} 1.0',
        'bide_calls_total{name="api",outcome="gave_up"} 0.0',
    } <= set(lines)


WORKER = """
import os, time, bide, bide.prometheus
from prometheus_client import CollectorRegistry, multiprocess

bide.prometheus._REFRESH_INTERVAL = 0.01
bide.prometheus.instrument()
registry = CollectorRegistry()
multiprocess.MultiProcessCollector(registry)
labels = {"name": "db", "guard": "bulkhead", "pid": str(os.getpid())}

def wait_for(slots):
    while registry.get_sample_value("bide_in_use", labels) != slots:
        time.sleep(0.01)
    print(slots)

policy = bide.retrying(on=(), bulkhead=bide.Bulkhead(4, name="db"))
policy.call_sync(wait_for, 1)
wait_for(0)
"""


def test_slots_in_use_stay_current_in_multiprocess_mode(tmp_path):
    environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", WORKER], env=environment, timeout=60)
    assert output.split() == [b"1", b"0"]
