"""Problems and kernels for a described GPU, which need not be present."""

from anygemm._core import dtypes
from anygemm._core.graph import passthrough
from anygemm._core.problem import Device, Factor, Output, Problem, Product
from anygemm._core.view import View, dense_strides
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

H100 = Device("cuda", 0, "H100", (9, 0), 132, 232448, 3.35e12)
A100 = Device("cuda", 0, "A100", (8, 0), 108, 166912, 1.55e12)
L4 = Device("cuda", 0, "L4", (8, 9), 58, 101376, 0.3e12)
B200 = Device("cuda", 0, "B200", (10, 0), 148, 232448, 8.0e12)
T4 = Device("cuda", 0, "T4", (7, 5), 40, 65536, 0.32e12)


def dense(slot, dtype, *shape, row_alignment=1):
    dtype = dtypes.BY_NAME[dtype]
    return View(slot, dtype, shape, dense_strides(shape, dtype.size, row_alignment), 0, 16)


def product(m, n, k, dtype, b_dtype=None, *, batch=(), layout="nt", device=H100, **fields):
    a = dense(0, dtype, *batch, m, k) if layout[0] == "n" else dense(0, dtype, *batch, k, m).transposed()
    b_dtype = b_dtype or dtype
    b = dense(1, b_dtype, *batch, k, n) if layout[1] == "n" else dense(1, b_dtype, *batch, n, k).transposed()
    typing = dtypes.product_typing(a.dtype, b.dtype)
    out = dense(2, (typing.result or typing.accumulator).name, *batch, m, n)
    components = out.components
    graph = passthrough("acc", [typing.accumulator.real] * len(components))
    factors = Product((Factor(a), Factor(b)), typing.accumulator)
    return Problem(device, out.shape, factors, graph, (), tuple(map(Output, components)), **fields)


def kernel(problem, engine="cuda", algorithm=None):
    return Schedule(problem, Choice(engine, algorithm))


def run_map(graph, operands, outputs, reductions=None):
    """Runs a map on the GPU. Operands and outputs are tensors, which broadcast against the first operand."""
    import torch

    from anygemm._arrays import torch as adapter

    tensors, shape = [*operands, *outputs], tuple(operands[0].shape)
    layouts = [adapter.layout(tensor, "tensor") for tensor in tensors]
    views = [View(slot, x.dtype, x.shape, x.strides, 0, x.alignment) for slot, x in enumerate(layouts)]
    views = [view.with_axes(view.axes).broadcast(shape) for view in views]
    stores = tuple(map(Output, views[len(operands) :], reductions or [None] * len(outputs)))
    built = kernel(Problem(layouts[0].device, shape, None, graph, tuple(views[: len(operands)]), stores))
    workspace = torch.full((built.workspace_bytes + 256,), 255, dtype=torch.uint8, device=tensors[0].device)
    pointers = [tensor.data_ptr() for tensor in tensors] + [
        workspace.data_ptr() + -workspace.data_ptr() % 256
    ]
    for launch in built.load():
        launch(pointers, (), adapter.stream_getter(layouts[0].device)())
    return built
