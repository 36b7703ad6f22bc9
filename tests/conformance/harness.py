"""Runs a scenario on the reference engine, the plain call and every algorithm, and judges each result."""

import functools
import zlib

import numpy as np
import pytest

import anygemm

from .backends import NUMPY, POISON, SENTINEL, Placed
from .epilogues import epilogue_of
from .oracle import expectations
from .scenario import Array, Layout, kind_of, random_values
from .weights import ROUNDINGS, packed_beside, random_weights

CALL_KEYWORDS = ("c", "alpha", "beta", "bias", "args", "out")
NOT_FINITE = (np.nan, np.inf, -np.inf)
# Not for the factors, whose sums would overflow or not according to their order.
EXTREMES = (*NOT_FINITE, 0.0, -0.0, 1e-40, -1e-7, 6e4, -3e38, 1e300)

only_the_best = False  # see variants.py


def operand_values(scenario):
    """The operands by keyword, as NumPy arrays and numbers."""
    generator = np.random.default_rng(scenario.seed)
    mixed = kind_of(scenario.a.dtype) != kind_of(scenario.b.dtype)

    def make(operand, **options):
        return random_values(operand, generator, **options) if isinstance(operand, Array) else operand

    # Sums near 1 keep activations in their curved range. float8 has too few exponents to be scaled down.
    a_scale = (
        1.0 if "float8" in scenario.a.dtype else max(scenario.a.shape[-1], 1) ** -0.5 / (64 if mixed else 1)
    )
    is_real = "complex" not in scenario.a.dtype + scenario.b.dtype
    extremes = EXTREMES if scenario.special and is_real else ()
    not_finite = NOT_FINITE if extremes and scenario.precision != "split" else ()
    if scenario.quantised:
        factors = _quantised_factors(scenario, generator, not_finite)
    else:
        factors = {
            "a": make(scenario.a, whole=scenario.whole, scale=a_scale, specials=not_finite),
            "b": make(scenario.b, whole=scenario.whole, specials=not_finite),
        }
    if scenario.symmetric:  # which is scaled on both sides
        a = make(scenario.a, whole=scenario.whole, scale=a_scale**0.5, specials=not_finite)
        factors = {"a": a, "b": a.mT}
    return {
        **factors,
        "args": tuple(make(operand, specials=extremes) for operand in scenario.args),
        **{name: make(getattr(scenario, name), specials=extremes) for name in ("c", "bias")},
        **{name: make(getattr(scenario, name)) for name in ("alpha", "beta", "offsets")},
    }


def _quantised_factors(scenario, generator, not_finite):
    """`b` holds the values of `weights`."""
    weights, is_rounded = random_weights(scenario, generator), scenario.precision in ROUNDINGS
    b = weights.values().mT
    column_norm = np.sqrt(np.square(b, dtype=float).sum() * b.shape[-2] / max(b.size, 1))
    specials = not_finite[:1] if is_rounded else not_finite  # a scale turns infinity into NaN
    a = random_values(
        scenario.a, generator, whole=scenario.whole, scale=1 / (column_norm or 1), specials=specials
    )
    if is_rounded and scenario.whole:  # any scale keeps -1, 0 and 1 as they are
        a = np.sign(a)
    return {"a": a, "b": b, "weights": weights}


