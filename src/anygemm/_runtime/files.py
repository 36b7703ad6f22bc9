"""Files in places where others may have been: whom to trust, and how to read and write without harm."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


class NotPrivateError(OSError):
    """Another user could change what a path holds, or where it leads."""


def make_folder(folder: Path) -> None:
    """Unlike `mkdir(parents=True)`, this makes the missing parents private too."""
    # Under sudo, a private folder in the user's home would lock that user out of it.
    if _is_another_users((existing := _nearest_existing(folder)).stat()):
        raise NotPrivateError(f"{existing} is another user's")
    for path in reversed([folder, *folder.parents]):
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)


def can_make(folder: Path) -> bool:
    existing = _nearest_existing(folder)
    return os.access(existing, os.W_OK | os.X_OK) and not _is_another_users(existing.stat())


def _nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def _is_another_users(status: os.stat_result) -> bool:
    """Root is trusted. In a user namespace its files have another number, which the top folder shows."""
    return hasattr(os, "geteuid") and status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid)


def check_private(folder: Path) -> None:
    """Raises NotPrivateError unless the folder is this user's alone, and nobody can redirect its path."""
    if not _is_private(folder.stat()):
        raise NotPrivateError(f"{folder} is another user's, or others can write to it")
    if hasattr(os, "geteuid"):
        _check_path(folder.absolute())


def _check_path(end: Path) -> None:
    for path in [end, *end.parents]:
        status = path.lstat()
        if _is_another_users(status):
            raise NotPrivateError(f"{path} is another user's")
        if stat.S_ISLNK(status.st_mode):
            _check_path(path.parent / path.readlink())
        # In a sticky folder, such as /tmp, others cannot move what is not theirs.
        elif _others_can_write(status) and not status.st_mode & stat.S_ISVTX:
            raise NotPrivateError(f"others can write to {path}")


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not _others_can_write(status))


def _others_can_write(status: os.stat_result) -> bool:
    mode = status.st_mode
    return bool(mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let it write to all that they make."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    # OpenShift puts every user in root's group.
    return 0 != number == user.pw_gid and {group.gr_name, *group.gr_mem} == {user.pw_name}


def read(path: Path, limit: int, private: bool = False) -> bytes:
    """An ordinary file of at most `limit` bytes. With `private`, it must be this user's, and no link."""
    # Opening a pipe would otherwise wait for a writer.
    more = getattr(os, "O_NONBLOCK", 0) | (getattr(os, "O_NOFOLLOW", 0) if private else 0)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | more)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not an ordinary file")
        if status.st_size > limit:
            raise ValueError(f"it is larger than {limit >> 20} MiB")
        if private and not _is_private(status):
            raise NotPrivateError(f"{path} is another user's, or others can write to it")
        return file.read(status.st_size)


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. The file is private to the user."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=PARTIAL_PREFIX)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
