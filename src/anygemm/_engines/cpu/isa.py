"""The instruction sets that kernels are generated for, and which of them this host runs."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..._runtime import llvm


class Isa(NamedTuple):
    name: str
    architecture: str
    features: tuple[str, ...]  # LLVM's names: the host needs them all, and code uses no others
    vector_bytes: int
    registers: int
    units: tuple[str, ...] = ()  # multiply-add instructions for narrow types (see `units`), best first
    masked_sizes: tuple[int, ...] = ()  # element sizes that have masked loads and stores
    converts_half: bool = True

    def __repr__(self) -> str:
        return self.name

    @property
    def register_class(self) -> str:
        """What inline assembly calls a vector register."""
        if self.architecture == "x86_64":
            return "v" if self.registers > 16 else "x"
        return "w" if self.architecture == "aarch64" else ""

    @property
    def prefetch_bytes(self) -> int:
        """How far ahead to prefetch each of a few streams that are read at the speed of memory."""
        return 1024 if self.vector_bytes == 64 else 256

    @property
    def machine(self) -> llvm.Machine:
        triple = llvm.host_triple()
        if self.architecture not in ("", _architecture()):
            triple = f"{self.architecture}-unknown-linux-gnu"
        return llvm.Machine(triple, self.features)


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_BF16 = (*_VNNI, "avx512bf16")
_AMX = (*_BF16, "amx-tile", "amx-int8", "amx-bf16")

# Best first within an architecture. The last row is any 64-bit processor's baseline.
TABLE = (
    Isa("amx", "x86_64", _AMX, 64, 32, ("amx", "bf16", "vnni", "madd"), (1, 2, 4, 8)),
    Isa("avx512-bf16", "x86_64", _BF16, 64, 32, ("bf16", "vnni", "madd"), (1, 2, 4, 8)),
    Isa("avx512-vnni", "x86_64", _VNNI, 64, 32, ("vnni", "madd"), (1, 2, 4, 8)),
    Isa("avx512", "x86_64", _AVX512, 64, 32, ("madd",), (1, 2, 4, 8)),
    Isa("avx2-vnni", "x86_64", (*_AVX2, "avxvnni"), 32, 16, ("vnni", "madd", "halves"), (4, 8)),
    Isa("avx2", "x86_64", _AVX2, 32, 16, ("madd", "halves"), (4, 8)),
    Isa("sse2", "x86_64", (), 16, 16, ("madd",), converts_half=False),
    Isa("neon-dot", "aarch64", ("dotprod",), 16, 32, ("sdot",)),
    Isa("neon", "aarch64", (), 16, 32),
    Isa("generic", "", (), 16, 16, converts_half=False),
)


@cache
def runnable() -> tuple[Isa, ...]:
    """The rows that this host can run, best first."""
    # LLVM does not list the features of Apple's processors, all of which have the dot product.
    is_apples = sys.platform == "darwin" and _architecture() == "aarch64"
    features = llvm.host_features() | ({"dotprod"} if is_apples else set())
    return tuple(
        isa
        for isa in TABLE
        if isa.architecture in ("", _architecture())
        and features.issuperset(isa.features)
        and ("amx" not in isa.units or _request_amx())
    )


def host() -> Isa:
    return runnable()[0]


@cache
def l2_bytes() -> int:
    """One core's second-level cache; a common size where the system does not say."""
    folder = Path("/sys/devices/system/cpu/cpu0/cache/index2")
    try:
        size = 1024 * int((folder / "size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        size = {"amx": 2 << 20}.get(
            runnable()[0].name, 1 << 20 if runnable()[0].registers > 16 else 512 << 10
        )
    return min(max(size, 256 << 10), 2 << 20)  # a larger one is shared between cores


@cache
def needs_many_streams() -> bool:
    """Whether memory is much faster in several streams than in one, as on Intel's cores and Zen 3."""
    return llvm.host_name() != "znver5"


@cache
def quickly_written_bytes() -> int:
    """The largest result that one core writes at the speed of a cache. Only AMD's L3 cache is that quick."""
    return 14 << 20 if llvm.host_name().startswith("znver") else l2_bytes() * 3 // 2


def _architecture() -> str:
    return llvm.host_triple().split("-")[0].replace("arm64", "aarch64")


def _request_amx() -> bool:
    """Linux kills a process that touches the tile registers without asking first."""
    arch_prctl, request_permission, tile_data = (ctypes.c_long(number) for number in (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, tile_data
    )
