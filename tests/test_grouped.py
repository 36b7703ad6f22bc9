"""`grouped_matmul` on every algorithm, against a loop over groups. Small whole numbers make it exact."""

import pytest
import torch
from conformance.oracle import group_spans

from anygemm import epilogue, grouped_matmul, ops, pack, plan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ENDS = {
    "ragged": [0, 1, 130, 130, 147, 420, 420],  # of 500, so some are left over
    "full": [256, 500],
    "out of order": [-5, 200, 100, 2**31 - 1, 7],
    "one": [333],
    "all empty": [0, 0],
}
GUARD = 77


def whole(*shape, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(dtype).to(device)


def over_rows(a, b, ends, bias=None):
    """The product in float64, and how many rows lie in a group."""
    z = torch.zeros(len(a), b.shape[-1], dtype=torch.float64, device=a.device)
    for group, rows in enumerate(group_spans(ends, len(a))):
        z[rows] = a[rows].double() @ b[group].double() + (0 if bias is None else bias[group].double())
    return z, rows.stop


def plans(a, b, offsets, most=None, **keywords):
    names = plan(a, b, offsets, **keywords).algorithms
    # The last is the general kernel's, where the first is Hopper's.
    chosen = dict.fromkeys(names if most is None else [*names[:most], names[-1]])
    return [plan(a, b, offsets, algorithm=name, **keywords) for name in chosen]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("n", "transposed"), [(264, True), (264, False), (77, True)])
def test_rows_with_a_bias_for_each_group(device, n, transposed):
    a = whole(500, 136, device=device)
    for name, ends in ENDS.items():
        b = (
            whole(len(ends), n, 136, device=device).mT
            if transposed
            else whole(len(ends), 136, n, device=device)
        )
        bias, offsets = (
            whole(len(ends), n, device=device),
            torch.tensor(ends, dtype=torch.int32, device=device),
        )
        expected, _ = over_rows(a, b, ends, bias)
        for planned in plans(
            a, b, offsets, None if n == 264 and transposed else 2, bias=bias, out_dtype="float32"
        ):
            block = torch.full((532, n), GUARD, dtype=torch.float32, device=device)
            planned(a, b, offsets, bias=bias, out=block[16:-16])
            assert torch.equal(block[16:-16].double(), expected), (name, planned.algorithm)
            assert (block[:16] == GUARD).all() and (block[-16:] == GUARD).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transposed", [True, False])
def test_k_keeps_each_group_from_its_neighbours_nan(device, transposed):
    a = whole(500, 200, device=device).T if transposed else whole(200, 500, device=device)
    b = whole(500, 264, device=device)
    a[:, 140], b[141] = torch.nan, torch.inf
    for name, ends in ENDS.items():
        offsets = torch.tensor(ends, device=device)
        expected = torch.stack([a[:, terms].double() @ b[terms].double() for terms in group_spans(ends, 500)])
        for planned in plans(a, b, offsets, None if transposed else 1, out_dtype="float32"):
            result = planned(a, b, offsets).double()
            torch.testing.assert_close(
                result, expected, rtol=0, atol=0, equal_nan=True, msg=f"{name} {planned}"
            )


