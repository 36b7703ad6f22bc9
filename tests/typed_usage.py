"""Never run: `mypy` checks that a user's program sees these types."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from anygemm import epilogue, grouped_matmul, linear, matmul, ops


class Tensor:
    @property
    def T(self) -> "Tensor":
        return self


class Parameter(Tensor):
    pass


@epilogue
def both(z: float) -> tuple[float, float]:
    return z, z


def use(x: NDArray[np.int8], tensor: Tensor, parameter: Parameter) -> None:
    assert_type(matmul(x, x), NDArray[Any])
    assert_type(matmul([[1]], x, bias=1, epilogue=ops.relu, sum_batch=0), NDArray[Any])
    assert_type(matmul(tensor, x, out_dtype="float16"), Tensor)
    assert_type(linear(parameter, tensor, tensor, epilogue=ops.gelu), Tensor)
    assert_type(grouped_matmul(tensor, tensor, [1], bias=tensor), Tensor)
    assert_type(grouped_matmul(x, x, [1], epilogue=ops.relu), NDArray[Any])
    assert_type(grouped_matmul(x, x, [1], epilogue=ops.split), tuple[Any, ...])
    assert_type(grouped_matmul(x, x, [1], out=tensor), Any)
    assert_type(matmul(x, x, epilogue=ops.split), tuple[Any, ...])
    assert_type(linear(tensor, tensor, epilogue=both), tuple[Any, ...])
    assert_type(matmul(x, x, out=tensor), Any)
    matmul(x, x, precision="fast")  # type: ignore[call-overload]
    linear(x, x, activation=ops.relu)  # type: ignore[call-overload]
