"""CUDA C++ to machine code. Sources are self-contained, so no CUDA headers are needed."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ..._core.errors import UnsupportedError
from .. import cache as disk
from . import libraries

_OUT_OF_MEMORY, _INVALID_OPTION = 1, 5


@cache
def header(package_file: str, name: str) -> str:
    """The text of the .cuh file `name`, which lies beside `package_file` (a module's `__file__`)."""
    return f'#line 1 "{name}"\n' + Path(package_file).with_name(name).read_text(encoding="utf-8")


@cache
def version() -> str:
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def compile(source: str, capability: tuple[int, int]) -> bytes:
    """The cubin, from the disk cache if it is there."""
    key = "\n".join([version(), *_options(capability), source])
    return disk.binary("cuda", key, lambda: compile_with_log(source, capability)[0])


def compile_with_log(source: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """A fresh cubin, and the compiler's warnings with its report of registers and spills."""
    has_own_cache = tuple(map(int, version().split("."))) >= (12, 9)  # which would hold a second copy
    options = [option.encode() for option in _options(capability) + ["--no-cache"] * has_own_cache]
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"generated.cu", 0, None, None)
    try:
        array = (c_char_p * len(options))(*options)
        status = libraries.load("nvrtc").nvrtcCompileProgram(program, len(options), array)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status == _INVALID_OPTION:
            raise UnsupportedError(f"NVRTC {version()} cannot compile for this GPU: {log}")
        _check(status, "nvrtcCompileProgram", log)
        return _fetch(program, "CUBIN"), log
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _options(capability: tuple[int, int]) -> list[str]:
    # wgmma and setmaxnreg exist only on the architecture-specific target.
    suffix = "a" if capability == (9, 0) else ""
    target = f"-arch=sm_{capability[0]}{capability[1]}{suffix}"
    return [target, "-std=c++17", "-default-device", "--ptxas-options=-v"]


def _fetch(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(f"nvrtcGet{what}Size", program, byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{what}", program, content)
    return content.raw


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(libraries.load("nvrtc"), name)(*arguments), name)


def _check(status: int, what: str, log: str = "") -> None:
    if status:
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{what} failed with NVRTC status {status}\n{log}".rstrip())
