"""A working copy of the source tree, with its tensors on the CPU and its sizes cut down."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from .case import Case
from .download import FOLDERS

_DEVICE_EDITS = (
    (r"""\b(target ?= ?|Target\()(["'])cuda\2""", r'\1"hip"'),
    (r"""(?<!"kind": )(?<!kind\.name == )(["'])cuda(:0)?\1""", '"cpu"'),
    (r"\.cuda\(\)", ".cpu()"),
    (r"\.is_cuda\b", ".is_cpu"),
    (r"\btorch\.cuda\.is_available\(\)", "True"),
)
_TIMERS = re.compile(r"_?(do_bench|bench|benchmark(_\w+)?)")
_TIMING_LOOP = re.compile(r"for _ in t?range\((\d+|warmup|rep|repeat|n_iters)[,)]")
_SOURCE_TEXT = re.compile(r"(\w+_)?(src|source|code)(_\w+)?")


def stage(source: Path, tree: Path) -> None:
    """Copies the Python files, with every mention of the CUDA device turned to the CPU."""
    for folder in FOLDERS:
        for path in (source / folder).rglob("*.py"):
            text = path.read_text("utf-8")
            for pattern, replacement in _DEVICE_EDITS:
                text = re.sub(pattern, replacement, text)
            copy = tree / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, "utf-8")


def write_case(case: Case, tree: Path) -> Path:
    """Writes the case beside its original, which other cases may import unchanged.

    It has to be a file, because TileLang reads a kernel's source.
    """
    original = tree / case.path
    path = original.with_stem(f"{original.stem}_case")
    path.write_text(adapt(case, original.read_text("utf-8")), "utf-8")
    return path


def adapt(case: Case, text: str) -> str:
    """Applies the case's edits and sizes. Raises `LookupError` for one that changes nothing."""
    for old, new in case.edits:
        if old not in text:
            raise LookupError(f"{case.path} does not contain {old!r}")
        text = text.replace(old, new)
    module = ast.parse(text)
    if case.call:
        module.body = [node for node in module.body if not _is_main_block(node)]
    for setting in case.sizes.split():
        name, _, value = setting.partition("=")
        if not _resize(module, name, ast.parse(value, mode="eval").body):
            raise LookupError(f"{case.path} has no constant {name}")
    module.body += ast.parse(case.call).body
    if case.without:
        _Without(set(case.without), set()).visit(module)
    if not case.holds_tests:
        _remove_timers(module)
    elif "/amd/" not in case.path:
        _WithoutSourceChecks().visit(module)
    return ast.unparse(module)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in _names(node.test, ast.Load)


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _resize(module: ast.Module, name: str, value: ast.expr) -> bool:
    if name.isdigit():
        old = [n for n in ast.walk(module) if isinstance(n, ast.Constant) and repr(n.value) == name]
    else:
        bound = (
            given for node in ast.walk(module) for key, given in _bindings(node) if key == name
        )
        old = [given for given in bound if _is_constant(given)]
    _Replace(old, value).visit(module)
    return bool(old)


def _is_constant(node: ast.expr) -> bool:
    return not _names(node, ast.Load)


def _bindings(node: ast.AST) -> Iterator[tuple[str | None, ast.expr]]:
    """The names that this node gives values to: by assignment, keyword, default or option."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            yield from zip(map(ast.unparse, names), values, strict=False)
        case ast.Assign(targets=names, value=value):
            yield from ((ast.unparse(name), value) for name in names)
        case ast.Call(func=ast.Name(), keywords=keywords):  # Not `T.reduce_max(..., dim=1)`.
            yield from ((keyword.arg, keyword.value) for keyword in keywords)
        case ast.arguments(args=parameters, defaults=values):
            yield from zip((p.arg for p in parameters[::-1]), values[::-1], strict=False)
        case ast.Call(func=ast.Attribute(attr="add_argument"), args=[ast.Constant(str(flag)), *_]):
            yield from ((flag.lstrip("-"), k.value) for k in node.keywords if k.arg == "default")


class _Replace(ast.NodeTransformer):
    def __init__(self, old: list[ast.expr], new: ast.expr) -> None:
        self._old, self._new = set(old), new

    def visit(self, node: ast.AST) -> ast.AST:
        return self._new if node in self._old else self.generic_visit(node)


def _remove_timers(module: ast.Module) -> None:
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and _TIMERS.fullmatch(node.name):
            node.body = [ast.Return(ast.Constant(1.0))]
    for node in ast.walk(module):
        if isinstance(node, ast.For) and _TIMING_LOOP.match(ast.unparse(node)):
            has_results = _names(node, ast.Store) != {"_"}
            node.iter = ast.Tuple([ast.Constant(0)] if has_results else [])


class _Without(ast.NodeTransformer):
    """Drops the statements that use a missing name, and then those that use their results."""

    def __init__(self, named: set[str], derived: set[str]) -> None:
        self._named, self._missing = named, named | derived

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.FunctionDef(decorator_list=decorators):
                node.decorator_list = [d for d in decorators if ast.unparse(d) not in self._missing]
                return _Without(self._named, self._missing).generic_visit(node)
            case (
                ast.Import(names=[ast.alias(name=module), *_]) | ast.ImportFrom(module=str(module))
            ):
                if module.partition(".")[0] not in self._missing:
                    return node
                self._missing |= {alias.asname or alias.name for alias in node.names}
                return ast.Pass()
            case ast.If(test=test) if _names(test, ast.Load) & self._missing:
                self.generic_visit(node)
                return ast.Pass()
            case ast.Assign() | ast.AugAssign() | ast.Expr() | ast.Assert() | ast.Return():
                read, written = _names(node, ast.Load), _names(node, ast.Store)
                if not read & self._missing:
                    self._missing -= written - self._named
                    return node
                self._missing |= written - read  # After `x = missing(x)`, x keeps its old value.
                return ast.Pass()
        return self.generic_visit(node)


class _WithoutSourceChecks(ast.NodeTransformer):
    """Drops assertions on a kernel's source text.

    Outside the AMD tests, these look for CUDA's helpers, and would hide later checks.
    """

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        attributes = {n.attr for n in ast.walk(node.test) if isinstance(n, ast.Attribute)}
        words = _names(node.test, ast.Load) | attributes
        return ast.Pass() if any(map(_SOURCE_TEXT.fullmatch, words)) else node
