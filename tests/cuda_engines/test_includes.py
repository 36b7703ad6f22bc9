"""Each kernel file includes what it uses, and the disk cache notices a change in any of them."""

import re

import pytest
from hopper.offline import problem
from quantised.support import problem_of

from anygemm import ops
from anygemm._core.dtypes import BFLOAT16
from anygemm._core.view import View
from anygemm._engines.cuda import row_sums, steep_rows
from anygemm._runtime import cache
from anygemm._runtime.cuda import nvrtc

from .support import H100, kernel, product
from .test_compiling import column_sum, padding_copy, transpose

pytest.importorskip("cuda.pathfinder")

PLANS = [
    (padding_copy(H100), "cuda", None),
    (transpose(H100), "cuda", None),
    (column_sum(H100), "cuda", None),
    (product(1, 512, 512, "float32"), "cuda", "cuda:skinny"),
    (product(8, 8, 8, "float32"), "cuda", "cuda:tiny"),
    (product(99, 99, 99, "float32"), "cuda", "cuda:tiled-32"),
    (problem(64, 64, 512), "hopper", None),
    (problem(64, 64, 512, epilogue=lambda z: ops.argmax(z + ops.indices(z)[1], -1)), "cuda", None),
    (problem(64, 64, 512, "float32", precision="split"), "hopper", None),
    (problem(16, 4096, 4096, "bfloat16", "int8"), "hopper", None),
    (problem_of("ordered", 4, 64, 256, "bfloat16", device=H100), "cuda", None),
    (problem_of("zeros", 4, 64, 256, "float32", device=H100), "cuda", None),
    (problem_of("zeros", 4, 64, 256, "bfloat16", device=H100), "hopper", None),
    (problem_of("zeros", 64, 64, 256, "float32", device=H100, precision="fp8"), "hopper", None),
]
ROWS = View(0, BFLOAT16, (4, 8), (16, 2))
PASSES = [row_sums.step(H100, ROWS, ROWS, ROWS), steep_rows.step(H100, ROWS, ROWS, 40)]


def included(headers, text):
    """The names of the headers that the text reaches."""
    reached, waiting = set(), [text]
    while waiting:
        found = set(re.findall(r'"(\w+\.cuh)"', waiting.pop())) - reached
        reached |= found
        waiting += [headers[name] for name in found]
    return reached


def test_every_file_compiles_alone():
    compiled, existing = set(), set()
    for step in (*(step for plan in PLANS for step in kernel(*plan).steps), *PASSES):
        source, headers = step.source, step.source.headers()
        existing |= {(source.folder, name) for name in headers if (source.folder / name).exists()}
        for name in included(headers, source.text):
            if (source.folder, name) not in compiled:
                nvrtc.compile_with_log(source._replace(text=f'#include "{name}"'), H100.capability)
                compiled.add((source.folder, name))
    assert len(existing) > 20 and existing <= compiled


def test_a_changed_header_is_compiled_again(tmp_path):
    text = '#include "first.cuh"\n#include "second.cuh"\n__device__ int value = FIRST + SECOND;'

    def binary(folder, first, second):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "first.cuh").write_text(f"#define FIRST {first}\n")
        generated = (("second.cuh", f"#define SECOND {second}\n"),)
        return nvrtc.compile(nvrtc.CudaSource(text, tmp_path / folder, generated), H100.capability)

    binaries = [binary("original", 1, 10), binary("other file", 2, 10), binary("other generated", 1, 20)]
    assert len(set(binaries)) == 3
    before = cache.compiled["cuda"]
    assert binary("moved", 1, 10) == binaries[0] and cache.compiled["cuda"] == before
