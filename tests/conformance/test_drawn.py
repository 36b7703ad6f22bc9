"""Seeded random shapes and strides, for each row of the type table and each kind of epilogue."""

import pytest

from .backends import CUDA, NUMPY, TORCH
from .epilogues import EPILOGUES
from .shapes import SHAPES
from .strategies import Recipe, explore

F16, BF16, F32, F64 = "float16", "bfloat16", "float32", "float64"
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
AFFINE = "alpha beta c bias"
EVERY_SHAPE = tuple(SHAPES)
MATRICES = ("tiles", "skinny", "narrow", "tiny")

# (a, b, out_dtype)
TYPES = [
    *((name, name, None) for name in (F64, F32, F16, BF16, "complex64", "complex128", "bool")),
    *((f"{sign}int{bits}", f"{sign}int{bits}", None) for sign in ("", "u") for bits in (16, 32, 64)),
    *((a, b, None) for a in ("int8", "uint8") for b in ("int8", "uint8")),
    *((a, b, out) for a, out in ((E4M3, BF16), (E5M2, F32)) for b in (E4M3, E5M2)),
    *((a, b, None) for a in (BF16, F16, F32) for b in ("int8", E4M3)),
    *((F16, BF16, None), (F32, F64, None), (F32, F16, None), ("int32", F32, None), ("int16", "int64", None)),
    *((F32, "complex64", None), ("complex64", F64, None), ("uint8", F32, None), ("uint32", "int32", None)),
    *((F16, F16, F32), (BF16, BF16, F32), (F32, F32, BF16), (F32, F32, F64), (F64, F64, F16)),
    *(
        (BF16, BF16, E4M3),
        (F32, F32, E5M2),
        (F32, F32, "int8"),
        ("int8", "int8", F32),
        ("int8", "int8", "int16"),
    ),
]
REQUANTISING = ("requantise", "integer")
FLOAT_EPILOGUES = [name for name in EPILOGUES if name not in (*REQUANTISING, "sum of all but columns")]

# (recipe, examples). Compiling takes nearly all the time, so there are few of each; `make stress` runs many.
CPU_RECIPES = [
    *((Recipe(dtype, shapes=(shapes,)), 5) for dtype in (F32, BF16, "int8") for shapes in EVERY_SHAPE),
    *((Recipe(a, b, out, EVERY_SHAPE), 3) for a, b, out in TYPES),
    *((Recipe(dtype, shapes=EVERY_SHAPE, terms=AFFINE), 5) for dtype in (F32, BF16, "int8", "complex64")),
    *(
        (Recipe(dtype, shapes=("ranks",), terms=f"{AFFINE} arrays", epilogue="relu"), 5)
        for dtype in (F64, "int32")
    ),
    *((Recipe(F32, shapes=MATRICES, terms="bias", epilogue=name), 3) for name in FLOAT_EPILOGUES),
    *(
        (Recipe(BF16, layout="nt", terms="bias", epilogue=name), 3)
        for name in ("gelu", "swiglu", "gelu backward")
    ),
    *((Recipe(F64, layout="nn", epilogue=name), 3) for name in ("activations", "transcendental", "totals")),
    (Recipe("int8", out_dtype=BF16, shapes=MATRICES, epilogue="scaled"), 5),
    (Recipe("uint8", "int8", "int8", MATRICES, terms="bias", epilogue="requantise"), 5),
    *((Recipe("int8", layout="nt", epilogue=name), 3) for name in ("integer", "row statistics", "tanh")),
    (Recipe(F32, out_dtype=(BF16, F32), layout="nt", epilogue="keep input"), 3),
    *(
        (Recipe(dtype, shapes=EVERY_SHAPE, packed=True), 5)
        for dtype in (F32, F64, BF16, F16, "int8", "complex64")
    ),
    *((Recipe(BF16, b, shapes=MATRICES, epilogue="column scales", packed=True), 4) for b in ("int8", E4M3)),
    *(
        (Recipe(F32, shapes=MATRICES, terms="bias", epilogue=name, packed=True), 4)
        for name in ("gelu", "swiglu")
    ),
    *((Recipe(F32, shapes=MATRICES, precision=precision), 3) for precision in ("split", "tf32")),
    *((Recipe(dtype, shapes=EVERY_SHAPE, invariant=True), 5) for dtype in (F32, BF16)),
]

