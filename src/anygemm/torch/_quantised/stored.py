"""A quantised weight as a state dict holds it: one vector of bytes, which is the same on every machine.

It has the float weight's key. So no shard splits it, and a loader that expects floats fails on its shape.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._api.pack import Packed
from ..._core.problem import Precision
from ..._quantised import storage
from ..._quantised.weights import Weights

VERSION = 1
PRECISIONS = (None, "ieee", "int8", "fp8")
_MARK = b"anygemm\0"
_HEADER_START = len(_MARK) + 8  # after the header's length


def to_stored(packed: Packed, precision: Precision | None) -> Tensor:
    arrays = packed.to_arrays()
    sizes = [[name, array.size] for name, array in arrays.items()]
    header = json.dumps({"version": VERSION, "precision": precision, "arrays": sizes}).encode()
    start = np.frombuffer(_MARK + len(header).to_bytes(8, "little") + header, np.uint8)
    return torch.from_numpy(np.concatenate([start, *arrays.values()]))


def from_stored(stored: Any) -> tuple[Weights, Precision | None]:
    if not (isinstance(stored, Tensor) and stored.dtype is torch.uint8 and stored.ndim == 1):
        found = f"{stored.dtype} of shape {tuple(stored.shape)}" if isinstance(stored, Tensor) else stored
        raise ValueError(f"a quantised weight is stored as a vector of bytes, but this is {found}")
    content = stored.cpu().contiguous().numpy()
    if content[: len(_MARK)].tobytes() != _MARK:
        raise ValueError("these bytes are not a weight that anygemm stored")
    end = _HEADER_START + int.from_bytes(content[len(_MARK) : _HEADER_START].tobytes(), "little")
    try:
        header = json.loads(content[_HEADER_START:end].tobytes())
        if header["version"] != VERSION:
            raise ValueError(f"it has format {header['version']!r}, which needs a newer anygemm")
        arrays, precision = {}, header["precision"]
        for name, size in header["arrays"]:
            arrays[name], end = content[end : end + size], end + size
        if end != content.size:
            raise ValueError(f"it has {content.size} bytes, but its header counts {end}")
        weights = storage.from_arrays(arrays)
        if precision not in PRECISIONS or not isinstance(weights, Weights):
            raise ValueError("its header is not that of a quantised layer")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this quantised weight cannot be read: {error}") from None
    return weights, precision
