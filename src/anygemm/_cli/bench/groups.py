"""The cases of the benchmark, and the ratios that they should reach."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..case import Case
from . import sweep, timing


class Group(NamedTuple):
    """A ratio is the fastest peer's time over ours."""

    target: float  # for the geometric mean of the ratios
    floor: float  # for each ratio
    cases: tuple[Case, ...]
    headline: bool = False  # runs when no group is named
    host_time: bool = False  # times the call itself, on operands that stay in the cache
    needs: str | None = None  # an optional package, without which the group is left out
    pace: timing.Pace = timing.FULL
    floor_share: float = 1.0  # of the cases, for which the floor must hold
    exempt_types: tuple[str, ...] = ()  # whose cases are checked and shown, but not counted
    widening_peers: bool = False  # see `contenders.peers`
    draw: Callable[[int], tuple[Case, ...]] | None = None  # makes the cases from a seed
    without_vnni: tuple[float, float] | None = None  # the target and the floor, where they are lower
    shows_memory: bool = False  # each contender's peak, beside its time


def _cube(size: int, dtype: str, layout: str = "nt", batch: int = 1) -> Case:
    return Case(size, size, size, dtype, layout, batch)


def _linear(dtype: str) -> Case:
    return Case(512, 3072, 768, dtype)


def _sweep(device: str) -> Group:
    return Group(
        1.15,
        0.85,
        (),
        pace=timing.SWEEP,
        floor_share=0.98,
        exempt_types=("bool",),  # NumPy stops at the first true term
        widening_peers=True,
        draw=partial(sweep.draw, device),
    )


def _autograd(target: float, dtype: str) -> Group:
    case = _cube(64, dtype, "nn")._replace(method="autograd")
    return Group(target, target, (case,), host_time=True, needs="torch")


def _loss(target: float, dtype: str, *shapes: tuple[int, int, int]) -> Group:
    cases = tuple(Case(*shape, dtype, method="loss") for shape in shapes)
    return Group(target, 1.0, cases, needs="torch", shows_memory=True)


def _against_floats(n: int, dtype: str, *rows: int) -> Group:
    """What 4-bit weights gain over unquantised ones. It needs no rival's package."""
    return Group(1.0, 1.0, tuple(Case(m, n, 4096, dtype, format="q4_0") for m in rows), headline=True)


def _search(case: Case) -> Group:
    return Group(1.0, 1.0, (case._replace(neighbours=10),), headline=True, shows_memory=True)


def _contractions(dtype: str) -> tuple[Case, ...]:
    """From the TCCG benchmark, scaled so that the largest tensor has 10 to 80 MB in float32 and bfloat16."""
    sizes = {
        "dabfe,fc->edcba": (48, 16, 24, 16, 48, 32),
        "afbce,df->edcba": (48, 12, 12, 24, 48, 48),
        "aebd,ce->dcba": (72, 48, 24, 72, 72),
        "adb,cd->cba": (264, 264, 24, 264),
        "aged,cbfg->fedcba": (24, 12, 12, 24, 16, 12, 24),
        "be,dcea->dcba": (72, 72, 48, 48, 72),
        "ceda,dbe->cba": (72, 72, 48, 48, 72),
        "dac,bcd->ba": (216, 208, 216, 216),
        "fbea,cedf->dcba": (48, 48, 48, 48, 48, 48),
    }
    return tuple(Case.contraction(*each, dtype) for each in sizes.items())


F32, F64, BF16 = "float32", "float64", "bfloat16"

