"""A product of float8 factors, whose float32 scales need gradients that bfloat16 would blur."""

import numpy as np

_rng = np.random.default_rng(0)
A, B = (_rng.integers(-4, 5, shape) / 4 for shape in ((6, 8), (8, 5)))  # exact in both float8 types
COTANGENT = _rng.normal(size=(6, 5)).astype(np.float32)
ALPHA, BIAS = np.float32(0.75), _rng.normal(size=5).astype(np.float32)


def check(dtype, has_tanh, da, db, dalpha, dbias):
    """Against float64. The factors' own gradients are float8, and must be rounded once."""
    dz = COTANGENT.astype(np.float64)
    if has_tanh:
        dz = dz / np.cosh(ALPHA * (A @ B) + BIAS) ** 2
    np.testing.assert_allclose(dalpha, (dz * (A @ B)).sum(), rtol=2e-6)
    np.testing.assert_allclose(dbias, dz.sum(0), rtol=0, atol=2e-6)
    for found, exact in ((da, ALPHA * dz @ B.T), (db, ALPHA * A.T @ dz)):
        np.testing.assert_array_equal(found, exact.astype(dtype).astype(np.float64))
