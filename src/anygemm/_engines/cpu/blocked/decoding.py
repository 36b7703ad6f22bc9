"""Code that packs a block of quantised weights, and decodes them as it does."""

from __future__ import annotations

from collections.abc import Sequence

from ...._core.blocks import Blocks
from ...._core.dtypes import BFLOAT16
from ...._core.problem import Problem, product_of
from ...._runtime.ir import F32, I64, POINTER, U32, VOID, Module, Value, Variable
from ..codegen import codes, instructions, pieces
from ..codegen.codes import Columns
from ..codegen.convert import decode, encode
from ..codegen.shuffles import interleave
from ..codegen.terms import Terms
from ..grid import Block
from ..kernel import Frame, Parameters, unravel
from .spec import Design, Sizes

TERMS_AT_ONCE = 16  # which must lie in one block


def words(problem: Problem, frame: Frame) -> list[int]:
    """The parameters that `Decoder` reads."""
    product, encoding = product_of(problem), problem.encoding
    if not isinstance(encoding, Blocks):
        return []
    views = [view for part in product.factors[1:] for view in part.views]
    return [encoding.size, encoding.numbers_in_a_row("scales", product.k), *frame.words(views)]


class Decoder:
    """Writes the loop nest's part of decoding."""

    def __init__(self, module: Module, design: Design, parameters: Parameters, terms: Terms) -> None:
        assert design.b.blocks
        self.design, self.terms, self.encoding = design, terms, design.b.blocks
        self.pack_vector = _VectorPacker(module, design, self.encoding).f
        self.size, self.blocks = parameters.words(2)
        self.parts = [
            [parameters.view(terms.spec.batch_rank + 2) for _ in self.encoding.names]
            for _ in range(terms.spec.parts)
        ]

    def pack(
        self, block: Block, part: Value, k: Value, ks: Value, target: Value, sizes: Sizes[Value]
    ) -> None:
        f, unit, nr = self.terms.f, self.design.unit, self.design.nr
        item, columns = unravel(block.item, self.terms.batch), Columns.room(f, self.encoding, unit.width)
        starts, strides = [x.at(*item) for x in self.parts[0]], [x.strides[-1] for x in self.parts[0]]
        for number, sections in enumerate(self.parts[1:], 1):
            starts = [
                part.equals(number).where(x.at(*item), y) for x, y in zip(sections, starts, strict=True)
            ]
        for column in f.range(0, block.columns, unit.width):
            last = block.column + block.columns - 1
            columns.fill(self.design.isa, unit.width, starts, strides, block.column + column, last)
            tile = target + column // nr * sizes.b_tile_stride + column % nr * unit.word_bytes
            ahead = strides[0] * unit.width
            f.call(self.pack_vector, VOID, columns.table, tile, k, ks, self.size, self.blocks, ahead)


class _VectorPacker:
    """Packs one vector of columns. It keeps a square of their codes, and one of their scales, transposed."""

    def __init__(self, module: Module, design: Design, encoding: Blocks) -> None:
        self.design, self.encoding, self.unit = design, encoding, design.unit
        isa, lanes, halves = design.isa, design.unit.width, encoding.codes_in_a_byte
        levels, size = codes.float_levels(encoding), isa.vector_bytes
        fold = codes.write_folding(module, isa, encoding, levels, lanes)
        self.f = f = module.function("pack_b", POINTER, POINTER, *[I64] * 5)
        table, self.target, first, ks, block_size, blocks, ahead = f.arguments
        columns, kinds = Columns(table, encoding), 1 + codes.has_offsets(encoding)
        square, folded = f.stack(lanes * size), f.stack(lanes * kinds * size)
        first_byte, first_block, end = Variable(f.index(-size)), first // block_size, first + ks
        for block in f.range(first_block, (end - 1) // block_size + 1):
            with f.when(block.equals(first_block) | (block % lanes).equals(0)):
                f.call(fold, VOID, table, block & -lanes, blocks, folded)
            scale, *offsets = (
                (folded + (block % lanes * kinds + i) * size).load(F32[lanes]) for i in range(kinds)
            )
            offset = offsets[0] if offsets else scale * (-encoding.zero * levels.factor)
            start, shift = block * block_size, (block % halves * 4).to(U32)
            for k in f.range(start.at_least(first), (start + block_size).at_most(end), TERMS_AT_ONCE):
                byte = block // halves * block_size + (k - start)
                with f.when((byte < first_byte.value) | (byte >= first_byte.value + size)):
                    first_byte.value = byte
                    for index, word in enumerate(columns.words(lanes, byte)):
                        (square + index * size).store(word)
                        (columns.source(byte, index) + ahead).prefetch(2)
                for term in range(0, TERMS_AT_ONCE, 4):
                    word = (square + (byte - first_byte.value + term) * lanes).load(U32[lanes]) >> shift
                    numbers = [codes.numbers_of(isa, encoding, word >> 8 * i) for i in range(4)]
                    self.put(k - first + term, [x.times_plus(scale, offset) for x in numbers])
        # The padding's weights could overflow, and infinity times 0 is NaN.
        for k in f.range(ks, ks.rounded_up(design.k_step)):
            address, kept = (
                self.word(k - k % self.unit.depth),
                (k % self.unit.depth).equals(0).where(0, 0xFFFF),
            )
            address.store(address.load(U32[lanes]) & kept.to(U32))

    def word(self, k: Value) -> Value:
        return self.target + k * (self.design.nr * self.unit.b.size)

    def put(self, k: Value, weights: Sequence[Value]) -> None:
        """Joins neighbouring weights along K. For a narrow unit they are rounded to the type of `a`."""
        unit, dtype, isa = self.unit, self.design.b.dtype, self.design.isa
        if unit.b is BFLOAT16:
            weights = [instructions.round_to_bfloat16(x) for x in weights]
        elif unit.arrangements > 1:
            weights = [pieces.of_b(decode(encode(x, dtype, isa), dtype, isa)) for x in weights]
        for index in range(0, len(weights), unit.depth):
            self.word(k + index).store(interleave(weights[index : index + unit.depth]))
