"""Each member of a kernel's argument, found by its name in CUDA C++, holds what Python means it to.

The compiler gives each member's offset and size. Python's fields are laid out as a launch lays them out, and
the bytes at each member are compared with its expected value. No GPU is needed.
"""

import itertools
import struct

import pytest
from hopper.offline import array, problem
from quantised.support import problem_of as quantised_problem

from anygemm._engines.hopper.heuristics.grid import grid_of, read_once
from anygemm._engines.hopper.heuristics.workload import workload_of
from anygemm._engines.hopper.quantised.grid import grid_of as quantised_grid_of
from anygemm._runtime.cuda import fields, nvrtc

from .support import H100, kernel
from .test_compiling import column_sum, padding_copy, permutation, transpose

pytest.importorskip("cuda.pathfinder")

MARK = 0x1234_5678_9ABC_DEF0
ANY_SCRATCH = -1 << 40


def address(slot, offset=0):
    """Stands for a pointer. Where an array lies in the workspace is left to the planner."""
    return ANY_SCRATCH if slot == -1 else (slot + 1 << 40) + offset


def number(position):
    return 7000 + position


def packed(step):
    """The argument's bytes, and the offsets of those that are not padding."""
    offsets, size = fields.layout(step.fields)
    content, filled = bytearray(size), set()
    for offset, field in zip(offsets, step.fields, strict=True):
        if isinstance(field, fields.Constant):
            value = field.packed
        else:
            is_number = isinstance(field, fields.Number)
            word = number(field.position) if is_number else address(field.view.slot, field.view.offset)
            width = fields.TENSOR_MAP_BYTES if isinstance(field, fields.TensorMap) else 8
            value = word.to_bytes(width, "little", signed=True)
        content[offset : offset + len(value)] = value
        filled.update(range(offset, offset + len(value)))
    return content, filled


def compiled_places(step, name, members):
    """The struct's size, and each member's offset and size, read from a table in the compiled binary."""
    # __INTADDR__ is NVRTC's offsetof.
    paths = [f"(({name}*)0)->{member}" for member in members]
    entries = "".join(f", __INTADDR__(&{path}), sizeof({path})" for path in paths)
    table = f"__device__ u64 places[] = {{{MARK}ull, sizeof({name}){entries}}};"
    image = nvrtc.compile(step.named_source._replace(text=step.named_source.text + table), H100.capability)
    start = image.index(struct.pack("=Q", MARK))
    _, size, *places = struct.unpack_from(f"={2 + 2 * len(members)}Q", image, start)
    return size, zip(members, places[::2], places[1::2], strict=True)


