"""A packed matrix as a dict of plain arrays, which is the same on every machine.

"header" holds JSON in UTF-8. It gives each other array's type and shape, and those hold little-endian bytes.
Codes of 4 bits go two to a byte, the earlier in the low half.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core import dtypes
from .._core.sizes import ceil_div
from .encodings import stream
from .weights import Weights

VERSION = 1
READ_ON_HOST = ("header", "table", "permutation", "elements")  # the others may stay on a GPU

Matrix = Weights | NDArray[Any]  # quantised, or the elements as (K, N) or (G, K, N)


def to_arrays(matrix: Matrix) -> dict[str, NDArray[np.uint8]]:
    import json  # not at the top, where it would slow `import anygemm`

    fields = matrix._asdict() if isinstance(matrix, Weights) else {"elements": matrix}
    arrays = {name: x for name, x in fields.items() if isinstance(x, np.ndarray)}
    header = {
        "version": VERSION,
        "settings": {name: x for name, x in fields.items() if name not in arrays and x is not None},
        "arrays": {name: [x.dtype.name, x.shape] for name, x in arrays.items()},
    }
    stored = {name: _to_bytes(x) for name, x in arrays.items()}
    if fields.get("bits") == 4:
        codes = np.append(stored["codes"], np.zeros(stored["codes"].size % 2, np.uint8))
        stored["codes"] = codes[1::2] * np.uint8(16) + codes[::2]
    return {"header": np.frombuffer(bytearray(json.dumps(header).encode()), np.uint8), **stored}


def from_arrays(stored: Mapping[str, NDArray[Any]]) -> Matrix:
    import json

    try:
        header = json.loads(stored["header"].tobytes())
        if header["version"] != VERSION:
            raise ValueError(f"they have format {header['version']!r}, which needs a newer anygemm")
        settings = dict(header["settings"])
        arrays: dict[str, Any] = {}
        for name, (dtype, shape) in header["arrays"].items():
            is_halved = name == "codes" and settings["bits"] == 4
            arrays[name] = _from_bytes(stored[name], name, dtype, tuple(shape), is_halved)
        if "elements" in arrays:
            return np.asarray(arrays["elements"])
        weights = Weights(**settings, **arrays)
        weights.check()
    except KeyError as error:
        raise ValueError(f"arrays is not what to_arrays gave: {error} is missing") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"arrays is not what to_arrays gave: {error}") from None
    return weights


def _to_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    size = dtypes.parse(array.dtype, "an array").real.size
    return array.flatten().view(f"u{size}").astype(f"<u{size}", copy=False).view(np.uint8)


def _from_bytes(
    content: NDArray[Any], name: str, type_name: str, shape: tuple[int, ...], is_halved: bool
) -> NDArray[Any]:
    dtype = dtypes.parse(type_name, name)
    size, word = prod(shape) * dtype.size, dtype.real.size
    count = ceil_div(size, 1 + is_halved)
    if content.dtype != np.uint8 or content.shape != (count,):
        raise ValueError(
            f"{name} must be {count} bytes in a row, but is {content.dtype} of shape {content.shape}"
        )
    if is_halved:
        content = stream(content.reshape(count, 1), 4, 2).reshape(-1)[:size]
    if word > 1:  # a copy is dense and aligned
        content = content.copy().view(f"<i{word}").astype(f"i{word}", copy=False)
    return content.view(dtype.numpy).reshape(shape)
