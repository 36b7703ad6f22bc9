"""Products that run side by side on several streams, or in several graphs, share no workspace."""

import gc

import pytest
from conformance import test_streams
from conformance.backends import CUDA

import anygemm

from .support import Product, every_gpu_engine

pytestmark = pytest.mark.gpu

STREAMS = 6
SHAPE = 136, 264, 8192  # few tiles and a long sum, which engines divide among blocks


def plans_with_workspace(product, engine):
    """The best algorithm, and the best of each kind that adds partial sums in memory."""
    names = product.plan(engine=engine).algorithms
    kinds = ("", "split", "stream-k")
    chosen = {next((name for name in names if kind in name), names[0]) for kind in kinds}
    return [product.plan(algorithm=name) for name in sorted(chosen)]


@every_gpu_engine
@pytest.mark.parametrize("in_graphs", [False, True])
def test_streams_run_side_by_side(engine, in_graphs):
    torch = CUDA.torch
    products = [Product(CUDA, *SHAPE, seed) for seed in range(STREAMS)]
    streams = [torch.cuda.Stream() for _ in products]

    def captured(product, plan):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # all on one stream, which a workspace kept by stream would mistake
            result = product.run(plan)
        return lambda: graph.replay() or result.clone()

    for plan in plans_with_workspace(products[0], engine):
        products[0].assert_right(products[0].run(plan))
        calls = [captured(p, plan) if in_graphs else lambda p=p, plan=plan: p.run(plan) for p in products]
        torch.cuda._sleep(50_000_000)  # all start together, with full queues
        results = [[] for _ in products]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for _ in range(30):
            for stream, call, made in zip(streams, calls, results, strict=True):
                with torch.cuda.stream(stream):
                    made.append(call())
        for stream, product, made in zip(streams, products, results, strict=True):
            with torch.cuda.stream(stream):
                product.assert_right(made[0])
                assert (torch.stack(made) == made[0]).all(), plan.algorithm


@pytest.mark.parametrize(
    "test",
    [
        test_streams.test_a_first_call_in_a_thread_with_no_context,
        test_streams.test_an_operand_filled_behind_a_long_kernel_on_a_side_stream,
        test_streams.test_a_graph_outlives_its_thread_and_another_graph,
    ],
)
def test_triton_too_which_runs_only_when_named(test, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(
        test_streams, "every_algorithm", lambda a, b, most: [anygemm.plan(a, b, engine="triton")]
    )
    test(*SHAPE, "bfloat16")


def test_a_capture_is_not_broken_by_another_thread_that_plans():
    """By default a capture forbids allocating and waiting in every thread of the process."""
    torch, product, other = CUDA.torch, Product(CUDA, *SHAPE), Product(CUDA, 72, 88, 4096)
    plan, stream, graph = product.plan(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    gc.collect()  # or other tests' garbage could be freed on the GPU during the capture
    with torch.cuda.graph(graph, stream=stream):
        result = product.run(plan)
        for engine in ("cuda", "cublaslt"):
            test_streams.in_a_new_thread(lambda: other.plan(engine=engine, epilogue=lambda z: z * z - 7))  # noqa: B023
    graph.replay()
    product.assert_right(result)
