"""CUDA C++ to machine code. Sources include only our own .cuh files, and none of CUDA's headers."""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..._core.errors import CompileError, UnsupportedError
from .. import cache as disk
from . import libraries

_OUT_OF_MEMORY, _COMPILATION = 1, 6  # nvrtcResult


class CudaSource(NamedTuple):
    """`text` can include the .cuh files of `folder`, its parent and this module's, and the generated ones."""

    text: str
    folder: Path = Path(__file__).parent
    generated: tuple[tuple[str, str], ...] = ()  # each header's name and text

    def headers(self) -> dict[str, str]:
        """The text of every header by name. Each gets `#pragma once`, so none needs its own guard."""
        texts = _files(Path(__file__).parent) | _files(self.folder.parent) | _files(self.folder)
        texts |= self.generated
        return {name: f"#pragma once\n#line 1\n{text}" for name, text in texts.items()}


@cache
def _files(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.cuh"))}


def version() -> str:
    return ".".join(map(str, libraries.version("nvrtc", libraries.load("nvrtc"))))


def target(capability: tuple[int, int]) -> str:
    """NVRTC's target for a GPU. One newer than NVRTC gets older PTX, which the driver compiles on loading."""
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


def compile(source: CudaSource, capability: tuple[int, int]) -> bytes:
    """The cubin or PTX, from the disk cache if it is there."""
    key = repr((version(), _options(capability), source.text, source.headers()))
    return disk.binary("cuda", key, lambda: compile_with_log(source, capability)[0])


def compile_with_log(source: CudaSource, capability: tuple[int, int]) -> tuple[bytes, str]:
    """A fresh cubin or PTX, and the compiler's warnings with its report of registers and spills."""
    has_own_cache = tuple(map(int, version().split("."))) >= (12, 9)  # which would hold a second copy
    options = _options(capability) + ["--no-cache"] * has_own_cache
    program, headers = c_void_p(), source.headers()
    included = len(headers), _strings(headers.values()), _strings(headers)
    _call("nvrtcCreateProgram", byref(program), source.text.encode(), b"generated.cu", *included)
    try:
        status = libraries.load("nvrtc").nvrtcCompileProgram(program, len(options), _strings(options))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(status, "nvrtcCompileProgram", log)
        return _fetch(program, "CUBIN" if target(capability).startswith("sm_") else "PTX"), log
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _options(capability: tuple[int, int]) -> list[str]:
    return [f"-arch={target(capability)}", "-std=c++17", "-default-device", "--ptxas-options=-v"]


def _strings(texts: Collection[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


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
