"""Arranges quantised weights as the engines read them, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core import dtypes
from .._core.blocks import ORDERS, PANEL, PLANES, SECTION_PADDING, SLICE, SUPER_BLOCK, Blocks, panel_word
from .._core.problem import Device
from .._core.sizes import ceil_div, round_up
from .namespace import bands, padded, zeros
from .weights import Weights

_VECTOR = 16  # weights that the widest kernel takes at once, and bytes to which TMA aligns a plane's rows
_PANELS_PADDING = PANEL * 64  # bytes: a vector for each column. The plain arrangement keeps room for it.


def encoding_of(weights: Weights, device: Device) -> Blocks:
    (*_, n, k), size = weights.codes.shape, weights.block_size
    is_for_tensor_cores = device.kind == "cuda" and (size % SLICE == 0 or size >= k)
    if size >= k and is_for_tensor_cores:
        size = round_up(max(k, 1), SUPER_BLOCK)  # whole steps of any kernel
    elif size >= k:  # a row that is one block is held as a pair, so that no half of a byte is empty
        size = round_up(ceil_div(max(k, 1) * weights.bits, 8), _VECTOR)
    return Blocks(
        dtypes.parse(weights.codes.dtype, "codes"),
        weights.bits,
        size,
        tuple((name, dtypes.parse(plane.dtype, name)) for name, plane in weights.planes.items()),
        0.0 if "zeros" in weights.planes else float(weights.zeros),
        None if weights.table is None else tuple(weights.table.tolist()),
        weights.permutation is not None,
        plane_width=round_up(max(n, 1), _VECTOR) if is_for_tensor_cores else 0,
    )


def arranged(weights: Weights, encoding: Blocks) -> NDArray[np.uint8]:
    """The bytes of the matrix, where its codes are."""
    *rows, k = weights.codes.shape
    shape = (*rows[:-1], k, rows[-1])
    padding = SECTION_PADDING if encoding.is_for_tensor_cores else _PANELS_PADDING
    content = zeros((encoding.sections(shape)[-1].end + padding,), np.uint8, weights.codes)
    arrays = _arrays(content, encoding, shape)
    if weights.permutation is not None:
        arrays["indices"][..., 0, :] = weights.permutation
        arrays["places"][..., 0, :] = np.argsort(weights.permutation)
    if not weights.codes.size:
        return content
    for band in bands(codes := weights.codes.view(np.uint8)):
        arrays["codes"].view(np.uint8)[band] = _arranged_codes(codes[band], encoding)
    for name, plane in weights.planes.items():
        arrays[name][..., : plane.shape[-1]], arrays[name][..., plane.shape[-1] :] = plane, plane[..., -1:]
    return content


def _arranged_codes(codes: NDArray[np.uint8], encoding: Blocks) -> NDArray[np.uint8]:
    *rows, k = codes.shape
    codes = padded(codes, encoding.padded_k(k))
    if encoding.bits == 4:
        pairs = codes.reshape(*rows, -1, 2, encoding.paired_run)
        codes = (pairs[..., 1, :] * np.uint8(16) + pairs[..., 0, :]).reshape(*rows, -1)
    return _rotated(codes, 2) if encoding.is_for_tensor_cores else codes


def rearranged(content: NDArray[np.uint8], encoding: Blocks, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """The plain arrangement's bytes in panels, or back. N and blocks are multiples of `PANEL`."""
    moved = np.zeros_like(content)
    for each in encoding.sections(shape):
        word = f"u{panel_word(each.name, each.dtype).size}"
        source, target = (x[each.offset : each.end].view(word) for x in (content, moved))
        if each.name not in ORDERS:
            sides = (-1, PANEL) if encoding.is_in_panels else (PANEL, -1)
            source = source.reshape(shape[-1] // PANEL, *sides).mT
        target.reshape(source.shape)[...] = source
    return moved


def weights_in(
    content: NDArray[np.uint8], encoding: Blocks, shape: tuple[int, ...], format: str, block_size: int
) -> Weights:
    """The inverse of `arranged`, for a matrix of this shape. Its arrays may be views of `content`."""
    content = rearranged(content, encoding, shape) if encoding.is_in_panels else content
    arrays, (*batch, k, n) = _arrays(content, encoding, shape), shape
    codes, length = arrays["codes"], encoding.padded_k(k)
    if encoding.is_for_tensor_cores:
        codes = _rotated(codes, 8)
    if encoding.bits == 4:
        pairs = codes.reshape(*batch, n, length // (2 * encoding.paired_run), 1, encoding.paired_run)
        codes = np.concatenate([pairs & 15, pairs >> 4], -2).reshape(*batch, n, length)
    table = None if encoding.table is None else np.array(encoding.table, np.float32)
    order = arrays["indices"][..., 0, :] if encoding.is_permuted else None
    weights = Weights(
        format, codes[..., :k], encoding.bits, block_size, arrays["scales"], encoding.zero,
        table=table, permutation=order,
    )  # fmt: skip
    planes = {name: arrays[name][..., : ceil_div(k, weights.span(name))] for name, _ in encoding.planes}
    return weights._replace(**planes)  # type: ignore[arg-type]


def _rotated(codes: NDArray[Any], rows: int) -> NDArray[Any]:
    """Each slice, read as a matrix of so many rows, is transposed."""
    return codes.reshape(-1, rows, SLICE // rows).mT.reshape(codes.shape)


def _arrays(content: NDArray[np.uint8], encoding: Blocks, shape: tuple[int, ...]) -> dict[str, NDArray[Any]]:
    """Views of the sections, with the planes as (..., N, numbers in a row)."""
    arrays = {}
    for each in encoding.sections(shape):
        array = content[each.offset : each.end].view(each.dtype.numpy).reshape(each.shape)
        is_turned = encoding.is_for_tensor_cores and each.name in PLANES
        arrays[each.name] = array[..., : shape[-1]].mT if is_turned else array
    return arrays
