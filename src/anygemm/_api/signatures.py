"""What the overloads of `matmul` and its siblings share. Only type checkers import it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypedDict, TypeVar

from numpy.typing import NDArray

from .._core.problem import Precision
from .._core.trace import Traced

Result = TypeVar("Result", covariant=True)

NumPyOperand = NDArray[Any] | list[Any] | tuple[Any, ...]
OneResult = Callable[..., Traced]
SeveralResults = Callable[..., Sequence[Any]]


class Array(Protocol[Result]):
    """A result has the class of the transpose of `a`, which for a Parameter is Tensor."""

    @property
    def T(self) -> Result: ...


class Keywords(TypedDict, total=False):
    """Those that every product takes, and that do not decide the class of its result."""

    c: Any
    alpha: Any
    beta: Any
    args: Sequence[Any]
    out_dtype: Any
    precision: Precision
    invariant: bool


class LinearKeywords(Keywords, total=False):
    sum_batch: int | Sequence[int]


class MatmulKeywords(LinearKeywords, total=False):
    bias: Any


class GroupedKeywords(Keywords, total=False):
    bias: Any
    out: Any


class OneNewResult(Keywords, total=False):
    """The keywords of a grouped product that allocates its only result."""

    bias: Any
    epilogue: OneResult | None
    out: None
