"""Rows of a 200,000 by 200,000 product, which would take 160 GB to store."""

import pytest
import torch

from anygemm import matmul, ops
from anygemm._cli.bench.memory import peak_bytes
from anygemm._cli.bench.timing import Entry

SIZE, KINDS = 200_000, 50
LIMITS = {"cpu": 16 << 20, "cuda": 64 << 20}  # for each thread, and for a GPU
ON_A_GPU = pytest.mark.gpu


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        pytest.param("cuda", torch.bfloat16, marks=ON_A_GPU),
        pytest.param("cuda", torch.float32, marks=ON_A_GPU),
    ],
    ids=str,
)
def test_they_stay_within_the_workspace(device, dtype):
    """`a` repeats a few rows of whole numbers, so every result has an exact reference."""
    generator = torch.Generator().manual_seed(0)
    rows, b = (torch.randint(-99, 100, shape, generator=generator) for shape in ((KINDS, 4), (4, SIZE)))
    kinds = torch.randint(KINDS, (SIZE,), generator=generator)
    a, expected = rows[kinds].to(device, dtype), (rows @ b).max(1)
    b, found = b.to(device, dtype), []

    def search(a):
        found[:] = matmul(
            a, b, epilogue=lambda z: (ops.max(z, -1), ops.argmax(z, -1)), out_dtype=("float32", None)
        )

    search(a[:1024])  # the compiler's memory is no workspace
    peak = peak_bytes(Entry(search, [(a,)]), device)
    assert torch.equal(found[0].cpu(), expected.values[kinds].float())
    assert torch.equal(found[1].cpu(), expected.indices[kinds])
    if peak is None:
        pytest.skip("this system keeps no record of resident memory")
    threads = torch.get_num_threads() if device == "cpu" else 1
    assert peak <= LIMITS[device] * threads + SIZE * 48  # the results and their running state
