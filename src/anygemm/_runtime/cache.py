"""Compiled kernels on disk.

The cache holds executable code, so it is private to the user and every entry is checksummed. It is also
disposable: whatever goes wrong with it, the kernel is compiled again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from . import files

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32
_OUR_NAMES = re.compile(rf"\w+-[0-9a-f]{{40}}|{re.escape(files.PARTIAL_PREFIX)}\w+")

compiled: Counter[str] = Counter()  # how many binaries of each kind this process had to compile
_until_listing: Counter[Path] = Counter()  # the bytes that this process may still write to a folder unchecked


def directory() -> Path:
    """The folder of compiled kernels and tuning results. It may not exist yet."""
    if chosen := os.environ.get("ANYGEMM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        folder = Path(base, "anygemm")
        if folder.is_absolute() and (os.path.exists(folder) or files.can_make(folder)):
            return folder
    return Path(f"/tmp/anygemm-{os.geteuid()}")  # for a user with no home of their own, as in containers


def kernel_folder() -> Path:
    """The folder of compiled kernels, made if need be. An OSError says why it cannot be used."""
    folder = directory() / "kernels"
    files.make_folder(folder)
    files.check_private(folder)
    return folder


def binary(kind: str, key: str, compile_it: Callable[[], bytes]) -> bytes:
    """The stored binary for `key`, or a new one. The key must cover the source, compiler and target."""
    path = _entry_path(f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:40]}")
    if path and (stored := _read(path)) is not None:
        return stored
    fresh = compile_it()
    compiled[kind] += 1
    if path:
        with contextlib.suppress(OSError):
            files.write_atomically(path, _digest(path.name, fresh) + fresh)
            _keep_within_bounds(path.parent, len(fresh))
    return fresh


def usage() -> tuple[int, int]:
    """The number of stored binaries, and their bytes."""
    entries = _entries(directory() / "kernels")
    return len(entries), sum(size for _, size, _ in entries)


@functools.cache
def warn(message: str) -> None:
    """Warns once in a process, since planning would repeat the message for every new shape."""
    warnings.warn(f"anygemm: {message}", RuntimeWarning, stacklevel=2)


def _entry_path(name: str) -> Path | None:
    try:
        return kernel_folder() / name
    except files.NotPrivateError as error:
        warn(f"kernels are not cached, as {error}; set ANYGEMM_CACHE_DIR to a private folder")
    except OSError:  # a read-only or full disk
        pass
    return None


def _digest(name: str, content: bytes) -> bytes:
    # With the name in the sum, a sound entry that was renamed is refused too.
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = files.read(path, MAX_BYTES, private=True)
    except (OSError, ValueError):
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if digest == _digest(path.name, content) else None


def _entries(folder: Path) -> list[tuple[float, int, str]]:
    """When each was last used, its size and its path. Other files are never counted, or evicted."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if _OUR_NAMES.fullmatch(entry.name):
                with contextlib.suppress(OSError):  # another process may have evicted it
                    status = entry.stat(follow_symlinks=False)
                    found.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    return found


def _keep_within_bounds(folder: Path, written: int) -> None:
    # Listing a full cache takes longer than a compile, so it is done at the first write and seldom after.
    _until_listing[folder] -= written
    if _until_listing[folder] > 0:
        return
    _until_listing[folder] = MAX_BYTES // 128
    entries = _entries(folder)
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size
