"""`bide.map` on threads, on real time."""

import contextlib
import io
import itertools
import random
import signal
import sqlite3
import sys
import threading
import time

import pytest

import bide

from ..threads.support import PATIENCE, wait_until


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("ordered", [False, True])
def test_every_item_gives_one_result(ordered):
    with bide.map(lambda number: 1 / (number % 7), range(2000), ordered=ordered) as results:
        found = [(each.item, each.error is None) for each in results]
    assert (found if ordered else sorted(found)) == [(n, n % 7 != 0) for n in range(2000)]


def test_concurrency_is_reached_and_not_passed():
    barrier = threading.Barrier(5, timeout=PATIENCE)

    def work(item):
        barrier.wait()
        return threading.get_ident()

    with bide.map(work, range(50), concurrency=5) as results:
        assert len({each.value for each in results}) == 5


def test_the_source_is_read_on_the_callers_thread():
    database = sqlite3.connect(":memory:")
    rows = database.execute("VALUES (1, 2), (3, 4)")
    with contextlib.closing(database), bide.map(sum, rows, ordered=True) as results:
        assert [each.value for each in results] == [3, 7]


def test_a_break_ends_the_waits_and_keeps_the_results_of_running_calls():
    bucket, running = bide.TokenBucket(1, per=3600), threading.Event()
    bucket.try_acquire()

    def work(item):
        if item == "queued":
            with bucket:
                pass
        elif item == "running":
            running.set()
            wait_until(lambda: leaving and not bucket.statistics().waiting)

    leaving = False
    with bide.map(work, ["quick", "queued", "running"]) as results:
        next(results)
        wait_until(lambda: running.is_set() and bucket.statistics().waiting)
        leaving = True
    assert [each.item for each in results.drain()] == ["running"]
    assert results.unfinished == ["queued"]


def test_stop_on_hands_over_the_results_and_then_raises():
    def work(item):
        if item == 3:
            raise PermissionError

    seen, results = [], bide.map(work, itertools.count(), concurrency=1, stop_on=OSError)
    with pytest.raises(PermissionError), results:
        seen.extend(each.item for each in results)
    assert (seen, results.unfinished[0]) == ([0, 1, 2], 3)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_at_any_moment_loses_no_item():
    rng, armed = random.Random(0), []

    def interrupt(number, frame):
        # Python drops an error from a callback of the collector, so the timer repeats.
        if armed and frame.f_globals["__name__"].startswith(("bide", "tests")):
            raise armed.pop()

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(100):
            source, seen = itertools.count(), []
            results = bide.map(abs, source, concurrency=3, ordered=rng.random() < 0.5)
            with pytest.raises(KeyboardInterrupt), results:
                armed.append(KeyboardInterrupt)
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3), 1e-3)
                for result in results:
                    seen.append(result.item)
            assert sorted(seen + results.unfinished) == list(range(next(source)))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        wait_until(lambda: all(thread.name != "bide" for thread in threading.enumerate()))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("screen", [Terminal, io.StringIO])
def test_the_bar_counts_failures_and_stays_out_of_piped_output(screen, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sys, "stderr", screen())
    with bide.map(time.sleep, [0, -1, 0], progress=True) as results:
        list(results)
    drawn = sys.stderr.getvalue()
    assert ("3/3" in drawn and "1 failed" in drawn) if screen is Terminal else drawn == ""


def test_the_bar_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"bide\[progress\]"):
        bide.map(abs, [], progress=True)
