"""Quotes the user's statements."""

from __future__ import annotations

import ast
import linecache
import textwrap
from functools import lru_cache

_WIDTH = 100


def statement_at(source: str | None) -> str | None:
    """Gives the statement at a `file:line`, on one line. Only `T.Parallel` has its body."""
    file, _, line = (source or ":0").rpartition(":")
    if (statement := _statements("".join(linecache.getlines(file))).get(int(line))) is None:
        return None
    text, *body = map(str.strip, ast.unparse(statement).split("\n"))
    for part in body if "Parallel" in text else ():
        text += f"{';' * (not text.endswith(':'))} {part}"
    return textwrap.shorten(text, _WIDTH, placeholder=" …")


def quoted(source: str | None, statement: str | None) -> str:
    return (source or "no known line") + f" (`{statement}`)" * bool(statement)


@lru_cache(8)
def _statements(text: str) -> dict[int, ast.stmt]:
    """Finds the outermost statement that starts on each line of a file."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # The file has changed since, or is a notebook's cell.
        return {}
    return {node.lineno: node for node in reversed(nodes) if isinstance(node, ast.stmt)}
