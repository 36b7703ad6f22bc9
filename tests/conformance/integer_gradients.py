"""Epilogues that are linear in a float `s`, so that their value at 1 is also their gradient."""

import numpy as np

from anygemm import ops

_LARGE = np.full((1, 2048), 127, np.int8)
_JUST_BELOW = 127 * 127 * 2048 - 1  # which float32 cannot tell from the sum
_TRUE = np.ones((1, 2), bool)

# x, of which x @ x.T is taken; the epilogue; a bias; the value
CASES = {
    "difference": (_LARGE, lambda z, s: (z - _JUST_BELOW) * s, None, 1),
    "comparison": (_LARGE, lambda z, s: ops.where(z > _JUST_BELOW, s, 0), None, 1),
    "wrapping": (_LARGE[:, :4], lambda z, s: z * z * s, None, (4 * 127 * 127) ** 2 - 2**32),
    "bool": (_TRUE, lambda z, s: (z + z) * s, None, 1),
    "bool with a bias": (_TRUE, lambda z, s: z * s, 4, 5),
}
