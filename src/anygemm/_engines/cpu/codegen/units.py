"""The ways to multiply and add: which types each takes, and the code for one step.

Operands come in words: `depth` consecutive elements along K, which one instruction multiplies pairwise
and adds to one sum. A vector of `b` holds one word from each of `width` columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ...._core.dtypes import BFLOAT16, BOOL, FLOAT8_MAX, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from ...._runtime.ir import U32, U64, Function, Type, Value
from ..isa import Isa
from . import instructions
from .convert import storage

AMX_WORDS = 16  # a tile has this many rows, of this many words


class Unit(NamedTuple):
    name: str
    a: DType  # what the operands are converted to
    b: DType
    accumulator: DType
    width: int
    depth: int = 1
    cycles: float = 0.5  # for one vector step, all its states included
    states: int = 1  # registers that one vector of sums needs until it is totalled
    temporaries: int = 0  # further registers that a step needs
    flips: bool = False  # `a` has the wrong signedness, so packing flips its top bit; see `blocked`
    arrangements: int = 1  # of each packed word of `a`; with more, elements are cut up: see `pieces`

    @property
    def k_multiple(self) -> int:
        return self.depth * (AMX_WORDS if self.name == "amx" else 1)

    @property
    def vector_bytes(self) -> int:
        return self.width * self.accumulator.size

    @property
    def word_bytes(self) -> int:
        return self.depth * self.a.size

    @property
    def packed_a_size(self) -> int:
        """The bytes that one element of `a` takes once it is packed."""
        return self.a.size if self.arrangements == 1 else 4 * self.arrangements

    @property
    def sums_type(self) -> Type:
        return storage(self.accumulator, self.width)

    @property
    def b_type(self) -> Type:
        return storage(self.b, self.width * self.depth)

    @property
    def amx_instruction(self) -> str:
        signs = "".join("s" if dtype is INT8 else "u" for dtype in (self.a, self.b))
        return "tdpbf16ps" if self.accumulator is FLOAT32 else f"tdpb{signs}d"

    def zero(self, f: Function) -> list[Value]:
        return [f.constant(self.sums_type, 0)] * self.states

    def broadcast(self, word: Value, state: int) -> Value:
        """The vector that state `state` multiplies `b` by, from the address of a word of `a`."""
        vector = storage(self.a, self.width * self.depth)
        if self.depth > 1:
            return word.load(U32).spread(self.width).view(vector.scalar)
        if self.name == "halves" and state:
            return word.load(U32[2]).shuffle([1, 0] * self.width).view(vector.scalar)
        return (word + state * vector.scalar.size).load(vector.scalar).spread(vector.lanes)

    def step(self, sums: Value, a: Value, b: Value, state: int = 0) -> Value:
        match self.name:
            case "madd":
                return sums + instructions.multiply_pairs(a, b)
            case "vnni":
                return instructions.dot_mixed_bytes(sums, *((b, a) if self.a.signed else (a, b)))
            case "sdot":
                return instructions.dot_like_bytes(sums, a, b)
            case "bf16":
                return instructions.dot_bfloat16(sums, a, b)
            case "halves" if state:
                return (sums.view(U32) + a.view(U32) * b.view(U32)).view(sums.type.scalar)
            case "halves":
                return sums + (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF)
        return sums | a & b if self.accumulator is BOOL else a.times_plus(b, sums)

    def total(self, states: Sequence[Value]) -> Value:
        if self.name == "halves":
            low_products, crossed = states[0], states[1].view(U64)
            return low_products + (crossed + (crossed >> 32) << 32).view(low_products.type.scalar)
        if self.accumulator.kind == "complex":
            # The states are re(a)·(re b, im b) and im(a)·(re b, im b).
            lanes = range(2 * self.width)
            direct, crossed = states[0], states[1].shuffle(lane ^ 1 for lane in lanes)
            return (direct - crossed).shuffle(
                (lane + lane % 2 * len(lanes) for lane in lanes), direct + crossed
            )
        return states[0]

    def combine(self, first: Value, second: Value) -> Value:
        return first | second if self.accumulator is BOOL else first + second


@cache
def available(isa: Isa, a: DType, b: DType, accumulator: DType) -> tuple[Unit, ...]:
    """The units that can multiply these types exactly, best first. The plain one is always last."""
    width = min(isa.vector_bytes // accumulator.size, 32)  # transposing 64 by 64 takes too long to compile
    of_bytes = accumulator is INT32 and a.size == b.size == 1
    of_bfloat16 = accumulator is FLOAT32 and all(map(_fits_bfloat16, (a, b)))
    a_byte, b_byte = (INT8 if dtype.signed else UINT8 for dtype in (a, b))
    found = []
    for name in isa.units:
        if name == "amx" and of_bytes:
            found.append(Unit(name, a_byte, b_byte, accumulator, width, 4, cycles=1 / 16))
        elif name in ("amx", "bf16") and of_bfloat16:
            # Intel's processors, the ones with AMX, issue vdpbf16ps at a quarter of the rate of an FMA.
            cycles = 1 / 16 if name == "amx" else 2.0 if "amx" in isa.units else 0.5
            found.append(Unit(name, BFLOAT16, BFLOAT16, accumulator, width, 2, cycles))
        elif name in ("vnni", "sdot") and of_bytes:
            wanted = b_byte if name == "sdot" else UINT8 if b_byte.signed else INT8
            found.append(Unit(name, wanted, b_byte, accumulator, width, 4, flips=wanted is not a_byte))
        elif name == "madd" and of_bytes:
            found.append(Unit(name, INT16, INT16, accumulator, width, 2, cycles=0.7, temporaries=1))
        elif name == "halves" and accumulator.kind == "int" and accumulator.size == 8:
            # With no 64-bit multiply, the low products and the crossed ones are summed apart.
            found.append(Unit(name, accumulator, accumulator, accumulator, width, 1, 1.4, 2, temporaries=1))
    states = 2 if accumulator.kind == "complex" else 1
    fused = accumulator.kind in ("float", "complex") and isa.name not in ("sse2", "generic")
    cycles = states * (0.5 if fused else 2.0 if accumulator.size == 8 else 1.0)
    plain = Unit("plain", accumulator, accumulator, accumulator, width, 1, cycles, states, int(not fused))
    return (*found, plain)


def in_pieces(isa: Isa, a: DType, b: DType, accumulator: DType) -> tuple[Unit, ...]:
    """The unit that multiplies these types on AMX though they are too wide for it, if there is one."""
    if "amx" not in isa.units or available(isa, a, b, accumulator)[0].name == "amx":
        return ()
    if accumulator.kind == "int" and accumulator.size >= 4:
        count = accumulator.size
    elif accumulator is FLOAT32 and all(dtype is FLOAT16 or dtype.size == 1 for dtype in (a, b)):
        count = 2
    else:
        return ()
    width = isa.vector_bytes // accumulator.size
    return (Unit("amx", accumulator, accumulator, accumulator, width, cycles=count / 16, arrangements=count),)


def _fits_bfloat16(dtype: DType) -> bool:
    return dtype in (BFLOAT16, INT8, UINT8, BOOL) or dtype in FLOAT8_MAX
