"""Every tile, cluster and split of K, not only those that the cost model would offer, on an H100."""

import math

import pytest
from conformance.backends import CUDA
from conformance.harness import Call, check, operand_values
from conformance.oracle import expectations
from conformance.scenario import Array, Layout, Scenario, product
from load.support import run

from anygemm import plan
from anygemm._engines.hopper.heuristics import grid, ranking
from anygemm._engines.hopper.kernel.variants import TILES, kernels_of

pytestmark = pytest.mark.gpu

# Several of the largest tiles each way, so that a cluster overhangs both ways, and a ragged last step.
M, N, K = 300, 528, 1104
BF16, E4M3 = "bfloat16", "float8_e4m3fn"

SCENARIOS = {
    "direct": {
        "nt": product(M, N, K, BF16, whole=True, out_dtype="float32"),
        "tn batched": product(304, N, 200, "float16", layout="tn", batch=(3,), whole=True),
        "nn": product(M, N, K, BF16, layout="nn", whole=True, out_dtype="float32"),
        "short": product(13, 1001, K, BF16, whole=True, bias=Array((1001,), BF16)),
        "many waves": product(2100, 2304, 192, BF16, whole=True, c=Array((2100, 2304), BF16), out="c"),
        "narrow": product(1001, 21, K, BF16, whole=True, out_dtype="float32"),
        "short lines": product(24, N, K, BF16, layout="tn", whole=True, out_dtype="float32"),
        "short K": product(M, N, 13, BF16, whole=True, out_dtype="float32"),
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


# The last tile of rows is under half full.
STAND_BY_SCRIPT = """
    import math, os, time, torch
    from anygemm._cli.fusions import _gelu_gradient
    from anygemm._engines.hopper.heuristics import ranking

    ranking.shortlist = lambda work: ranking.ranked(work, math.inf)
    shapes = (4771, 2304), (640, 2304), (4771, 640)
    a, b, z = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    algorithm = "hopper:cooperative,tile=128x128,stream-k"
    planned = anygemm.plan(a, b.T, epilogue=_gelu_gradient, args=(z,), algorithm=algorithm)
    first, graph = planned(a, b.T, args=(z,)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            last = planned(a, b.T, args=(z,))
    for _ in range(200):
        graph.replay()
        deadline = time.monotonic() + 20
        while not torch.cuda.current_stream().query():
            if time.monotonic() > deadline:
                os._exit(1)  # an orderly exit would wait for the kernel
    print(all(map(torch.equal, first, last)))
"""


# The last warps to finish have no rows, and their releases wait behind slow stores.
LATE_RELEASE_SCRIPT = """
    import math, torch
    from anygemm._engines.hopper.heuristics import ranking

    ranking.shortlist = lambda work: ranking.ranked(work, math.inf)
    a, b = (torch.randint(-3, 4, shape, device="cuda").bfloat16() for shape in ((3, 8229), (5359, 3)))
    expected = (a.T.double() @ b.T.double()).bfloat16()
    for tile in ("128x128", "128x192"):
        planned = anygemm.plan(a.T, b.T, algorithm=f"hopper:cooperative,tile={tile},cluster=2x1")
        for _ in range(3000):
            result = planned(a.T, b.T)
        print(torch.equal(result, expected))
"""


def skip_unless_hopper():
    import torch

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def offer_all_of(monkeypatch, loop, tile):
    skip_unless_hopper()

    def only_this_tile(work):
        kernels = kernels_of(work.family, work.device.shared_bytes)
        return [kernel for kernel in kernels if work.family.loop == loop and str(kernel.tile) == tile]

    monkeypatch.setattr(ranking, "usable_kernels", only_this_tile)
    monkeypatch.setattr(ranking, "shortlist", lambda work: ranking.ranked(work, math.inf))
    monkeypatch.setattr(ranking, "_SPLITS", (3,))


@pytest.mark.parametrize(
    ("loop", "name", "tile"),
    [(loop, name, str(tile)) for loop, named in SCENARIOS.items() for name in named for tile in TILES[loop]],
)
def test_every_configuration(monkeypatch, loop, name, tile):
    offer_all_of(monkeypatch, loop, tile)
    scenario = SCENARIOS[loop][name]
    if int(tile.rpartition("x")[2]) % 32 and (scenario.b.layout.order == "rows" or name == "short K"):
        pytest.skip("a b that is contiguous along N needs tiles a multiple of 32 wide")
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    algorithms = call.plan(engine="hopper").algorithms
    assert any("cluster" in algorithm for algorithm in algorithms)
    faults = {algorithm: call.fault(algorithm=algorithm) for algorithm in algorithms}
    assert not {algorithm: fault for algorithm, fault in faults.items() if fault}


@pytest.mark.parametrize(
    ("loop", "dtype", "tile"),
    [
        (loop, dtype, str(tile))
        for loop, dtype in (("direct", BF16), ("promoted", E4M3))
        for tile in TILES[loop]
        if tile.group_rows > 64
    ],
)
def test_groups_that_end_in_each_slab_of_a_tile(monkeypatch, loop, dtype, tile):
    import torch

    offer_all_of(monkeypatch, loop, tile)
    sizes = [1, 64, 65, 0, 128, 129, 192, 193, 256, 257, 320, 321]
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-2, 3, shape, generator=generator).to("cuda", torch.float64)
        for shape in ((sum(sizes), 400), (len(sizes), N, 400))
    )
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(a.split(sizes), b, strict=True)])
    factors = a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype)).mT
    operands = *factors, torch.tensor(sizes, device="cuda").cumsum(0)
    for algorithm in plan(*operands, engine="hopper", out_dtype="float32").algorithms:
        result = plan(*operands, algorithm=algorithm, out_dtype="float32")(*operands)
        assert torch.equal(result.double(), expected), algorithm


