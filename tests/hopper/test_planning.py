"""The cost model and the dealing out of work, which need no GPU."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from anygemm import UnsupportedError, ops
from anygemm._core.protocols import Declined
from anygemm._core.view import View
from anygemm._engines import hopper
from anygemm._engines.hopper.forms import forms_of
from anygemm._engines.hopper.heuristics import ranking
from anygemm._engines.hopper.heuristics.grid import grid_of, launches_of, stream_k_bytes
from anygemm._engines.hopper.heuristics.workload import workload_of
from anygemm._engines.hopper.kernel.variants import CONSUMER_WARPS
from anygemm._planner.rewrites.maps import copy as copy_problem

from .offline import H100, array, kernel, problem


def best(case):
    return hopper.algorithms(case)[0].config[1]


def every_configuration(case):
    work = workload_of(forms_of(case)[0])
    return [entry for one in ranking.usable_kernels(work) for entry in ranking.configurations(work, one)]


def drawn_problems(count):
    generator = random.Random(0)
    for _ in range(count):
        m, n, k = (int(2 ** generator.uniform(0, 14)) for _ in range(3))
        layout = generator.choice(["nt", "nn", "tn", "tt"])
        yield problem(m, n, k, layout=layout, batch=generator.choice([(), (), (3,)]))


def test_streamed_steps_are_each_dealt_out_once():
    checked = 0
    for case in drawn_problems(25):
        for _, grid in every_configuration(case):
            total = grid.streamed_tiles * grid.steps
            assert grid.clusters * grid.stream_share >= total
            assert (grid.tiles - grid.streamed_tiles) % grid.clusters == 0 or not total
            checked += bool(total)
    assert checked > 100


def test_every_configuration_fits_the_card():
    for case in drawn_problems(25):
        for config, grid in every_configuration(case):
            assert grid.stages >= 2
            ring = grid.stages * (config.kernel.a_bytes(grid.a_rows) + config.kernel.b_bytes)
            assert ring <= config.kernel.warp_memory < H100.shared_bytes
            assert grid.clusters * config.cluster[0] * config.cluster[1] <= H100.multiprocessors
            blocks, tile = grid.clusters * config.blocks, config.kernel.tile
            assert stream_k_bytes(blocks, tile.m * tile.n, CONSUMER_WARPS) <= 32 << 20


def test_a_long_run_is_cut_into_launches_that_take_each_tile_once():
    for _, grid in every_configuration(problem(20000, 30000, 40000)):
        launches = launches_of(grid)
        assert 1 < len(launches) <= 256
        assert launches[0].streamed_tiles == grid.streamed_tiles and launches[-1].tiles == grid.tiles
        for earlier, later in pairwise(launches):
            assert (later.streamed_tiles, later.stream_share) == (earlier.tiles, 0)


def test_rounding_m_changes_no_grid():
    for case in drawn_problems(25):
        work = workload_of(forms_of(case)[0])
        for config, grid in every_configuration(case):
            rounded = grid_of(work.with_round_m(), config)
            assert rounded._replace(a_rows=grid.a_rows, stages=grid.stages) == grid


def test_neighbouring_values_of_m_are_ranked_once():
    ranking.shortlist.cache_clear()
    for m in range(1025, 1089):
        hopper.algorithms(problem(m, 4096, 4096, bias=array((4096,)), c=array((m, 4096))))
    assert ranking.shortlist.cache_info().misses == 1


def test_algorithms_have_distinct_names_and_come_best_first():
    for case in drawn_problems(25):
        algorithms = hopper.algorithms(case)
        assert max(Counter(algorithm.name for algorithm in algorithms).values()) == 1
        assert [entry.seconds for entry in algorithms] == sorted(entry.seconds for entry in algorithms)
        assert algorithms[0].seconds > case.flops / 1e15


def test_a_large_product_gets_large_tiles_in_clusters():
    config = best(problem(8192, 8192, 8192))
    assert config.kernel.tile.m * config.kernel.tile.n >= 128 * 192
    assert config.cluster != (1, 1)


def test_the_larger_factor_is_the_one_multicast():
    assert best(problem(512, 12288, 4096)).cluster[0] == 2
    assert best(problem(12288, 512, 4096)).cluster[1] == 2


def test_a_costly_epilogue_hides_behind_the_other_warpgroup():
    assert best(problem(8192, 4096, 1024, bias=array((4096,)), epilogue=ops.gelu)).kernel.tile.ping_pong


def test_a_long_sum_into_a_small_result_is_split_unless_invariant():
    assert best(problem(256, 256, 65536)).split != 1
    invariant = hopper.algorithms(problem(256, 256, 65536, invariant=True))
    assert {algorithm.config[1].split for algorithm in invariant} == {1}


@pytest.mark.parametrize(
    ("case", "copies"),
    [
        (problem(512, 512, 512, layout="tn"), 0),
        (problem(512, 1001, 512), 0),  # the kernel stores unaligned rows itself
        (problem(512, 512, 1001, layout="nn"), 1),
        (problem(512, 512, 1001), 2),
        (problem(512, 512, 512, "int8", layout="nn"), 1),
        (problem(16, 4096, 4096, "bfloat16", "int8"), 0),
    ],
)
def test_only_what_tma_cannot_read_is_copied(case, copies):
    assert len(kernel(case).copies) == copies


def test_a_slice_of_a_batch_that_no_tile_has_room_for_goes_to_another_engine():
    def many(z, x):
        return tuple(z * ops.split(x)[1] + index for index in range(24))

    # Only the second slice of the operand is aligned, and so needs room for TMA to load it.
    operand = array((2, 3, 4, 5, 64, 136))._replace(strides=(2**26 + 8, 2**23, 2**20, 2**16, 272, 2))
    case = problem(64, 68, 64, batch=(2, 3, 4, 5), epilogue=many, args=(operand,))
    descriptions = [step.description for step in kernel(case).steps]
    assert "wgmma" in descriptions[0] and "wgmma" not in descriptions[-1]


def test_a_narrow_factor_may_be_transposed_first():
    def names(case):
        return " ".join(algorithm.name for algorithm in hopper.algorithms(case))

    assert "transposing" in names(problem(8, 8192, 1024, layout="tn"))
    assert "transposing" in names(problem(8192, 16, 1024, layout="nn"))
    assert "transposing" not in names(problem(8, 8192, 1024, layout="nn"))


def test_it_declines_with_a_reason():
    with pytest.raises(UnsupportedError, match=r"hopper.*float64"):
        kernel(problem(64, 64, 64, "float64"))
    ampere = problem(64, 64, 64)._replace(device=H100._replace(capability=(8, 0)))
    assert isinstance(hopper.algorithms(ampere), Declined)
    assert kernel(ampere, engine=None).steps


def test_a_copy_with_many_batch_axes_goes_to_another_engine():
    case = problem(64, 64, 64)
    source = View(0, case.product.a.dtype, (2,) * 6, tuple(2 * 3**axis for axis in range(6)))
    target = source._replace(slot=1, strides=source.strides[::-1])
    assert kernel(copy_problem(H100, source, target), engine=None).selection.algorithm.name.startswith("cuda")


def test_an_invariant_reduction_has_one_tile_for_every_m():
    def row_sums(z):
        return ops.sum(z, axis=-1)

    cases = [problem(m, 4096, 4096, b="int8", epilogue=row_sums, invariant=True) for m in (2, 64, 8192)]
    assert len({best(case).kernel.tile for case in cases}) == 1


@pytest.mark.parametrize("multiprocessors", [1, 2, 3, 4, 5, 7, 16])
def test_a_share_of_a_gpu_gets_only_clusters_that_it_holds(multiprocessors):
    device = H100._replace(multiprocessors=multiprocessors)
    cases = [problem(4096, 4096, 4096), problem(1, 4096, 4096), problem(300, 520, 9000, "float16", "int8")]
    for case in [*cases, problem(4096, 512, 512, groups=4), problem(999, 999, 999, "float32")]:
        case = case._replace(device=device)
        for candidate in kernel(case, None).selection.candidates:
            for step in kernel(case, None, candidate.name).steps:
                if "wgmma" in step.description:
                    assert 1 <= step.grid[0] * step.grid[1] <= multiprocessors
