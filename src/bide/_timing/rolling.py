"""A sum over the recent past, in constant memory and time."""

import math


class RollingSum:
    """Sums what was added in the last `window` seconds, forgetting a tenth of it at a time."""

    __slots__ = ("_index", "_slice_end", "_slices", "_total", "_width")
    _SLICES = 10

    def __init__(self, window: float) -> None:
        self._width = window / self._SLICES
        self._slices = [0.0] * self._SLICES
        self._index = 0
        self._slice_end = -math.inf
        self._total = 0.0

    def add(self, now: float, amount: float = 0.0) -> float:
        """Add `amount`, and return the sum."""
        if now >= self._slice_end:
            self._roll(now)
        self._slices[self._index] += amount
        self._total += amount
        return self._total

    def take_back(self, now: float, amount: float) -> None:
        """Undo a recent `add`, if it is not forgotten yet.

        Adding the negative would outlive what it undoes, and leave the sum too low for a while.
        """
        self.add(now)
        for age in range(self._SLICES):
            if self._slices[self._index - age] >= amount:
                self._slices[self._index - age] -= amount
                self._total -= amount
                return

    def _roll(self, now: float) -> None:
        for _ in self._slices:
            self._index = (self._index + 1) % self._SLICES
            self._slices[self._index] = 0.0
            self._slice_end += self._width
            if now < self._slice_end:
                break
        else:
            self._slice_end = now + self._width
        self._total = sum(self._slices)
