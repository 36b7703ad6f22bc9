"""Plans for an H100 on a machine that has none."""

from anygemm._api.epilogue import trace_of
from anygemm._api.request import Options, Request, translate
from anygemm._arrays import Layout
from anygemm._core import dtypes
from anygemm._core.problem import Device
from anygemm._core.view import dense_strides
from anygemm._planner.rewrites.simplify import simplified
from anygemm._planner.schedule import Schedule
from anygemm._planner.select import Choice

H100 = Device("cuda", 0, "NVIDIA H100 80GB HBM3", (9, 0), 132, 232448, 3.35e12)


def array(shape, dtype="bfloat16", transposed=False):
    dtype = dtypes.BY_NAME[dtype]
    if not transposed:
        return Layout(dtype, shape, dense_strides(shape, dtype.size), 16, H100)
    *outer, first, second = dense_strides((*shape[:-2], shape[-1], shape[-2]), dtype.size)
    return Layout(dtype, shape, (*outer, second, first), 16, H100)


def problem(m, n, k, a="bfloat16", b=None, layout="nt", batch=(), epilogue=None, args=(), **keywords):
    operands = {
        "a": array((*batch, m, k), a, layout[0] == "t"),
        "b": array((*batch, k, n), b or a, layout[1] == "t"),
        **{name: keywords[name] for name in ("c", "alpha", "beta", "bias") if name in keywords},
        **{f"args[{index}]": argument for index, argument in enumerate(args)},
    }
    if groups := keywords.get("groups"):
        operands["offsets"] = array((groups,), "int32")
        if layout[0] == "n":  # as in a layer's forward product; "t" groups K, as in its weight gradient
            operands["b"] = array((groups, k, n), b or a, layout[1] == "t")
    options = Options(
        trace_of(epilogue, len(args)),
        keywords.get("out_dtype"),
        keywords.get("sum_batch", ()),
        keywords.get("precision", "ieee"),
        keywords.get("invariant", False),
        bool(groups),
    )
    request = Request(operands, (), options, False, 16, has_one_address=keywords.get("symmetric", False))
    (simple,) = simplified(translate(request).problem)
    return simple


def kernel(problem, engine="hopper", algorithm=None):
    return Schedule(problem, Choice(engine, algorithm))
