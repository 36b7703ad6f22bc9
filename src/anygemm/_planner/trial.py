"""Stand-ins for a problem's arrays, on which algorithms can be run and checked without harm."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import Adapter
from .._core import dtypes
from .._core.panels import Panels
from .._core.problem import CPU, Output, Problem, product_of
from .._core.protocols import Launch
from .._core.view import COUNTING, WORKSPACE_ALIGNMENT, View
from .schedule import Schedule
from .select import Choice

Block = NDArray[np.uint8]

_CACHE_BYTES = 100 << 20  # more than a last-level cache holds
_MAX_COPIES = 16
_MAX_REFERENCE_FLOPS = 10**10
_MAX_REFERENCE_ELEMENTS = 1 << 21


class Trial:
    """Memory with the problem's strides and alignments, holding values whose sums are exact in any order."""

    def __init__(self, problem: Problem, adapter: Adapter, workspace_bytes: int) -> None:
        self._problem, self._adapter = problem, adapter
        self.numbers = [1.0 if dtype.kind == "float" else 1 for dtype in problem.numbers]
        operands = (view for view in problem.operands if view.slot != COUNTING)
        inputs = (*(view for factor in problem.factors for view in factor.views), *operands)
        inputs += (problem.groups.ends,) if problem.groups else ()
        self._outputs = [_written(output) for output in problem.outputs]
        self._slots = 1 + max(view.slot for view in (*inputs, *self._outputs))
        self._origins: dict[int, int] = {}  # where in its block each slot's pointer lies
        self._host = self._blocks(inputs) | self._blocks(self._outputs)
        self._fill(inputs)
        if problem.groups:
            ends = problem.groups.ends
            length = problem.m if problem.grouped_axis == "rows" else product_of(problem).k
            self._array(ends, self._host[ends.slot])[...] = np.linspace(0, length, ends.shape[0] + 1)[1:]
        for view in self._outputs:
            self._host[view.slot][:] = 0xFF  # NaN

        room = (workspace_bytes + WORKSPACE_ALIGNMENT,)
        self._workspace = adapter.allocator(room, dtypes.UINT8, problem.device)()
        # Weights that a model streams from memory must not be timed from the cache.
        read_bytes = sum(view.stored_bytes for view in inputs)
        copies = min(math.ceil(_CACHE_BYTES / read_bytes), _MAX_COPIES)
        shared_outputs = self._uploaded(self._outputs)
        self._copies = [self._uploaded(inputs) | shared_outputs for _ in range(copies)]
        self.rotation = itertools.cycle([self._pointers(blocks) for blocks in self._copies])

    def results(self, launches: Sequence[Launch]) -> list[NDArray[Any]]:
        outputs = self._uploaded(self._outputs)
        pointers = self._pointers(self._copies[0] | outputs)
        stream = self._adapter.stream_getter(self._problem.device)()
        for launch in launches:
            launch(pointers, self.numbers, stream)
        if self._problem.device != CPU:
            outputs = {
                slot: np.frombuffer(self._adapter.to_bytes(x), np.uint8) for slot, x in outputs.items()
            }
        return [self._array(view, outputs[view.slot]) for view in self._outputs]

    def reference_results(self) -> list[NDArray[Any]] | None:
        """None where the reference engine would take too long, or cannot read the operands."""
        problem = self._problem
        is_large = problem.flops > _MAX_REFERENCE_FLOPS or math.prod(problem.shape) > _MAX_REFERENCE_ELEMENTS
        if is_large or problem.encoding:
            return None
        blocks = self._host | {view.slot: self._host[view.slot].copy() for view in self._outputs}
        *pointers, _ = self._pointers(blocks)
        schedule = Schedule(problem._replace(device=CPU), Choice("reference"))
        workspace = _aligned_copy(np.zeros(schedule.workspace_bytes, np.uint8))
        for launch in schedule.load():
            launch([*pointers, workspace.ctypes.data], self.numbers, 0)
        return [self._array(view, blocks[view.slot]) for view in self._outputs]

    def agree(self, results: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> bool:
        problem = self._problem
        has_floats = any(node.dtype.kind == "float" for node in problem.graph.nodes)
        is_exact = not has_floats or (problem.graph.is_identity and not problem.reduces)
        may_round = has_floats and any(node.inputs for node in problem.graph.nodes)
        for (view, reducer), result, wanted in zip(problem.outputs, results, expected, strict=True):
            bits = f"u{view.dtype.size}"
            if np.array_equal(result.view(bits), wanted.view(bits)):
                continue
            if reducer and reducer.result and reducer.result.gives_indices:
                if may_round:  # which can turn a tie into a win
                    continue
                return False
            if view.dtype.kind != "float" and (is_exact or view.dtype is dtypes.BOOL):
                return False
            working = np.float64 if view.dtype.size > 2 else np.float32
            result, wanted = result.astype(working), wanted.astype(working)
            largest = float(np.abs(wanted, where=np.isfinite(wanted), out=np.zeros_like(wanted)).max())
            # The sums are exact, so only the epilogue's approximations and the last rounding can differ.
            slack = max(2 * view.dtype.eps, 2.0**-14) * max(largest, 1) + (view.dtype.kind == "int")
            if not np.allclose(result, wanted, rtol=0, atol=0 if is_exact else slack, equal_nan=True):
                return False
        return True

    def _blocks(self, views: Sequence[View]) -> dict[int, Block]:
        blocks = {}
        for slot in {view.slot for view in views}:
            own = [view for view in views if view.slot == slot]
            low, high = min(view.extent[0] for view in own), max(self._end(view) for view in own)
            alignment = own[0].pointer_alignment if self._problem.device != CPU else WORKSPACE_ALIGNMENT
            # A pointer that is less aligned than a vector stays so.
            self._origins[slot] = -min(low, 0) + min(low, 0) % WORKSPACE_ALIGNMENT + alignment % 16
            blocks[slot] = np.zeros(self._origins[slot] + high, np.uint8)
        return blocks

    def _end(self, view: View) -> int:
        if encoding := self._encoding(view):
            return math.prod(encoding.stored_shape(view.shape[-2:])) * view.dtype.size
        return view.extent[1]

    def _encoding(self, view: View) -> Panels | None:
        encoding = next((x.encoding for x in self._problem.factors if x.view.slot == view.slot), None)
        return encoding if isinstance(encoding, Panels) else None

    def _fill(self, views: Sequence[View]) -> None:
        generator = np.random.default_rng(0)
        for position, view in enumerate(views):
            choices = np.arange(-4 if view.dtype.signed else 0, 5, dtype=np.float32)
            if view.dtype.kind == "float":
                choices /= 4
            if position == 0 and view.dtype.kind == "float" and view.dtype.size > 1:
                choices /= 2 ** min(view.shape[-1].bit_length() // 2, 8)  # keeps activations off their limits
            encoding = self._encoding(view)
            shape = view.shape[-2:] if encoding else view.stored_shape
            values = choices.astype(view.dtype.numpy)[generator.integers(0, len(choices), shape, np.uint8)]
            block = self._host[view.slot]
            if encoding:
                arranged = encoding.arranged(values)
                np.ndarray(arranged.shape, values.dtype, block, self._origins[view.slot])[...] = arranged
            else:
                self._array(view._replace(shape=shape), block)[...] = values

    def _array(self, view: View, block: Block) -> NDArray[Any]:
        start = self._origins[view.slot] + view.offset
        return np.ndarray(view.shape, view.dtype.numpy, block, start, view.strides)

    def _uploaded(self, views: Sequence[View]) -> dict[int, Any]:
        """A copy on the device of each block that the views lie in."""
        device, blocks = self._problem.device, {view.slot: self._host[view.slot] for view in views}
        if device == CPU:
            return {slot: _aligned_copy(block) for slot, block in blocks.items()}
        return {slot: self._adapter.from_host(block, device) for slot, block in blocks.items()}  # type: ignore[attr-defined]

    def _pointers(self, blocks: dict[int, Any]) -> list[int]:
        pointers = [0] * self._slots
        for slot, block in blocks.items():
            address = block.ctypes.data if isinstance(block, np.ndarray) else self._adapter.address(block)
            pointers[slot] = address + self._origins[slot]
        workspace = self._adapter.address(self._workspace)
        return [*pointers, workspace + -workspace % WORKSPACE_ALIGNMENT]


def _written(output: Output) -> View:
    view, reducer = output.view._replace(shape=output.view.stored_shape), output.reducer
    return (
        view.with_axes([*view.axes, (reducer.k, reducer.result.stride)])
        if reducer and reducer.result
        else view
    )


def _aligned_copy(block: Block) -> Block:
    spare = np.empty(block.size + WORKSPACE_ALIGNMENT, np.uint8)
    copy = spare[-spare.ctypes.data % WORKSPACE_ALIGNMENT :][: block.size]
    copy[:] = block
    return copy
