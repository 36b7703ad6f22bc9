"""From a seed to its recipe, and from a seed and an index to a problem."""

from dataclasses import replace
from random import Random

from conformance.epilogues import EPILOGUES
from conformance.formulas import BYTES, FLOAT8, HALVES, product_types
from conformance.scenario import Array, Layout, kind_of
from conformance.strategies import Recipe, scenario
from conformance.weights import KINDS, ROUNDINGS, block_sizes

from .graphs import random_epilogue
from .seeds import is_quantised

_FLOATS = (*HALVES, "float32", "float64", *FLOAT8)
_INTEGERS = (*BYTES, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (16, 32, 64)))
_COMPLEX = ("complex64", "complex128")
_TYPES = (*_FLOATS, *_INTEGERS, *_COMPLEX, "bool")
_FAMILIES = (
    *("small", "vectors", "tiles") * 3,
    *("ranks", "ranks", "aligned", "skinny", "decode", "narrow", "long", "tiny", "many"),
)
_SYMMETRIC_SHARE = 0.15
_FORMS = 3  # the sets of layouts that a seed's problems take in turn


def recipe(seed, on_gpu):
    random = Random(f"recipe {seed}")
    if not is_quantised(seed):
        return _recipe_for(random, *_factor_types(random, on_gpu), on_gpu)
    a = random.choice([*HALVES * (4 if on_gpu else 2), *["float32"] * (2 if on_gpu else 5), "float64"])
    plain, kind = _recipe_for(random, a, "uint8", on_gpu), random.choice(KINDS)
    return replace(
        plain,
        shapes=("layers", plain.shapes[0]),
        groups=plain.groups or ("rows" if random.random() < 0.1 and _suits_rows(plain.epilogue) else None),
        precision=random.choice([plain.precision] * 3 + ["int8", *ROUNDINGS]),
        packed=False,
        quantised=kind,
        block_size=random.choice(block_sizes(kind)) if random.random() < 0.5 else None,
    )


def _suits_rows(epilogue):
    """Groups of rows have no batch axis."""
    return not (epilogue and "(-3, -2)" in epilogue)


def _recipe_for(random, a, b, on_gpu):
    accumulator, result, _ = product_types(a, b)
    kind = kind_of(accumulator)
    terms = random.choice(["", "", "", "bias", "bias", "c", "alpha", "beta c", "alpha beta c bias", "c bias"])
    if "a " in f"{terms} " and kind != "bool" and random.random() < 0.3:
        terms += " arrays"
    term_dtype = random.choice(_FLOATS + _INTEGERS) if terms and random.random() < 0.25 else None

    epilogue, kinds = None, [kind if kind != "bool" or not terms else "int"]
    style = random.choice(["none", "none", "named", "random", "random", "random"])
    if style == "named" and kind == "float":
        epilogue = random.choice([name for name in EPILOGUES if name != "sum of all but columns"])
        named = EPILOGUES[epilogue]
        kinds = ["index" if position in named.indices else kind for position in range(named.outputs)]
    elif style != "none":
        epilogue, kinds = random_epilogue(random, accumulator)
    out_dtypes = tuple(_out_dtype(random, kind, is_needed=result is None) for kind in kinds)

    groups = random.choice([None] * 10 + ["rows", "rows", "k"])
    if groups == "rows" and not _suits_rows(epilogue):
        groups = "k"
    return Recipe(
        a,
        b,
        out_dtypes if len(kinds) > 1 else out_dtypes[0],
        tuple(random.sample(_FAMILIES, 2)),
        random.choice(["nt", "nt", "nn", "tn", "tt", *["any"] * (3 if on_gpu else 8)]),
        terms,
        term_dtype,
        epilogue,
        groups,
        random.choice(["ieee", "split", "tf32"]) if accumulator == result == "float32" else "ieee",
        invariant=random.random() < 0.12,
        packed=groups != "rows" and random.random() < 0.12,
    )


def _factor_types(random, on_gpu):
    """Mostly those that have kernels of their own."""
    half, single = random.choice(HALVES), random.choice(["float32", "float32", "float64"])
    pairs = {
        (half, half): 8 if on_gpu else 4,
        (single, single): 3 if on_gpu else 5,
        tuple(random.choices(BYTES, k=2)): 2,
        tuple(random.choices(FLOAT8, k=2)): 2 if on_gpu else 1,
        (random.choice([half, half, single]), random.choice(BYTES + FLOAT8)): 2,
    }
    other = random.choice([*_COMPLEX * 2, *_INTEGERS[2:], "bool"])
    pairs = [*pairs.items(), ((other, other), 2), (tuple(random.choices(_TYPES, k=2)), 2)]
    return random.choices(*zip(*pairs, strict=True))[0]


def _out_dtype(random, kind, is_needed):
    if kind == "bool" or (random.random() < 0.6 and not is_needed):
        return None
    if kind == "index":
        return random.choice(["int32", "uint32", "int64", "float64"])
    if kind == "complex":
        return random.choice(_COMPLEX)
    return random.choice([*("float32", *HALVES) * 5, *_TYPES[:-1]])


def problem(recipe, seed, index, scale=1):
    random = Random(f"problem {seed} {index}")
    most_elements = random.choices([8_000, 20_000, 150_000, 1_000_000, 5_000_000], [500, 380, 110, 9, 1])[0]
    if most_elements > 1_000_000:
        recipe = replace(recipe, shapes=("waves",))
    may_be_symmetric = recipe.a == recipe.b and not (
        recipe.groups or recipe.packed or recipe.quantised or recipe.invariant
    )
    if may_be_symmetric and Random(f"symmetry {seed} {index}").random() < _SYMMETRIC_SHARE:
        recipe = replace(recipe, symmetric=True)
    drawn = scenario(recipe, random, Random(f"forms {seed} {index % _FORMS}"), scale * most_elements)
    drawn = replace(drawn, special=random.random() < 0.2)
    return _overlapping(drawn, random) if isinstance(drawn.out, Layout) and random.random() < 0.2 else drawn


def _overlapping(drawn, random):
    """The first output lies over an input: somewhere, or in the input's own place and layout."""
    b = None if drawn.quantised or drawn.symmetric else drawn.b
    inputs = (drawn.a, b, drawn.bias, drawn.alpha, drawn.beta, drawn.c, *drawn.args, drawn.offsets)
    position, host = random.choice(list(enumerate(x for x in inputs if isinstance(x, Array))))
    if random.random() < 0.5 and 0 not in host.layout.steps:
        return replace(drawn, overlap=(position, 0), out=host.layout)
    return replace(drawn, overlap=(position, random.choice([0, 1, -1, 16, -64, random.randint(-999, 999)])))
