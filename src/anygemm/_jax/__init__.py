"""Calls on JAX arrays and tracers. XLA runs our kernels on its own buffers and stream."""

import jax

from .._arrays.versions import require_supported

require_supported(jax)  # only here, as an older JAX's arrays can still be read through DLPack

from . import handoff  # noqa: E402, F401  (it registers itself)
