"""The libraries that race on quantised weights, each given the case's own codes in its own layout."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import numpy as np

from ... import get_num_threads, grouped_matmul, matmul
from .. import quantised
from ..case import Case
from ..operands import Operands
from .contender import Contender

ONNX_FORMATS = ("int4-32", "int4-128")  # on a CPU, any other races the same weights as floats
_BLOCK = 128
_E4M3_MAX = 448.0


def peers(case: Case, device: str) -> list[Contender]:
    if device == "cpu":
        return [Contender("ONNX Runtime", _run_session, functools.partial(_session, case))]
    import torch

    match case.format, case.precision:
        case "int4-128", "ieee":
            makers = {"torch": _torch_int4, "humming": _humming, "mslk": _mslk}
            return [make(case) for package, make in makers.items() if importlib.util.find_spec(package)]
        case "fp8", "fp8":
            return [_deep_gemm(case)]
        case _, "fp8" | "int8":
            return [Contender(f"torch.mm {case.dtype}", torch.mm)]
    return [Contender(f"anygemm {case.dtype}", grouped_matmul if case.groups else matmul)]


def _tensors(case: Case, a: Any) -> tuple[Any, Any]:
    """The codes as (N, K) bytes and the scales as (N, blocks) of float32, in new memory beside `a`."""
    import torch

    sample, columns = quantised.sample(case.format, case.k), quantised.columns_of(case)
    arrays = sample.codes.view(np.uint8), sample.scales.astype(np.float32)
    codes, scales = (torch.from_numpy(array).to(a.device)[columns] for array in arrays)
    return codes, scales


def _torch_int4(case: Case) -> Contender:
    import torch

    def prepare(a: Any, b: Any) -> Operands:
        codes, scales = _tensors(case, a)
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        return (
            a,
            packed,
            _BLOCK,
            torch.stack([scales.T, torch.zeros_like(scales.T)], -1).to(a.dtype).contiguous(),
        )

    return Contender("torch int4", torch._weight_int4pack_mm, prepare)


def _humming(case: Case) -> Contender:
    import torch
    from humming.layer import HummingLayer

    def prepare(a: Any, b: Any) -> Operands:
        codes, scales = _tensors(case, a)
        with a.device:
            layer = HummingLayer(
                case.n, case.k, {"dtype": "uint4", "group_size": _BLOCK}, torch_dtype=a.dtype
            )
        words = (codes[:, 1::2] << 4 | codes[:, ::2]).view(torch.int32)
        layer.load_from_tensors({"weight": words, "weight_scale": scales.to(a.dtype)})
        layer.transform()
        return layer, a

    return Contender("Humming", HummingLayer.forward, prepare)


def _mslk(case: Case) -> Contender:
    import mslk  # noqa: F401  (it registers its operators)
    import torch

    def prepare(a: Any, b: Any) -> Operands:
        codes, scales = _tensors(case, a)
        signed = ((codes[:, 1::2] << 4 | codes[:, ::2]) ^ 0x88).view(torch.int8)
        shuffled, scales = torch.ops.mslk.preshuffle_i4(signed, scales.T.to(a.dtype).contiguous())
        return a, shuffled, scales, torch.zeros_like(scales)

    return Contender("MSLK", torch.ops.mslk.bf16i4bf16_shuffled, prepare)


def _deep_gemm(case: Case) -> Contender:
    import deep_gemm
    import torch

    def cast(a: Any) -> tuple[Any, Any]:
        blocks = a.unflatten(-1, (-1, _BLOCK)).float()
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / _E4M3_MAX
        # It reads the scales along M, and would otherwise transpose them in a kernel of its own.
        return (blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0].T.contiguous().T

    compiled_cast = torch.compile(cast, dynamic=False)

    def product(a: Any, weights: tuple[Any, Any]) -> Any:
        result = a.new_empty(case.m, case.n)
        deep_gemm.fp8_gemm_nt(compiled_cast(a), weights, result, compiled_dims="nk")
        return result

    def prepare(a: Any, b: Any) -> Operands:
        codes, scales = _tensors(case, a)
        return a, (codes.view(torch.float8_e4m3fn), scales[::_BLOCK].contiguous())

    return Contender("DeepGEMM", product, prepare)


def _session(case: Case, a: Any, b: Any) -> Operands:
    """ONNX Runtime's MatMulNBits, for symmetric codes of 4 bits."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    weights = quantised.weights_of(case)
    codes = weights.codes.reshape(case.n, -1, weights.block_size)
    stored = {"codes": codes[..., 1::2] << 4 | codes[..., ::2], "scales": weights.scales.astype(np.float32)}
    sizes: dict[str, Any] = {"K": case.k, "N": case.n, "bits": 4, "block_size": weights.block_size}
    level = 4 if case.precision == "int8" else 0
    node = helper.make_node(
        "MatMulNBits", ["a", *stored], ["y"], domain="com.microsoft", accuracy_level=level, **sizes
    )
    given, result = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "ay")
    constants = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", given, result, constants)
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session, {"a": a}


def _run_session(session: Any, inputs: dict[str, Any]) -> Any:
    return session.run(None, inputs)[0]
