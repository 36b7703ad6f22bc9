"""cuBLASLt's kernels for unaligned rows add a bias to sums that they have already rounded."""

import pytest
from hopper import offline


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "is_fused"),
    [
        ((16, 32, 64), "bfloat16", "nt", True),
        ((9, 32, 64), "bfloat16", "nt", True),
        ((9, 32, 64), "bfloat16", "tn", False),
        ((16, 25, 64), "float16", "nt", False),
        ((16, 32, 52), "bfloat16", "nt", False),
        ((9, 25, 52), "float32", "tn", True),
    ],
)
def test_the_library_adds_a_bias_only_where_it_rounds_once(shape, dtype, layout, is_fused):
    problem = offline.problem(*shape, dtype, layout=layout, bias=offline.array(shape[1:2], dtype))
    assert (not offline.kernel(problem, "cublaslt").unfused) == is_fused
