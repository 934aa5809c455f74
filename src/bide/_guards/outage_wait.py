"""How long a call waits for a breaker whose `max_wait` is unset. No I/O.

An instant rejection would let a batch's workers burn through their jobs in a blip. A long wait
would tie up a service.
"""

from .._errors import CircuitOpenError
from .circuit import Circuit
from .protocol import InnerCaller, InnerOutcome

# What each call may wait, however old the outage is.
_EACH_CALL = 1.0
# Callers wait for an outage until it is this old. Threads are scarce, so they stop sooner.
_ASYNC_PATIENCE, _BLOCKING_PATIENCE = 60.0, 10.0
# A crowd is told from a batch after 5 s. Those who have waited so long get one more probe's time.
_CROWD_PATIENCE = 8.0


def outage_wait_left(caller: InnerCaller, waited: float, age: float, crowded_for: float) -> float:
    """The seconds left for a call that has `waited` in all, in an outage that is `age` old.

    `crowded_for` is the age of a line that keeps growing, or else 0.
    """
    situation = caller.situation
    if not caller.may_retry or any(has(CircuitOpenError()) for has in situation.fallbacks):
        return 0.0
    if situation.batch is not None:
        return situation.batch.max_wait - waited
    if situation.is_serving:
        return _EACH_CALL - waited
    if crowded_for:
        return max(_EACH_CALL - waited, _CROWD_PATIENCE - crowded_for)
    patience = _ASYNC_PATIENCE if caller.is_async else _BLOCKING_PATIENCE
    return max(_EACH_CALL - waited, patience - age)


def is_latecomer(caller: InnerCaller, age: float) -> bool:
    """Whether it is a batch's next job, after the workers have stopped waiting for the outage."""
    situation = caller.situation
    is_job = caller.number == 1 and situation.batch is None and not situation.is_serving
    return is_job and 0 < outage_wait_left(caller, 0.0, age, 0.0) <= _EACH_CALL


def spare_attempt(circuit: Circuit, now: float, outcome: InnerOutcome) -> None:
    """Under `bide.map`, let a failure that an outage explains use none of an unset `attempts`."""
    batch = outcome.caller.situation.batch
    if batch is not None and circuit.is_widespread and circuit.outage_age(now) < batch.max_wait:
        outcome.weight = 0.0