_CPU_DENSE = (
    *(_cube(size, F32, "nn") for size in (64, 256, 1024, 2048)),
    Case(1001, 999, 1003, F32, "nn"),
    _linear(F32),
    _cube(1024, F64, "nn"),
)
_CPU_FUSED = tuple(_linear(dtype)._replace(fusion="bias+gelu") for dtype in (F32, BF16))
_CPU_LOW = tuple(case for dtype in (BF16, "int8") for case in (_linear(dtype), _cube(1024, dtype, "nn")))
_CPU_DECODE = tuple(Case(m, 4096, 4096, dtype) for dtype in (F32, BF16) for m in (1, 8, 32))
_CPU_PACKED = tuple(case._replace(packed=True) for case in (*_CPU_DECODE, _linear(F32), _linear(BF16)))
_CPU_TINY = (
    *(_cube(size, F32, "nn", batch) for batch, size in ((100_000, 3), (4096, 8), (1024, 32))),
    Case(128, 128, 64, F32, "nn", batch=96),
)
_SMALL = _cube(16, F32, "nn")
_CPU_CALL = (
    _cube(4, F32, "nn"),
    _SMALL,
    _SMALL._replace(with_out=True),
    _SMALL._replace(m=1, vectors="a"),
    _SMALL._replace(n=1, vectors="b"),
    _SMALL._replace(m=1, n=1, vectors="ab"),
    _SMALL._replace(fusion="bias+gelu"),
    Case(1, 192, 576, F32),
    _SMALL._replace(on_tensors=True),
    _SMALL._replace(on_tensors=True, with_out=True),
    _SMALL._replace(on_tensors=True, fusion="bias+gelu"),
    Case(1, 192, 576, F32, on_tensors=True),
)
_CPU_FRESH = (
    Case(200, 256, 256, F32, method="fresh"),
    Case(512, 256, 256, F32, "nn", groups=64, ragged=True, method="fresh"),
)
_CPU_INT4_EXACT = tuple(Case(m, 4096, 4096, F32, format="int4-32") for m in (1, 8, 32, 512))
_CPU_INT4 = tuple(
    case._replace(format=name, precision="int8")
    for name in ("int4-32", "int4-128")
    for case in _CPU_INT4_EXACT
)
_CPU_NEAREST = (
    Case(100_000, 1024, 32, F32, neighbours=1),
    Case(50_000, 1024, 128, F32, neighbours=1),
    Case(1000, 100_000, 128, F32, neighbours=10),
)

_GPU_NEAREST = (
    Case(1 << 20, 1024, 128, "float16", neighbours=1),
    Case(131_072, 16384, 64, "float16", neighbours=1),
    Case(4096, 1 << 20, 384, "float16", neighbours=10),
)
_GPU_DENSE = (
    _cube(8192, BF16),
    _cube(4096, BF16),
    _cube(4096, BF16, "nn"),
    _cube(2048, BF16),
    _cube(1024, BF16),
    Case(8192, 6144, 4096, BF16),
    Case(8192, 4096, 1024, BF16),
    Case(8192, 768, 768, BF16),
    Case(512, 4096, 4096, BF16),
    Case(1024, 1024, 16384, BF16, "tn"),
)
_GPU_FUSED = (
    Case(8192, 4096, 1024, BF16, fusion="bias+gelu"),
    Case(8192, 4096, 1024, BF16, fusion="bias+c+tanh"),
    Case(8192, 4096, 1024, BF16, fusion="gelu-gradient"),
    Case(8192, 11264, 2048, BF16, fusion="swiglu"),
    Case(4096, 4096, 4096, "int8", fusion="scaled"),
)
_GPU_ODD = (
    Case(4096, 50257, 768, BF16),
    Case(4096, 768, 50257, BF16, "nn"),
    _cube(4097, BF16, "nn"),
    Case(2047, 1023, 1025, BF16),
)
_GPU_DECODE = tuple(
    Case(m, n, k, BF16) for n, k in ((4096, 4096), (14336, 4096), (4096, 14336)) for m in (1, 16, 64)
)
_GPU_TINY = (
    *(_cube(size, F32, "nn", batch) for batch, size in ((10**6, 3), (10**6, 4), (65536, 16))),
    _cube(8, F64, "nn", batch=262144),
)
_GPU_BATCHED = (
    Case(512, 512, 64, BF16, batch=128),
    Case(512, 64, 512, BF16, "nn", batch=128),
    _cube(64, BF16, "nn", batch=4096),
)
_GPU_WIDE = (_cube(4096, F32), _cube(4096, F64), _cube(4096, F32)._replace(precision="tf32"))
_GPU_GROUPED = tuple(Case(32 * 256, 2048, 4096, BF16, groups=32, ragged=ragged) for ragged in (False, True))
_GPU_INVARIANT = tuple(Case(m, 4096, 4096, BF16, invariant=True) for m in (1, 64, 512, 4096))
_GPU_CALL = (_cube(64, BF16), _cube(64, BF16)._replace(fusion="bias+gelu"))
_FORMATS = ("q4_0", "q4_k", "q6_k", "q8_0", "nf4", "mxfp4", "nvfp4", "act-order")
_GPU_FORMATS = (
    *(Case(m, 14336, 4096, BF16, format=name) for name in _FORMATS for m in (1, 16)),
    Case(64, 2880, 2880, BF16, groups=32, format="mxfp4"),
)
_GPU_BLOCK_FLOAT8 = tuple(
    Case(*shape, BF16, format="fp8", precision="fp8")
    for shape in (
        (4096, 4096, 4096),
        (4096, 7168, 2048),
        (4096, 7168, 16384),
        (128, 7168, 16384),
        (64, 4096, 7168),
    )
)


def _gpu_int4(*rows: int, precision: str = "ieee") -> tuple[Case, ...]:
    layers = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))
    return tuple(Case(m, n, k, BF16, format="int4-128", precision=precision) for n, k in layers for m in rows)