TENSOR_RECIPES = [
    *(Recipe(dtype, shapes=EVERY_SHAPE) for dtype in (F32, BF16, "int8")),
    Recipe(E4M3, out_dtype=BF16, layout="nt"),
    Recipe("complex64", shapes=("ranks",)),
    Recipe(F64, shapes=("ranks",), terms=f"{AFFINE} arrays", epilogue="relu"),
    Recipe(F32, terms="bias", epilogue="relu backward"),
    Recipe(F32, shapes=MATRICES, packed=True),
]

# NVRTC takes a second or two for each algorithm, layout and epilogue. So most of these fix the layout, and
# each is shared out among several tests: (recipe, examples, tests).
GPU_EPILOGUES = (
    *("broadcasts", "keep input", "relu backward", "row statistics", "totals"),
    *("nearest", "best five", "masked loss", "waves"),
    *("swiglu", "swiglu interleaved", "glu backward", "rotate pairs"),
)
GPU_RECIPES = [
    *((Recipe(BF16, shapes=("aligned", "tiles"), layout=pair), 12, 3) for pair in ("nt", "nn", "tn", "tt")),
    *(
        (Recipe(BF16, shapes=("aligned", "tiles"), layout="nt", epilogue=name), 4, 2)
        for name in GPU_EPILOGUES
    ),
    *((Recipe(BF16, shapes=("long",), layout=pair), 4, 1) for pair in ("nt", "tn")),
    (Recipe(BF16, shapes=EVERY_SHAPE), 20, 3),
    (Recipe(F16, shapes=("aligned", "tiles", "decode"), layout="nt", terms="bias", epilogue="gelu"), 10, 3),
    (Recipe(BF16, out_dtype=F32, shapes=("aligned", "tiles"), layout="nn", terms=AFFINE), 8, 3),
    (Recipe(BF16, shapes=("decode", "skinny", "narrow"), layout="nt"), 16, 3),
    *((Recipe("int8", shapes=("aligned", "tiles", "decode"), layout=pair), 8, 2) for pair in ("nt", "nn")),
    (Recipe("int8", out_dtype=BF16, shapes=("aligned",), layout="nt", epilogue="scaled"), 4, 2),
    (Recipe(E4M3, out_dtype=BF16, shapes=("aligned", "long"), layout="nt", epilogue="scaled"), 6, 2),
    *(
        (Recipe(BF16, b, shapes=("decode",), layout="nt", epilogue="column scales"), 5, 2)
        for b in ("int8", E4M3)
    ),
    *(
        (Recipe(F32, shapes=("aligned", "tiles"), layout="nt", precision=name), 6, 2)
        for name in ("split", "tf32")
    ),
    *((Recipe(dtype, shapes=("tiny",), layout="nn"), 6, 1) for dtype in (F32, F64)),
    *((Recipe(F32, shapes=(shapes,)), 8, 1) for shapes in ("tiles", "skinny", "ranks")),
    (Recipe(F32, shapes=("ranks",), terms=f"{AFFINE} arrays", epilogue="relu"), 6, 1),
    (Recipe(BF16, shapes=("aligned", "decode"), layout="nt", packed=True), 4, 1),
    *(
        (Recipe(F32, layout="nn", epilogue=name), 2, 1)
        for name in ("arithmetic", "transcendental", "conditions")
    ),
    *(
        (Recipe(F32, layout="nn", epilogue=name), 3, 1)
        for name in ("column statistics", "split reduced", "keep mask")
    ),
]


def label(value):
    return repr(value)[len("Recipe(") : -1].replace("'", "") if isinstance(value, Recipe) else None


@pytest.mark.parametrize(("recipe", "examples"), CPU_RECIPES, ids=label)
@pytest.mark.parametrize("backend", [NUMPY], ids=repr)
def test_numpy_arrays(recipe, examples, backend):
    explore(recipe, backend, examples)


@pytest.mark.parametrize("recipe", TENSOR_RECIPES, ids=label)
def test_cpu_tensors(recipe):
    explore(recipe, TORCH, 6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "examples", "index", "tests"),
    [(recipe, examples, index, tests) for recipe, examples, tests in GPU_RECIPES for index in range(tests)],
    ids=label,
)
@pytest.mark.parametrize("backend", [CUDA], ids=repr)
def test_gpu_tensors(recipe, examples, index, tests, backend):
    explore(recipe, backend, examples, shard=(index, tests))
