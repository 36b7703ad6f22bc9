"""Measures how fast one core can multiply and add when it never waits for memory."""

from __future__ import annotations

import ctypes
import time
from typing import NamedTuple

from ..._core import dtypes
from ..._core.dtypes import DType
from ..._runtime.ir import I64, POINTER, Module, Variable
from . import isa, kernel
from .blocked.microkernel import accumulate
from .codegen import instructions, units
from .codegen.convert import storage
from .codegen.units import AMX_WORDS, Unit
from .isa import Isa

_CHAINS = 12  # independent sums, enough to cover the latency of any unit
_AMX_CHAINS = 4
_REPEATS = 50_000


class _PeakSpec(NamedTuple):
    isa: Isa
    unit: Unit

    def write(self) -> Module:
        module, unit = Module(), self.unit
        f = module.function(kernel.ENTRY, POINTER, I64, exported=True)
        memory, repeats = f.arguments
        if unit.name == "amx":
            instructions.configure_tiles(f)
            for _ in f.range(repeats):
                for tile in range(_AMX_CHAINS):
                    instructions.multiply_tiles(f, unit.amx_instruction, tile, 4 + tile // 2, 6 + tile % 2)
            instructions.release_tiles(f)
            return module
        cells = [memory + 64 * chain for chain in range(_CHAINS)]
        sums = [Variable(cell.load(unit.sums_type)) for cell in cells]
        for _ in f.range(repeats):
            b = [cell.load(unit.b_type) for cell in cells[:2]]
            for row in range(_CHAINS // 2):
                a = cells[2 + row].load(storage(unit.a, unit.width * unit.depth))
                accumulate(self.isa, unit, sums[2 * row : 2 * row + 2], a, b, row % unit.states)
        for cell, total in zip(cells, sums, strict=True):
            cell.store(total.value)
        return module


def peak_rate(dtype: DType) -> float | None:
    """Operations a second on one core, counted as `Problem.flops` counts them, by the type's best unit."""
    host = isa.host()
    types = dtype, dtype, dtypes.product_typing(dtype, dtype).accumulator
    unit = (units.in_pieces(host, *types) + units.available(host, *types))[0]
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(kernel.address(_PeakSpec(host, unit)))
    memory = ctypes.create_string_buffer(64 * (_CHAINS + 1))
    best = float("inf")
    for _ in range(20):
        start = time.perf_counter()
        run(ctypes.addressof(memory) + 63 & -64, _REPEATS)
        best = min(best, time.perf_counter() - start)
    steps = _AMX_CHAINS * AMX_WORDS**2 / unit.arrangements if unit.name == "amx" else _CHAINS / unit.states
    return (8 if dtype.kind == "complex" else 2) * steps * unit.width * unit.depth * _REPEATS / best