@epilogue
def gated_with_statistics(z, scale):
    gate, up = ops.split(z)
    y = ops.relu(gate) * up * scale - 5
    return y, ops.sum(y, axis=-2), ops.max(-1 - abs(y), axis=-2), ops.max(-1 - abs(y), axis=-1)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_past_the_last_end_are_zero_and_left_out_of_reductions(device):
    ends = ENDS["ragged"]
    a, b, scale = (whole(*shape, device=device) for shape in ((500, 64), (len(ends), 64, 256), (500, 1)))
    z, rows = over_rows(a, b, ends)
    y = (z[:, :128].relu() * z[:, 128:] * scale.double() - 5)[:rows]
    padded = torch.nn.functional.pad
    expected = (
        *(padded(y, (0, 0, 0, 500 - rows)), y.sum(0)),
        *((-1 - y.abs()).amax(0), padded((-1 - y.abs()).amax(1), (0, 500 - rows))),
    )
    offsets = torch.tensor(ends, device=device)
    keywords = {"epilogue": gated_with_statistics, "args": (scale,), "out_dtype": ("float32",) * 4}
    for planned in plans(a, b, offsets, 1, **keywords):
        for result, wanted in zip(planned(a, b, offsets, args=(scale,)), expected, strict=True):
            assert torch.equal(result.double(), wanted), planned


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.float16])
def test_types_and_accumulating_in_place(device, dtype):
    ends = ENDS["ragged"]
    a, b = whole(500, 48, dtype=dtype, device=device), whole(len(ends), 48, 32, dtype=dtype, device=device)
    c = whole(500, 32, dtype=torch.int32 if dtype is torch.int8 else dtype, device=device)
    expected, rows = over_rows(a, b, ends)
    expected[:rows] = 2 * expected[:rows] + c[:rows]
    grouped_matmul(a, b, torch.tensor(ends, device=device), alpha=2, c=c, out=c)
    assert torch.equal(c.double(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_empty_sizes_and_many_parts(device):
    def ones(*shape):
        return torch.ones(shape, device=device)

    offsets, none = torch.tensor([1, 3], device=device), torch.zeros(0, dtype=torch.int64, device=device)
    bias = torch.tensor([[1.0], [2.0]], device=device)
    assert grouped_matmul(ones(4, 0), ones(2, 0, 3), offsets, bias=bias)[:, 0].tolist() == [1, 2, 2, 0]
    assert grouped_matmul(ones(4, 5), ones(0, 5, 3), none, bias=1.0).tolist() == [[0] * 3] * 4
    assert grouped_matmul(ones(0, 5), ones(2, 5, 3), offsets).shape == (0, 3)
    assert grouped_matmul(ones(4, 5), ones(5, 3), none).shape == (0, 4, 3)
    assert grouped_matmul(ones(1, 0), ones(0, 1), offsets, bias=7).flatten().tolist() == [7, 7]
    assert grouped_matmul(ones(1, 4), pack(ones(4, 1)), offsets).flatten().tolist() == [1, 2]

    def quarters(z):
        (w, x), (y, v) = map(ops.split, ops.split(z))
        return w + 10 * x + 100 * y + 1000 * v

    b = torch.arange(1.0, 5.0, device=device).expand(2, 1, 4)
    assert grouped_matmul(ones(4, 1), b, offsets, epilogue=quarters).flatten().tolist() == [
        4321,
        4321,
        4321,
        0,
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_every_listed_algorithm_runs_a_product_in_four_parts(device):
    def quarters(z):
        (w, x), (y, v) = map(ops.split, ops.split(z))
        return w + x + y + v

    ends = [20, 90]
    a, b = whole(64, 96, device=device).T, whole(2, 64, 128, device=device)
    expected = over_rows(a, b, ends)[0].reshape(96, 4, 32).sum(1)
    offsets = torch.tensor(ends, device=device)
    for planned in plans(
        a, b, offsets, 2 if device == "cuda" else None, epilogue=quarters, out_dtype="float32"
    ):
        assert torch.equal(planned(a, b, offsets).double(), expected), planned
        assert "more than 2 parts" in planned.explain()


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_in_one_launch():
    a, b = whole(500, 64, device="cuda"), whole(2, 64, 64, device="cuda")
    offsets = torch.tensor([100, 500], dtype=torch.int32, device="cuda")
    if torch.cuda.get_device_capability() == (9, 0) and plan(a, b, offsets).engine == "hopper":
        assert "step 2" not in plan(a, b, offsets).explain()
    grouped_matmul(a, b, offsets, out_dtype="float32")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = grouped_matmul(a, b, offsets, out_dtype="float32")
    offsets.copy_(torch.tensor([301, 444]))
    graph.replay()
    assert torch.equal(result.double(), over_rows(a, b, [301, 444])[0])


@pytest.mark.parametrize(
    ("b_shape", "offsets", "keywords", "error", "message"),
    [
        ((2, 4, 3), [1.0, 2.0], {}, TypeError, "offsets must be int32 or int64"),
        ((2, 4, 3), [1, 2, 3], {}, ValueError, r"\(2, 4, 3\).*\(3,\).*no leading 0"),
        ((2, 5, 3), [1, 2], {}, ValueError, "inner sizes"),
        ((4,), [1, 2], {}, ValueError, r"\(M, K\) by"),
        ((2, 4, 3), [1, 2], {"bias": torch.ones(6, 3)}, ValueError, "a row for each group"),
        ((2, 4, 3), None, {}, TypeError, "offsets"),
    ],
)
def test_errors(b_shape, offsets, keywords, error, message):
    with pytest.raises(error, match=message):
        grouped_matmul(torch.ones(6, 4), torch.ones(b_shape), offsets, **keywords)


@pytest.mark.parametrize("device", DEVICES)
def test_a_maximum_over_no_rows_has_no_imaginary_part(device):
    a, b = whole(3, 8, device=device), whole(1, 8, 4, device=device)
    for end in (0, 3):
        offsets = torch.tensor([end], device=device)
        largest = grouped_matmul(a, b, offsets, epilogue=ops.max, out_dtype="complex64")
        expected = (a.double() @ b[0].double()).max().item() if end else -torch.inf
        assert largest.item() == complex(expected, 0)