GROUPS = {
    "cpu": {
        "dense": Group(1.05, 0.95, _CPU_DENSE, headline=True),
        "fused": Group(1.05, 0.97, _CPU_FUSED, headline=True),
        "quantised": _against_floats(4096, F32, 1, 8),
        "search": _search(Case(1000, 20_000, 128, F32)),
        "low": Group(1.03, 0.95, _CPU_LOW),
        "slow": Group(3.0, 1.2, (_linear("float16"), _cube(512, "int32", "nn"), _cube(512, "int64", "nn"))),
        "decode": Group(1.35, 0.97, _CPU_DECODE),
        "packed": Group(1.20, 0.97, _CPU_PACKED),
        "tiny": Group(1.8, 1.0, _CPU_TINY, headline=True),
        "contract": Group(1.8, 1.0, _contractions(F32)),
        "call": Group(1.0, 0.7, _CPU_CALL, host_time=True),
        "fresh": Group(0.9, 0.8, _CPU_FRESH, host_time=True),
        "autograd": _autograd(0.7, F32),
        "nearest": Group(1.8, 1.3, _CPU_NEAREST, shows_memory=True),
        "sweep": _sweep("cpu"),
        "int4": Group(1.6, 1.1, _CPU_INT4, needs="onnxruntime", without_vnni=(1.2, 0.95)),
        "int4-exact": Group(1.2, 0.9, _CPU_INT4_EXACT, needs="onnxruntime"),
        "gram": Group(1.0, 1.0, (Case(1000, 1000, 4000, F32, "tn", symmetric=True),)),
        "loss": _loss(1.15, F32, (1024, 32000, 512)),
    },
    "cuda": {
        "dense": Group(1.03, 0.97, _GPU_DENSE, headline=True),
        "hopper": Group(1.00, 0.90, tuple(case._replace(engine="hopper") for case in _GPU_DENSE)),
        "triton": Group(
            0.85, 0.70, tuple(case._replace(engine="triton") for case in _GPU_DENSE), needs="triton"
        ),
        "fused": Group(1.35, 1.03, _GPU_FUSED, headline=True),
        "quantised": _against_floats(14336, BF16, 1, 16),
        "search": _search(Case(4096, 131_072, 128, "float16")),
        "odd": Group(3.0, 1.5, _GPU_ODD),
        "decode": Group(1.10, 0.98, _GPU_DECODE),
        "tiny": Group(8, 2, _GPU_TINY),
        "batched": Group(1.02, 0.97, _GPU_BATCHED),
        "contract": Group(1.2, 0.9, _contractions(BF16)),
        "int8": Group(3.0, 1.3, (_cube(4096, "int8"), _cube(4096, "int8", "nn"))),
        "fp8": Group(1.00, 0.97, (_cube(4096, "float8_e4m3fn")._replace(fusion="scaled"),)),
        "wide": Group(0.99, 0.97, _GPU_WIDE),
        "split": Group(2.0, 2.0, (_cube(4096, F32)._replace(precision="split"),)),
        "grouped": Group(1.10, 1.00, _GPU_GROUPED),
        "gram": Group(1.6, 1.6, (_cube(8192, BF16)._replace(symmetric=True),)),
        "invariant": Group(0.95, 0.85, _GPU_INVARIANT),
        "call": Group(2.0, 1.4, _GPU_CALL, host_time=True),
        "cupy": Group(1.0, 1.0, (_cube(64, F32, "nn")._replace(on_cupy=True),), host_time=True, needs="cupy"),
        "fresh": Group(2.0, 1.0, (Case(1024, 4096, 4096, BF16, method="fresh"),), host_time=True),
        "autograd": _autograd(0.9, BF16),
        "nearest": Group(3.0, 2.0, _GPU_NEAREST, shows_memory=True),
        "sweep": _sweep("cuda"),
        "int4": Group(1.15, 0.97, _gpu_int4(1, 16, 64), needs="humming"),
        "int4-prefill": Group(1.00, 0.92, _gpu_int4(256, 2048), needs="humming"),
        "formats": Group(2.2, 1.5, _GPU_FORMATS),
        "w4a8": Group(1.35, 1.2, _gpu_int4(2048, precision="fp8")),
        "fp8-blocks": Group(1.05, 0.92, _GPU_BLOCK_FLOAT8, needs="deep_gemm"),
        "loss": _loss(1.05, BF16, (8192, 128256, 2048), (8192, 50257, 768)),
        "loss-long": _loss(1.10, BF16, (65536, 128256, 2048)),
    },
}

# The target and floor for the cases of a shape file.
SHAPE_FILE_TARGETS = {"cpu": (1.05, 0.85), "cuda": (1.10, 0.92)}
