"""GPU work goes on the framework's current stream, from any thread, and inside CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm

from .backends import CUDA
from .harness import every_algorithm
from .scenario import COLUMNS
from .test_shapes import whole_numbers

# Long sums and unaligned rows bring in workspace and copies.
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        ("m", "n", "k", "dtype"),
        [(136, 264, 8192, "bfloat16"), (3, 255, 1027, "bfloat16"), (96, 96, 96, "float32")],
    ),
]


class Product:
    def __init__(self, m, n, k, dtype):
        a, b = whole_numbers(m, k), whole_numbers(k, n, seed=1)
        self.a, self.b = CUDA.array(a, dtype), CUDA.array(b, dtype, COLUMNS)
        self.expected = (a @ b).astype(CUDA.to_numpy(self.b).dtype).astype(np.float32)

    def assert_right(self, result, what, sign=1):
        np.testing.assert_array_equal(CUDA.to_numpy(result).astype(np.float32), sign * self.expected, what)


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_a_first_call_in_a_thread_with_no_context(m, n, k, dtype):
    product = Product(m, n, k, dtype)
    a, b = product.a, product.b
    out = a.new_empty((m, n))
    for plan in every_algorithm(a, b, most=4):
        out.zero_()
        in_a_new_thread(lambda: plan(a, b, out=out))  # noqa: B023
        product.assert_right(out, plan.algorithm)
    product.assert_right(in_a_new_thread(lambda: anygemm.matmul(a, b)), "the plain call")


def test_an_operand_filled_behind_a_long_kernel_on_a_side_stream(m, n, k, dtype):
    torch, product = CUDA.torch, Product(m, n, k, dtype)
    for plan in every_algorithm(product.a, product.b, most=4):
        late = torch.zeros_like(product.a)
        plan(late, product.b)
        CUDA.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            late.copy_(product.a)
            product.assert_right(plan(late, product.b), plan.algorithm)


def test_a_graph_outlives_its_thread_and_another_graph(m, n, k, dtype):
    torch, product = CUDA.torch, Product(m, n, k, dtype)
    stream = torch.cuda.Stream()
    a = product.a.clone()

    def capture(plan):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            return graph, plan(a, product.b)

    for plan in every_algorithm(a, product.b, most=4):
        a.copy_(product.a)
        plan(a, product.b)
        doomed = capture(plan)
        graph, result = in_a_new_thread(lambda: capture(plan))  # noqa: B023
        del doomed
        torch.cuda.empty_cache()
        for sign in (-1, 1):
            a.copy_(sign * product.a)
            graph.replay()
            product.assert_right(result, plan.algorithm, sign)
