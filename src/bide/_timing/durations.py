"""How long calls usually take, estimated as TCP estimates a round trip."""


class Durations:
    """`least` and `most` bound nearly all recent durations. They are 0 until one is known."""

    __slots__ = ("_deviation", "_samples", "least", "mean", "most")

    def __init__(self) -> None:
        self._samples = 0
        self.mean = self._deviation = self.least = self.most = 0.0

    def add(self, seconds: float) -> None:
        self._samples += 1
        weight = max(1 / self._samples, 1 / 16)
        error = seconds - self.mean
        self.mean += weight * error
        if self._samples > 1:
            self._deviation += weight * (abs(error) - self._deviation)
        # One or two calls say too little to refuse anybody outright.
        self.least = max(0.0, self.mean - 4 * self._deviation) if self._samples > 2 else 0.0
        self.most = 1.01 * self.mean + 4 * self._deviation
