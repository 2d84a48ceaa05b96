"""Fetches other projects' files through pip: TileLang's examples and tests, and wheels to read."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

VERSION = "0.1.16"
FOLDERS = ("examples", "testing/python")
_LIBRARIES = ("einops==0.8.*",)


class DownloadError(RuntimeError):
    """pip did not deliver."""


def cache_folder(name: str = "compatibility") -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "tilelang-mfma", name)


def source_tree() -> Path:
    """Returns the source distribution's examples and tests, downloading them on first use."""
    tree = cache_folder() / f"tilelang-{VERSION}"
    if not tree.exists():
        with _scratch() as scratch:
            # pip has no way to fetch a source distribution without trying to build it. That
            # fails for want of build tools, and `--no-clean` leaves the unpacked files behind.
            options = ("--no-deps", "--no-binary", ":all:", "--no-build-isolation", "--no-clean")
            done = _pip(scratch, "download", *options, "--dest", scratch, f"tilelang=={VERSION}")
            unpacked = next(Path(scratch).glob("pip-*/tilelang*/examples"), None)
            if unpacked is None:
                raise DownloadError(f"pip could not download TileLang's source:\n{done.stdout}")
            for folder in FOLDERS:
                shutil.copytree(unpacked.parent / folder, Path(scratch, "kept", folder))
            Path(scratch, "kept").rename(tree)
    return tree


def libraries() -> Path:
    """Installs what the examples' references need into a folder outside the environment."""
    folder = cache_folder() / "libraries"
    if not folder.exists():
        with _scratch() as scratch:
            target = Path(scratch, "kept")
            done = _pip(scratch, "install", "--no-deps", "--target", str(target), *_LIBRARIES)
            if done.returncode:
                raise DownloadError(f"pip could not install {_LIBRARIES}:\n{done.stdout}")
            target.rename(folder)
    return folder


def unpacked_wheel(name: str, version: str, folders: tuple[str, ...], python: str = "") -> Path:
    """Downloads and unpacks these folders of a wheel, once. Nothing is installed or run.

    `python` is the version whose wheel to take, such as "3.12". The default is the running one.
    """
    tree = cache_folder("wheels") / f"{name}-{version}-{zlib.crc32(repr(folders).encode()):08x}"
    if not tree.exists():
        with _scratch() as scratch:
            options = ("--no-deps", "--only-binary", ":all:", "--dest", scratch)
            options += ("--python-version", python) if python else ()
            done = _pip(scratch, "download", *options, f"{name}=={version}")
            wheel = next(Path(scratch).glob("*.whl"), None)
            if wheel is None:
                raise DownloadError(f"pip could not download {name} {version}:\n{done.stdout}")
            with zipfile.ZipFile(wheel) as archive:
                members = [member for member in archive.namelist() if member.startswith(folders)]
                archive.extractall(Path(scratch, "kept"), members)
            tree.parent.mkdir(exist_ok=True)
            if not tree.exists():  # Another process may have finished first.
                Path(scratch, "kept").rename(tree)
    return tree


def _scratch() -> tempfile.TemporaryDirectory[str]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=cache_folder())


def _pip(scratch: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    print(f"pip {arguments[0]} {arguments[-1]}", file=sys.stderr)
    return subprocess.run(
        [sys.executable, "-m", "pip", *arguments],
        env={**os.environ, "TMPDIR": scratch},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
