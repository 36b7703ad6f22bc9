"""Who races on a case: anygemm's public call, and each installed library at its best."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ... import Plan, grouped_matmul, matmul, pack, plan
from ..._core import dtypes
from .. import quantised
from ..case import Case
from ..operands import Operands, call_keywords
from . import contract, nearest, quantised_peers
from .contender import Contender, unchanged


def ours(case: Case, operands: Operands, algorithm: str | None = None) -> tuple[Contender, Plan]:
    """Our contender, and the plan of what it runs. It is the plain call, unless a choice is forced."""
    if case.neighbours:
        return nearest.ours(case, operands, algorithm)
    forced = bool(case.engine or algorithm)
    if case.format:

        def with_packed_b(a: Any, b: Any, *offsets: Any) -> Operands:
            return a, quantised.packed_like(case, a), *offsets

        planned = plan(*with_packed_b(*operands), algorithm=algorithm, **call_keywords(case, ()))
        product: Callable[..., Any] = grouped_matmul if case.groups else matmul
        plain = functools.partial(product, **call_keywords(case, ()))
        return Contender("anygemm", planned if forced else plain, with_packed_b), planned

    if case.groups or case.on_cupy:
        planned = plan(*operands, engine=case.engine, algorithm=algorithm)
        call: Callable[..., Any] = planned if forced else grouped_matmul if case.groups else matmul
        return Contender("anygemm", call, _as_cupy_arrays if case.on_cupy else unchanged), planned

    if case.vectors or case.with_out:
        arranged = _arranged(case, *operands)
        planned = plan(*arranged[:2], engine=case.engine, algorithm=algorithm)
        return _in_call_form(case, Contender("anygemm", planned if forced else matmul)), planned

    def prepare(a: Any, b: Any, *extras: Any) -> Operands:
        if case.on_tensors:
            a, b, extras = _as_tensor(a), _as_tensor(b), tuple(map(_as_tensor, extras))
        keywords = call_keywords(case, extras)
        if forced:
            keywords = {name: keywords[name] for name in ("c", "bias", "args") if name in keywords}
        return (a, pack(b) if case.packed else b, *([keywords] if keywords else []))

    a, b, *extras = map(_as_tensor, operands) if case.on_tensors else operands
    b = pack(b) if case.packed else b
    planned = plan(a, b, engine=case.engine, algorithm=algorithm, **call_keywords(case, extras))
    call = planned if forced else matmul

    def with_keywords(a: Any, b: Any, keywords: dict[str, Any]) -> Any:
        return call(a, b, **keywords)

    has_keywords = bool(extras) if forced else bool(call_keywords(case, extras))
    return Contender("anygemm", with_keywords if has_keywords else call, prepare), planned


def peers(case: Case, device: str, compiled: bool, widening: bool = False) -> list[Contender]:
    """With `widening`, a product in a wider type joins wherever it may be a library's best way."""
    if case.neighbours:
        return nearest.peers(case, device)
    if case.subscripts:
        return contract.peers(case, device)
    if case.on_cupy:
        import cupy

        return [Contender("cupy.matmul", cupy.matmul, _as_cupy_arrays)]
    if case.format and (device != "cpu" or case.format in quantised_peers.ONNX_FORMATS):
        return quantised_peers.peers(case, device)
    if device != "cpu":
        eager = [*_torch_peers(case, device), *(_widening_torch_peers(case) if widening else ())]
        return [*eager, _compiled(eager[0])] if compiled and case.fusion != "none" else eager
    if case.groups:
        return [Contender("numpy loop", _loop_over_groups)]
    has_torch = importlib.util.find_spec("torch") is not None
    found = [] if case.on_tensors else list(_numpy_peers(case, widening or not has_torch))
    if case.vectors or case.with_out:
        found = [_in_call_form(case, peer) for peer in found]
        if has_torch:
            found.append(_in_call_form(case._replace(on_tensors=True), _torch_peer_for_axes(case)))
    elif has_torch:
        found += [_on_tensors(peer) for peer in (*_torch_peers(case, device), *_onednn_peers(case))]
    return found