def test_a_product_in_several_launches(monkeypatch):
    offer_all_of(monkeypatch, "direct", "pingpong,tile=64x64")
    monkeypatch.setattr(grid, "_CACHED_STEPS", 0)
    monkeypatch.setattr(grid, "_LAUNCH_STEPS", 16)
    scenario = product(1500, 1608, 500, BF16, whole=True, c=Array((1500, 1608), BF16), out="c")
    values = operand_values(scenario)
    call = Call(scenario, values, expectations(scenario, values, True), CUDA)
    planned = call.plan(engine="hopper")
    assert planned.explain().count("wgmma") > 1
    assert not any(call.fault(algorithm=algorithm) for algorithm in planned.algorithms)


def test_a_warpgroup_that_stands_by_after_handing_over_does_not_hang():
    """Its lanes come out of the hand-over apart. A missing barrier hangs one launch in a few thousand."""
    skip_unless_hopper()
    assert run(STAND_BY_SCRIPT) == "True"


def test_a_block_waits_for_the_last_releases_of_its_cluster():
    skip_unless_hopper()
    assert run(LATE_RELEASE_SCRIPT).split() == ["True"] * 2


def test_more_batch_axes_than_a_tensor_map_has():
    a, b = Array((2, 1, 3, 1, 2, 40, 64), BF16), Array((1, 2, 1, 2, 1, 64, 72), BF16)
    check(Scenario(a, b, whole=True), CUDA, most=1)


def test_tensor_maps_whose_axes_overlap_or_shrink():
    import torch

    signal = torch.randint(-2, 3, (2, 3, 2000), generator=torch.Generator().manual_seed(0))
    windows = signal.to("cuda", torch.bfloat16).unfold(-1, 128, 8).transpose(0, 1)
    planned = plan(windows, windows.mT, engine="hopper", out_dtype="float32")
    assert len(planned._schedule.steps) == 1  # nothing is copied
    assert torch.equal(planned(windows, windows.mT).double(), windows.double() @ windows.double().mT)


def test_bool_sums_are_true_however_many_terms_are():
    import torch

    skip_unless_hopper()
    a, b = (torch.rand(shape, device="cuda") < 0.02 for shape in ((M, K), (K, N)))
    a[0], a[0, :512], b[:, 0] = False, True, True  # a count whose low byte is 0
    planned, expected = plan(a, b, engine="hopper"), a.double() @ b.double() > 0
    assert 0.2 < expected.double().mean() < 0.8
    for name in planned.algorithms:
        assert torch.equal(plan(a, b, algorithm=name)(a, b).view(torch.uint8), expected.byte()), name
