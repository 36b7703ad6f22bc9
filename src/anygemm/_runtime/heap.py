"""The C library's heap."""

import ctypes
import sys


def return_freed_memory() -> None:
    """glibc keeps large freed blocks that lie between live ones, and so the process would not shrink."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