def _arranged(case: Case, a: Any, b: Any) -> Operands:
    """The operands of a plain product as the case passes them: `a`, `b` and perhaps `out`."""
    a, b = a[0] if "a" in case.vectors else a, b[:, 0] if "b" in case.vectors else b
    out = [np.full((*a.shape[:-1], *b.shape[1:]), np.nan, a.dtype)] if case.with_out else []
    return tuple(map(_as_tensor, (a, b, *out))) if case.on_tensors else (a, b, *out)


def _in_call_form(case: Case, contender: Contender) -> Contender:
    product = contender.function
    function = (lambda a, b, out: product(a, b, out=out)) if case.with_out else product
    return Contender(contender.name, function, functools.partial(_arranged, case))


def _torch_peer_for_axes(case: Case) -> Contender:
    import torch

    name = {"": "mm", "a": "matmul", "b": "mv", "ab": "dot"}[case.vectors]
    return Contender(f"torch.{name}", getattr(torch, name))


def _loop_over_groups(a: Any, b: Any, ends: Any) -> Any:
    out = np.empty((len(a), b.shape[-1]), a.dtype)
    begin = 0
    for group, end in enumerate(ends.tolist()):
        if end > begin:
            np.matmul(a[begin:end], b[group], out=out[begin:end])
        begin = end
    return out


def _numpy_peers(case: Case, widening: bool) -> Iterator[Contender]:
    if case.fusion != "none":
        return
    dtype = dtypes.BY_NAME[case.dtype]
    if dtype.real.size >= 4 or case.dtype in ("int16", "uint16", "bool"):
        yield Contender("numpy", np.matmul)
    elif widening or case.dtype == "uint8" or dtype in dtypes.FLOAT8_MAX:
        # NumPy has no usable kernel for the narrow types, so its users widen them.
        def widened(a: Any, b: Any) -> Any:
            return (a.astype(np.float32) @ b.astype(np.float32)).astype(case.result_dtype)

        yield Contender("numpy via float32", widened)


def _torch_peers(case: Case, device: str) -> Iterator[Contender]:
    """Eager PyTorch. The first is the one that `torch.compile` is given."""
    import torch
    from torch.nn import functional

    def tf32(a: Any, b: Any) -> Any:
        torch.set_float32_matmul_precision("high")
        try:
            return torch.matmul(a, b)
        finally:
            torch.set_float32_matmul_precision("highest")

    def gelu_gradient(a: Any, b: Any, before: Any) -> Any:
        gradient = torch.ops.aten.gelu_backward(torch.mm(a, b), before)
        return gradient, gradient.sum(0)

    def swiglu(a: Any, b: Any) -> Any:
        gate, up = torch.mm(a, b).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def scaled_int8(a: Any, b: Any, rows: Any, columns: Any) -> Any:
        return (torch._int_mm(a, b) * rows).mul_(columns).bfloat16()

    def scaled_float8(a: Any, b: Any, rows: Any, columns: Any) -> Any:
        return torch._scaled_mm(a, b, rows, columns, out_dtype=torch.bfloat16, use_fast_accum=False)

    match case.fusion:
        case "none" if case.groups:
            yield Contender("torch._grouped_mm", torch._grouped_mm)
        case "none" if case.dtype == "int8":
            yield Contender("torch._int_mm", torch._int_mm)
        case "none" if case.result_dtype != case.dtype:  # PyTorch would round or wrap at 8 bits
            pass
        case "none" if case.precision == "tf32":
            yield Contender("torch.mm tf32", tf32)
        case "none":
            yield Contender("torch.bmm", torch.bmm) if case.batch > 1 else Contender("torch.mm", torch.mm)
        case "bias":
            yield Contender("torch.addmm", torch.addmm, lambda a, b, bias: (bias, a, b))
        case "bias+gelu":
            # addmm adds the bias in cuBLASLt's epilogue. That epilogue's GELU is the tanh form: no peer.
            yield Contender("torch eager", lambda a, b, bias: functional.gelu(torch.addmm(bias, a, b)))
        case "bias+c+tanh":
            yield Contender(
                "torch eager", lambda a, b, bias, c: torch.addmm(bias, a, b).add_(c, alpha=0.5).tanh_()
            )
        case "gelu-gradient":
            yield Contender("torch eager", gelu_gradient)
        case "swiglu":
            yield Contender("torch eager", swiglu)
        case "scaled" if case.dtype == "int8":
            yield Contender("torch eager", scaled_int8)
        case "scaled":
            yield Contender("torch._scaled_mm", scaled_float8)


