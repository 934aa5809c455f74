"""The one lock over all of bide's shared state.

One lock makes a debit of several limiters atomic, cannot deadlock on order, and is simple to carry
through a fork. It is held for a few lines of arithmetic, never across an await, nor across any user
code but a custom guard's. It is reentrant because the garbage collector may close an abandoned
coroutine, which then releases its guards, at any point.
"""

import os
import threading

LOCK = threading.RLock()
acquire_lock, release_lock = LOCK.acquire, LOCK.release

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
