"""One product on cuBLASLt. The library is column-major, so it is asked for `out.T = b.T @ a.T`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, DType
from ..._core.errors import UnsupportedError
from ..._core.problem import Device
from ..._core.protocols import Launch, Resizer
from ..._core.sizes import round_up
from ..._core.view import View
from ..._runtime.cuda import driver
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
        """The library's heuristic takes longer than a large product, so neighbouring values of M share it."""
        launcher, operation, (b, a, c, d) = self._launcher(), self._operation(), self._matrices()
        b_layout, most = self._layout(b), self.a.shape[-2]
        a_layout, c_layout, d_layout = (self._layout_by_rows(view) for view in (a, c, d))

        @cache
        def candidate_for(rows: int) -> Candidate:
            step = self._with_rows(rows)
            return step._candidate(step._layouts())

        def resized(m: int) -> Launch:
            # Its tiles come in many heights. These steps waste at most a sixteenth of the rows.
            candidate = candidate_for(min(round_up(m, min(max(1 << m.bit_length() >> 5, 8), 64)), most))
            of_out = d_layout(m)
            layouts = [b_layout, a_layout(m), of_out if c is d else c_layout(m), of_out]
            needed = bindings.needed_workspace(self.device.ordinal, [operation, *layouts], candidate)
            if needed is None or needed > self.workspace.stored_bytes:
                return self._with_rows(m).load()
            return launcher(layouts, candidate)

        return resized

    def _with_rows(self, m: int) -> MatmulStep:
        target = self.target
        out, c, bias = (view and view.sliced(-2, 0, m) for view in (target.out, target.c, target.bias))
        assert out
        return self._replace(a=self.a.sliced(-2, 0, m), target=target._replace(out=out, c=c, bias=bias))

    def _launcher(self) -> Callable[[Sequence[Descriptor], Candidate], Launch]:
        ordinal, bias, workspace = self.device.ordinal, self.target.bias, self.workspace
        handle, context = bindings.handle(ordinal), driver.primary_context(ordinal)
        alpha, beta = (self._scale(value) for value in (self.target.alpha, self.target.beta))
        workspace_bytes, calls = c_size_t(workspace.stored_bytes), self._calls()
        matmul, cuda = bindings.library().cublasLtMatmul, driver.library()
        operations = [self._operation()]  # each holds a bias pointer, so a launch takes one to itself

        def launch(
            layouts: Sequence[Descriptor], algorithm: Any, pointers: Sequence[int], numbers: Any, stream: int
        ) -> None:
            b_layout, a_layout, c_layout, d_layout = layouts
            try:
                operation = operations.pop()
            except IndexError:
                operation = self._operation()
            if bias:
                operation.set(MatmulAttribute.BIAS_POINTER, c_void_p(pointers[bias.slot] + bias.offset))
            scratch = c_void_p(pointers[workspace.slot] + workspace.offset)
            # The library would run on whichever device is current.
            driver.check(cuda.cuCtxPushCurrent_v2(context), "cuCtxPushCurrent")
            try:
                for places in calls:
                    b, a, c, d = [c_void_p(pointers[slot] + offset) for slot, offset in places]
                    status = matmul(
                        handle, operation, alpha, b, b_layout, a, a_layout, beta, c, c_layout, d, d_layout,
                        algorithm, scratch, workspace_bytes, c_void_p(stream),
                    )  # fmt: skip
                    bindings.check(status, "Matmul")
            finally:
                driver.check(cuda.cuCtxPopCurrent_v2(byref(c_void_p())), "cuCtxPopCurrent")
            operations.append(operation)

        return lambda layouts, candidate: partial(launch, layouts, byref(candidate))

    def _matrices(self) -> tuple[View, View, View, View]:
        """The library's A, B, C and D, each as the row-major view of its memory."""
        b, a = self._b_as_stored(), as_stored(self.a)
        return b, a, self.target.c or self.target.out, self.target.out

    def _b_as_stored(self) -> View:
        """8-bit factors must be contiguous along K, so that is tried first."""
        return as_stored(self.b.transposed())

    def _batch_axis(self) -> int | None:
        """The batch axis that the library itself loops over."""
        batch = self.a.shape[:-2]
        return batch.index(max(batch)) if batch else None

    def _calls(self) -> list[list[tuple[int, int]]]:
        """The slot and offset of each matrix, for each index of the other batch axes."""
        inner = self._batch_axis()
        ranges = [range(1 if axis == inner else size) for axis, size in enumerate(self.a.shape[:-2])]
        return [
            [
                (view.slot, view.offset + sum(map(int.__mul__, index, view.strides)))
                for view in self._matrices()
            ]
            for index in itertools.product(*ranges)
        ]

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

    def _operation(self) -> Descriptor:
        compute = bindings.COMPUTE_TF32 if self.tf32 else bindings.COMPUTE_TYPES[self.accumulator.real]
        operation = Descriptor("MatmulDesc", compute, bindings.DATA_TYPES[self.accumulator])
        operation.set(MatmulAttribute.TRANSPOSE_A, c_int(is_row_major(self.b.transposed())))
        operation.set(MatmulAttribute.TRANSPOSE_B, c_int(not is_row_major(self.a)))
        if bias := self.target.bias:
            operation.set(MatmulAttribute.EPILOGUE, c_uint32(bindings.EPILOGUE_BIAS))
            # The heuristic reads the bias's alignment from this stand-in.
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
