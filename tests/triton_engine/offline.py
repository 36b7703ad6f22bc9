"""Plans and compiles for GPUs that are not here."""

import anygemm
from anygemm._api.epilogue import trace_of
from anygemm._api.request import Options, Request, translate
from anygemm._arrays import Layout
from anygemm._core import dtypes
from anygemm._core.problem import Device
from anygemm._core.view import dense_strides
from anygemm._engines.triton import compiler
from anygemm._engines.triton.step import TritonStep
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

DEVICES = {
    "gfx90a": Device("hip", 0, "MI250X", (0, 0), 110, 65536, 1.6e12, "gfx90a"),
    "gfx942": Device("hip", 0, "MI300X", (0, 0), 304, 65536, 5.3e12, "gfx942"),
    "sm_80": Device("cuda", 0, "A100", (8, 0), 108, 166912, 2.0e12),
    "sm_89": Device("cuda", 0, "L40S", (8, 9), 142, 101376, 0.86e12),
    "sm_90": Device("cuda", 0, "H100", (9, 0), 132, 232448, 3.35e12),
    "sm_100": Device("cuda", 0, "B200", (10, 0), 148, 232448, 8.0e12),
}
CARDS = {
    device.name: device
    for device in [
        DEVICES["sm_80"],
        Device("cuda", 0, "RTX 3090", (8, 6), 82, 101376, 0.94e12),
        Device("cuda", 0, "RTX 4090", (8, 9), 128, 101376, 1.0e12),
        Device("cuda", 0, "L4", (8, 9), 58, 101376, 0.3e12),
        Device("cuda", 0, "H20", (9, 0), 78, 232448, 4.0e12),
        DEVICES["sm_100"],
        Device("cuda", 0, "B300", (10, 3), 148, 232448, 8.0e12),
    ]
}
RADEONS = {
    "gfx1030": Device("hip", 0, "RX 6900 XT", (0, 0), 40, 65536, 0.5e12, "gfx1030"),
    "gfx1100": Device("hip", 0, "RX 7900 XTX", (0, 0), 48, 65536, 0.96e12, "gfx1100"),
    "gfx1201": Device("hip", 0, "RX 9070 XT", (0, 0), 32, 65536, 0.64e12, "gfx1201"),
}


def problem_on(device, m, n, k, dtype, layout="nt", fused=False, **options):
    """A dense product, with a bias and GELU if it is `fused`."""
    dtype = dtypes.BY_NAME[dtype]

    def matrix(shape, letter):
        strides = (
            dense_strides(shape[::-1], dtype.size)[::-1]
            if letter == "t"
            else dense_strides(shape, dtype.size)
        )
        return Layout(dtype, shape, strides, 16, device)

    operands = {"a": matrix((m, k), layout[0]), "b": matrix((k, n), layout[1])}
    operands |= {"bias": matrix((n,), "n")} if fused else {}
    epilogue = trace_of(anygemm.ops.gelu if fused else None, 0)
    fields = Options(epilogue, None, (), "ieee", False)._replace(**options)
    return translate(Request(operands, (), fields, False, 16)).problem


def compiled_product(problem, algorithm=None):
    """The product's step, and what Triton makes of it."""
    steps = Schedule(problem, Choice("triton", algorithm)).steps
    step = next(step for step in steps if isinstance(step, TritonStep) and "product" in step.description)
    return step, compiler.compiled(step.source, step.target)
