"""The `contract` groups: `einsum` of two tensors, with a C-contiguous result."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ... import einsum
from ..case import Case
from ..operands import Operands
from . import check
from .contender import Contender


def ours(case: Case) -> Contender:
    return Contender("anygemm", partial(einsum, case.subscripts), partial(_as_tensors, case))


def peers(case: Case, device: str) -> list[Contender]:
    subscripts, prepare = case.subscripts, partial(_as_tensors, case)
    found = []
    if importlib.util.find_spec("torch"):
        import torch

        def prepare_for_torch(a: Any, b: Any) -> Operands:
            return tuple(map(torch.as_tensor, prepare(a, b)))

        found.append(
            Contender("torch", lambda a, b: torch.einsum(subscripts, a, b).contiguous(), prepare_for_torch)
        )
    if device != "cpu":
        return found
    functions: dict[str, Callable[..., Any]] = {"numpy": partial(np.einsum, subscripts, optimize=True)}
    if importlib.util.find_spec("pytblis"):
        import pytblis

        functions["pytblis"] = partial(pytblis.einsum, subscripts)
    return found + [Contender(name, partial(_contiguous, f), prepare) for name, f in functions.items()]


def _contiguous(function: Callable[..., Any], a: Any, b: Any) -> Any:
    return np.ascontiguousarray(function(a, b))


def _as_tensors(case: Case, a: Any, b: Any) -> Operands:
    """The case's matrices have as many elements as its tensors, and are contiguous."""
    sizes = case.index_sizes
    return tuple(
        x.reshape([sizes[index] for index in own]) for x, own in zip((a, b), case.terms, strict=False)
    )


class Reference:
    """Checks the result as the matrix product that it is, once its axes are put in order."""

    def __init__(self, case: Case, operands: Operands) -> None:
        self._case, (of_a, of_b, of_result) = case, case.terms
        m, n = ("".join(index for index in of_result if index in own) for own in (of_a, of_b))
        k = "".join(index for index in of_a if index in of_b)
        a, b = _as_tensors(case, *operands)
        a, b = _ordered(a, of_a, m + k).reshape(case.m, -1), _ordered(b, of_b, k + n).reshape(-1, case.n)
        self._of_matrices, self._order = check.Reference(case, (a, b)), m + n

    def judge(self, results: Any) -> check.Verdict:
        case, (result,) = self._case, results if isinstance(results, tuple) else (results,)
        shape = tuple(case.index_sizes[index] for index in case.terms[2])
        is_contiguous = (
            result.flags.c_contiguous if isinstance(result, np.ndarray) else result.is_contiguous()
        )
        if tuple(result.shape) != shape or not is_contiguous:
            return check.Verdict(f"the result is not C-contiguous with the shape {shape}", np.inf)
        return self._of_matrices.judge(_ordered(result, case.terms[2], self._order).reshape(case.m, case.n))


def _ordered(array: Any, indices: str, wanted: str) -> Any:
    order = [indices.index(index) for index in wanted]
    return array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)
