"""A circuit as a machine, which a gate can queue callers at."""

import math
from collections.abc import Collection

from .._runtime import loop_thread
from .circuit import CLOSED, Circuit
from .machine import Machine
from .period import Permit

# Costs in the queue: a policy's early check takes nothing, a call takes a permit.
CHECK, CALL = 0, 1
# For a call that passes without the circuit's leave, and whose result does not count.
UNCOUNTED = Permit(None, 0.0)


class Permits(Machine):
    def __init__(self, circuit: Circuit, *, shadow: bool) -> None:
        self.circuit, self.shadow = circuit, shadow

    @property
    def in_flight(self) -> int:  # type: ignore[override]
        return self.circuit.outstanding

    def delay(self, now: float, cost: float) -> float:
        delay = self.circuit.delay(now)
        return 0.0 if self.shadow else delay

    def debit(self, now: float, cost: float) -> Permit:
        circuit = self.circuit
        if cost == CHECK:
            return UNCOUNTED
        if circuit.state is CLOSED:
            return circuit.admit(now)
        # In shadow, it may be one that would have been refused.
        return UNCOUNTED if circuit.delay(now) else circuit.admit(now, loop_thread())

    def available(self, now: float) -> float:
        return math.inf if self.circuit.is_free else -1

    def restart(self) -> None:
        self.circuit.forget_times()

    def recheck_in(self, now: float) -> float:
        return self.circuit.recheck_in(now)

    def holders(self) -> Collection[Permit]:
        return self.circuit.probes

    def stalled_for(self, now: float) -> float:
        return self.circuit.outage_age(now)
