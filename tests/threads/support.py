"""These tests run on real time. They wait for conditions, and assert no upper bound on speed."""

import threading
import time
from concurrent.futures import Future

PATIENCE = 60


def in_thread(function, *args):
    """A daemon, so that a lost wake-up fails its test and does not hang the run."""
    future = Future()

    def work():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=work, daemon=True)
    future.thread.start()
    return future


def join(*futures):
    results = [future.result(PATIENCE) for future in futures]
    for future in futures:
        future.thread.join(PATIENCE)
    return results


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def enter_and_leave(guard):
    with guard:
        return True
