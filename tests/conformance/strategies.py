"""Draws scenarios. A recipe fixes what costs a compile, types and epilogue, and leaves shapes free."""

import math
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from .epilogues import Epilogue, epilogue_of
from .formulas import product_types
from .harness import check
from .scenario import COLUMNS, ROWS, Array, Compact, Layout, Scenario, kind_of
from .shapes import MORE_SHAPES, SHAPES
from .weights import k_multiple


@dataclass(frozen=True, repr=False)
class Recipe(Compact):
    a: str
    b: str | None = None
    out_dtype: str | tuple | None = None
    shapes: tuple = ("tiles",)  # keys of `SHAPES` or `MORE_SHAPES`
    layout: str = "any"  # or a letter for each of `a` and `b`, "t" where it is stored transposed
    terms: str = ""  # some of "alpha", "beta", "c" and "bias"; "arrays" makes the scales 0-d arrays
    term_dtype: str | None = None  # of `c` and `bias`, if not the default result's
    epilogue: str | None = None
    groups: str | None = None  # "rows" or "k"
    precision: str = "ieee"
    invariant: bool = False
    packed: bool = False
    quantised: str | None = None  # one of `weights.KINDS`
    block_size: int | None = None
    symmetric: bool = False


_NO_EPILOGUE = Epilogue(None, rank=0)
_SCALES = {"int": [3, -1, 1, 0], "bool": [2, 1], "float": [0.5, -1.25, 1.0, 0.0], "complex": [0.5 - 2j, 1j]}


