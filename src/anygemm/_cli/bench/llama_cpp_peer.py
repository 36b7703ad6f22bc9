"""A Llama of transformers in llama.cpp, quantised to Q4_0 by llama.cpp's own quantiser."""

from __future__ import annotations

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

_CONTEXT = 512


class LlamaCpp:
    def __init__(self, model: Any, folder: Path, threads: int) -> None:
        floats, rounded = folder / "f16.gguf", folder / "q4_0.gguf"
        _write(model, floats)
        llama_cpp.set_verbose(False)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(rounded), ctypes.byref(options)):
            raise RuntimeError("llama.cpp could not quantise the model")
        # llama.cpp configures a thread's AMX tiles only once, so no other library may use its thread.
        self._thread = ThreadPoolExecutor(1)
        self._words = model.config.vocab_size
        self._llama = llama_cpp.Llama(
            str(rounded),
            n_ctx=_CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            use_mmap=False,  # the file is about to go
            verbose=False,
        )

    def __call__(self, pieces: list[list[int]]) -> Any:
        """The logits after a new sequence, which is read a piece at a time."""
        return self._thread.submit(self._read, pieces).result()

    def _read(self, pieces: list[list[int]]) -> Any:
        self._llama.reset()
        for piece in pieces:
            self._llama.eval(piece)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return torch.tensor(np.ctypeslib.as_array(logits, (self._words,)))


def _write(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(_CONTEXT)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in model.state_dict().items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = tensor.half() if tensor.ndim == 2 else tensor
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
