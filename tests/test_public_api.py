"""Pins the public names and signatures. A change here is a change that users will notice."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bide


def show(value):
    if isinstance(value, bide.Policy):
        return "<policy>"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    return re.sub(r"^<.*?(\w+) object at .*", r"<\1>", repr(value))


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Names, kinds and defaults. Annotations print differently from one Python to the next."""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Shown(show(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def is_ours(value):
    return value.__module__.partition(".")[0] == "bide"


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{signature(value)}"
    elif not inspect.isclass(value):
        yield name
    else:
        own = [base for base in value.__mro__ if is_ours(base)]
        members = {key: member for base in reversed(own) for key, member in vars(base).items()}
        # The constructor is no promise where only bide makes the objects.
        made_by_bide = name in {"Attempt", "Charge", "Delays", "InstantClock", "Policy"}
        made_by_bide |= name in {"BreakerState"} or "__init__" not in members
        line = name if made_by_bide else name + signature(members["__init__"])
        if issubclass(value, Exception):
            line += " < " + ", ".join(base.__name__ for base in value.__bases__)
        yield line
        for key in sorted(members):
            if not key.startswith("_") and key not in members.get("__dataclass_fields__", ()):
                yield from (f"    {each}" for each in describe(key, members[key]))


def surface(*modules):
    lines = []
    for module in map(importlib.import_module, modules):
        lines.append(f"[{module.__name__}]")
        for name in sorted(module.__all__):
            lines += describe(name, getattr(module, name))
    return lines


CORE = ("bide", "bide.events", "bide.guards", "bide.testing")
EXTRAS = {
    "telemetry": ("bide.otel", "bide.prometheus"),
    "http": (
        "bide.http",
        "bide.http.aiohttp",
        "bide.http.asgi",
        "bide.http.httpx",
        "bide.http.httpx2",
        "bide.http.requests",
    ),
    "redis": ("bide.redis",),
    "services": ("bide.grpc", "bide.sql"),
}
PINS = Path(__file__).with_name("public_api")


def pinned(group):
    """To accept a change, run `python -m tests.test_public_api` and review the diff."""
    return (PINS / f"{group}.txt").read_text().splitlines()


def test_the_core_is_as_pinned():
    assert surface(*CORE) == pinned("core")


@pytest.mark.parametrize("group", EXTRAS)
def test_the_extras_are_as_pinned(group):
    assert surface(*EXTRAS[group]) == pinned(group)


def test_every_public_module_is_pinned_and_in_the_reference():
    def modules(path, prefix):
        yield prefix
        for module in pkgutil.iter_modules([path]):
            if not module.name.startswith("_"):
                yield from modules(path / module.name, f"{prefix}.{module.name}")

    public = set(modules(Path(bide.__file__).parent, "bide"))
    reference = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    assert public == set(CORE).union(*EXTRAS.values())
    assert public == set(re.findall(r"^::: (\S+)", reference, re.MULTILINE))


def test_importing_bide_loads_no_extra():
    script = "import sys, bide; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split()
    optional = {"trio", "httpx", "httpx2", "requests", "aiohttp", "redis", "valkey", "coredis"}
    assert not {*optional, "opentelemetry", "prometheus_client", "grpc", "tqdm"} & set(loaded)


if __name__ == "__main__":
    for group, names in {"core": CORE, **EXTRAS}.items():
        (PINS / f"{group}.txt").write_text("\n".join(surface(*names)) + "\n")