def _widening_torch_peers(case: Case) -> Iterator[Contender]:
    """On a GPU, PyTorch multiplies few integers and no plain float8, so its users convert them."""
    import torch

    dtype = dtypes.BY_NAME[case.dtype]
    if dtype in dtypes.FLOAT8_MAX or dtype is dtypes.BOOL:
        name = "bfloat16"
    elif dtype.kind == "int":
        name = "float32" if dtype.size == 1 else "float64"
    else:
        return
    wide, result = getattr(torch, name), getattr(torch, case.result_dtype)
    wraps = dtype.kind == "int" and dtype.size > 1  # a float that is out of range would saturate instead

    def widened(a: Any, b: Any) -> Any:
        product = torch.matmul(a.to(wide), b.to(wide))
        return (product.long() if wraps else product).to(result)

    yield Contender(f"torch via {name}", widened)


def _compiled(eager: Contender) -> Contender:
    import torch

    # The benchmark captures the CUDA graph itself.
    function = torch.compile(eager.function, mode="max-autotune-no-cudagraphs", dynamic=False)
    return Contender("torch.compile", function)


def _onednn_peers(case: Case) -> Iterator[Contender]:
    """The linear layers that PyTorch's own compiler calls on the CPU."""
    import torch

    if case.batch > 1 or case.fusion not in ("none", "bias+gelu") or not torch.backends.mkldnn.is_available():
        return
    mkldnn = torch.ops.mkldnn
    has_type = {
        "float32": True,
        "bfloat16": mkldnn._is_mkldnn_bf16_supported(),
        "float16": mkldnn._is_mkldnn_fp16_supported(),
    }
    if not has_type.get(case.dtype):
        return
    activation: Operands = ("gelu", [], "none") if case.fusion == "bias+gelu" else ("none", [], "")
    linear = mkldnn._linear_pointwise.default
    yield Contender("oneDNN", linear, lambda a, b, bias=None: (a, b.T, bias, *activation))
    if not case.packed:
        return
    reorder = mkldnn._reorder_linear_weight
    yield Contender(
        "oneDNN packed", linear, lambda a, b, bias=None: (a, reorder(b.T, case.m), bias, *activation)
    )
    if case.dtype == "float32" and case.fusion == "none" and torch.backends.mkl.is_available():
        mkl = torch.ops.mkl
        yield Contender(
            "MKL packed",
            mkl._mkl_linear.default,
            lambda a, b: (a, mkl._mkl_reorder_linear_weight(b.T, case.m), b.T, None, case.m),
        )


def _as_cupy_arrays(*tensors: Any) -> Operands:
    import cupy

    return tuple(map(cupy.from_dlpack, tensors))


def _on_tensors(peer: Contender) -> Contender:
    return peer._replace(prepare=functools.partial(_prepare_tensors, peer.prepare))


def _prepare_tensors(prepare: Callable[..., Operands], *arrays: Sequence[Any]) -> Operands:
    return prepare(*map(_as_tensor, arrays))


def _as_tensor(array: Any) -> Any:
    """The same memory. It goes as integers, since PyTorch does not read ml_dtypes' types."""
    import torch

    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
