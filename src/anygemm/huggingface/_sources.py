"""Finds the tensors of each weight in a checkpoint, and reads them into a quantised matrix."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._api.pack import Packed, pack_quantised
from .._core.problem import Precision
from .._quantised.joining import joined
from .._quantised.weights import Weights
from ..torch._quantised.slots import Slot
from ..torch._quantised.stored import from_stored
from ..torch._quantised.weight import place_of
from ._checkpoint import Checkpoint, Entry, listed
from ._schemes import Layer, Scheme

# Checkpoints keep each expert as linear layers, under one of these sets of names.
EXPERTS_LAYERS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}

Reader = Callable[[torch.device], tuple[Packed, Precision | None]]


class Piece(NamedTuple):
    """A linear layer of the checkpoint, or a stack of them."""

    path: str
    entries: dict[str, Entry]  # by the names that a linear layer's would have

    @property
    def is_float(self) -> bool:
        return self.entries.keys() == {"weight"} and self.entries["weight"].is_float


class Source(NamedTuple):
    read: Reader
    is_quantised: bool
    paths: frozenset[str] = frozenset()  # of the layers that it reads


def source_of(slot: Slot, checkpoint: Checkpoint, scheme: Scheme | None, format: str | None) -> Source | None:
    """How to read a weight. None leaves it to transformers, which loads floats or reports it missing."""
    pieces = [[_whole(slot, checkpoint)]]
    if (entries := pieces[0][0].entries).keys() == {"weight"} and entries["weight"].is_ours:
        return Source(partial(_read_ours, checkpoint, entries["weight"]), True)
    is_whole = bool(entries)
    pieces = pieces if is_whole else _by_expert(slot, checkpoint)
    every = [piece for row in pieces for piece in row]
    if not any(piece.entries for piece in every):
        return None
    is_converted = is_whole and checkpoint.is_converted(slot.key)
    paths = frozenset(piece.path for piece in every)
    if all(piece.is_float for piece in every):
        if format is None or scheme or is_converted:
            return None
        return Source(partial(_read_floats, slot, checkpoint, pieces, format), False, paths)
    if scheme is None:
        _refuse_unexplained(next(piece for piece in every if not piece.is_float))
    if is_converted:
        raise ValueError(
            f"transformers rearranges {slot.key} as it loads, which {scheme.name} does not allow"
        )
    layers = [[(piece, _checked_layer(piece, scheme)) for piece in row] for row in pieces]
    return Source(partial(_read_quantised, slot, checkpoint, layers, is_whole), True, paths)


def refuse_surplus_experts(slot: Slot, source: Source, checkpoint: Checkpoint) -> None:
    """Refuses experts that the model has no place for. `Quantizer` hides transformers' own report of them."""
    if slot.name not in EXPERTS_LAYERS:
        return
    start, ends = f"{slot.path}.", tuple(f".{name}" for names in EXPERTS_LAYERS[slot.name] for name in names)
    paths = {path for path in checkpoint.by_path if path.startswith(start) and path.endswith(ends)}
    if surplus := [entry.key for path in paths - source.paths for entry in checkpoint.under(path).values()]:
        raise ValueError(f"the checkpoint has {listed(surplus)}, for which the model has no place")


def _whole(slot: Slot, checkpoint: Checkpoint) -> Piece:
    entries = dict(checkpoint.under(slot.path))
    if slot.name != "weight":
        entries = {k.replace(slot.name, "weight"): x for k, x in entries.items() if k.startswith(slot.name)}
        entries.pop("weight_bias", None)
    own = dict(slot.module.named_parameters(recurse=False)) | dict(slot.module.named_buffers(recurse=False))
    return _piece(slot.path, {k: x for k, x in entries.items() if k == "weight" or k not in own}, checkpoint)


def _piece(path: str, entries: dict[str, Entry], checkpoint: Checkpoint) -> Piece:
    if "bias" in entries:  # AutoGPTQ writes zeros for a layer that has none
        with checkpoint.reading():
            if not checkpoint.read(entries["bias"]).any():
                entries = {name: x for name, x in entries.items() if name != "bias"}
    return Piece(path, entries)


def _by_expert(slot: Slot, checkpoint: Checkpoint) -> list[list[Piece]]:
    if slot.name not in EXPERTS_LAYERS or not (slot.is_transposed and slot.module.is_concatenated):
        return []
    for names in EXPERTS_LAYERS[slot.name]:
        paths = [[f"{slot.path}.{i}.{name}" for name in names] for i in range(slot.weight.shape[0])]
        if any(checkpoint.under(path) for row in paths for path in row):
            return [[_piece(path, checkpoint.under(path), checkpoint) for path in row] for row in paths]
    return []


def _refuse_unexplained(piece: Piece) -> NoReturn:
    if not piece.entries:
        raise ValueError(f"the checkpoint lacks {piece.path}.weight")
    odd = [f"{x.key} ({x.dtype})" for name, x in piece.entries.items() if name != "weight" or not x.is_float]
    raise ValueError(
        f"the checkpoint has {listed(odd)}, which no float layer has, but no quantization_config"
    )


def _checked_layer(piece: Piece, scheme: Scheme) -> Layer:
    layer = scheme.layer(piece.entries)
    if missing := [f"{piece.path}.{name}" for name in layer.required if name not in piece.entries]:
        raise ValueError(f"this {scheme.name} checkpoint lacks {listed(missing)}")
    known = {*layer.required, *layer.optional}
    if surplus := [entry.key for name, entry in piece.entries.items() if name not in known]:
        raise ValueError(f"this {scheme.name} checkpoint has {listed(surplus)}, which anygemm cannot apply")
    return layer


def _read_ours(checkpoint: Checkpoint, entry: Entry, device: torch.device) -> tuple[Packed, Precision | None]:
    weights, precision = from_stored(checkpoint.read(entry))
    return Packed(weights, place_of(device)), precision


def _read_floats(
    slot: Slot, checkpoint: Checkpoint, pieces: list[list[Piece]], format: str, device: torch.device
) -> tuple[Packed, None]:
    def read(piece: Piece) -> Tensor:
        return checkpoint.read(piece.entries["weight"]).to(device, slot.weight.dtype)

    if pieces[0][0].path == slot.path:
        return slot.rounded(read(pieces[0][0]), format), None
    stack = torch.empty_like(slot.weight, device=device)
    for matrix, row in zip(stack, pieces, strict=True):
        for part, piece in zip(matrix.chunk(len(row)), row, strict=True):
            if (values := read(piece)).shape != part.shape:
                raise ValueError(f"{piece.path} has shape {tuple(values.shape)}, not {tuple(part.shape)}")
            part.copy_(values)
    return slot.rounded(stack, format), None


def _read_quantised(
    slot: Slot,
    checkpoint: Checkpoint,
    layers: list[list[tuple[Piece, Layer]]],
    is_whole: bool,
    device: torch.device,
) -> tuple[Packed, None]:
    k, n = slot.as_factor(slot.weight).shape[-2:]

    def read(piece: Piece, layer: Layer, device: torch.device) -> Packed:
        tensors = {name: checkpoint.read(entry).to(device) for name, entry in piece.entries.items()}
        return layer.read(tensors, k, n // len(layers[0]))

    def on_host(piece: Piece, layer: Layer) -> Weights:
        weights = read(piece, layer, torch.device("cpu"))._matrix()
        assert isinstance(weights, Weights)
        return weights

    if is_whole:
        return read(*layers[0][0], device), None
    return pack_quantised(joined([[on_host(*x) for x in row] for row in layers]), place_of(device)), None
