import functools
import os
import shutil
import tempfile

import pytest
from conformance import variants
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    variants.add_options(parser)


def pytest_collection_modifyitems(config, items):
    variants.substitute_arrays(config, items)


def pytest_configure(config):
    variants.configure(config)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU
    # Workers inherit the variable, and so share one cache.
    if not os.environ.get("ANYGEMM_CACHE_DIR"):
        folder = os.environ["ANYGEMM_CACHE_DIR"] = tempfile.mkdtemp(prefix="anygemm-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ["ANYGEMM_CACHE_DIR"], "triton"))
    # The workers already fill the cores, and the oracle's BLAS threads would spin on them.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # The slow tests are neighbours, and must not go to one worker as a block.
        config.option.maxschedchunk = config.option.maxschedchunk or 1


@functools.cache
def has_gpu():
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A fault or a hang on the GPU fails all that follows in its process, so have xdist start another."""
    result = yield
    if item.get_closest_marker("gpu") and has_gpu() and hasattr(item.config, "workerinput"):
        from conformance.backends import CUDA

        if not CUDA.is_usable():
            os._exit(1)
    return result
