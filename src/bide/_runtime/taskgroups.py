"""The repair for `asyncio.TaskGroup` on Python 3.11 and 3.12."""

import asyncio
from asyncio import current_task

from .._errors import related


def withdraw_stale_requests(error: Exception, baseline: int) -> None:
    """Undo what a failed `asyncio.TaskGroup` leaves in `Task.cancelling()` before Python 3.13.

    A child that fails while the group waits in `__aexit__` cancels the parent, and the request is
    never withdrawn. Only the group's private state tells that from a real cancellation; the two
    versions that need this no longer change.
    """
    task = current_task()
    for link in related(error):
        traceback = link.__traceback__ if isinstance(link, BaseExceptionGroup) else None
        while traceback is not None and task is not None and task.cancelling() > baseline:
            if traceback.tb_frame.f_globals is vars(asyncio.taskgroups):
                names = traceback.tb_frame.f_locals
                if names["et"] is None and names["self"]._parent_cancel_requested:
                    names["self"]._parent_cancel_requested = False
                    task.uncancel()
            traceback = traceback.tb_next
