"""CUDA C++ to machine code. Sources are self-contained, so no CUDA headers are needed."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ..._core.errors import CompileError, UnsupportedError
from .. import cache as disk
from . import libraries

_OUT_OF_MEMORY, _COMPILATION = 1, 6  # nvrtcResult


@cache
def header(package_file: str, name: str) -> str:
    """The text of the .cuh file `name`, which lies beside `package_file` (a module's `__file__`)."""
    return f'#line 1 "{name}"\n' + Path(package_file).parent.joinpath(name).read_text(encoding="utf-8")


def version() -> str:
    return ".".join(map(str, libraries.version("nvrtc", libraries.load("nvrtc"))))


def target(capability: tuple[int, int]) -> str:
    """For a GPU that is newer than NVRTC, an older target's PTX, which the driver compiles as it loads."""
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    known = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    major, minor = capability
    own = 10 * major + minor
    if own in known:
        return f"sm_{own}{'a' * (own == 90)}"  # wgmma and setmaxnreg exist only on that target
    # The first of each generation, since the others include embedded GPUs that were later renumbered.
    if older := [each for each in known if each < own and each % 10 == 0]:
        return f"compute_{max(older)}"
    raise UnsupportedError(
        f"NVRTC {version()} cannot compile for compute capability {major}.{minor}; anygemm needs 7.5 or later"
    )


def compile(source: str, capability: tuple[int, int]) -> bytes:
    """The cubin or PTX, from the disk cache if it is there."""
    key = "\n".join([version(), *_options(capability), source])
    return disk.binary("cuda", key, lambda: compile_with_log(source, capability)[0])


def compile_with_log(source: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """A fresh cubin or PTX, and the compiler's warnings with its report of registers and spills."""
    has_own_cache = tuple(map(int, version().split("."))) >= (12, 9)  # which would hold a second copy
    options = [option.encode() for option in _options(capability) + ["--no-cache"] * has_own_cache]
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"generated.cu", 0, None, None)
    try:
        array = (c_char_p * len(options))(*options)
        status = libraries.load("nvrtc").nvrtcCompileProgram(program, len(options), array)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(status, "nvrtcCompileProgram", log)
        return _fetch(program, "CUBIN" if target(capability).startswith("sm_") else "PTX"), log
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _options(capability: tuple[int, int]) -> list[str]:
    return [f"-arch={target(capability)}", "-std=c++17", "-default-device", "--ptxas-options=-v"]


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
        kind = {_OUT_OF_MEMORY: MemoryError, _COMPILATION: CompileError}.get(status, RuntimeError)
        raise kind(f"{what} failed with NVRTC status {status}\n{log}".rstrip())
