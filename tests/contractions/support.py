"""Seeded subscripts and operands. Values are small whole numbers, so every sum is exact."""

import math

import numpy as np
from conformance.scenario import numpy_dtype

TCCG = [
    "dabfe,fc->edcba",
    "afbce,df->edcba",
    "aebd,ce->dcba",
    "adb,cd->cba",
    "aged,cbfg->fedcba",
    "be,dcea->dcba",
    "ceda,dbe->cba",
    "dac,bcd->ba",
    "fbea,cedf->dcba",
]
WITH_ITSELF = {  # contractions of an array with itself, and its shape
    "ik,jk->ji": (5, 3000),
    "aib,ajb->ij": (30, 50, 11),
    "abk,cdk->abcd": (5, 7, 300),
    "ikb,jkb->bij": (40, 300, 8),  # which is copied first
}


def whole_numbers(rng, shape, dtype="float64"):
    dtype = numpy_dtype(dtype)
    values = rng.integers(0 if dtype.kind in "bu" else -2, 2 if dtype.kind == "b" else 3, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values).astype(dtype)


def operands_for(rng, subscripts, sizes, dtype="float64"):
    terms = subscripts.partition("->")[0].split(",")
    return [whole_numbers(rng, [sizes[index] for index in term], dtype) for term in terms]


def exact(subscripts, *operands):
    wide = [x.astype(complex if x.dtype.kind == "c" else float) for x in operands]
    return np.einsum(subscripts, *wide, optimize=sum(x.size for x in wide) > 5000)


def drawn(seed):
    """Subscripts that may have all that NumPy allows, and the operands' shapes."""
    rng = np.random.default_rng(seed)
    sizes = {x: int(rng.choice([0, 1, 2, 3, 5, 8], p=[0.02, 0.13, 0.3, 0.25, 0.2, 0.1])) for x in "abcDE"}
    unnamed = [int(size) for size in rng.integers(1, 4, rng.choice([0, 0, 1, 2]))]
    terms, shapes = [], []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 4])):
        term = list(rng.choice(list(sizes), rng.integers(5), replace=rng.random() < 0.3))
        own = {index: 1 if rng.random() < 0.1 else size for index, size in sizes.items()}
        shape = [own[index] for index in term]
        if unnamed and rng.random() < 0.7:
            at, axes = rng.integers(len(term) + 1), unnamed[rng.integers(len(unnamed) + 1) :]
            term.insert(at, "...")
            shape[at:at] = [1 if rng.random() < 0.2 else size for size in axes]
        terms.append("".join(term))
        shapes.append(tuple(shape))
    subscripts = ",".join(terms)
    if rng.random() < 0.8:
        output = [index for index in sizes if index in subscripts and rng.random() < 0.6]
        subscripts += "->" + "".join(rng.permutation(output + ["..."] * ("..." in subscripts)))
    return subscripts, shapes


def drawn_pair(seed, terms, sides=(2, 3, 8, 13, 16, 24, 40, 67)):
    """A contraction of two arrays whose axes are shuffled, with up to so many terms in all, and its sizes."""
    rng = np.random.default_rng(seed)
    lacked_by = [0, 1, 2, *rng.choice(4, 7, p=[0.3, 0.3, 0.3, 0.1])]  # which array has no such index, if any
    sizes, indices = {}, ([], [], [])
    for index, lacking in zip("abcdefghij", lacked_by, strict=True):
        size = int(rng.choice(sides))
        if size * math.prod(sizes.values()) <= terms:
            sizes[index] = size
            for array in {0, 1, 2} - {lacking}:
                indices[array].append(index)
    a, b, result = ("".join(rng.permutation(own)) for own in indices)
    return f"{a},{b}->{result}", sizes
