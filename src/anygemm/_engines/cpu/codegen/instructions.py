"""The instructions that plain IR cannot express. Each aborts LLVM on a target that lacks it."""

from __future__ import annotations

from collections.abc import Sequence

from ...._runtime.ir import BOOL, F32, I8, I16, I32, U16, VOID, Function, Type, Value


def multiply_pairs(a: Value, b: Value) -> Value:
    """pmaddwd: each int32 lane is the sum of two products of int16."""
    name = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}[a.type.size]
    return a.function.call(f"llvm.x86.{name}", I32[a.lanes // 2], a.view(I16), b.view(I16))


def multiply_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """pmaddubsw: each int16 lane is the sum of two products of a uint8 and an int8, which saturates."""
    name = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[signed.type.size]
    return signed.function.call(f"llvm.x86.{name}", I16[signed.lanes // 2], unsigned, signed)


def dot_mixed_bytes(sums: Value, unsigned: Value, signed: Value) -> Value:
    """vpdpbusd: each lane gains four products of a uint8 and an int8, without saturation."""
    name = f"llvm.x86.avx512.vpdpbusd.{8 * sums.type.size}"
    # LLVM before 22 takes the bytes as words, and later ones still read that form.
    return sums.function.call(name, sums.type, sums, unsigned.view(I32), signed.view(I32))


def dot_like_bytes(sums: Value, a: Value, b: Value) -> Value:
    """NEON's sdot or udot: each lane gains four products of bytes of one signedness."""
    name = "sdot" if a.type.kind == "int" else "udot"
    return sums.function.call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", sums.type, sums, a, b)


def dot_bfloat16(sums: Value, a: Value, b: Value) -> Value:
    """vdpbf16ps: each lane gains two products. Subnormals count as zero."""
    bfloat = Type("bfloat", 16)
    return sums.function.call(
        "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, a.view(bfloat), b.view(bfloat)
    )


def round_to_bfloat16(x: Value) -> Value:
    """vcvtneps2bf16, for 16 lanes. Subnormals count as zero."""
    return x.function.call("llvm.x86.avx512bf16.cvtneps2bf16.512", Type("bfloat", 16, 16), x).view(U16)


def has_subnormals(x: Value) -> Value:
    """vfpclassps, for 16 lanes."""
    f = x.function
    lanes = f.call("llvm.x86.avx512.fpclass.ps.512", BOOL[16], x, f.constant(I32, 0x20))
    return f.emit(U16, f"bitcast {lanes} to {U16}").differs(0)


def look_up(table: Value, indices: Value) -> Value:
    """vpermps or NEON's tbl, in a vector of 16 floats. Only the lowest four bits of an index count."""
    f, lanes = indices.function, indices.lanes
    parts = [table.shuffle(range(first, first + lanes)) for first in range(0, 16, lanes)]
    if lanes == 4:
        places = (indices & 15) * 0x04040404 + 0x03020100
        return f.call("llvm.aarch64.neon.tbl4.v16i8", I8[16], *(x.view(I8) for x in (*parts, places))).view(
            F32
        )
    name = "llvm.x86.avx512.permvar.sf.512" if lanes == 16 else "llvm.x86.avx2.permps"
    low, *high = (f.call(name, F32[lanes], part, indices) for part in parts)
    return (indices.view(I32) << 28 < 0).where(high[0], low) if high else low


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """pshufb, or with 16 lanes NEON's tbl, in a table of 16 bytes."""
    f, lanes = indices.function, indices.lanes
    name = {16: "aarch64.neon.tbl1.v16i8", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}[lanes]
    return f.call(f"llvm.{name}", I8[lanes], f.vector(I8, [*table] * (lanes // 16)), indices)


def configure_tiles(f: Function, shapes: Sequence[tuple[int, int]] = ((16, 64),) * 8) -> None:
    """Gives each of AMX's eight tiles its rows, and the bytes of a row."""
    palette, rows = [1] + [0] * 15, [count for count, _ in shapes] + [0] * 8
    row_bytes = [byte for _, size in shapes for byte in (size, 0)] + [0] * 16
    configuration = f.stack(64)
    configuration.store(f.vector(I8, palette + row_bytes + rows))
    f.call("llvm.x86.ldtilecfg", VOID, configuration)


def release_tiles(f: Function) -> None:
    f.call("llvm.x86.tilerelease")


def zero_tile(f: Function, tile: int) -> None:
    f.call("llvm.x86.tilezero", VOID, f.constant(I8, tile))


def load_tile(f: Function, tile: int, address: Value, stride: Value | int, streaming: bool = False) -> None:
    """With `streaming`, the data is the first to leave the L1 cache."""
    name = "tileloaddt164" if streaming else "tileloadd64"
    f.call(f"llvm.x86.{name}", VOID, f.constant(I8, tile), address, stride)


def store_tile(f: Function, tile: int, address: Value, stride: Value | int) -> None:
    f.call("llvm.x86.tilestored64", VOID, f.constant(I8, tile), address, stride)


def multiply_tiles(f: Function, instruction: str, sums: int, a: int, b: int) -> None:
    """`sums += a @ b`, by tdpbf16ps or, for signed and unsigned bytes, tdpb[su][su]d."""
    f.call(f"llvm.x86.{instruction}", VOID, *(f.constant(I8, tile) for tile in (sums, a, b)))
