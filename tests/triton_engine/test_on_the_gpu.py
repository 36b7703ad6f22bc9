"""The engine by name, on the GPU's own code paths: TMA, where there is one, and every tile."""

import pytest
from conformance.backends import CUDA
from conformance.harness import Call, operand_values
from conformance.oracle import expectations
from conformance.scenario import COLUMNS, Array, Scenario, product

pytestmark = pytest.mark.gpu

BIAS = Array((520,), "bfloat16")
MASKED = "epilogue = Epilogue(lambda ops, z, mask: ops.where(mask, z, 0.0))"
SCENARIOS = [
    product(300, 520, 200, "bfloat16", bias=BIAS, epilogue="gelu"),
    product(2200, 2312, 136, "float16", layout="nn", whole=True),
    product(136, 264, 4104, "bfloat16", layout="tn", whole=True),
    product(1, 520, 1024, "bfloat16", out_dtype="float32"),
    product(777, 515, 333, "bfloat16", layout="nn"),
    product(70, 48, 96, "float32", batch=(3,)),
    product(272, 272, 400, "int8"),
    product(70, 48, 96, "float64"),
    # These move or select the bits of sums, after a ragged K's last step or none.
    product(32, 1, 15, "bfloat16", layout="nn", out_dtype="float8_e5m2", invariant=True),
    *(
        product(m, n, k, "bfloat16", epilogue=MASKED, args=(Array((m, n), "bool"),), out_dtype="float32")
        for m, n, k in [(1024, 1024, 131), (1024, 1024, 64)]
    ),
    product(1024, 1024, 64, "float16", out_dtype="float8_e4m3fn"),
    Scenario(
        Array((1024, 131), "bfloat16"),
        Array((2, 131, 1024), "bfloat16", COLUMNS),
        offsets=Array((2,), "int32", fill=(300, 1000)),
        out_dtype="float32",
    ),
]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=range(len(SCENARIOS)))
def test_the_best_algorithms(scenario):
    pytest.importorskip("triton")
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    for algorithm in call.plan(engine="triton").algorithms[:2]:
        assert call.fault(algorithm=algorithm) is None, algorithm