class Call:
    """A scenario's arguments on one backend."""

    def __init__(self, scenario, values, expected, backend, with_out=True):
        self.backend, self.expected, self.inputs, self.outputs = backend, expected, [], []
        with_out = with_out and backend.takes_out
        if not all(backend.holds(output.dtype) for output in expected):
            pytest.skip(f"{backend.name} lacks the type of a result")
        self._host, shift = scenario.overlap if with_out and scenario.overlap else (None, 0)
        self._room = 0 if self._host is None else _span(expected[0], scenario.out, shift)
        self.a = self._place(scenario.a, values["a"])
        if scenario.quantised:
            self.b = packed_beside(backend.array(np.ones(1), "float32"), values["weights"])
        elif scenario.symmetric:
            self.b = self.a.swapaxes(-1, -2)
        else:
            self.b = self._place(scenario.b, values["b"])
        if scenario.packed:
            self.b = anygemm.pack(self.b)
        keywords = {
            name: self._place(getattr(scenario, name), values[name])
            for name in ("bias", "alpha", "beta", "c")
        }
        keywords["args"] = tuple(map(self._place, scenario.args, values["args"]))
        self.offsets = (self._place(scenario.offsets, values["offsets"]),) if scenario.offsets else ()
        keywords["out_dtype"] = scenario.c.dtype if scenario.out == "c" else scenario.out_dtype
        if with_out and scenario.out == "c":
            self.outputs = [
                self.inputs.pop([placed.array is keywords["c"] for placed in self.inputs].index(True))
            ]
        elif with_out and isinstance(scenario.out, Layout):
            self.outputs = [Placed(backend, _poisoned(output), scenario.out, SENTINEL) for output in expected]
            if self._host is not None:
                host = self.inputs.pop(self._host)
                self.outputs[0] = host.overlay(expected[0].shape, expected[0].dtype, scenario.out, shift)
        if self.outputs:
            arrays = tuple(placed.array for placed in self.outputs)
            keywords.update(out=arrays if len(arrays) > 1 else arrays[0], out_dtype=None)
        if scenario.epilogue:
            keywords["epilogue"] = _traced(scenario.epilogue)
        keywords.update(
            sum_batch=scenario.sum_batch or None, precision=scenario.precision, invariant=scenario.invariant
        )
        self.keywords = {name: value for name, value in keywords.items() if value is not None}
        self._passed = set()

    def _place(self, operand, values):
        if not isinstance(operand, Array):
            return operand
        room = self._room if len(self.inputs) == self._host else 0
        self.inputs.append(Placed(self.backend, values, operand.layout, room=room))
        return self.inputs[-1].array

    def plan(self, **choice):
        return anygemm.plan(self.a, self.b, *self.offsets, **choice, **self.keywords)

    def run(self, **choice):
        """The results, of the plain call unless an engine or an algorithm is named."""
        for placed in self.outputs:
            placed.reset()
        if choice:
            given = {name: self.keywords[name] for name in CALL_KEYWORDS if name in self.keywords}
            results = self.plan(**choice)(self.a, self.b, *self.offsets, **given)
        else:
            function = anygemm.grouped_matmul if self.offsets else anygemm.matmul
            results = function(self.a, self.b, *self.offsets, **self.keywords)
        self.backend.wait()
        return results if isinstance(results, tuple) else (results,)

    def fault(self, **choice):
        """What is wrong with a run, or None."""
        try:
            results = self.run(**choice)
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:1500]
        if len(results) != len(self.expected):
            return f"there are {len(results)} results"
        for index, (result, expected) in enumerate(zip(results, self.expected, strict=True)):
            if not self.outputs:
                values = self.backend.to_numpy(result)
            elif result is not self.outputs[index].array:
                return f"result {index} is not `out`"
            else:
                values, strays = self.outputs[index].read()
                if strays:
                    return f"{strays} bytes were written outside output {index}"
            # Algorithms often agree bit for bit, and a checksum is far cheaper than the comparison.
            identity = index, values.shape, values.dtype, hash(values.tobytes())
            if identity not in self._passed and (fault := expected.fault(values)):
                return f"output {index}: {fault}"
            self._passed.add(identity)
        return None


def _span(expected, layout, shift):
    """The most bytes that an output can reach from the place that it is shifted from."""
    strides = zip(expected.shape, layout.strides(expected.shape), strict=True)
    return (sum(abs(size * stride) for size, stride in strides) + abs(shift) + 2) * expected.dtype.itemsize


def _poisoned(expected):
    filler = 1 if expected.dtype == bool else POISON
    return np.broadcast_to(
        np.full(expected.dtype.itemsize, filler, np.uint8).view(expected.dtype)[0], expected.shape
    )


@functools.lru_cache(maxsize=64)
def _traced(name):
    function = epilogue_of(name).function
    return anygemm.epilogue(lambda z, *args: function(anygemm.ops, z, *args))


def _sample(algorithms, on_gpu, most):
    """All of them, or on a GPU the best `most` of the first engine, and the best of each other."""
    if only_the_best:
        return algorithms[:1]
    if most is None or not on_gpu:
        return algorithms
    engines = [name.partition(":")[0] for name in algorithms]
    ranks = [engines[:position].count(engine) for position, engine in enumerate(engines)]
    limits = [most if engine == engines[0] else 1 for engine in engines]
    return [name for name, rank, limit in zip(algorithms, ranks, limits, strict=True) if rank < limit]


def check(scenario, backend, *, shard=(0, 1), most=None, **given):
    """Assert that every way to run `scenario` gives what the contract says.

    `given` replaces random operands. `shard` = (i, n) keeps one algorithm in n, so that several tests can
    share the compiling. `most` is for cases whose point is not the algorithm, and spares NVRTC.
    """
    if only_the_best and shard[0]:
        pytest.skip("the first shard runs the best algorithm")
    values = operand_values(scenario) | given
    expected = expectations(scenario, values, backend.is_gpu)
    call = Call(scenario, values, expected, backend)
    index, count = shard
    faults = {}
    try:
        default = call.plan()
    except Exception as error:
        raise AssertionError(f"planning failed: {error!r}\ncheck({scenario!r}, {backend!r})") from error
    if index == 0 and not only_the_best:
        reference = Call(scenario, values, expected, NUMPY, with_out=False) if backend.is_gpu else call
        faults["reference"] = reference.fault(engine="reference")
    if index == 0:
        faults[f"the plain call ({default.algorithm})"] = call.fault()
    for algorithm in () if only_the_best else _sample(default.algorithms, backend.is_gpu, most):
        kernel = algorithm.partition(",")[0]  # algorithms that differ only in later fields may share a binary
        if zlib.crc32(kernel.encode()) % count == index and backend.is_usable():
            faults[algorithm] = call.fault(algorithm=algorithm)
    if backend.is_usable() and not all(placed.is_unchanged() for placed in call.inputs):
        faults["some algorithm"] = "an input was written to"
    report = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    if report:
        raise AssertionError("\n".join([*report, f"check({scenario!r}, {backend!r})"]))


def every_algorithm(a, b, most=None, **keywords):
    """A plan for each algorithm that accepts the call."""
    names = _sample(anygemm.plan(a, b, **keywords).algorithms, getattr(a, "is_cuda", False), most)
    assert names
    return [anygemm.plan(a, b, algorithm=name, **keywords) for name in names]
