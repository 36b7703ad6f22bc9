"""The blocked product's loop nest, for one MC by NC block of the output:

    for each KC of K:                   pack KC x NC of b, which stays in the L2 cache
        for each MR rows:               pack MR x KC of a if need be, which stays in the L1 cache
            for each NR columns:        micro-kernel
            after the last KC:          epilogue, on MR x NC sums

Each task packs for itself, so threads never wait for one another.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...._runtime.ir import BOOL, I64, POINTER, U8, VOID, Function, Module, Value, Variable
from .. import grid, kernel
from ..codegen import instructions
from ..codegen.terms import Terms, TermsSpec
from ..codegen.units import AMX_WORDS
from ..elementwise import epilogue
from ..grid import Block
from ..isa import Isa
from ..kernel import unravel
from . import amx, decoding, microkernel, packing
from .lookahead import Lookahead
from .microkernel import StripVariant
from .spec import Design, RegisterTile, Sizes

_LONG_RUN_BYTES = 4096  # along rows of `a` as long as this, the hardware prefetches better


class BlockedSpec(NamedTuple):
    isa: Isa
    design: Design
    terms: TermsSpec

    def write(self) -> Module:
        return _Nest(self).module


class _Pass(NamedTuple):
    """One pass over a block of the output, which adds up to KC terms to each sum."""

    a: Value  # at the block's first row
    b: Value  # at the block's first column, or packed
    a_k_stride: Value
    b_k_stride: Value
    ks: Value
    sums: Value
    corrections: Value
    is_first: Value
    is_last: Value  # of its part of b
    is_last_part: Value


class _Strip(NamedTuple):
    """Up to MR rows of a block, in one pass."""

    row: Value
    rows: Value
    columns: Value
    a: Value  # packed or in place
    a_stride: Value
    a_k_stride: Value
    next_a: Value
    sums_offset: Value
    out: Value
    direct: Value  # how many of its columns go straight to `out`


class _Span(NamedTuple):
    """Columns of a block that one call of a micro-kernel covers."""

    column: Value
    columns: Value
    b: Value
    b_tile_stride: Value
    vectors: int  # in a tile
    masked: bool


class _Nest:
    def __init__(self, spec: BlockedSpec) -> None:
        self.module, self.design, self.unit = Module(), spec.design, spec.design.unit
        self.f, self.parameters, self.workspace, task = kernel.begin(self.module)
        f, design = self.f, self.design
        self.pack_a = packing.packer_of_a(self.module, design)
        self.pack_b = (
            packing.packer_of_b(self.module, design)
            if design.feed == "packed" and not design.b.blocks
            else None
        )
        self.microkernels: dict[StripVariant, Function] = {}
        self.null = f.constant(POINTER, 0)

        blocks = grid.narrowed(f, self.parameters, task)
        self.sizes = Sizes(*self.parameters.words(len(Sizes._fields)))
        self.terms = Terms(self.parameters, spec.terms)
        self.lookahead = Lookahead(design, self.terms)
        self.out = self.parameters.view(spec.terms.batch_rank + 2)
        self.decoder = design.b.blocks and decoding.Decoder(self.module, design, self.parameters, self.terms)
        if self.unit.name == "amx":
            instructions.configure_tiles(f)
        for block in self.lower_parts(blocks) if design.skips_upper else blocks:
            for this in self.passes(block):
                for strip in self.strips(block, this):
                    self.multiply_strip(this, strip)
                    with f.when(this.is_last & this.is_last_part & (strip.direct < strip.columns)):
                        self.finish_strip(block, strip)
        if self.unit.name == "amx":
            instructions.release_tiles(f)

    def lower_parts(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Each block without the rows and columns that lie wholly above the diagonal."""
        for block in blocks:
            above = (block.column - block.row).at_least(0)
            with self.f.when(above < block.rows):
                columns = self.columns_for(block, block.rows)
                yield block._replace(row=block.row + above, rows=block.rows - above, columns=columns)

    def columns_for(self, block: Block, rows: Value) -> Value:
        """How many of a block's columns are computed for its first rows."""
        if not self.design.skips_upper:
            return block.columns
        return (block.row + rows - block.column).rounded_up(self.unit.width).at_most(block.columns)

    def passes(self, block: Block) -> Iterator[_Pass]:
        f, sizes, terms = self.f, self.sizes, self.terms
        for term in terms.loop(block):
            for k in f.range(0, sizes.k, sizes.kc):
                ks, first, spacing = (sizes.k - k).at_most(sizes.kc), k, f.index(1)
                if self.design.spreads:
                    is_spread = k < sizes.k_spacing * sizes.kc
                    first, spacing = is_spread.where(k // sizes.kc, k), is_spread.where(sizes.k_spacing, 1)
                b, b_k_stride = term.b + first * terms.b_k_stride, spacing * terms.b_k_stride
                ends_k = (k + ks).equals(sizes.k)
                following = b + ((k + ks) * self.design.b.bits // 8 if self.decoder else ks * b_k_stride)
                next_b = ends_k.where(term.b + sizes.next_b, following)
                self.lookahead.begin_pass(block, ks, next_b, ~ends_k | sizes.next_b.differs(0))
                if self.decoder:
                    self.decoder.pack(block, term.part, k, ks, self.workspace, sizes)
                    b = self.workspace
                elif self.pack_b:
                    source = b, terms.b_column_stride, b_k_stride, block.columns, ks
                    f.call(self.pack_b, VOID, *source, self.workspace, sizes.b_tile_stride)
                    b = self.workspace
                yield _Pass(
                    a=term.a + first * terms.a_k_stride,
                    b=b,
                    a_k_stride=spacing * terms.a_k_stride,
                    b_k_stride=b_k_stride,
                    ks=ks,
                    sums=self.workspace + sizes.sums_offset + term.part * sizes.sums_part_stride,
                    corrections=self.corrections(block, b, b_k_stride, ks) if self.unit.flips else self.null,
                    is_first=term.is_first & k.equals(0),
                    is_last=term.is_last & ends_k,
                    is_last_part=term.part.equals(terms.spec.parts - 1),
                )

    def strips(self, block: Block, this: _Pass) -> Iterator[_Strip]:
        f, sizes, mr = self.f, self.sizes, self.design.tile.rows
        row_stride, packed = self.terms.a_row_stride, self.workspace + sizes.a_offset
        out = self.out.at(*unravel(block.item, self.terms.batch), block.row, block.column)
        packed_row = Variable(sizes.a_rows)
        following, lent = Variable(f.index(0)), self.design.lent_rows
        for _ in f.range(0, block.rows, mr):
            row = following.value
            a, rest = this.a + row * row_stride, block.rows - row
            rows = ((rest > mr) & (rest <= mr + lent)).where(mr - lent, rest.at_most(mr))
            following.value += rows
            columns = self.columns_for(block, row + rows)
            # Tiles that end inside a vector cannot be stored directly.
            ragged = (columns % self.unit.width).differs(0).where(columns % self.design.nr, 0)
            direct = (this.is_last & sizes.stores_directly.differs(0)).where(columns - ragged, 0)
            # AMX reads and writes whole tiles, so a partial one goes through workspace.
            is_partial = (rows % (AMX_WORDS if self.unit.name == "amx" else 1)).differs(0)
            packs = (sizes.packs_a | a.view(I64) & sizes.a_misalignment).differs(0) | is_partial
            with f.when(packs & (packed_row.value + rows > sizes.a_rows)):
                source = a, row_stride, this.a_k_stride, rest.at_most(sizes.a_rows), this.ks
                f.call(self.pack_a, VOID, *source, packed, sizes.a_stride)
                packed_row.value = f.index(0)
            next_a = a + row_stride * rows
            self.lookahead.begin_strip(this.ks, next_a, rest)
            yield _Strip(
                row=row,
                rows=rows,
                columns=columns,
                a=packs.where(packed + packed_row.value * sizes.a_stride, a),
                a_stride=packs.where(sizes.a_stride, row_stride),
                a_k_stride=packs.where(self.unit.a.size, this.a_k_stride),
                next_a=next_a,
                sums_offset=row * sizes.keeps_sums * sizes.sums_stride,
                out=out + row * self.out.strides[-2],
                direct=is_partial.where(0, direct),
            )
            packed_row.value += packs.where(rows, 0)

    def multiply_strip(self, this: _Pass, strip: _Strip) -> None:
        design, sizes, (out_stride, out_step) = self.design, self.sizes, self.out.strides[-2:]
        is_short = this.ks * design.a.dtype.size < _LONG_RUN_BYTES
        next_stride = is_short.where(self.terms.a_row_stride, 0) if design.a.order == "k" else self.f.index(0)
        next_a = next_stride.equals(0).where(strip.a, strip.next_a)
        if design.takes_a_by_columns:  # its columns are too many and too short for the hardware to follow
            is_in_place = sizes.packs_a.equals(0)
            next_a += is_in_place.where(self.terms.a.strides[-3], 0)
        sum_size, has_rows = self.unit.accumulator.size, (out_step > 0) & (out_step <= 16)
        for span in self.spans(this.b, strip.columns, strip.direct > 0):
            sums = this.sums + strip.sums_offset + span.column * sum_size
            out, goes_out = strip.out + span.column * out_step, span.column < strip.direct
            written = this.is_last.where(has_rows.where(out, self.null), this.is_first.where(sums, self.null))
            arguments = microkernel.Arguments(
                a=strip.a,
                b=span.b,
                target=goes_out.where(out, sums),
                earlier=this.is_first.where(self.null, sums),
                corrections=this.corrections + span.column * sum_size if self.unit.flips else self.null,
                cursor=self.lookahead.cursor,
                next_a=next_a,
                written=written,
                next_a_stride=next_stride,
                written_stride=this.is_last.where(out_stride, sizes.sums_stride),
                written_step=this.is_last.where(out_step, sum_size),
                a_stride=strip.a_stride,
                a_k_stride=strip.a_k_stride,
                b_k_stride=this.b_k_stride,
                b_row_ahead=self.terms.b_k_stride * sizes.rows_ahead,
                b_column_stride=self.terms.b_column_stride,
                b_tile_stride=span.b_tile_stride,
                target_stride=goes_out.where(out_stride, sizes.sums_stride),
                earlier_stride=sizes.sums_stride,
                ks=this.ks.rounded_up(design.k_step),
                rows=strip.rows,
                columns=span.columns,
            )
            self.multiply(span, arguments)

    def finish_strip(self, block: Block, strip: _Strip) -> None:
        sizes, row, column = self.sizes, block.row + strip.row, block.column + strip.direct
        sums = (
            self.workspace + sizes.sums_offset + strip.sums_offset + strip.direct * self.unit.accumulator.size
        )
        rest = Block(block.item, row, column, strip.rows, strip.columns - strip.direct)
        epilogue.call(self.parameters, rest, sums, sizes.sums_stride, sizes.sums_part_stride)

    def corrections(self, block: Block, b: Value, b_k_stride: Value, ks: Value) -> Value:
        """Flipping the top bit of a byte adds 0x80 to it, so multiply b by a row of 0x80, to subtract."""
        f, sizes = self.f, self.sizes
        row, corrections = self.workspace + sizes.a_offset, self.workspace + sizes.corrections_offset
        for k in f.range(0, ks, self.unit.vector_bytes):
            (row + k).store(f.constant(U8[self.unit.vector_bytes], 0x80))
        for span in self.spans(b, block.columns, f.constant(BOOL, 0)):
            target = corrections + span.column * self.unit.accumulator.size
            blank = microkernel.Arguments(*(f.constant(type, 0) for type in microkernel.PARAMETERS))
            arguments = blank._replace(
                a=row,
                b=span.b,
                target=target,
                cursor=self.lookahead.cursor,
                next_a=row,
                b_k_stride=b_k_stride,
                b_column_stride=self.terms.b_column_stride,
                b_tile_stride=span.b_tile_stride,
                ks=ks.rounded_up(self.design.k_step),
                rows=f.index(1),
                columns=span.columns,
            )
            self.multiply(span, arguments)
        return corrections

    def spans(self, b: Value, columns: Value, is_direct: Value) -> Iterator[_Span]:
        """The whole tiles of a strip, if it has any, and then the rest."""
        design, unit, column_stride = self.design, self.unit, self.terms.b_column_stride
        # Packed b, panels and the sums are padded to whole vectors; rows of b and the output are not.
        reach = columns if design.feed == "rows" else is_direct.where(columns, columns + (unit.width - 1))
        whole, edge_columns = reach - reach % design.nr, design.edge_vectors * unit.width
        tile_stride, edge_stride = column_stride * design.nr, column_stride * edge_columns
        if design.feed == "packed":
            tile_stride, edge_stride = self.sizes.b_tile_stride, self.f.index(edge_columns * unit.word_bytes)
        with self.f.when(whole > 0):
            yield _Span(self.f.index(0), whole, b, tile_stride, design.tile.vectors, masked=False)
        with self.f.when(whole < columns):
            edge = b + whole // design.nr * tile_stride
            yield _Span(whole, columns - whole, edge, edge_stride, design.edge_vectors, design.masks_edge)

    def multiply(self, span: _Span, arguments: microkernel.Arguments) -> None:
        """Call the lowest micro-kernel that covers the rows."""
        write = amx.write if self.unit.name == "amx" else microkernel.write
        chosen = self.null
        for height in self.design.heights:
            variant = StripVariant(RegisterTile(height, span.vectors), span.masked)
            if variant not in self.microkernels:
                self.microkernels[variant] = write(self.module, self.design, variant)
            chosen = (arguments.rows <= height).where(self.f.address_of(self.microkernels[variant]), chosen)
        self.f.call(chosen, VOID, *arguments)
