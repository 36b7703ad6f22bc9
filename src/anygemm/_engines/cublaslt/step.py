"""One product on cuBLASLt. The library is column-major, so it is asked for `out.T = b.T @ a.T`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof, c_int, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, DType
from ..._core.errors import UnsupportedError
from ..._core.problem import Device
from ..._core.protocols import Launch, Resizer
from ..._core.view import View
from ..._runtime.cuda.calls import STREAM, Blank, NativeCalls, launch_of
from ..._runtime.cuda.launcher_code import LaunchField
from . import bindings
from .affine import Affine
from .bindings import (
    AlgorithmAttribute,
    Candidate,
    Descriptor,
    LayoutAttribute,
    MatmulAttribute,
    PreferenceAttribute,
)
from .matrices import alignment, as_stored, is_row_major, pitch

CANDIDATES = 8
_FAULTY_SPLITTER = 66  # on Hopper, from 12.6 U2 to 13.4 U1, wrong when its split count does not divide K
_LAYOUTS_AND_ALGORITHM = (4, 6, 9, 11, 12)  # their positions among the arguments of cublasLtMatmul

_fail = partial(bindings.check, name="Matmul")


def rows_to_ask_about(m: int, choice_for: Callable[[int], object]) -> int:
    """The M for which to query the library's heuristic, so that neighbouring values share an answer.

    It is the end of a short span around `m`, if both ends get the same algorithm, and otherwise `m`. The ends
    are odd, as the choice for a round size can be a fifth slower for its neighbours.
    """
    span = min(max(1 << m.bit_length() >> 5, 8), 64)
    while m % span:
        start = m - m % span
        if choice_for(start + 1) == choice_for(start + span - 1):
            return start + span - 1
        span //= 2
    return m


class MatmulStep(NamedTuple):
    device: Device
    a: View
    b: View
    target: Affine
    accumulator: DType
    tf32: bool
    workspace: View
    rank: int  # in the heuristic's list; the last stands in for any that it lacks

    @property
    def description(self) -> str:
        terms = [name for name in ("c", "bias") if getattr(self.target, name)]
        types = "TF32" if self.tf32 else f"{self.a.dtype} by {self.b.dtype}"
        return f"cuBLASLt product of {types}, candidate {self.rank}" + "".join(f", plus {t}" for t in terms)

    @property
    def can_drop_rows(self) -> bool:
        return self.a.dtype.bits > 8  # the 8-bit kernels take only round sizes

    def load(self) -> Launch:
        layouts = self._layouts()
        return self._launcher()(layouts, self._candidate(layouts))

    def load_resizer(self) -> Resizer:
        """Makes launches for any smaller M. Neighbouring values share a query of the slow heuristic."""
        launcher, operation, (b, a, c, d) = self._launcher(), self._operation(), self._matrices()
        b_layout, most, room = self._layout(b), self.a.shape[-2], self.workspace.stored_bytes
        a_layout, c_layout, d_layout = (self._layout_by_rows(view) for view in (a, c, d))

        @cache
        def candidate_for(rows: int) -> Candidate:
            step = self._with_rows(rows)
            return step._candidate(step._layouts())

        def resized(m: int) -> Launch:
            rows = m if m == most else rows_to_ask_about(m, lambda x: bytes(candidate_for(x).algorithm))
            candidate = candidate_for(rows)
            of_out = d_layout(m)
            layouts = [b_layout, a_layout(m), of_out if c is d else c_layout(m), of_out]
            needed = bindings.needed_workspace(self.device.ordinal, [operation, *layouts], candidate)
            if needed is None or needed > room:
                return self._with_rows(m).load()
            return launcher(layouts, candidate)

        return resized

    def _with_rows(self, m: int) -> MatmulStep:
        target = self.target
        out, c, bias = (view and view.sliced(-2, 0, m) for view in (target.out, target.c, target.bias))
        assert out
        return self._replace(a=self.a.sliced(-2, 0, m), target=target._replace(out=out, c=c, bias=bias))

    def _launcher(self) -> Callable[[Sequence[Descriptor], Candidate], Launch]:
        calls, ordinal, target = NativeCalls(), self.device.ordinal, self.target
        operation = self._add_operation(calls)
        alpha, beta = (Blank.in_frame(calls.add_bytes(self._scale(x))) for x in (target.alpha, target.beta))
        handle, later = bindings.handle(ordinal).value or 0, 0
        starts = [
            calls.add_call(
                bindings.library(), "cublasLtMatmul", handle, operation,
                alpha, b, later, a, later, beta, c, later, d, later, later,
                Blank.start_of(self.workspace), self.workspace.stored_bytes, STREAM,
            )
            for b, a, c, d in self._matrices_of_calls()
        ]  # fmt: skip
        template = calls.job(ordinal)

        def launch_with(layouts: Sequence[Descriptor], candidate: Candidate) -> Launch:
            job, addresses = template.copy(), [*(x.address for x in layouts), addressof(candidate)]
            for start in starts:
                for argument, address in zip(_LAYOUTS_AND_ALGORITHM, addresses, strict=True):
                    struct.pack_into("=q", job, LaunchField.FRAME + start + 8 * argument, address)
            return launch_of(job, _fail, layouts, candidate)

        return launch_with

    def _add_operation(self, calls: NativeCalls) -> Blank:
        """Adds calls that build the operation's descriptor anew for each launch, as it points to the bias."""
        library, size = bindings.library(), bindings.OPERATION_BYTES
        operation = Blank.in_frame(calls.add_bytes(bytes(size)))
        calls.add_call(library, "cublasLtMatmulDescInit_internal", operation, size, *self._types())
        values = [(name, calls.add_bytes(bytes(x)), sizeof(x)) for name, x in self._attributes().items()]
        if bias := self.target.bias:
            values.append((MatmulAttribute.BIAS_POINTER, calls.add_words(Blank.start_of(bias)), 8))
        for name, place, size in values:
            calls.add_call(
                library, "cublasLtMatmulDescSetAttribute", operation, name, Blank.in_frame(place), size
            )
        return operation

    def _matrices(self) -> tuple[View, View, View, View]:
        """The library's A, B, C and D, each as the row-major view of its memory."""
        b, a = self._b_as_stored(), as_stored(self.a)
        return b, a, self.target.c or self.target.out, self.target.out

    def _b_as_stored(self) -> View:
        """b as it lies in memory, read along K if it can be, since 8-bit factors require that."""
        return as_stored(self.b.transposed())

    def _batch_axis(self) -> int | None:
        """The batch axis that the library itself loops over."""
        batch = self.a.shape[:-2]
        return batch.index(max(batch)) if batch else None

    def _matrices_of_calls(self) -> Iterator[list[Blank]]:
        """Where A to D start, for each index of the other batch axes."""
        inner, matrices = self._batch_axis(), self._matrices()
        ranges = [range(1 if axis == inner else size) for axis, size in enumerate(self.a.shape[:-2])]
        for index in itertools.product(*ranges):
            offsets = (view.offset + sum(map(int.__mul__, index, view.strides)) for view in matrices)
            yield [Blank.start_of(x._replace(offset=at)) for x, at in zip(matrices, offsets, strict=True)]

    def _layouts(self) -> list[Descriptor]:
        return [self._layout(view) for view in self._matrices()]

    def _layout_by_rows(self, view: View) -> Callable[[int], Descriptor]:
        kind, columns = bindings.DATA_TYPES[view.dtype], c_uint64(view.shape[-1])
        leading = c_int64(pitch(view) // view.dtype.size)
        return lambda rows: Descriptor("MatrixLayout", kind, columns, c_uint64(rows), leading)

    def _layout(self, view: View) -> Descriptor:
        layout, size = self._layout_by_rows(view)(view.shape[-2]), view.dtype.size
        if (axis := self._batch_axis()) is not None:
            layout.set(LayoutAttribute.BATCH_COUNT, c_int(view.shape[axis]))
            layout.set(LayoutAttribute.BATCH_STRIDE, c_int64(view.strides[axis] // size))
        return layout

    def _types(self) -> tuple[int, int]:
        """The library's compute type, and the type of alpha and beta."""
        compute = bindings.COMPUTE_TF32 if self.tf32 else bindings.COMPUTE_TYPES[self.accumulator.real]
        return compute, bindings.DATA_TYPES[self.accumulator]

    def _attributes(self) -> dict[MatmulAttribute, Any]:
        return {
            MatmulAttribute.TRANSPOSE_A: c_int(is_row_major(self.b.transposed())),
            MatmulAttribute.TRANSPOSE_B: c_int(not is_row_major(self.a)),
            **({MatmulAttribute.EPILOGUE: c_uint32(bindings.EPILOGUE_BIAS)} if self.target.bias else {}),
        }

    def _operation(self) -> Descriptor:
        """A descriptor of the operation for the library's heuristic and checks. No launch uses it."""
        operation = Descriptor("MatmulDesc", *self._types())
        for name, value in self._attributes().items():
            operation.set(name, value)
        if bias := self.target.bias:  # the heuristic reads its alignment from this stand-in
            operation.set(MatmulAttribute.BIAS_POINTER, c_void_p((1 << 20) + alignment(bias)))
        return operation

    def _candidate(self, layouts: list[Descriptor]) -> Candidate:
        operands = [self._operation(), *layouts]
        # Any other reduction keeps a split sum in the output's type, or adds it in no fixed order.
        for reduction in (bindings.REDUCE_IN_COMPUTE_TYPE, bindings.REDUCE_NOTHING):
            descriptors = [*operands, self._preference(reduction)]
            for count in (self.rank + 1, 2 * CANDIDATES):  # a long list takes the library longer
                listed = bindings.heuristic(self.device.ordinal, descriptors, count)
                sound = [candidate for candidate in listed if self._make_sound(candidate, operands)]
                if len(sound) > self.rank:
                    return sound[self.rank]
            if sound:
                return sound[-1]
        raise UnsupportedError('cuBLASLt has no algorithm for this problem; engine="cuda" runs any')

    def _preference(self, reduction: int) -> Descriptor:
        preference = Descriptor("MatmulPreference")
        preference.set(PreferenceAttribute.WORKSPACE_BYTES, c_uint64(self.workspace.stored_bytes))
        preference.set(PreferenceAttribute.REDUCTION_MASK, c_uint32(reduction))
        needs_ieee = self.a.dtype.real is FLOAT32 and not self.tf32
        barred = bindings.GAUSSIAN_COMPLEX | bindings.TF32_INPUTS * needs_ieee
        preference.set(PreferenceAttribute.IMPLEMENTATION_MASK, c_uint64(~barred))
        for letter, view in zip("ABCD", self._matrices(), strict=True):
            preference.set(PreferenceAttribute[f"ALIGNMENT_{letter}"], c_uint32(alignment(view)))
        return preference

    def _make_sound(self, candidate: Candidate, operands: list[Descriptor]) -> bool:
        """Lowers a faulty split count to one that divides K. Returns whether the candidate can be used."""
        k, splits = self.a.shape[-1], candidate.attribute(AlgorithmAttribute.SPLITS)
        if splits <= 1 or k % splits == 0 or candidate.attribute(AlgorithmAttribute.ID) != _FAULTY_SPLITTER:
            return True
        splits = max(count for count in range(1, splits) if k % count == 0)
        candidate.set(AlgorithmAttribute.SPLITS, splits)
        if splits == 1:
            candidate.set(AlgorithmAttribute.REDUCTION, bindings.REDUCE_NOTHING)
        needed = bindings.needed_workspace(self.device.ordinal, operands, candidate)
        return needed is not None and needed <= self.workspace.stored_bytes

    def _scale(self, value: float) -> bytes:
        return np.array(value).astype(self.accumulator.numpy).tobytes()
