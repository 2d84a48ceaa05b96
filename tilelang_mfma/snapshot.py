"""Reads the package's files once, and serves all of its later imports and resources from memory.

Most modules load on first use, headers are read for a build, and TileLang reads an operator's
source when it is first called. Without this, a process that outlives an upgrade would run a mix of
two releases, and store what it built under the key of one of them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path, PosixPath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

_ROOT = Path(__file__).parent


class _File(NamedTuple):
    content: bytes
    mtime: float


def _read_package() -> dict[str, _File]:
    found = {}
    for folder, subfolders, names in os.walk(_ROOT):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        for name in (name for name in names if not name.startswith(".")):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                found[path] = _File(file.read(), os.fstat(file.fileno()).st_mtime)
    return found


_FILES = _read_package()


@functools.cache
def files(part: str = "") -> Mapping[str, bytes]:
    """Returns the contents of a folder of the package, by path within that folder."""
    prefix = os.path.join(_ROOT, part, "")
    inside = sorted(path for path in _FILES if path.startswith(prefix))
    return {path.removeprefix(prefix): _FILES[path].content for path in inside}


@functools.cache
def stamp(*parts: str, without: tuple[str, ...] = ()) -> str:
    """Hashes the files whose paths start with one of `parts` (or all), except `without`."""
    total = hashlib.sha256()
    for path, content in files().items():
        if path.startswith(parts or "") and not path.startswith(without):
            total.update(f"{path} {len(content)}\n".encode() + content)
    return total.hexdigest()


def serve_imports(explain_failure: Callable[[], None]) -> None:
    """Starts serving. `explain_failure` may raise a clearer error for a module that cannot load."""
    sys.meta_path.insert(0, _Finder(explain_failure))


class _Finder:
    def __init__(self, explain_failure: Callable[[], None]) -> None:
        self._explain_failure = explain_failure

    def find_spec(
        self, name: str, folders: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if folders and name.startswith(f"{__package__}."):
            stem = os.path.join(folders[0], name.rpartition(".")[2])
            for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if path in _FILES:
                    loader = _Loader(name, path, self._explain_failure)
                    return importlib.util.spec_from_file_location(name, path, loader=loader)
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, explain_failure: Callable[[], None]) -> None:
        super().__init__(name, path)
        self._explain_failure = explain_failure

    def get_data(self, path: str) -> bytes:
        return _FILES[path].content if path in _FILES else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        """Returns the snapshot's date and size, which cached bytecode must match."""
        return {"mtime": _FILES[path].mtime, "size": len(_FILES[path].content)}

    def exec_module(self, module: ModuleType) -> None:
        """Runs the module, and gives `inspect` its source.

        `linecache` never rereads an entry that has no date.
        """
        source = self.get_source(self.name) or ""
        linecache.cache[self.path] = len(source), None, source.splitlines(True), self.path
        try:
            super().exec_module(module)
        except (ImportError, AttributeError):
            self._explain_failure()
            raise

    def get_resource_reader(self, name: str | None = None) -> Any:
        return SimpleNamespace(files=lambda: _Resource(self.path).parent)


class _Resource(PosixPath):
    """A path that reads from the snapshot, for `importlib.resources.files`."""

    def read_bytes(self) -> bytes:
        return _FILES[str(self)].content

    def read_text(self, encoding: str | None = None, *_: Any, **__: Any) -> str:
        return self.read_bytes().decode(encoding or "utf-8")
