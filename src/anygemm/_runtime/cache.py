"""Compiled kernels on disk.

The cache holds executable code, so it is private to the user and every entry is checksummed. It is also
disposable: whatever goes wrong with it, the kernel is compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32

compiled: Counter[str] = Counter()  # how many binaries of each kind this process had to compile


def directory() -> Path:
    """The folder of compiled kernels and tuning results. It may not exist yet."""
    if chosen := os.environ.get("ANYGEMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "anygemm"


def binary(kind: str, key: str, compile_it: Callable[[], bytes]) -> bytes:
    """The stored binary for `key`, or a new one. The key must cover the source, compiler and target."""
    name = f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:40]}"
    folder = _private_folder()
    if folder and (stored := _read(folder / name)) is not None:
        return stored
    fresh = compile_it()
    compiled[kind] += 1
    if folder:
        with contextlib.suppress(OSError):
            write_atomically(folder / name, _digest(name, fresh) + fresh)
            _evict(folder)
    return fresh


def usage() -> tuple[int, int]:
    """The number of stored binaries, and their bytes."""
    entries = _entries(directory() / "kernels")
    return len(entries), sum(size for _, size, _ in entries)


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. The file is private to the user."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _private_folder() -> Path | None:
    folder = directory() / "kernels"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except OSError:
        return None


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _digest(name: str, content: bytes) -> bytes:
    # With the name in the sum, a sound entry that was renamed is refused too.
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            digest, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return content if digest == _digest(path.name, content) else None


def _entries(folder: Path) -> list[tuple[float, int, str]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):  # another process may have evicted it
                status = entry.stat()
                found.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    return found


def _evict(folder: Path) -> None:
    entries = _entries(folder)
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size
