"""Writes the wrapper of wgmma. PTX names each register of the sums, so it cannot be a template."""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.dtypes import FLOAT32, INT32, DType
from ..._runtime.cuda.render import C_TYPES


def wrapper(
    a: DType,
    b: DType,
    n: int,
    from_registers: bool,
    k_major: Sequence[bool] = (True, True),
    name: str = "wgmma",
) -> str:
    """A C++ function that issues one wgmma. It reads `a` from registers or from shared memory."""
    count, sums_type = n // 2, INT32 if b.kind == "int" else FLOAT32
    types = ".".join(["s32" if sums_type is INT32 else "f32", _ptx_type(a), _ptx_type(b)])
    options = [] if sums_type is INT32 else [1, 1]  # neither factor is negated
    if b.size == 2:
        options += [int(not major) for major in k_major[from_registers:]]
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(a)']
    first = ", ".join(f"%{count + 2 + i}" for i in range(len(a_inputs)))
    sums = ", ".join(f"%{i}" for i in range(count))
    operands = [
        f"{{{sums}}}",
        f"{{{first}}}" if from_registers else first,
        f"%{count}",
        "p",
        *map(str, options),
    ]
    outputs = ", ".join(f'"+{"r" if sums_type is INT32 else "f"}"(sums[{i}])' for i in range(count))
    parameter = "const u32 (&a)[4]" if from_registers else "u64 a"
    return f"""#include "elements.cuh"
DEVICE void {name}({C_TYPES[sums_type]} (&sums)[{count}], {parameter}, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.u32 p, %{count + 1}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{n}k{32 // b.size}.{types} {", ".join(operands)};}}"
               : {outputs} : "l"(b), "r"(u32(accumulate)), {", ".join(a_inputs)});
}}"""


def _ptx_type(dtype: DType) -> str:
    return "tf32" if dtype is FLOAT32 else C_TYPES[dtype].replace("i8", "s8")
