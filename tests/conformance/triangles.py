"""Makes the planner take a triangle for symmetric products that are too small to gain by one."""

import contextlib
import math
from unittest import mock

from anygemm._api.matmul import forget_prepared_calls
from anygemm._planner.rewrites import symmetric


@contextlib.contextmanager
def triangles(cut):
    """With `cut`, every square is cut for as long as it can be."""
    settings = {"_MARGIN": 0, "_LEAST_STEPS": 0, "_HOPELESS": math.inf if cut else 0}
    settings |= {"_HALVABLE": 128, "_FILLING": 0, "_offered_seconds": lambda *_: 0}
    forget_prepared_calls()
    try:
        with mock.patch.multiple(symmetric, **settings):
            yield
    finally:
        forget_prepared_calls()
