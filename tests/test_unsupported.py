"""A framework that is too old, or a system that cannot run an engine, gets an error that names the cure."""

import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from anygemm import UnsupportedError
from anygemm._arrays.versions import require_supported

PRELUDE = """
import sys, types, numpy as np, pytest, anygemm
x = np.ones((4, 4), np.float32)
def refused(call, message):
    with pytest.raises(anygemm.UnsupportedError, match=message):
        call()
"""


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("torch", "2.7.1+cu126", "2.8.0a0+git1234"),
        ("torch", "1.13.1", "2.10.0"),
        ("jax", "0.9.2", "0.10.0.dev1"),
    ],
)
def test_versions_are_compared_as_numbers(name, old, new):
    require_supported(SimpleNamespace(__name__=name, __version__=new))
    with pytest.raises(UnsupportedError, match=f'pip install --upgrade "{name}>='):
        require_supported(SimpleNamespace(__name__=name, __version__=old))


def test_an_old_pytorch_is_refused_before_its_private_names_are_read():
    run("""
        for name in ("torch", "torch.autograd", "torch.compiler"):
            sys.modules[name] = types.ModuleType(name)
        torch = sys.modules["torch"]
        torch.__version__, torch.Tensor = "2.2.2", type("Tensor", (), {})
        sys.modules["torch.autograd"].forward_ad = None
        tensor = torch.Tensor()
        for call in (
            lambda: anygemm.matmul(tensor, tensor),
            lambda: anygemm.linear(x, tensor),
            lambda: anygemm.matmul(x, x, out=tensor),
            lambda: anygemm.pack(tensor),
            lambda: __import__("anygemm.torch"),
        ):
            refused(call, "needs torch 2.8 or later, but this is 2.2.2")
        assert (anygemm.linear(x, anygemm.pack(x), 1) == 5).all()
        assert (anygemm.grouped_matmul(x, x[None], [4]) == 4).all()
    """)


def test_an_old_jax_is_refused_only_where_xla_is_needed():
    pytest.importorskip("jax")
    run("""
        import jax
        jax.config.update("jax_platforms", "cpu")
        array = jax.numpy.asarray(x)
        jax.__version__ = "0.7.2"
        refused(lambda: anygemm.matmul(array, array), "needs jax 0.10 or later, but this is 0.7.2")
        refused(lambda: jax.jit(anygemm.matmul)(x, x), "needs jax 0.10")
        assert (anygemm.matmul(x, array) == 4).all()
    """)


def test_windows_is_told_why_the_cpu_engine_cannot_run():
    printed = run("""
        import ctypes, rich.progress
        from anygemm._cli import info, main
        sys.modules["resource"] = sys.modules["fcntl"] = sys.modules["cuda"] = None
        from anygemm._cli.bench import command
        load = ctypes.CDLL
        ctypes.CDLL = lambda name: load(name + "")  # as on Windows, None is a TypeError
        sys.platform = "win32"
        refused(lambda: anygemm.matmul(x, x), "Windows.*WSL")
        refused(lambda: anygemm.grouped_matmul(x, x[None], [4]), "Windows")
        refused(lambda: anygemm.pack(x), "Windows")
        assert main.main(["info"]) == 0
        assert main.main(["explain", "4x4x4", "--device", "cpu"]) == 2
        assert main.main(["bench", "--device", "cpu"]) == 2
    """)
    assert printed.count("WSL") == 3
