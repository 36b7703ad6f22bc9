"""Draws scenarios. A recipe fixes what costs a compile, types and epilogue, and leaves shapes free."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from .backends import CUDA
from .epilogues import EPILOGUES
from .formulas import product_types
from .harness import check
from .scenario import COLUMNS, ROWS, Array, Compact, Layout, Scenario, kind_of


@dataclass(frozen=True, repr=False)
class Recipe(Compact):
    a: str
    b: str | None = None
    out_dtype: str | tuple | None = None
    shapes: tuple = ("tiles",)  # keys of `SHAPES`
    layout: str = "any"  # or a letter for each of `a` and `b`, "t" where it is stored transposed
    terms: str = (
        ""  # those present among "alpha", "beta", "c" and "bias"; "arrays" makes the scales 0-d arrays
    )
    epilogue: str | None = None
    precision: str = "ieee"
    invariant: bool = False
    packed: bool = False


def _around(*edges):
    # Large first: Hypothesis starts with the first of each choice.
    return st.sampled_from([edge + step for edge in sorted(edges, reverse=True) for step in (1, 0, -1)])


_TILE_EDGES = _around(2, 8, 16, 32, 48, 64, 128, 192, 256, 384) | st.integers(1, 400)
_DEPTHS = _around(2, 4, 16, 32, 64, 128, 256, 512, 1024) | st.integers(1, 700)
_ALIGNED = st.sampled_from([544, 32, 64, 96, 128, 160, 256, 288, 384])
_SMALL = st.sampled_from([5, 1, 2, 3, 17, 40, 70])
_BATCHES = st.sampled_from([(), (), (), (3,), (2, 2)])


def _batched(batch, m, n, k):
    return st.builds(lambda batch, m, n, k: ((*batch, m, k), (*batch, k, n), ()), batch, m, n, k)


@st.composite
def _ranks(draw):
    """Vectors, broadcast and summed batch axes, and empty sizes."""
    batch = draw(st.lists(st.sampled_from([3, 2, 1, 4]), max_size=3))
    sizes = [*batch, *(draw(_SMALL) for _ in "mnk")]
    if draw(st.integers(0, 7)) == 7:
        sizes[draw(st.integers(0, len(sizes) - 1))] = 0
    *batch, m, n, k = sizes

    def operand(matrix):
        if draw(st.integers(0, 5)) == 5:
            return (k,)
        kept = batch[draw(st.sampled_from([0, 0, 1, 3])) :]
        return (*(draw(st.sampled_from([size, size, 1])) for size in kept), *matrix)

    a, b = operand((m, k)), operand((k, n))
    rank = max(len(a), len(b), 2) - 2
    summed = tuple(axis - rank * draw(st.booleans()) for axis in range(rank) if draw(st.integers(0, 2)) == 2)
    return a, b, summed


SHAPES = {
    "tiles": _batched(_BATCHES, _TILE_EDGES, _TILE_EDGES, _DEPTHS),
    "aligned": _batched(_BATCHES, _TILE_EDGES.map(lambda m: m + 128), _ALIGNED, _ALIGNED),
    "skinny": _batched(
        st.just(()), _around(2, 5, 8, 16, 32, 64), _around(8, 128, 1024), _around(32, 256, 2048)
    ),
    "decode": _batched(st.just(()), _around(2, 8, 16, 32, 64), _ALIGNED, _ALIGNED.map(lambda k: 4 * k)),
    "narrow": _batched(st.just(()), _around(8, 128, 1024), _around(2, 8), _around(32, 256, 2048)),
    "long": _batched(st.just(()), _around(2, 16, 128), _around(2, 16, 128), _around(4096, 12000, 33024)),
    "tiny": _batched(
        st.tuples(_around(2, 32, 256, 3000)), *[st.sampled_from([3, 1, 2, 4, 5, 8, 16, 17])] * 3
    ),
    "ranks": _ranks(),
}


def _layouts(steps):
    orders = st.sampled_from(["rows", "columns", "rows", "columns", "fortran", "heads"])
    stepped = st.lists(st.sampled_from([1, 1, *steps]), max_size=4).map(tuple)
    pads, offsets = st.sampled_from([0, 1, 3, 16, 64]), st.sampled_from([0, 1, 2, 7, 16])
    return st.builds(Layout, orders, st.just(()) | stepped, pads, offsets)


_INPUT_LAYOUTS = st.sampled_from([ROWS, COLUMNS]) | _layouts([2, -1, -3, 0])
_OUTPUT_LAYOUTS = st.sampled_from([ROWS, None]) | _layouts([2, -1, -3])


@st.composite
def scenarios(draw, recipe):
    epilogue = EPILOGUES.get(recipe.epilogue)
    a_shape, b_shape, summed = draw(st.sampled_from(recipe.shapes).flatmap(SHAPES.get))
    if recipe.packed:
        b_shape, summed = (a_shape[-1], b_shape[-1]), ()
    if epilogue and epilogue.splits:
        b_shape = (*b_shape[:-1], b_shape[-1] + b_shape[-1] % 2)
    batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
    batch = tuple(size for axis, size in enumerate(batch) if not {axis, axis - len(batch)} & set(summed))
    z_shape = (*batch, *a_shape[-2:-1], *(b_shape[-1:] if len(b_shape) > 1 else ()))

    free = recipe.layout == "any"
    b_dtype = recipe.b or recipe.a
    accumulator, result, _ = product_types(recipe.a, b_dtype)
    extra_dtype = result or "float32"

    def factor(shape, dtype, letter):
        return Array(shape, dtype, draw(_INPUT_LAYOUTS) if free else COLUMNS if letter == "t" else ROWS)

    def extra(shape, dtype=extra_dtype):
        return factor(shape, dtype, "n")

    def term(usual_shape):
        if not free or draw(st.booleans()):
            return extra(usual_shape)
        kept = z_shape[draw(st.integers(0, len(z_shape))) :]
        return extra(tuple(draw(st.sampled_from([size, 1])) for size in kept))

    def scale():
        if "arrays" in recipe.terms:
            return Array((), accumulator)
        numbers = {"int": [3, -1, 1], "float": [0.5, -1.25, 1.0], "complex": [0.5 - 2j, 1j]}
        return draw(st.sampled_from(numbers[kind_of(accumulator)]))

    def argument(pattern):
        if not isinstance(pattern, str):
            return pattern
        axes, _, dtype = pattern.partition(":")
        m, n = z_shape[-2:]
        sizes = {"*": batch, "m": (m,), "n": (n,), "h": (n // 2,), "w": (2 * n,), "1": (1,)}
        return extra(tuple(size for axis in axes for size in sizes[axis]), dtype or extra_dtype)

    makers = {"alpha": scale, "beta": scale, "c": lambda: term(z_shape), "bias": lambda: term(z_shape[-1:])}
    scenario = Scenario(
        factor(a_shape, recipe.a, recipe.layout[0]),
        factor(b_shape, b_dtype, recipe.layout[1]),
        **{name: make() for name, make in makers.items() if name in recipe.terms.split()},
        epilogue=recipe.epilogue,
        args=tuple(map(argument, epilogue.args)) if epilogue else (),
        out=draw(_OUTPUT_LAYOUTS if free else st.sampled_from([ROWS, ROWS, ROWS, None])),
        out_dtype=recipe.out_dtype,
        sum_batch=summed,
        precision=recipe.precision,
        invariant=recipe.invariant,
        packed=recipe.packed,
        # Over a long K the classical bound would hide a lost term.
        whole=kind_of(accumulator) in ("float", "complex")
        and (a_shape[-1] > 1100 or draw(st.integers(0, 3)) == 3),
        seed=draw(st.integers(0, 99)),
    )
    c = scenario.c
    reusable = c and c.shape == z_shape and 0 not in c.layout.steps and not (epilogue or recipe.out_dtype)
    return replace(scenario, out="c") if reusable and draw(st.booleans()) else scenario


def explore(recipe, backend, examples, shard=(0, 1)):
    """Check up to `examples` scenarios. They follow from the recipe and backend, so shards see the same."""
    phases = [Phase.generate] if backend.is_gpu else [Phase.generate, Phase.shrink]
    shapes, failures = set(), []

    # Hypothesis follows an example with many near copies, and only new shapes are worth their time.
    @seed(zlib.crc32(repr((recipe, CUDA if backend.is_gpu else backend)).encode()))
    @settings(max_examples=3 * examples, phases=phases, report_multiple_bugs=False)
    @given(scenarios(recipe))
    def run(scenario):
        shape = scenario.a.shape, scenario.b.shape
        if failures and backend.is_gpu:
            return
        if not failures and (shape in shapes or len(shapes) == examples):
            return
        shapes.add(shape)
        try:
            check(scenario, backend, shard=shard)
        except AssertionError as failure:
            failures.append(failure)
            if not backend.is_gpu:  # Hypothesis runs a failure again, and this one may have ruined the GPU
                raise

    run()
    if failures:
        raise failures[0]
