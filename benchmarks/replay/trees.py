"""Copies what a commit or the working tree needs to compile kernels, and changes no checkout."""

from __future__ import annotations

import hashlib
import io
import subprocess
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

FOLDERS = ("tilelang_mfma", "benchmarks", "examples", "compatibility", "testing/programs")


class ReplayError(Exception):
    """The comparison cannot be made."""


@dataclass(frozen=True)
class Tree:
    label: str
    root: Path
    digest: str
    """Depends on the files' contents alone, so a commit shares it with a clean checkout."""


def export(revision: str | None, root: Path) -> Tree:
    """Copies a commit of the current repository into `root`. None means the working tree."""
    repository = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").decode().rstrip("\n"))
    files = _working_files(repository) if revision is None else _files_of(repository, revision)
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
        digest.update(f"{name} {len(content)}\n".encode() + content)
    return Tree(revision or "the working tree", root, digest.hexdigest())


def _working_files(repository: Path) -> Mapping[str, bytes]:
    listing = _git(repository, "ls-files", "-z", "-co", "--exclude-standard", "--", *FOLDERS)
    paths = {name: repository / name for name in listing.decode().split("\0")}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def _files_of(repository: Path, revision: str) -> Mapping[str, bytes]:
    try:
        tree = _git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}")
    except ReplayError:
        raise ReplayError(f"{revision!r} is not a commit: give a hash, a branch or a tag") from None
    content = _git(repository, "archive", tree.decode().strip(), "--", *FOLDERS)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}


def _git(folder: Path, *arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    if done.returncode:
        raise ReplayError(f"git {arguments[0]} failed: {done.stderr.decode().strip()}")
    return done.stdout
