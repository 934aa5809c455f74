"""The shape in docs/architecture.md: imports point one way, and private means private."""

import ast
from pathlib import Path

import bide

PACKAGE = Path(bide.__file__).parent
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
}
# Each part may import only those before it, and itself.
LAYERS = [
    {"_args", "_errors", "_facade", "_callables", "_match"},
    {"_runtime"},
    {"_timing"},
    {"events"},
    {"_telemetry"},
    {"_guards"},
    {"_run"},
    {"_patterns", "guards"},
]
# The metrics read the guards, and only `otel` and `prometheus` import them.
ADAPTERS = {"_telemetry/metrics.py", "_telemetry/census.py"}
# Public names of the standard library that begin with an underscore.
NOT_PRIVATE = {"_replace", "_asdict", "_fields", "_make", "_getframe"}
# Where httpx and requests keep a body. One of bide's classes stands in for them under that name.
FOREIGN = {"_content"}


def layer_of(part):
    return next((index for index, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imports_in(path):
    """Each of bide's own things that a file imports, as the parts of its dotted name."""
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = path.parts[: len(path.parts) - node.level]
            for alias in node.names:
                yield (*package, *(node.module or "").split(".") * bool(node.module), alias.name)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_PRIVATE


def private_uses(tree):
    """The private attributes that are used on anything but the object itself."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and is_private(node.attr)
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]


def own_names(tree):
    """The attributes that the classes in a file define."""
    names = set()
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef):
            for node in ast.walk(kind):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    names.add(node.name)
                elif isinstance(getattr(node, "ctx", None), ast.Store):
                    is_own = ast.unparse(getattr(node, "value", ast.Name("self"))) == "self"
                    names |= {ast.unparse(node).rpartition(".")[2]} if is_own else set()
    return names


def test_the_root_is_small():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 18


def test_imports_point_one_way():
    upwards = [
        (str(path), ".".join(name))
        for path in TREES
        if path.as_posix() not in ADAPTERS
        for name in imports_in(path)
        if layer_of(name[0]) > layer_of(path.parts[0].removesuffix(".py"))
    ]
    assert upwards == []


def test_no_adapter_stands_on_another():
    sideways = [
        (str(path), ".".join(name))
        for path in TREES
        for name in imports_in(path)
        if layer_of(name[0]) == len(LAYERS) and name[0] != path.parts[0]
    ]
    assert sideways == []


def test_no_file_imports_a_private_name():
    modules = {path.with_suffix("").parts for path in TREES} | {path.parts[:-1] for path in TREES}
    private = [
        (str(path), ".".join(name))
        for path in TREES
        for name in imports_in(path)
        if is_private(name[-1]) and name not in modules
    ]
    assert private == []


def test_no_file_reaches_into_the_objects_of_another():
    defined = {path: own_names(tree) for path, tree in TREES.items()}
    anywhere = set().union(*defined.values())
    reaches = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in private_uses(tree)
        if node.attr in anywhere - defined[path] - FOREIGN
    ]
    assert reaches == []


def test_few_private_names_are_used_from_outside_their_object():
    uses = {str(path): len(private_uses(tree)) for path, tree in TREES.items()}
    assert sum(uses.values()) <= 50, {path: count for path, count in uses.items() if count}
