"""What the two engines choose, copy and decline, for a described GPU."""

import pytest

from anygemm._core.graph import GraphBuilder, Node, constant
from anygemm._core.problem import Factor
from anygemm._core.protocols import Declined
from anygemm._engines import cublaslt, cuda
from anygemm._engines.cublaslt.route import route_for
from anygemm._planner.rewrites.bands import Loop
from anygemm._runtime.cuda.sizes import divisors

from .support import A100, L4, dense, kernel, product


def best(problem):
    offers = [engine.algorithms(problem) for engine in (cuda, cublaslt)]
    listed = [algorithm for offer in offers if not isinstance(offer, Declined) for algorithm in offer]
    return min(listed, key=lambda algorithm: algorithm.seconds).name


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (product(1, 5120, 5120, "bfloat16"), "cuda:skinny"),
        (product(3000, 1, 3000, "float32", layout="tn"), "cuda:skinny"),
        (product(1, 1, 10**8, "float64"), "cuda:skinny-split"),
        (product(5, 5, 5, "float32", batch=(50000,)), "cuda:tiny"),
        (product(3000, 3000, 3000, "float32"), "cublaslt:0"),
        (product(3000, 3000, 3000, "float16", device=A100), "cublaslt:0"),
        (product(3000, 3000, 3000, "int32"), "cuda:tiled"),
        (product(3000, 3000, 3000, "int16"), "cublaslt:0"),
        (product(40, 40, 10**6, "int64"), "cuda:tiled-64-split"),
    ],
)
def test_the_fastest_family_has_the_lowest_estimate(problem, expected):
    assert best(problem).startswith(expected)


def test_a_new_m_seldom_needs_a_new_kernel():
    problems = (product(m, 512, 768, "int32") for m in [*range(1, 70), *range(70, 4097, 37)])
    assert len({step.source for problem in problems for step in kernel(problem).steps}) <= 10


def test_invariant_products_keep_to_one_order_of_summation():
    for m in (1, 7, 300):
        problem = product(m, 64, 9000, "float32", invariant=True)
        assert {algorithm.name for algorithm in cuda.algorithms(problem)} == {
            f"cuda:tiled-{side}" for side in (32, 64, 128)
        }
        assert isinstance(cublaslt.algorithms(problem), Declined)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_small_factor_of_16_byte_elements_is_gathered_along_k(dtype):
    for layout, copies in (("nn", 1), ("nt", 0)):
        built = kernel(product(4096, 3, 4096, dtype, "complex128", layout=layout), algorithm="cuda:skinny")
        assert len(built.copies) == copies


def with_epilogue(problem, operand, *, scale=None, op=None):
    """`op(scale * product + operand)`, where a scale that is a type arrives at run time."""
    builder, dtype = GraphBuilder(), problem.product.accumulator
    z = builder.add(Node("acc", dtype))
    if scale is not None:
        z = builder.apply(
            "mul", builder.add(Node("number", dtype) if scale is float else constant(scale, dtype)), z
        )
    z = builder.apply("add", z, builder.add(Node("operand", dtype)))
    graph = builder.finish([builder.apply(op, z) if op else z])
    return problem._replace(graph=graph, operands=(operand.broadcast(problem.shape),), numbers=(dtype,))


@pytest.mark.parametrize(
    ("operand", "keywords", "steps"),
    [
        (dense(3, "float64", 4096), {}, 1),
        (dense(3, "float64", 4096, 4096), {"scale": 2.0}, 1),
        (dense(3, "float32", 4096), {}, 2),
        (dense(3, "float64", 4096), {"op": "gelu"}, 2),
        (dense(3, "float64", 4096), {"scale": 0.0}, 2),
        (dense(3, "float64", 4096, 4096), {"scale": float}, 12),  # in bands: the operand may be the output
    ],
)
def test_cublaslt_takes_only_epilogues_that_it_gets_right(operand, keywords, steps):
    built = kernel(with_epilogue(product(4096, 4096, 64, "float64"), operand, **keywords), "cublaslt")
    assert sum(step.bands * len(step.body) if isinstance(step, Loop) else 1 for step in built.steps) == steps
    assert built.workspace_bytes <= 64 << 20


@pytest.mark.parametrize(("k", "is_fused"), [(96, True), (100, False)])
def test_cublaslt_adds_a_narrow_bias_only_where_a_copied_factor_is_in_vectors(k, is_fused):
    problem = with_epilogue(product(64, 64, k, "bfloat16", layout="nn"), dense(3, "bfloat16", 64))
    gapped = problem.product.a._replace(strides=(16 * k, 16))
    route = route_for(problem.with_factors([Factor(gapped), *problem.factors[1:]]))
    assert route.copies[0] and bool(route.fused) == is_fused


@pytest.mark.parametrize(("dtype", "is_fused"), [("float32", True), ("float16", False), ("bfloat16", False)])
def test_cublaslt_adds_c_only_in_the_type_of_the_sums(dtype, is_fused):
    route = route_for(with_epilogue(product(64, 64, 64, dtype), dense(3, dtype, 64, 64)))
    assert bool(route.fused) == is_fused


def test_cublaslt_declines_a_pitch_that_no_copy_can_mend():
    assert not isinstance(cublaslt.algorithms(product(2, 2, 2**26, "complex128")), Declined)
    assert isinstance(cublaslt.algorithms(product(2, 2, 2**27, "complex128")), Declined)


def test_cublaslt_declines_int8_sums_that_may_wrap():
    assert not isinstance(cublaslt.algorithms(product(64, 64, 2**16, "int8")), Declined)
    assert isinstance(cublaslt.algorithms(product(64, 64, 2**17, "int8")), Declined)


def test_cublaslt_declines_integer_sums_that_float64_may_round():
    assert not isinstance(cublaslt.algorithms(product(16, 16, 2**13, "uint8", "uint32")), Declined)
    assert isinstance(cublaslt.algorithms(product(16, 16, 2**13 + 1, "uint8", "uint32")), Declined)
    assert isinstance(cublaslt.algorithms(product(16, 16, 2**6, "int16", "int32")), Declined)


def test_integers_go_to_float64_only_where_it_is_fast_and_its_copies_are_modest():
    assert (
        kernel(product(3000, 3000, 3000, "int16", device=L4), None).selection.algorithm.name != "cublaslt:0"
    )
    assert kernel(product(16, 16384, 8000, "int16"), None).workspace_bytes < 64 << 20
    in_bands = kernel(product(4100, 4096, 4096, "int16"), None)
    assert in_bands.selection.algorithm.name == "cublaslt:0" and len(in_bands.copies) == 2


@pytest.mark.parametrize("size", [1, 2, 3, 7, 641, 2**31 - 1, 2**32 + 1, 2**40])
def test_division_by_multiplication(size):
    _, multiplier, shift = divisors([size]).value
    for x in (0, size - 1, size, 5 * size - 1, 2**63 - 1, (2**63 - 1) // size * size - 1):
        assert ((x * multiplier >> 64) + x) % 2**64 >> shift == x // size
