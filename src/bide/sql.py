"""Retrying database transactions. No driver is imported: their errors are known by their codes.

It knows asyncpg, psycopg, psycopg2, the MySQL drivers and sqlite3, also through SQLAlchemy and
Django.
"""

import re
import socket
import traceback
from enum import Enum, auto
from typing import Any

from ._args import flag
from ._errors import AttemptTimeoutError, related
from ._facade import inner_of
from ._match import matches
from ._run import defaults
from ._run.operation import Operation
from ._run.policy import Policy
from ._timing.backoff import Exponential
from ._timing.replies import chain, class_names

__all__ = ["conflict", "outage", "policy"]

# Many short waits: a rival's transaction is over in milliseconds, and a restart in seconds.
_BACKOFF = Exponential(0.05, 2)
_UNCOMMITTED_WEIGHT = 1 / 8


class _Failure(Enum):
    CONFLICT = auto()  # the server refused the transaction, so it was not committed
    UNREACHED = auto()  # the transaction could not begin, so nothing was run
    LOST = auto()  # the connection ended, perhaps after a commit


def _by_code(conflict: str, unreached: str, lost: str) -> dict[str, _Failure]:
    rows = zip(_Failure, (conflict, unreached, lost), strict=True)
    return {code: failure for failure, codes in rows for code in codes.split()}


_SQLSTATES = _by_code(
    conflict="40001 40P01 55P03",  # serialization failure, deadlock, lock not available
    unreached="08001 53300 57P03",  # cannot connect, too many connections, starting up
    lost="08000 08003 08006 08007 25P03 40003 57P01 57P02 57P05",  # also shutdown, idle too long
)
_MYSQL_ERRORS = _by_code(
    conflict="1020 1205 1213 3572",  # record changed, lock wait timeout, deadlock, NOWAIT
    unreached="1040 1203 2002 2003 2005",  # too many connections, cannot connect
    lost="1053 1158 1159 1160 1161 1927 2006 2013 2055 4031",  # shutdown, killed, gone away
)
_SQLITE_CONFLICTS = ("SQLITE_BUSY", "SQLITE_LOCKED")
_MYSQL_DRIVERS = frozenset({"pymysql", "aiomysql", "asyncmy", "MySQLdb", "mysql", "mariadb"})
_DRIVERS = _MYSQL_DRIVERS | {"asyncpg", "psycopg", "psycopg2", "psycopg_pool"}
# The drivers' functions that open a connection, or send BEGIN.
_OPENING = frozenset({"connect", "__enter__", "__aenter__"})

# PostgreSQL's drivers give no code to a failure that the client noticed, and libpq gives none to
# a refused login either.
_LOGIN_REFUSED = re.compile(
    r"authentication failed|no password|does not exist|pg_hba\.conf|permission denied"
    r"|not permitted to log in|certificate|invalid .*(option|value)"
)
_CONNECTION_ENDED = re.compile(
    r"connection (is|was|already|socket) (closed|lost|bad)|closed the connection|no connection to"
    r"|terminating connection|could not (receive|send) data|ssl (syscall|connection|error)"
    r"|another operation \(2\)"  # asyncpg, between the server's last error and its hanging up
)


def conflict(error: BaseException) -> bool:
    """Whether `error` is a serialization failure, a deadlock or a lock timeout.

    The transaction was not committed, so it is safe to roll it back and run it again.
    """
    return _failure_of(error) is _Failure.CONFLICT


def outage(error: BaseException) -> bool:
    """Whether the database could not be reached, its connection was lost, or an attempt timed out.

    It does not say that another attempt is safe: the reply to a commit may be what was lost.
    """
    return _failure_of(error) in (_Failure.UNREACHED, _Failure.LOST)