def scenario(recipe, random, forms=None, most_elements=math.inf):
    """`forms` draws layouts and broadcasts. They too decide kernels, so a caller may repeat it."""
    forms = forms or random
    epilogue = epilogue_of(recipe.epilogue) if recipe.epilogue else _NO_EPILOGUE
    a_shape, b_shape, summed, z_shape, ends = _shapes(recipe, epilogue, random, most_elements)
    free = recipe.layout == "any"
    b_dtype = "uint8" if recipe.quantised else recipe.b or recipe.a
    accumulator, result, _ = product_types(recipe.a, b_dtype)
    extra_dtype = recipe.term_dtype or result or "float32"

    def array(shape, dtype=extra_dtype, letter="n"):
        dense = COLUMNS if letter == "t" else ROWS
        return Array(shape, dtype, _layout(forms, [2, -1, -3, 0], [ROWS, COLUMNS]) if free else dense)

    def term(name):
        shape = z_shape if name == "c" else z_shape[-1:]
        is_usual, dropped, kept = forms.random() < 0.5, forms.randrange(3), forms.getrandbits(8)
        if free and not is_usual:
            sizes = reversed(z_shape[dropped:])
            shape = tuple(size if kept >> axis & 1 else 1 for axis, size in enumerate(sizes))[::-1]
        if name == "bias" and recipe.groups == "rows" and (len(shape) == 2 or dropped):
            shape = (len(ends), *(shape[-1:] or (1,)))
        return array(shape)

    def scale(_):
        if "arrays" in recipe.terms:
            return Array((), accumulator)
        return random.choice(_SCALES[kind_of(accumulator)])

    def argument(pattern):
        if not isinstance(pattern, str):
            return pattern
        axes, _, dtype = pattern.partition(":")
        *batch, m, n = (1, 1, *z_shape)
        sizes = {"*": batch, "m": [m], "n": [n], "h": [n // 2], "q": [n // 4], "w": [2 * n], "1": [1]}
        shape = tuple(size for axis in axes for size in sizes[axis])
        return array(shape[max(len(shape) - len(z_shape), 0) :], dtype or extra_dtype)

    makers = {"alpha": scale, "beta": scale, "c": term, "bias": term}
    whole_share = 0.5 if recipe.quantised else 0.25  # the bound on rounded weights hides more
    drawn = Scenario(
        array(a_shape, recipe.a, recipe.layout[0]),
        array(b_shape, b_dtype, recipe.layout[1]),
        **{name: make(name) for name, make in makers.items() if name in recipe.terms.split()},
        offsets=_offsets(ends, random) if recipe.groups else None,
        epilogue=recipe.epilogue,
        args=tuple(map(argument, epilogue.args)),
        out=_layout(forms, [2, -1, -3], [ROWS, None]) if free else random.choice([ROWS, ROWS, ROWS, None]),
        out_dtype=recipe.out_dtype,
        sum_batch=summed,
        precision=recipe.precision,
        invariant=recipe.invariant,
        packed=recipe.packed,
        quantised=recipe.quantised,
        block_size=recipe.block_size,
        symmetric=recipe.symmetric,
        # Over a long K the classical bound would hide a lost term.
        whole=kind_of(accumulator) in ("float", "complex")
        and (a_shape[-1] > 1100 or random.random() < whole_share),
        seed=random.randrange(1000),
    )
    c = drawn.c
    reusable = (
        c and c.shape == z_shape and 0 not in c.layout.steps and not (recipe.epilogue or recipe.out_dtype)
    )
    is_alike = kind_of(extra_dtype) == kind_of(accumulator) != "bool"
    return replace(drawn, out="c") if reusable and is_alike and random.random() < 0.5 else drawn


def _shapes(recipe, epilogue, random, most_elements):
    """Those of `a` and `b`, the summed axes, the product's shape, and the ends of any groups."""
    multiple, families = 2**epilogue.splits, recipe.shapes
    most_elements = max(most_elements, 200 * epilogue.columns)  # room for the narrowest b that a topk allows
    while True:
        a, b, summed = (SHAPES | MORE_SHAPES)[random.choice(families)](random)
        families, ends = (*families, "small"), None  # for where none of the recipe's own will do
        is_one_matrix = recipe.quantised and (len(b) != 3 or random.random() < 0.7)
        if recipe.packed or recipe.groups or is_one_matrix:
            b, summed = (a[-1], b[-1]), ()
        if recipe.quantised:
            k = a[-1] + -a[-1] % k_multiple(recipe.quantised)
            a, b = (*a[:-1], k), (*b[:-2], k, b[-1])
        if len(b) > 1:
            b = (*b[:-1], max(b[-1], epilogue.columns))
            b = (*b[:-1], b[-1] + -b[-1] % multiple)
        if recipe.symmetric:
            batch, n = np.broadcast_shapes(a[:-2], b[:-2]), b[-1] if len(b) > 1 else multiple
            a, b = (*batch, n, a[-1]), (*batch, a[-1], n)
        batch = np.broadcast_shapes(a[:-2], b[:-2])
        batch = tuple(size for axis, size in enumerate(batch) if not {axis, axis - len(batch)} & set(summed))
        z = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
        if recipe.groups:
            a = (1, *a)[-2:]
            ends = _ends(random, a[0 if recipe.groups == "rows" else 1])
            z = (a[0], b[1]) if recipe.groups == "rows" else (len(ends), a[0], b[1])
            b = (len(ends), *b) if recipe.groups == "rows" else b
        suits = (
            len(z) >= epilogue.rank and not (z and z[-1] % multiple) and not (epilogue.has_maximum and 0 in z)
        )
        suits = suits and (not z or z[-1] >= epilogue.columns)
        # An element of the result costs the oracle far more than one of a factor.
        if suits and math.prod(z) + (math.prod(a) + math.prod(b)) / 4 <= most_elements:
            return a, b, summed, z, ends


def _ends(random, length):
    """In order, on multiples of 8 or anywhere, and sometimes with ends that must be clamped."""
    count, step = random.choice([0, 1, 2, 2, 3, 3, 5, 5, 8, 40]), random.choice([1, 1, 8])
    ends = sorted(random.choice([length, *[random.randrange(0, length + 1, step)] * 5]) for _ in range(count))
    for _ in range(random.choice([0, 0, 1, 3]) if count else 0):
        hostile = [
            0,
            -1,
            length + 1,
            random.randint(0, length),
            -(2**31),
            2**31 - 1,
            2**32 + 1,
            -(2**63),
            2**63 - 1,
        ]
        ends[random.randrange(count)] = random.choice(hostile)
    return tuple(ends)


def _offsets(ends, random):
    is_narrow = all(-(2**31) <= end < 2**31 for end in ends) and random.random() < 0.7
    layout = random.choice([ROWS, ROWS, Layout(steps=(2,), offset=1), Layout(steps=(-1,))])
    return Array((len(ends),), "int32" if is_narrow else "int64", layout, ends)


def _layout(random, steps, usual):
    if random.random() < 0.5:
        return random.choice(usual)
    return Layout(
        random.choice(["rows", "columns", "rows", "columns", "fortran", "heads"]),
        tuple(random.choice([1, 1, *steps]) for _ in range(random.choice([0, 0, 0, 0, 1, 2, 3, 4]))),
        random.choice([0, 1, 3, 16, 64]),
        random.choice([0, 1, 2, 7, 16]),
    )


def explore(recipe, backend, examples, shard=(0, 1)):
    """Check `examples` scenarios. They follow from the recipe, so shards see the same."""
    random = Random(repr(recipe))
    for index in range(examples):
        most_elements = math.inf if backend.is_gpu else 1_500_000 if index == 0 else 150_000
        check(scenario(recipe, random, most_elements=most_elements), backend, shard=shard)
