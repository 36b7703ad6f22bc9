"""What `invariant=True` promises beyond the bound: a row has the same bits in other company."""

from dataclasses import replace

import numpy as np
from conformance.harness import Call
from conformance.scenario import Array


def fault(scenario, values, call, choice, engine, random):
    """Compares the call, on one choice of algorithm, with the default on some of its rows."""
    if scenario.offsets or len(scenario.a.shape) < 2 or len(scenario.b.shape) < 2 or scenario.a.shape[-2] < 2:
        return None
    m = scenario.a.shape[-2]
    count = min(random.choice([1, 2, 5, random.randrange(1, m)]), m - 1)
    reads_rows = scenario.epilogue == "masked loss" or "ops.indices" in (scenario.epilogue or "")
    first = 0 if reads_rows else random.randint(0, m - count)
    rows = np.s_[..., first : first + count, :]

    def cut(operand, value):
        if not isinstance(operand, Array) or operand.shape[-2:-1] != (m,):
            return operand, value
        return replace(operand, shape=value[rows].shape), value[rows]

    pairs = {name: cut(getattr(scenario, name), values[name]) for name in ("a", "c", "bias")}
    args = list(map(cut, scenario.args, values["args"]))
    pairs["args"] = tuple(operand for operand, _ in args), tuple(value for _, value in args)
    part = Call(
        replace(scenario, **{name: operand for name, (operand, _) in pairs.items()}),
        values | {name: value for name, (_, value) in pairs.items()},
        call.expected,
        call.backend,
        with_out=False,
    )
    rank = max(len(scenario.a.shape), len(scenario.b.shape)) - len(scenario.sum_batch)
    default = {"engine": engine} if engine else {}
    for index, pair in enumerate(zip(call.run(**choice), part.run(**default), strict=True)):
        whole, alone = map(call.backend.to_numpy, pair)
        if whole.ndim == rank and _bits(whole[rows]) != _bits(alone):
            return f"output {index}: rows {first} to {first + count - 1} have other bits on their own"
    return None


def _bits(array):
    """A NaN may have any."""
    is_nan = array != array
    return is_nan.tobytes(), array[~is_nan].tobytes()
