"""Runs the engine's kernels on host memory, in Triton's interpreter."""

import contextlib
import functools
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter as tri
from triton.runtime.jit import JITFunction

from anygemm import _engines
from anygemm._engines.triton import compiler, targets
from anygemm._engines.triton.step import TritonStep
from anygemm._planner import schedule
from anygemm._planner.select import select
from anygemm._runtime.cuda.fields import Constant, Number

from .offline import DEVICES

_interpreted = functools.cache(lambda function: tri.InterpretedFunction(function).rewrite())
_function_of = functools.cache(compiler.function_of)
_cast, _dot = tri.InterpreterBuilder.cast_impl, tri.InterpreterBuilder.create_dot


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return tri.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _cast_with_bfloat16(builder, source, target, *_):
    if target.scalar != tl.bfloat16:
        return _cast(builder, _widened(source), target)
    return tri.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


@contextlib.contextmanager
def _interpreting(function):
    """As with TRITON_INTERPRET=1, but reversibly. Its bfloat16 is raw bits, and truncates: mend that."""
    builder = tri.InterpreterBuilder
    with contextlib.ExitStack() as stack:
        for each in (function, tl.standard.sum.fn):
            stack.callback(tri._patch_lang(each).restore)
        for owner, name, replacement in [
            (JITFunction, "__call__", lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),
            (builder, "cast_impl", _cast_with_bfloat16),
            (builder, "create_fp_to_fp", _cast_with_bfloat16),
            (builder, "create_dot", lambda self, a, b, *rest: _dot(self, _widened(a), _widened(b), *rest)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def _argument(parameter, field, pointers, numbers):
    if isinstance(field, Constant):
        value = np.array([field.value], field.format)
    elif isinstance(field, Number):
        value = np.array([numbers[field.position]], field.format)
    else:
        value = np.array([pointers[field.view.slot] + field.view.offset], np.uint64)
    # The interpreter ignores these promises, but a GPU would fault on a false one.
    assert parameter.divisor == 1 or value[0] % parameter.divisor == 0, parameter
    kind = tl.str_to_ty(parameter.type, None)
    return tl.tensor(tri.TensorHandle(value, kind), kind)


def _load(step):
    function = _function_of(step.source).fn

    def launch(pointers, numbers, stream):
        pairs = list(zip(step.source.parameters, step.fields, strict=True))
        programs = min(step.programs, 3)  # so that each loops over several tiles
        with _interpreting(function):
            tri.interpreter_builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                tri.interpreter_builder.set_grid_idx(program, 0, 0)
                _interpreted(function)(*(_argument(*pair, pointers, numbers) for pair in pairs))

    return launch


def _build_on_the_device(self, problem, choice):
    """`Schedule._build`, without the host's loop over groups."""
    selection = select(problem, choice)
    self._run(problem, selection.algorithm)
    return selection


@contextlib.contextmanager
def as_the_only_cpu_engine():
    """NumPy arrays get the kernels that an MI300X would, but for the packed layout."""
    from anygemm._api.matmul import forget_prepared_calls

    target, build = targets.target_of(DEVICES["gfx942"]), schedule.Schedule._build

    def build_groups_too(self, problem, choice):
        return (build if choice.engine == "reference" else _build_on_the_device)(self, problem, choice)

    with (
        mock.patch.dict(_engines.DEVICE_KINDS, {"cpu": (), "triton": ("cpu",)}),
        mock.patch.object(targets, "target_of", lambda device: target),
        mock.patch.object(TritonStep, "load", _load),
        mock.patch.object(schedule.Schedule, "_build", build_groups_too),
        # The host's loop over groups would decode each expert's weights, and it is gone.
        mock.patch.object(schedule, "_runs_quantised", lambda problem, choice: False),
        contextlib.ExitStack() as stack,
    ):
        forget_prepared_calls()
        stack.callback(forget_prepared_calls)
        yield
