"""The `nearest` group: for each row of `a`, the columns of `b` that are closest to it.

The closest column has the highest score `a @ b - |b|² / 2`, so the product has a bias.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import Plan, epilogue, matmul, ops, plan
from ..._core import dtypes
from ..case import Case
from ..operands import Operands
from .check import Verdict, sum_error, widest
from .contender import Contender

# PyTorch is raced with chunks of scores that fit each level of the cache.
_CHUNK_BYTES = {"cpu": (1 << 19, 1 << 23), "gpu": (1 << 25,)}
_FEWEST_CHUNK_ROWS = 128  # or reading b again for each chunk would take longer than multiplying
_CHECKED_AT_ONCE = {"cpu": (1 << 22, 1 << 12), "gpu": (1 << 26, 1 << 15)}  # scores, and their most columns


def ours(case: Case, operands: Operands, algorithm: str | None) -> tuple[Contender, Plan]:
    count = case.neighbours
    search = epilogue(lambda z: ops.argmax(z, -1) if count == 1 else ops.topk(z, count))
    a, b, bias = _with_bias(*operands)
    planned = plan(a, b, bias=bias, epilogue=search, algorithm=algorithm)
    call: Callable[..., Any] = planned if algorithm else functools.partial(matmul, epilogue=search)
    return Contender("anygemm", lambda a, b, bias: call(a, b, bias=bias), _with_bias), planned


def peers(case: Case, device: str) -> list[Contender]:
    if device != "cpu":
        whole = Contender("torch", functools.partial(_torch_search, case.neighbours, case.m), _with_bias)
        return [whole, *_chunked_torch_peers(case, "gpu", _with_bias)]
    found = list(_chunked_torch_peers(case, "cpu", _as_tensors)) if importlib.util.find_spec("torch") else []
    for package, peer in (("faiss", _faiss_peer), ("sklearn", _scikit_learn_peer)):
        if importlib.util.find_spec(package):
            found.append(peer(case.neighbours))
    return found


def _with_bias(a: Any, b: Any) -> Operands:
    if isinstance(b, np.ndarray):
        return a, b, (-0.5 * np.einsum("kn,kn->n", b, b)).astype(b.dtype)
    return a, b, (-0.5 * b.float().square().sum(0)).to(b.dtype)


def _as_tensors(a: Any, b: Any) -> Operands:
    import torch

    return tuple(map(torch.from_numpy, _with_bias(a, b)))


def _chunked_torch_peers(case: Case, kind: str, prepare: Callable[..., Operands]) -> Iterator[Contender]:
    row_bytes = case.n * dtypes.BY_NAME[case.dtype].size
    for rows in sorted({max(size // row_bytes, _FEWEST_CHUNK_ROWS) for size in _CHUNK_BYTES[kind]}):
        search = functools.partial(_torch_search, case.neighbours, rows)
        yield Contender(f"torch, {rows} rows at a time", search, prepare)


def _torch_search(count: int, rows: int, a: Any, b: Any, bias: Any) -> Any:
    import torch

    room, found = a.new_empty(min(rows, len(a)), b.shape[1]), []
    for chunk in a.split(rows):
        scores = torch.addmm(bias, chunk, b, out=room[: len(chunk)])
        if count > 1:
            found.append(scores.topk(count).indices)
        else:  # on a CPU, `max` finds the index sooner than `argmax` does
            found.append(scores.argmax(1) if a.is_cuda else scores.max(1).indices)
    return torch.cat(found) if found[1:] else found[0]


def _faiss_peer(count: int) -> Contender:
    def prepare(a: Any, b: Any) -> Operands:
        import faiss

        index = faiss.IndexFlatL2(len(b))
        index.add(np.ascontiguousarray(b.T))
        index.sync_l2norms()
        return a, index

    return Contender("FAISS", lambda a, index: index.search(a, count)[1], prepare)


def _scikit_learn_peer(count: int) -> Contender:
    """`KMeans.predict` stays in float32, and so is faster than `pairwise_distances_argmin`."""

    def prepare(a: Any, b: Any) -> Operands:
        from sklearn import cluster, neighbors, set_config

        points = np.ascontiguousarray(b.T)
        set_config(assume_finite=True)
        if count > 1:
            model = neighbors.NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points)
            return a, functools.partial(model.kneighbors, return_distance=False)
        model = cluster.KMeans(len(points), init=points, n_init=1, max_iter=1).fit(points)
        model.cluster_centers_ = points
        return a, model.predict

    return Contender("scikit-learn", lambda a, search: search(a), prepare)


class Reference:
    """Each row's best scores in float64. An index is right if its score is within rounding of its rank's."""

    def __init__(self, case: Case, operands: Operands) -> None:
        self._case, (self._a, self._b, self._bias) = case, _with_bias(*operands)
        self._on_host = isinstance(self._a, np.ndarray)
        scores, most_columns = _CHECKED_AT_ONCE["cpu" if self._on_host else "gpu"]
        self._columns = min(case.n, most_columns)
        rows = max(scores // max(self._columns, case.neighbours * case.k), 1)
        self._bands = [slice(first, first + rows) for first in range(0, case.m, rows)]
        self._best = [self._best_scores(widest(self._a[band])) for band in self._bands]
        self._largest_bias = float(abs(widest(self._bias)).max())

    def _best_scores(self, a: Any) -> Any:
        found = []
        for first in range(0, self._case.n, self._columns):
            columns = slice(first, first + self._columns)
            scores = a @ widest(self._b[:, columns])
            scores += widest(self._bias[columns])
            found.append(_largest([scores], self._case.neighbours))
        return _largest(found, self._case.neighbours)

    def judge(self, results: Any) -> Verdict:
        """The results are the indices, which may follow their scores."""
        case = self._case
        *scores, indices = results if isinstance(results, tuple) else (results,)
        if math.prod(indices.shape) != case.m * case.neighbours:
            return Verdict(f"the indices have the shape {tuple(indices.shape)}", math.inf)
        indices = (np.asarray(indices) if self._on_host else indices).reshape(case.m, case.neighbours)
        if not 0 <= int(indices.min()) <= int(indices.max()) < case.n:
            return Verdict("an index is out of range", math.inf)
        wrong, squared_error, squared_norm = 0, 0.0, 0.0
        for band, best in zip(self._bands, self._best, strict=True):
            a, chosen = widest(self._a[band]), indices[band]
            exact = (a[:, None, :] * widest(self._b.T[chosen])).sum(-1) + widest(self._bias[chosen])
            # The bias gives the longest column's norm, and by Cauchy-Schwarz a bound on the terms.
            magnitude = ((a * a).sum(-1) * 2 * self._largest_bias) ** 0.5 + self._largest_bias
            bound = sum_error(case) * magnitude[:, None]
            is_right = abs(exact - best) <= 2 * bound  # both of two close scores are rounded
            is_right &= (chosen[:, :, None] == chosen[:, None, :]).sum(-1) == 1
            for given in scores:
                is_right &= abs(widest(given[band]) - exact) <= bound
            wrong += int((~is_right).sum())
            squared_error += float(((exact - best) ** 2).sum())
            squared_norm += float((best**2).sum())
        fault = f"{wrong} of {case.m * case.neighbours} neighbours are wrong" if wrong else None
        return Verdict(fault, math.sqrt(squared_error / (squared_norm or 1.0)))


def _largest(blocks: list[Any], count: int) -> Any:
    """The highest scores of each row of the blocks, which lie side by side, in falling order."""
    if isinstance(blocks[0], np.ndarray):
        scores = np.hstack(blocks) if blocks[1:] else blocks[0]
        if count == 1:
            return scores.max(1, keepdims=True)
        count = min(count, scores.shape[1])
        return np.sort(np.partition(scores, -count)[:, -count:])[:, ::-1]
    import torch

    joined = torch.hstack(blocks) if blocks[1:] else blocks[0]
    return joined.amax(1, keepdim=True) if count == 1 else joined.topk(min(count, joined.shape[1])).values
