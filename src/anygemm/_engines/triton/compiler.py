"""From source to binary. Triton itself is imported only when the disk cache misses."""

from __future__ import annotations

import importlib.util
import json
import linecache
import os
import re
import threading
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..._core.errors import CompileError
from ..._runtime import cache as disk
from .no_cache import throwaway_cache
from .targets import Target
from .writer import KernelSource

_OLDEST = (3, 6)
_FIRST_WITHOUT_RDNA2 = (3, 9)
_compiling = threading.Lock()


class Binary(NamedTuple):
    image: bytes
    warps: int
    shared_bytes: int
    boxes: list[tuple[list[int], int]]  # each TMA descriptor's box, outermost first, and swizzle in bytes


@cache
def version() -> str | None:
    """Triton's version, read from its source: importing it is slow, and its distribution has many names."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"__version__ = ['\"](\d+\.\d+[^'\"]*)", Path(spec.origin).read_text(encoding="utf-8"))
    return found[1] if found else None


def why_unavailable(target: Target) -> str | None:
    found = version()
    release = tuple(map(int, re.findall(r"\d+", found or "")[:2]))
    if target.is_rdna2_or_older and release >= _FIRST_WITHOUT_RDNA2:
        return (
            f"Triton {found} cannot compile for {target.architecture}: run `pip install 'triton>=3.6,<3.9'`"
        )
    if release >= _OLDEST:
        return None
    state = f"{found} is installed" if found else "it is not installed"
    return f"it needs Triton 3.6 or later, and {state}: run `pip install 'triton>=3.6'`"


@cache
def _library() -> str:
    return Path(__file__).with_name("library.py").read_text(encoding="utf-8")


def function_of(source: KernelSource) -> Any:
    """The kernel as Triton's decorator returns it."""
    text = f"{_library()}\n\n{source.text}"
    name = f"<anygemm kernel {hash(text):x}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads it back
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, name, "exec", dont_inherit=True), namespace)
    return namespace[source.name]


def compiled(source: KernelSource, target: Target) -> Any:
    """Triton's compiled kernel, with as many of the stages as shared memory holds."""
    import triton
    from triton.backends.compiler import GPUTarget

    parameters = source.parameters
    hints = {(i,): [["tt.divisibility", p.divisor]] for i, p in enumerate(parameters) if p.divisor > 1}
    tree = triton.compiler.ASTSource(function_of(source), {p.name: p.type for p in parameters}, attrs=hints)
    options = {"num_warps": source.warps, "enable_fp_fusion": source.fuses, "sanitize_overflow": False}
    for stages in range(source.stages, 0, -1):
        kernel = triton.compile(tree, GPUTarget(*target[:3]), options | {"num_stages": stages})
        if kernel.metadata.shared <= target.shared_bytes:
            return kernel
    raise CompileError(f"the kernel needs {kernel.metadata.shared} bytes of shared memory")


def binary(source: KernelSource, target: Target) -> Binary:
    def compile_it() -> bytes:
        try:
            with _compiling, throwaway_cache():
                kernel = compiled(source, target)
        except MemoryError:
            raise
        except Exception as error:  # Triton's passes and tools raise all kinds
            raise CompileError(f"Triton {version()} could not compile {source.name}: {error}") from error
        facts = kernel.metadata
        descriptors = getattr(facts, "tensordesc_meta", None) or ()
        boxes = [(each["block_size"], each["swizzle"] and 16 << each["swizzle"]) for each in descriptors]
        return json.dumps([facts.num_warps, facts.shared, boxes]).encode() + b"\n" + bytes(kernel.kernel)

    key = repr((version(), os.environ.get("TRITON_OVERRIDE_ARCH"), target[:4], source, _library()))
    header, _, image = disk.binary("triton", key, compile_it).partition(b"\n")
    return Binary(image, *json.loads(header))
