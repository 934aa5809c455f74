"""The progress bar of `map`."""

import threading
from typing import Any

from .stall import Stall

# A shorter stall is a batch's ordinary pacing.
_PAUSE_WORTH_SHOWING = 1.0


class Bar:
    """A tqdm bar on stderr, which is drawn only on a terminal or in a notebook."""

    def __init__(self) -> None:
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            raise ImportError("progress=True needs tqdm: install bide[progress]") from error
        # The batch redraws the bar itself, so tqdm need not start its thread for that.
        self._make = type("bar", (tqdm,), {"monitor_interval": 0})
        self._bar: Any = None
        self._failed = 0
        self._lock = threading.RLock()

    def open(self, total: int | None, stall: Stall) -> bool:
        """Return whether anybody can see the bar."""
        self._stall = stall
        self._bar = self._make(
            total=total, unit="item", disable=None, miniters=0, smoothing=0, dynamic_ncols=True
        )
        return not self._bar.disable

    def count(self, *, failed: bool) -> None:
        with self._lock:
            self._failed += failed
            self.draw(1)

    def draw(self, finished: int = 0) -> None:
        with self._lock:
            notes = [f"{self._failed} failed"] if self._failed else []
            if (pause := self._stall.pause()) is not None and pause.age >= _PAUSE_WORTH_SHOWING:
                notes.append(f"paused {self._bar.format_interval(pause.age)}, {pause.reason}")
            self._bar.set_postfix_str(", ".join(notes), refresh=False)
            self._bar.update(finished)

    def close(self) -> None:
        self._bar.close()
