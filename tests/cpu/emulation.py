"""Runs the kernels of an x86 level that the host lacks, with its special instructions written in plain IR.

Vectors of any width compile for any processor, so everything else is the code that the real level runs.
"""

import operator

from anygemm._engines.cpu import isa
from anygemm._engines.cpu.codegen import instructions
from anygemm._engines.cpu.codegen.shuffles import deal, fold
from anygemm._runtime.ir import F32, I8, I16, I32, I64, U8, U16, U32

TILE_BYTES = 1024


def emulated(monkeypatch, row):
    """A row like `row` that the host can run, on one thread."""
    for function in (
        multiply_pairs,
        multiply_byte_pairs,
        dot_mixed_bytes,
        dot_bfloat16,
        look_up,
        look_up_bytes,
        *ROUNDING,
        *TILE_FUNCTIONS,
    ):
        monkeypatch.setattr(instructions, function.__name__, function)
    host = isa.runnable()[0]
    return row._replace(
        name=f"emulated-{row.name}",
        architecture="",  # any: its vectors are not the host's registers
        features=host.features,
        converts_half=host.converts_half,
    )


def _pieces(vector, element):
    """The elements of each 32-bit word, widened."""
    words = vector.view(I32 if element.kind == "int" else U32)
    return [(words << shift >> 32 - element.bits).view(I32) for shift in range(0, 32, element.bits)]


def _dot(sums, a, b, a_type, b_type):
    return sum((x * y for x, y in zip(_pieces(a, a_type), _pieces(b, b_type), strict=True)), sums)


def multiply_pairs(a, b):
    return _dot(0, a, b, I16, I16)


def multiply_byte_pairs(unsigned, signed):
    products = unsigned.view(U8).to(I32) * signed.to(I32)
    return operator.add(*deal(products, 2)).at_least(-(2**15)).at_most(2**15 - 1).to(I16)


def dot_mixed_bytes(sums, unsigned, signed):
    return _dot(sums, unsigned, signed, U8, I8)


def dot_bfloat16(sums, a, b):
    for x, y in zip(_pieces(a, U16), _pieces(b, U16), strict=True):
        sums += (x << 16).view(F32) * (y << 16).view(F32)
    return sums


def look_up(table, indices):
    found = indices.to(F32)
    for index in range(16):
        found = (indices & 15).equals(index).where(table.lane(index).spread(indices.lanes), found)
    return found


def look_up_bytes(table, indices):
    found = indices
    for index, value in enumerate(table):
        found = indices.equals(index).where(value, found)
    return found


def _is_subnormal(x):
    return (abs(x) < 2.0**-126) & (x.view(U32) << 1).differs(0)


def round_to_bfloat16(x):
    bits = _is_subnormal(x).where(x.view(U32) & 1 << 31, x.view(U32))
    return (x.is_nan().where(bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(U16)


def has_subnormals(x):
    return fold(_is_subnormal(x), operator.or_).lane(0)


ROUNDING = round_to_bfloat16, has_subnormals


def _tile(f, tile):
    """No tile outlives the function that fills it."""
    if not hasattr(f, "tiles"):
        f.tiles = f.stack(8 * TILE_BYTES)
    return f.tiles + tile * TILE_BYTES


def _shapes(f):
    """The rows of each tile and their bytes, which all of a module's functions share."""
    if not hasattr(f.module, "tile_shapes"):
        f.module.tile_shapes = f.module.function("tile_shape", I64, result=I64)
    return f.module.tile_shapes


def _shape(f, tile):
    return tuple(f.call(_shapes(f), I64, 2 * tile + axis) for axis in (0, 1))


def _copy_rows(f, tile, source, source_stride, target, target_stride):
    rows, row_bytes = _shape(f, tile)
    for row in f.range(rows):
        for byte in f.range(0, row_bytes, 16):
            (target + row * target_stride + byte).store((source + row * source_stride + byte).load(U32[4]))


def configure_tiles(f, shapes=((16, 64),) * 8):
    answer = _shapes(f)
    for index, number in enumerate(number for shape in shapes for number in shape):
        with answer.when(answer.arguments[0].equals(index)):
            answer.return_(number)


def release_tiles(f):
    pass


def zero_tile(f, tile):
    _tile(f, tile).store(f.constant(U32[256], 0))


def load_tile(f, tile, address, stride, streaming=False):
    _copy_rows(f, tile, address, stride, _tile(f, tile), 64)


def store_tile(f, tile, address, stride):
    _copy_rows(f, tile, _tile(f, tile), 64, address, stride)


def multiply_tiles(f, instruction, sums, a, b):
    for row in f.range(0, TILE_BYTES, 64):
        for word in f.range(_shape(f, b)[0]):
            cell = _tile(f, sums) + row
            left = (_tile(f, a) + row + word * 4).load(U32).spread(16)
            right = (_tile(f, b) + word * 64).load(U32[16])
            if instruction == "tdpbf16ps":
                cell.store(dot_bfloat16(cell.load(F32[16]), left, right))
            else:
                types = [I8 if letter == "s" else U8 for letter in instruction[4:6]]
                cell.store(_dot(cell.load(I32[16]), left, right, *types))


TILE_FUNCTIONS = (configure_tiles, release_tiles, zero_tile, load_tile, store_tile, multiply_tiles)
