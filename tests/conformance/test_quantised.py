"""Seeded random products by quantised weights, of every kind, on every algorithm."""

from dataclasses import replace
from random import Random

import pytest

from .backends import CUDA, NUMPY, TORCH
from .strategies import Recipe, explore
from .test_drawn import AFFINE, BF16, F16, F32, F64, label
from .weights import KINDS, ROUNDINGS, block_sizes

EPILOGUES = (
    *("gelu", "broadcasts", "keep input", "row statistics", "column statistics", "totals"),
    *("swiglu", "swiglu interleaved", "rotate halves to pairs", "split reduced", "glu backward"),
)


def recipes(usual):
    """`usual` is the type of `a` that the device's kernels are written for."""
    random, base = Random(0), Recipe(usual, shapes=("layers",), layout="nt")

    def of(kind, **fields):
        return replace(base, quantised=kind, **fields)

    others = [dtype for dtype in (F32, BF16, F16) if dtype != usual]
    return [
        *(of(kind) for kind in KINDS),
        *(
            of(kind, a=others[index % 2], block_size=random.choice(block_sizes(kind)))
            for index, kind in enumerate(KINDS)
        ),
        *(of(kind, precision="int8") for kind in ("int4", "symmetric", "super", "int8", "ordered")),
        *(of(kind, precision="fp8") for kind in ("quantize fp8", "quantize mxfp4", "int4")),
        *(of(random.choice(KINDS), terms="bias", epilogue=name) for name in EPILOGUES),
        *(of("int4", epilogue=name, precision="int8") for name in ("swiglu", "split reduced")),
        *(of(kind, groups="rows", terms="bias") for kind in ("int4", "super", "ordered")),
        *(of("quantize mxfp4", groups="rows", epilogue=name) for name in ("swiglu", "swiglu interleaved")),
        *(of("symmetric", groups="rows", precision=name) for name in ROUNDINGS),
        *(of(kind, groups="k") for kind in ("zeros", "ordered")),
        *(of(kind, shapes=("layers", "ranks"), layout="any", terms=AFFINE) for kind in ("int4", "ordered")),
        of("symmetric", shapes=("layers", "ranks"), layout="any", precision="int8"),
        of("int4", shapes=("long", "narrow"), out_dtype=F32),
        of("zeros", invariant=True),
        of("minimums", a=F64),
    ]


@pytest.mark.parametrize("recipe", recipes(F32), ids=label)
@pytest.mark.parametrize("backend", [NUMPY], ids=repr)
def test_numpy_arrays(recipe, backend):
    explore(recipe, backend, 4)


@pytest.mark.parametrize("precision", ["ieee", "int8"])
def test_cpu_tensors(precision):
    explore(Recipe(BF16, shapes=("layers", "ranks"), quantised="int4", precision=precision), TORCH, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", recipes(BF16), ids=label)
@pytest.mark.parametrize("backend", [CUDA], ids=repr)
def test_gpu_tensors(recipe, backend):
    explore(recipe, backend, 4)
