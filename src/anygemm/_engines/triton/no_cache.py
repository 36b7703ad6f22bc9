"""Keeps our kernels out of Triton's disk cache, which has no checksum, no bound and no check of its owner."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def throwaway_cache() -> Iterator[None]:
    """This thread compiles through a new, private folder meanwhile. One thread at a time may enter."""
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    thread, usual = threading.get_ident(), knobs.cache.manager_class or FileCacheManager

    def manager(key: str, **purpose: bool) -> Any:
        # The knob is the whole process's, and PyTorch may be compiling in another thread.
        if purpose or threading.get_ident() != thread:
            return usual(key, **purpose)
        return FileCacheManager(tempfile.mkdtemp(dir=folder))  # an absolute key replaces the cache's path

    with tempfile.TemporaryDirectory(prefix="anygemm-") as folder, knobs.cache.scope():
        knobs.cache.manager_class = manager
        yield
