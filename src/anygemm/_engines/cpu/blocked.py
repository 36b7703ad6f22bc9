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

from ..._runtime.ir import POINTER, U8, VOID, Function, Module, Value
from . import amx, epilogue, grid, instructions, kernel, microkernel, packing
from .blocked_spec import Layout, Sizes, Tile
from .grid import Block
from .isa import Isa
from .kernel import unravel
from .terms import Terms, TermsSpec


class BlockedSpec(NamedTuple):
    layout: Layout
    terms: TermsSpec

    @property
    def isa(self) -> Isa:
        return self.layout.isa

    def write(self) -> Module:
        return _Nest(self).module


class _Pass(NamedTuple):
    """One KC of K, over a block."""

    a: Value  # at the block's first row
    b: Value  # at the block's first column, or packed
    b_k_stride: Value
    b_column_stride: Value
    ks: Value
    sums: Value
    is_first: Value
    is_last: Value


class _Nest:
    def __init__(self, spec: BlockedSpec) -> None:
        self.module, self.layout, self.unit = Module(), spec.layout, spec.layout.unit
        self.f, self.parameters, self.workspace, task = kernel.begin(self.module)
        f, layout = self.f, self.layout
        self.pack_a = packing.packer_of_a(self.module, layout)
        self.pack_b = packing.packer_of_b(self.module, layout) if layout.feed == "packed" else None
        self.microkernels: dict[tuple[Tile, bool], Function] = {}
        self.null = f.constant(POINTER, 0)

        blocks = grid.blocks(f, self.parameters, task)
        self.sizes = Sizes(*self.parameters.words(len(Sizes._fields)))
        self.terms = Terms(self.parameters, spec.terms)
        self.out = self.parameters.view(spec.terms.batch_rank + 2)
        if self.unit.name == "amx":
            instructions.configure_tiles(f)
        for block in blocks:
            out = self.out.at(*unravel(block.item, self.terms.batch), block.row, block.column)
            for this_pass in self.passes(block):
                self.strips(block, this_pass, out)
        if self.unit.name == "amx":
            instructions.release_tiles(f)

    def passes(self, block: Block) -> Iterator[_Pass]:
        f, sizes, terms = self.f, self.sizes, self.terms
        for term in terms.loop(block):
            for k in f.range(0, sizes.k, sizes.kc):
                ks = (sizes.k - k).at_most(sizes.kc)
                b, k_stride, column_stride = (
                    term.b + k * terms.b_k_stride,
                    terms.b_k_stride,
                    terms.b_column_stride,
                )
                if self.pack_b:
                    source = b, column_stride, k_stride, block.columns, ks
                    f.call(self.pack_b, VOID, *source, self.workspace, sizes.b_tile_stride)
                    b = self.workspace
                sums = self.workspace + sizes.sums_offset + term.part * sizes.sums_part_stride
                ends = term.is_first & k.equals(0), term.is_last & (k + ks).equals(sizes.k)
                yield _Pass(term.a + k * terms.a_k_stride, b, k_stride, column_stride, ks, sums, *ends)

    def strips(self, block: Block, this: _Pass, out: Value) -> None:
        f, sizes, mr = self.f, self.sizes, self.layout.tile.rows
        row_stride, packed = self.terms.a_row_stride, self.workspace + sizes.a_offset
        corrections = self.corrections(block, this) if self.unit.flips else self.null
        packs = sizes.a_rows > 0
        # A last tile that ends inside a vector cannot be stored directly.
        is_direct = this.is_last & sizes.stores_directly.differs(0)
        direct_columns = block.columns - (block.columns % self.unit.width).differs(0).where(
            block.columns % self.layout.nr, 0
        )
        direct_columns = is_direct.where(direct_columns, 0)

        group_rows = packs.where(sizes.a_rows, block.rows)
        for group in f.range(0, block.rows, group_rows):
            end = (group + group_rows).at_most(block.rows)
            with f.when(packs):
                source = this.a + group * row_stride, row_stride, self.terms.a_k_stride, end - group, this.ks
                f.call(self.pack_a, VOID, *source, packed, sizes.a_stride)
            a, a_stride = packs.where(packed, this.a), packs.where(sizes.a_stride, row_stride)
            for row in f.range(group, end, mr):
                rows, sums = (end - row).at_most(mr), this.sums + row * sizes.keeps_sums * sizes.sums_stride
                strip, following = a + (row - group) * a_stride, this.a + (row + mr) * row_stride
                for column, at_edge in self.tiles(block.columns):
                    offset, direct = column * self.unit.accumulator.size, column < direct_columns
                    ahead = (column // self.layout.nr * microkernel.rows_ahead(self.layout)).at_most(
                        mr - microkernel.rows_ahead(self.layout)
                    )
                    arguments = microkernel.Arguments(
                        a=strip,
                        b=self.b_at(this, column),
                        target=direct.where(out + row * self.out.strides[-2], sums) + offset,
                        earlier=this.is_first.where(self.null, sums + offset),
                        corrections=corrections + offset if self.unit.flips else self.null,
                        ahead=following + ahead * row_stride if self.layout.a.order == "k" else strip,
                        ahead_stride=row_stride,
                        a_stride=a_stride,
                        b_k_stride=this.b_k_stride,
                        b_column_stride=this.b_column_stride,
                        target_stride=direct.where(self.out.strides[-2], sizes.sums_stride),
                        earlier_stride=sizes.sums_stride,
                        ks=self.padded(this.ks),
                        rows=rows,
                        columns=block.columns - column,
                    )
                    self.multiply(arguments, at_edge)
                with f.when(this.is_last & self.terms.is_last_part & (direct_columns < block.columns)):
                    rest = Block(
                        block.item,
                        block.row + row,
                        block.column + direct_columns,
                        rows,
                        block.columns - direct_columns,
                    )
                    first = (
                        self.workspace
                        + sizes.sums_offset
                        + (
                            row * sizes.keeps_sums * sizes.sums_stride
                            + direct_columns * self.unit.accumulator.size
                        )
                    )
                    epilogue.call(self.parameters, rest, first, sizes.sums_stride, sizes.sums_part_stride)

    def corrections(self, block: Block, this: _Pass) -> Value:
        """Flipping the top bit of a byte adds 0x80 to it, so multiply b by a row of 0x80, to subtract."""
        f, sizes = self.f, self.sizes
        row, corrections = self.workspace + sizes.a_offset, self.workspace + sizes.corrections_offset
        for k in f.range(0, this.ks, self.unit.vector_bytes):
            (row + k).store(f.constant(U8[self.unit.vector_bytes], 0x80))
        zero, null = f.index(0), self.null
        for column, at_edge in self.tiles(block.columns):
            pointers = (
                row,
                self.b_at(this, column),
                corrections + column * self.unit.accumulator.size,
                null,
                null,
                row,
            )
            strides = zero, zero, this.b_k_stride, this.b_column_stride, zero, zero
            counts = self.padded(this.ks), f.index(1), block.columns - column
            self.multiply(microkernel.Arguments(*pointers, *strides, *counts), at_edge)
        return corrections

    def tiles(self, columns: Value) -> Iterator[tuple[Value, bool]]:
        """A loop over the tiles of a strip, and whether each is at the edge."""
        layout = self.layout
        # Packed b and panels are padded to whole vectors.
        reach = columns if layout.feed == "rows" else columns + (self.unit.width - 1)
        whole = reach - reach % layout.nr
        for column in self.f.range(0, whole, layout.nr):
            yield column, False
        if layout.tile.vectors > 1 or layout.feed == "rows":
            for column in self.f.range(whole, columns, layout.edge_vectors * self.unit.width):
                yield column, True

    def b_at(self, this: _Pass, column: Value) -> Value:
        if self.layout.feed != "packed":
            return this.b + column * this.b_column_stride
        nr = self.layout.nr
        return this.b + column // nr * self.sizes.b_tile_stride + column % nr * self.unit.word_bytes

    def padded(self, ks: Value) -> Value:
        return ks + (self.layout.k_step - 1) & -self.layout.k_step

    def multiply(self, arguments: microkernel.Arguments, at_edge: bool) -> None:
        """Call the lowest micro-kernel that covers the rows."""
        layout, write = self.layout, amx.write if self.unit.name == "amx" else microkernel.write
        chosen = None
        for height in layout.heights:
            key = Tile(height, layout.edge_vectors if at_edge else layout.tile.vectors), at_edge
            if key not in self.microkernels:
                self.microkernels[key] = write(self.module, layout, *key)
            entry = self.f.address_of(self.microkernels[key])
            chosen = entry if chosen is None else (arguments.rows <= height).where(entry, chosen)
        assert chosen is not None
        self.f.call(chosen, VOID, *arguments)