def flattened(value, path=""):
    """Dicts are structs, and sequences are arrays."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from flattened(member, f"{path}.{name}" if path else name)
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            yield from flattened(member, f"{path}[{index}]")
    else:
        yield path, int(value)


def check(step, name, expected):
    expected, (content, filled) = dict(flattened(expected)), packed(step)
    size, places = compiled_places(step, name, expected)
    assert size == len(content)
    found, covered = {}, set()
    for member, offset, width in places:
        is_signed = expected[member] < 0
        found[member] = int.from_bytes(content[offset : offset + width], "little", signed=is_signed)
        covered.update(range(offset, offset + width))
    assert found == expected
    assert covered == filled


def view(slot, *strides):
    return {"base": address(slot), "strides": strides}


def port(slot, extent, *strides):
    return view(slot, *strides) | {"low": 0, "high": extent}


def divisors(*sizes):
    shifts = [next(shift for shift in itertools.count() if 2**shift >= size) for size in sizes]
    return [
        {"size": size, "multiplier": 2 ** (64 + shift) // size - 2**64 + 1, "shift": shift}
        for size, shift in zip(sizes, shifts, strict=True)
    ]


def elementwise(*ports, numbers=(0,)):
    return {"elementwise": {"ports": ports, "numbers": numbers}}


def factors(a, b, m, n, k):
    return {"factors": {"a": a, "b": [b], "m": m, "n": n, "k": k}}


def ends(slot=None):
    members = (0, 0, 0) if slot is None else (address(slot), 4, False)
    return {"ends": dict(zip(("base", "stride", "is_wide"), members, strict=True))}


def test_pointwise():
    (step,) = kernel(padding_copy(H100)).steps
    ports = port(0, 99 * 2050, 2050, 2), port(1, 98 * 2176 + 2050, 2176, 2)
    sizes = {"sizes": divisors(99, 129), "chunks": 99 * 129, "columns": 1025}
    check(step, "Parameters", elementwise(*ports) | sizes)


def test_transpose():
    (step,) = kernel(transpose(H100)).steps
    ports = port(0, 256 * 512, 1, 256), port(1, 256 * 512, 512, 1)
    check(step, "Parameters", elementwise(*ports) | {"sizes": divisors(2, 4), "rows": 256, "columns": 512})


def test_reduce():
    (step,) = kernel(column_sum(H100)).steps
    ports = port(0, 512 * 16384, 16384, 4), port(1, 16384, 0, 4)
    lanes = step.grid * step.block // 1024
    counts = {"teams": 1024, "steps": 512, "steps_per_split": 512, "columns": 4096}
    counts |= {"sizes": divisors(512, 1024), "log2_lanes": lanes.bit_length() - 1}
    check(step, "Parameters", elementwise(*ports) | counts)


def test_tiny():
    case = problem(6, 8, 5, "float32", layout="nn", batch=(99,), alpha=float)
    (step,) = kernel(case, algorithm="cuda:tiny").steps
    expected = elementwise(port(2, 99 * 192, 192, 32, 4), numbers=[number(0)])
    expected |= factors(view(0, 120, 20, 4), view(1, 160, 32, 4), 6, 8, 5)
    check(step, "Parameters", expected | {"sizes": divisors(99, 2, 2), "threads": 99 * 2 * 2})


LEVELS = {"levels": {"table": [0] * 16, "zero": 0, "padding": 0}}
# Of 3 matrices of 40 columns by 512 terms, with a scale of 2 bytes and a zero of 1 for each 128.
SCALES_AT, ZEROS_AT = 3 * 40 * 256, 3 * 40 * 256 + 3 * 4 * 48 * 2


def quantised_experts(m, dtype="float16", **options):
    return quantised_problem("zeros", m, 40, 512, dtype, (3,), H100, **options)


def test_quantised_experts():
    (step,) = kernel(quantised_experts(5)).steps
    expected = elementwise(port(3, 5 * 80, 0, 80, 2))
    expected |= factors(view(0, 0, 1024, 2), view(1, 40 * 256, 0, 256), 5, 40, 512)
    scales = view(1, 4 * 48 * 2, 0, 2) | {"base": address(1, SCALES_AT)}
    zeros = view(1, 4 * 48, 0, 1) | {"base": address(1, ZEROS_AT)}
    expected |= {"planes": [[scales, zeros]], "sizes": divisors(4, 1, 3), "steps": 4, "groups": 3}
    check(step, "Parameters", expected | ends(2) | LEVELS | {"plane_width": 48})


def test_decoding():
    step = kernel(quantised_experts(5, "float32")).steps[0]
    scales = view(1, 4 * 48 * 2, 2, 0) | {"base": address(1, SCALES_AT)}
    zeros = view(1, 4 * 48, 1, 0) | {"base": address(1, ZEROS_AT)}
    expected = {"codes": view(1, 40 * 256, 256, 16), "planes": [scales, zeros]}
    expected |= {"target": view(-1, 40 * 2048, 2048, 128), "sizes": divisors(3, 40, 16)}
    check(step, "Parameters", expected | LEVELS | {"runs": 3 * 40 * 16, "plane_width": 48})


def test_hopper_with_quantised_experts_and_a_rounded():
    built = kernel(quantised_experts(500, "float32", precision="fp8"), "hopper")
    rounding, product = built.steps
    expected = {"a": view(0, 0, 2048, 512), "rounded": view(-1, 0, 512, 128), "m": 500, "k": 512, "blocks": 4}
    check(rounding, "Parameters", expected | {"ratios": view(-1, 0, 4, 2000), "totals": view(-1, 0, 16, 4)})

    config = built.selection.algorithm.config
    expected = quantised_grid_of(config)._asdict()
    del expected["clusters"]
    expected |= {"a": [ANY_SCRATCH] * 3, "codes": address(1), "partials": 0, "first_columns": [0]}
    expected |= {"planes": [address(1, SCALES_AT), address(1, ZEROS_AT)], "batch_sizes": [3]}
    expected |= {"m": 500, "n": 40, "k": 512, "cluster_m": config.cluster[0], "cluster_n": config.cluster[1]}
    expected |= {
        "a_rows": config.variant.tile.rows,
        "a_is_batched": False,
        "b_is_batched": True,
    }
    check(product, "Arguments", expected | elementwise(port(3, 500 * 160, 0, 160, 4)) | LEVELS | ends(2))


def test_permutation():
    (step,) = kernel(permutation(H100)).steps  # of 5 x 3500 x 3 squares, in boxes of 5 x 17 x 3

    def count(size):
        shift = (size - 1).bit_length()
        return {"size": size, "multiplier": 2 ** (32 + shift) // size + 1 - 2**32, "shift": shift}

    def inner(*axes):
        return [{"side": count(side), "stride": stride, "place": place} for side, stride, place in axes]

    outer = {"boxes": count(206), "side": 17, "last": 3483, "source_stride": 80, "target_stride": 48}
    expected = {"source": address(0), "target": address(1), "outer": [outer], "units": 255, "boxes": 206}
    expected |= {"reading": inner((5, 16, 1), (17, 80, 5), (3, 8 * 280000, 85))}
    expected |= {"writing": inner((3, 16, 85), (17, 48, 5), (5, 8 * 168000, 1))}
    check(step, "Parameters", expected | {"source_row_stride": 280000, "target_row_stride": 168000})


def test_skinny_with_k_split():
    step = kernel(problem(2, 12, 1 << 20, "float32"), algorithm="cuda:skinny-split").steps[0]
    splits, steps = step.grid // 3, 1 << 18  # a block is one team, which takes 4 columns and 4 terms a step
    expected = elementwise(port(-1, splits * 96, 96, 48, 4))
    expected |= factors(view(0, 0, 4 << 20, 4), view(1, 0, 4, 4 << 20), 2, 12, 1 << 20)
    expected |= {"sizes": divisors(splits, 1, 3), "teams": 3 * splits, "log2_lanes": 8}
    check(step, "Parameters", expected | {"steps": steps, "steps_per_split": -(-steps // splits)})


def test_tiled_with_k_split():
    step = kernel(problem(40, 70, 4096, "float32"), algorithm="cuda:tiled-32-split").steps[0]
    splits = step.grid // 6
    expected = elementwise(port(-1, splits * 11200, 11200, 280, 4)) | ends()
    expected |= factors(view(0, 0, 16384, 4), view(1, 0, 4, 16384), 40, 70, 4096)
    expected |= {"tiles": divisors(splits, 2, 3), "sums": divisors(256), "groups": splits}
    check(step, "Parameters", expected | {"steps": 256, "steps_per_split": -(-256 // splits)})


def test_splitting_float32_into_pieces():
    step = kernel(problem(300, 200, 260, "float32", batch=(5,), precision="split"), "hopper").steps[0]
    expected = {"source": address(0), "source_strides": (0, 300 * 1040, 1040)}
    expected |= {"pieces": ANY_SCRATCH, "piece_strides": (0, 3 * 300 * 640, 300 * 640, 640)}
    expected |= {"batch_inner": 5, "rows": 300, "quads_in_row": 65, "quads": 5 * 300 * 65}
    check(step, "Arguments", expected)


def memory(slot, row_stride, column_stride, outer_stride=0):
    strides = {"row_stride": row_stride, "column_stride": column_stride}
    return {"base": address(slot), **strides, "outer_strides": (outer_stride, 0, 0)}


def hopper_integers(step, algorithm, sizes, batch, prefetches):
    """The members that follow from the grid, which has the same names for most."""
    form, config = algorithm.config
    work = workload_of(form)
    grid = grid_of(work, config)._asdict()
    assert grid.pop("clusters") == step.grid[1]
    stage_bytes = config.kernel.a_bytes(grid["a_rows"]) + config.kernel.b_bytes
    names = "m", "n", "k", "cluster_m", "cluster_n", "a_is_read_once", "b_is_read_once"
    others = dict(zip(names, (*sizes, *config.cluster, *read_once(work, config.kernel)), strict=True))
    prefetch_steps = -(-(40 << 10) // stage_bytes) * prefetches
    return (
        grid
        | others
        | {
            "batch_sizes": (batch, 1, 1),
            "prefetch_steps": prefetch_steps,
            "run_tiles": 1,
            "slots": -(-sizes[1] // config.kernel.width),
        }
    )


def first_named(case, word):
    offered = kernel(case, "hopper").selection.candidates
    return kernel(case, "hopper", next(each.name for each in offered if word in each.name))


@pytest.mark.parametrize(
    ("m", "n", "k", "word", "prefetches"),
    [(4104, 3000, 2048, "cluster=", False), (16, 2056, 8192, "-k", True), (40000, 24, 1024, "tile", True)],
)
def test_hopper(m, n, k, word, prefetches):
    built = first_named(problem(m, n, k, alpha=float, bias=array((n,))), word)
    (step,) = built.steps
    memories = memory(0, 2 * k, 2), memory(1, 2 * k, 2), memory(2, 0, 2), memory(3, 2 * n, 2)
    expected = {"maps": [address(slot) for slot in (0, 1, 3)], "memories": memories, "numbers": [number(0)]}
    expected |= hopper_integers(step, built.selection.algorithm, (m, n, k), 1, prefetches)
    check(step, "Arguments", expected | ends() | {"partials": ANY_SCRATCH if built.workspace_bytes else 0})


def test_hopper_with_groups():
    built = kernel(problem(4096, 1024, 512, groups=7), "hopper")
    (step,) = built.steps
    memories = memory(0, 1024, 2), memory(1, 1024, 2, 1024 * 1024), memory(3, 2048, 2)
    expected = {"maps": [address(slot) for slot in (0, 1, 3)], "memories": memories, "numbers": [0]}
    expected |= hopper_integers(step, built.selection.algorithm, (4096, 1024, 512), 7, False)
    check(step, "Arguments", expected | ends(2) | {"partials": 0})


def test_hopper_with_a_summed_axis():
    built = kernel(problem(512, 384, 256, batch=(5,), sum_batch=(0,), invariant=True), "hopper")
    (step,) = built.steps
    memories = memory(0, 512, 2, 512 * 512), memory(1, 512, 2, 384 * 512), memory(2, 768, 2)
    expected = {"maps": [address(slot) for slot in range(3)], "memories": memories, "numbers": [0]}
    expected |= hopper_integers(step, built.selection.algorithm, (512, 384, 256), 1, False)
    check(step, "Arguments", expected | ends() | {"partials": 0})
