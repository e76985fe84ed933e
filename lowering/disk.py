"""Keeps our own results beside JAX's persistent compilation cache, so that a second process starts quickly.

Nothing is written unless JAX has a cache directory. An entry is a pickle behind its checksum, in a file that
is replaced in one step. So processes may share the folder, and a damaged entry is simply made again.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import numpy as np

_Entry = TypeVar("_Entry")
_CHECKSUM = 32  # bytes


def folder() -> Path | None:
    """Where entries are kept, or None if JAX has no cache in a local directory."""
    root = getattr(jax.config, "jax_compilation_cache_dir", None)
    is_on = root and "://" not in str(root) and getattr(jax.config, "jax_enable_compilation_cache", True)
    return Path(str(root)).expanduser() / "onnx2jax" if is_on else None


@cache
def _versions() -> str:
    """A description of the code that makes entries. An edit of any source file changes it."""
    packages = (Path(sys.modules[name].__path__[0]) for name in ("onnx2jax", __package__))
    files = sorted(str(file) for package in packages for file in package.rglob("*.py"))
    stamps = [(x.st_size, x.st_mtime_ns) for x in map(os.stat, files)]
    return repr((sys.version, jax.__version__, np.__version__, sys.modules["onnx"].__version__, stamps))


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=_CHECKSUM, key=name.encode()).digest()


def _path(key: object) -> Path | None:
    root = folder()
    return root and root / hashlib.blake2b(repr((_versions(), key)).encode(), digest_size=20).hexdigest()


def recalled(key: object) -> Any:
    """The entry that an earlier process kept under this key, or None. Keys are compared as text."""
    if path := _path(key):
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:_CHECKSUM] == _checksum(path.name, content := stored[_CHECKSUM:]):
                return pickle.loads(content)
    return None


def keep(key: object, entry: object) -> None:
    """Stores an entry for later processes, if there is a folder."""
    if path := _path(key):
        with suppress(OSError):  # a full or read-only folder costs only time
            _write(path, pickle.dumps(entry))


def remembered(key: Callable[[], object], make: Callable[[], _Entry]) -> _Entry:
    """The entry that an earlier process made for this key, or else a new one."""
    if folder() is None:
        return make()
    if (entry := recalled(name := key())) is None:
        keep(name, entry := make())
    return cast(_Entry, entry)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    limit = getattr(jax.config, "jax_compilation_cache_max_size", -1)
    if limit < 0 or len(content) + sum(x.stat().st_size for x in path.parent.iterdir()) <= limit:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (new := Path(scratch, path.name)).write_bytes(_checksum(path.name, content) + content)
            new.replace(path)
