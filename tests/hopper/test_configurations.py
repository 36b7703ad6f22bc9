"""Every tile, cluster and split of K, not only those that the cost model would offer, on an H100."""

import math

import pytest
from conformance.backends import CUDA
from conformance.harness import Call, check, operand_values
from conformance.oracle import expectations
from conformance.scenario import Array, Layout, Scenario, product

from anygemm._engines import hopper
from anygemm._engines.hopper.kernels import TILES

pytestmark = pytest.mark.gpu

# Three tiles by three of the largest, so that a cluster overhangs both ways, and a ragged last step.
M, N, K = 300, 528, 1104
BF16, E4M3 = "bfloat16", "float8_e4m3fn"

SCENARIOS = {
    "direct": {
        "nt": product(M, N, K, BF16, whole=True, out_dtype="float32"),
        "tn batched": product(304, N, 200, "float16", layout="tn", batch=(3,), whole=True),
        "short": product(13, 1001, K, BF16, whole=True, bias=Array((1001,), BF16)),
        "many waves": product(2100, 2304, 192, BF16, whole=True, c=Array((2100, 2304), BF16), out="c"),
        "narrow": product(1001, 21, K, BF16, whole=True, out_dtype="float32"),
        "int8": product(M, N, K, "int8", "uint8"),
        "reduced": product(M, N, K, BF16, epilogue="relu backward", args=(Array((M, N), BF16),)),
    },
    "promoted": {
        "float8": product(M, N, K, E4M3, "float8_e5m2", whole=True, out_dtype="float32"),
        "split": product(M, N, 300, "float32", layout="nn", precision="split", out=Layout(pad=1)),
    },
    "converted": {
        "int8 nt": product(150, N, K, BF16, "int8", whole=True, out_dtype="float32"),
        "e4m3 nn": product(9, N, K, "float16", E4M3, layout="nn", whole=True),
    },
}


@pytest.mark.parametrize(
    ("loop", "name", "tile"),
    [(loop, name, str(tile)) for loop, named in SCENARIOS.items() for name in named for tile in TILES[loop]],
)
def test_every_configuration(monkeypatch, loop, name, tile):
    import torch

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def of_this_tile(rated):
        return [entry for entry in rated if entry[1].loop == loop and str(entry[2].kernel.tile) == tile]

    monkeypatch.setattr(hopper, "_varied", of_this_tile)
    monkeypatch.setattr(hopper, "_HOPELESS", math.inf)
    monkeypatch.setattr(hopper, "_MAX_KERNELS", math.inf)
    monkeypatch.setattr(hopper, "_SPLITS", (3,))
    scenario = SCENARIOS[loop][name]
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    algorithms = call.plan(engine="hopper").algorithms
    assert any("cluster" in algorithm for algorithm in algorithms)
    faults = {algorithm: call.fault(algorithm=algorithm) for algorithm in algorithms}
    assert not {algorithm: fault for algorithm, fault in faults.items() if fault}


def test_more_batch_axes_than_a_tensor_map_has():
    a, b = Array((2, 1, 3, 1, 2, 40, 64), BF16), Array((1, 2, 1, 2, 1, 64, 72), BF16)
    check(Scenario(a, b, whole=True), CUDA, most=1)
