"""Files that many processes share: each is written whole or not at all, and checks itself.

An entry is one header line, `tilelang-mfma <format version> <SHA-256 of the rest>`, and then its
content. Writers rename a finished temporary file into place, so they need no lock, and one that
is killed leaves only its temporary file, which a later writer sweeps away.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tilelang.env import env

_VERSION = 1
_ABANDONED_AFTER_SECONDS = 3600


class CacheWarning(UserWarning):
    """A cache entry is damaged or cannot be written. Work goes on without it."""


def digest(*parts: object) -> str:
    """Hashes values into a cache key. Their `repr` must say all about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def digest_files(files: Iterable[Path]) -> str:
    return digest(*((path.name, _checksum(path.read_bytes())) for path in sorted(files)))


@dataclass(frozen=True)
class Store:
    """One kind of entry, in TileLang's cache folder and under TileLang's cache switches."""

    kind: str

    def path(self, key: str) -> Path:
        return self._folder(env.get_cache_write_dir()) / key

    def get(self, key: str) -> bytes | None:
        if not env.is_cache_enabled():
            return None
        for root in env.get_cache_read_dirs():
            path = self._folder(root) / key
            try:
                header, _, content = path.read_bytes().partition(b"\n")
            except OSError:
                continue
            if header == _header(content):
                return content
            warnings.warn(f"{path} is damaged, and will be made again", CacheWarning, stacklevel=2)
        return None

    def put(self, key: str, content: bytes) -> None:
        if not env.is_cache_enabled():
            return
        path = self.path(key)
        draft = path.parent / "drafts" / uuid.uuid4().hex
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            _sweep(draft.parent)
            draft.write_bytes(_header(content) + b"\n" + content)
            os.replace(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            message = f"cannot write to {path.parent} ({error.strerror}): set TILELANG_CACHE_DIR"
            warnings.warn(message, CacheWarning, stacklevel=2)

    def clear(self) -> None:
        shutil.rmtree(self._folder(env.get_cache_write_dir()), ignore_errors=True)

    def _folder(self, root: str) -> Path:
        return Path(root, "mfma", f"v{_VERSION}", self.kind)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _header(content: bytes) -> bytes:
    return f"tilelang-mfma {_VERSION} {_checksum(content)}".encode()


@functools.cache
def _sweep(drafts: Path) -> None:
    for draft in drafts.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()