def policy(idempotent: bool = False, **overrides: Any) -> Policy:
    """Make a `bide.policy()` for functions that each hold one whole transaction.

    Conflicts and failures to connect are retried, for up to 40 attempts if `attempts` is unset.
    Conflicts never count against the breaker or the budget.

    Args:
        idempotent: Whether a transaction may be run again although it may have been committed, as
            after a lost connection or a timeout. Only then is it hedged.
        **overrides: Any of `bide.policy()`'s arguments.
    """
    transaction = _Transaction(flag("idempotent", idempotent))
    settings: dict[str, Any] = {"on": (conflict, outage), "backoff": _BACKOFF}
    if "throttled" not in overrides:
        # A 429 in here is from some other service, and may have come after the commit.
        settings |= {"throttled": (), "limiter": None}
    made = defaults.policy(**settings | overrides)
    inner_of(made).operation = transaction
    return made


class _Transaction(Operation):
    def __init__(self, is_idempotent: bool) -> None:
        self._is_idempotent = self.may_hedge = is_idempotent

    def may_repeat(self, error: Exception) -> bool:
        return self._is_idempotent or not _may_have_committed(error)

    def is_local(self, error: Exception) -> bool:
        return matches((conflict,), error)

    def weight(self, error: Exception) -> float:
        is_uncommitted = _failure_of(error) in (_Failure.CONFLICT, _Failure.UNREACHED)
        return _UNCOMMITTED_WEIGHT if is_uncommitted else 1.0


def _may_have_committed(error: BaseException) -> bool:
    failure = _failure_of(error)
    if failure is _Failure.LOST or (failure is None and isinstance(error, OSError)):
        return True
    # One error may hide another: Django reconnects to clean up after a commit that failed.
    causes = list(chain(error)) if failure is not None else []
    hidden = (each for each in related(error)[1:] if not any(each is own for own in causes))
    return any(
        _failure_of(each) is _Failure.LOST
        and (failure is None or not isinstance(each, OSError) or bool(_driver_functions(each)))
        for each in hidden
    )


def _failure_of(error: BaseException) -> _Failure | None:
    links = list(chain(error))
    functions = {name for link in links for name in _driver_functions(link)}
    for link in links:
        if isinstance(link, AttemptTimeoutError):
            failure: _Failure | None = _Failure.LOST
        elif not isinstance(link, OSError):
            failure = _failure_in_driver(link, "connect" in functions)
        elif (is_in_driver := bool(_driver_functions(link))) or link is error:
            failure = _failure_of_socket(link, is_in_driver=is_in_driver)
        else:
            failure = None
        if failure is not None:
            is_unreached = failure is _Failure.LOST and functions & _OPENING
            return _Failure.UNREACHED if is_unreached else failure
    return None


def _driver_functions(error: BaseException) -> set[str]:
    """Name the functions of a driver that `error` passed through.

    Nothing else tells the database's refused connection from that of a mail sent after the commit.
    """
    return {
        frame.f_code.co_name.lower()
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _DRIVERS
    }


def _failure_of_socket(error: OSError, *, is_in_driver: bool) -> _Failure | None:
    """asyncpg lets the socket's errors through."""
    if isinstance(error, PermissionError | ValueError):  # a bad certificate is a ValueError
        return None
    is_outage = is_in_driver or isinstance(error, ConnectionError | socket.gaierror)
    return _Failure.LOST if is_outage else None


def _failure_in_driver(error: Exception, is_connecting: bool) -> _Failure | None:
    names = class_names(type(error))
    packages = {name.partition(".")[0] for name in names}
    if "sqlite3" in packages:
        is_locked = getattr(error, "sqlite_errorname", "").startswith(_SQLITE_CONFLICTS)
        return _Failure.CONFLICT if is_locked else None
    if packages & _MYSQL_DRIVERS:
        if error.args == (0, ""):  # the rollback found the connection closed
            return _Failure.LOST
        number = getattr(error, "errno", None) or next(iter(error.args), None)
        return _MYSQL_ERRORS.get(str(number))
    if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return _SQLSTATES.get(state)
    if not packages & _DRIVERS:
        return None
    if {"psycopg_pool.PoolTimeout", "asyncpg.TargetServerAttributeNotMatched"} & set(names):
        return _Failure.UNREACHED
    text = str(error).lower()
    if is_connecting and any(name.endswith(".OperationalError") for name in names):
        return None if _LOGIN_REFUSED.search(text) else _Failure.UNREACHED
    return _Failure.LOST if _CONNECTION_ENDED.search(text) else None
