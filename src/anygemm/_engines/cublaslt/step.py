"""One product on cuBLASLt. The library is column-major, so it is asked for `out.T = b.T @ a.T`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from enum import IntEnum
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
from ..._runtime.gpus import was_timed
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
        return self._launcher()(self._candidate(), None)

    def load_resizer(self) -> Resizer:
        """Makes launches for any smaller M. Neighbouring values share a query of the slow heuristic."""
        launcher, most = self._launcher(), self.a.shape[-2]
        # On the H100 and H200, the choice for both ends of a span runs every M between, and checking is slow.
        must_check = not was_timed(self.device)

        @cache
        def candidate_for(rows: int) -> Candidate:
            return self._with_rows(rows)._candidate()

        @cache
        def choice_for(rows: int) -> bytes:
            return bytes(candidate_for(rows).algorithm)

        def resized(m: int) -> Launch:
            rows = m if m == most else rows_to_ask_about(m, choice_for)
            if must_check and rows != m and not self._with_rows(m)._can_run(candidate_for(rows)):
                rows = m
            return launcher(candidate_for(rows), m)

        return resized

    def _with_rows(self, m: int) -> MatmulStep:
        target = self.target
        out, c, bias = (view and view.sliced(-2, 0, m) for view in (target.out, target.c, target.bias))
        assert out
        return self._replace(a=self.a.sliced(-2, 0, m), target=target._replace(out=out, c=c, bias=bias))

    def _launcher(self) -> Callable[[Candidate, int | None], Launch]:
        """Makes launches from an algorithm and, if `a` is row-major, perhaps a smaller M."""
        calls, ordinal, target = NativeCalls(), self.device.ordinal, self.target
        operation = self._add_operation(calls)
        layouts, places_of_rows = zip(*(self._add_layout(calls, x) for x in self._matrices()), strict=True)
        alpha, beta = (Blank.in_frame(calls.add_bytes(self._scale(x))) for x in (target.alpha, target.beta))
        handle, algorithm = bindings.handle(ordinal).value or 0, calls.add_bytes(bytes(sizeof(Candidate)))
        workspace = Blank.start_of(self.workspace), self.workspace.stored_bytes
        for starts in self._matrices_of_calls():
            b, a, c, d = zip(starts, layouts, strict=True)
            calls.add_call(
                bindings.library(), "cublasLtMatmul", handle, operation, alpha, *b, *a, beta, *c, *d,
                Blank.in_frame(algorithm), *workspace, STREAM,
            )  # fmt: skip
        template, algorithm_at = calls.job(ordinal), LaunchField.FRAME + algorithm
        places_of_m = [LaunchField.FRAME + place for place in places_of_rows[1:]]

        def launch_with(candidate: Candidate, m: int | None) -> Launch:
            job = template.copy()
            job[algorithm_at : algorithm_at + sizeof(Candidate)] = bytes(candidate)
            for place in places_of_m if m else ():
                struct.pack_into("=q", job, place, m)
            return launch_of(job, _fail)

        return launch_with

    def _add_operation(self, calls: NativeCalls) -> Blank:
        """Adds calls that build the operation's descriptor anew for each launch, as it points to the bias."""
        operation, _ = _add_descriptor(calls, "MatmulDesc", self._types(), self._attributes())
        if bias := self.target.bias:
            pointer = Blank.in_frame(calls.add_words(Blank.start_of(bias)))
            setting = operation, MatmulAttribute.BIAS_POINTER, pointer, 8
            calls.add_call(bindings.library(), "cublasLtMatmulDescSetAttribute", *setting)
        return operation

    def _add_layout(self, calls: NativeCalls, view: View) -> tuple[Blank, int]:
        """Also gives the place of the view's number of rows, so that a new M only changes a word."""
        layout, places = _add_descriptor(calls, "MatrixLayout", _form(view), self._batch_attributes(view))
        _, _, rows, _ = places
        return layout, rows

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

    def _batch_attributes(self, view: View) -> dict[IntEnum, Any]:
        if (axis := self._batch_axis()) is None:
            return {}
        return {
            LayoutAttribute.BATCH_COUNT: c_int(view.shape[axis]),
            LayoutAttribute.BATCH_STRIDE: c_int64(view.strides[axis] // view.dtype.size),
        }

    def _types(self) -> tuple[int, int]:
        """The library's compute type, and the type of alpha and beta."""
        compute = bindings.COMPUTE_TF32 if self.tf32 else bindings.COMPUTE_TYPES[self.accumulator.real]
        return compute, bindings.DATA_TYPES[self.accumulator]

    def _attributes(self) -> dict[IntEnum, Any]:
        return {
            MatmulAttribute.TRANSPOSE_A: c_int(is_row_major(self.b.transposed())),
            MatmulAttribute.TRANSPOSE_B: c_int(not is_row_major(self.a)),
            **({MatmulAttribute.EPILOGUE: c_uint32(bindings.EPILOGUE_BIAS)} if self.target.bias else {}),
        }

    def _descriptors(self) -> list[Descriptor]:
        """Describes the operation and A to D for the library's heuristic and checks. No launch uses them."""
        attributes = self._attributes()
        if bias := self.target.bias:  # the heuristic reads its alignment from this stand-in
            attributes[MatmulAttribute.BIAS_POINTER] = c_void_p((1 << 20) + alignment(bias))
        return [
            Descriptor("MatmulDesc", self._types(), attributes),
            *(Descriptor("MatrixLayout", _form(x), self._batch_attributes(x)) for x in self._matrices()),
        ]

    def _candidate(self) -> Candidate:
        operands = self._descriptors()
        # Any other reduction keeps a split sum in the output's type, or adds it in no fixed order.
        for reduction in (bindings.REDUCE_IN_COMPUTE_TYPE, bindings.REDUCE_NOTHING):
            descriptors = [*operands, self._preference(reduction)]
            for count in (self.rank + 1, 2 * CANDIDATES):  # a long list takes the library longer
                listed = bindings.heuristic(self.device.ordinal, descriptors, count)
                sound = [candidate for candidate in listed if self._make_sound(candidate)]
                if len(sound) > self.rank:
                    return sound[self.rank]
            if sound:
                return sound[-1]
        raise UnsupportedError('cuBLASLt has no algorithm for this problem; engine="cuda" runs any')

    def _preference(self, reduction: int) -> Descriptor:
        needs_ieee = self.a.dtype.real is FLOAT32 and not self.tf32
        barred = bindings.GAUSSIAN_COMPLEX | bindings.TF32_INPUTS * needs_ieee
        attributes: dict[IntEnum, Any] = {
            PreferenceAttribute.WORKSPACE_BYTES: c_uint64(self.workspace.stored_bytes),
            PreferenceAttribute.REDUCTION_MASK: c_uint32(reduction),
            PreferenceAttribute.IMPLEMENTATION_MASK: c_uint64(~barred),
        }
        for letter, view in zip("ABCD", self._matrices(), strict=True):
            attributes[PreferenceAttribute[f"ALIGNMENT_{letter}"]] = c_uint32(alignment(view))
        return Descriptor("MatmulPreference", (), attributes)

    def _make_sound(self, candidate: Candidate) -> bool:
        """Lowers a faulty split count to one that divides K. Returns whether the candidate can be used."""
        k, splits = self.a.shape[-1], candidate.attribute(AlgorithmAttribute.SPLITS)
        if splits <= 1 or k % splits == 0 or candidate.attribute(AlgorithmAttribute.ID) != _FAULTY_SPLITTER:
            return True
        splits = max(count for count in range(1, splits) if k % count == 0)
        candidate.set(AlgorithmAttribute.SPLITS, splits)
        if splits == 1:
            candidate.set(AlgorithmAttribute.REDUCTION, bindings.REDUCE_NOTHING)
        return self._can_run(candidate)

    def _can_run(self, candidate: Candidate) -> bool:
        needed = bindings.needed_workspace(self.device.ordinal, self._descriptors(), candidate)
        return needed is not None and needed <= self.workspace.stored_bytes

    def _scale(self, value: float) -> bytes:
        return np.array(value).astype(self.accumulator.numpy).tobytes()


def _form(view: View) -> tuple[int, int, int, int]:
    """A row-major view as the library describes it: its type, columns, rows and pitch."""
    return bindings.DATA_TYPES[view.dtype], view.shape[-1], view.shape[-2], pitch(view) // view.dtype.size


def _add_descriptor(
    calls: NativeCalls, kind: str, arguments: Sequence[int], attributes: dict[IntEnum, Any]
) -> tuple[Blank, Sequence[int]]:
    """Adds calls that build a descriptor in the frame. Also gives the place of each of `arguments`."""
    library, size = bindings.library(), bindings.DESCRIPTOR_BYTES
    descriptor = Blank.in_frame(calls.add_bytes(bytes(size)))
    start = calls.add_call(library, f"cublasLt{kind}Init_internal", descriptor, size, *arguments)
    for name, value in attributes.items():
        place = Blank.in_frame(calls.add_bytes(bytes(value)))
        calls.add_call(library, f"cublasLt{kind}SetAttribute", descriptor, name, place, sizeof(value))
    _, _, *places = range(start, start + 8 * (2 + len(arguments)), 8)
    return descriptor, places
