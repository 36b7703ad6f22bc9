"""The tensors of a checkpoint's safetensors files, under the model's own names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import WeightConverter

_FLOATS = ("F16", "BF16", "F32", "F64")


class Entry(NamedTuple):
    file: str
    key: str  # in the file
    dtype: str
    ndim: int

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def is_ours(self) -> bool:
        """Whether it is a vector of bytes, as our quantised layers save their weights."""
        return self.dtype == "U8" and self.ndim == 1


def listed(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more tensors" if names[5:] else "")


def entries_in(files: Iterable[str]) -> list[Entry]:
    entries = []
    for file in files:
        if str(file).endswith(".safetensors"):
            with safe_open(file, "pt") as opened:
                slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                entries += [Entry(file, key, x.get_dtype(), len(x.get_shape())) for key, x in slices.items()]
    return entries


class Checkpoint:
    def __init__(self, entries: list[Entry], model: Any, conversions: list[Any]) -> None:
        """`conversions` are the steps by which transformers would turn these tensors into the model's."""
        self._converters = [x for x in conversions if isinstance(x, WeightConverter)]
        renamings = [x for x in conversions if not isinstance(x, WeightConverter)]
        paths, base = {path for path, _ in model.named_modules()}, model.base_model_prefix
        self.by_path: dict[str, dict[str, Entry]] = {}
        for entry in entries:
            key = entry.key
            for renaming in renamings:
                key = renaming.rename_source_key(key)[0]
            if key.partition(".")[0] not in paths:  # it was saved without its head, as GPT-2 was
                key = f"{base}.{key}"
            path, _, name = key.rpartition(".")
            self.by_path.setdefault(path, {})[name] = entry
        self._files: dict[str, Any] = {}
        self._closing = contextlib.ExitStack()

    def under(self, path: str) -> dict[str, Entry]:
        return self.by_path.get(path, {})

    def is_converted(self, key: str) -> bool:
        """Whether transformers would rearrange this tensor's values."""
        return any(x.rename_source_key(key)[1] is not None for x in self._converters)

    def read(self, entry: Entry) -> Tensor:
        if entry.file not in self._files:
            self._files[entry.file] = self._closing.enter_context(safe_open(entry.file, "pt"))
        return self._files[entry.file].get_tensor(entry.key)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Closes the files afterwards, since their mapped pages count as the process's memory."""
        try:
            with self._closing:
                yield
        finally:
            self._files.clear()
