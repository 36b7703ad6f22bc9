"""Installs anygemm as a user would, in clean environments outside the checkout, and runs it there.

With no arguments it tries the wheel on this Python, with the lowest dependencies that pyproject.toml allows.
Given other Pythons, it tries on each of them the wheel and the last commit's git URL, with the newest,
and adds PyTorch for the README's examples that need it.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHAPES = "m,n,k\n33,70,50\n"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
TORCH = re.findall(r"^TORCH := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[0]
USE = """
import importlib.util, pickle, sys
import ml_dtypes, numpy as np, anygemm

assert anygemm.__file__.startswith(sys.prefix), anygemm.__file__
assert not any(map(importlib.util.find_spec, ("torch", "jax", "cuda", "triton", "matplotlib")))
generator = np.random.default_rng(0)
x, w = (generator.integers(-3, 4, shape) for shape in ((33, 50), (50, 70)))
for dtype in (np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8):
    packed = pickle.loads(pickle.dumps(anygemm.pack(w.astype(dtype))))
    y = anygemm.matmul(x.astype(dtype), packed, bias=1, epilogue=anygemm.ops.relu, out_dtype="float32")
    assert (y == np.maximum(x @ w + 1, 0)).all(), dtype
"""
# The IR of masked loads and of the dot products differs between LLVM's releases, and a host runs only some.
EVERY_INSTRUCTION_SET = """
import ml_dtypes, numpy as np, anygemm
from anygemm._engines.cpu import isa, kernel
from anygemm._runtime import llvm

written = []


def compile_only(spec):
    module = spec.write()
    assert not llvm.undefined_symbols(llvm.compile_object(module, spec.isa.machine)), spec
    written.append(str(module))
    return 0


kernel.address = compile_only
for row in isa.TABLE:
    isa.host = lambda: row
    for dtype in (np.float32, ml_dtypes.bfloat16, np.int8):
        anygemm.plan(np.ones((133, 250), dtype), np.ones((250, 171), dtype), epilogue=anygemm.ops.gelu)
for intrinsic in "masked.load masked.store pmadd vpdpbusd dpbf16ps tdpbssd tdpbf16ps sdot".split():
    assert any(intrinsic in text for text in written), intrinsic
"""


def run(*command: str | Path, folder: Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["ANYGEMM_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def built_wheel(folder: Path) -> Path:
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=folder)
    (wheel,) = folder.glob("anygemm-*-py3-none-any.whl")
    sources = (path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".cuh", ".typed"))
    wanted = {path.relative_to(ROOT / "src").as_posix() for path in sources}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    if shipped != wanted:
        sys.exit(
            f"the wheel lacks {sorted(wanted - shipped)}, and should not have {sorted(shipped - wanted)}"
        )
    return wheel


def lowest_dependencies() -> list[str]:
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in listed]


def try_out(python: str, *requirements: str | Path, with_torch: bool = False) -> None:
    print(f"{python}: {' '.join(Path(each).name for each in requirements)}", end=": ", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        programs = folder / "venv" / "bin"
        (folder / "shapes.csv").write_text(SHAPES)
        # This Python's pip installs, which is seconds faster than giving the environment its own.
        run(python, "-m", "venv", "--without-pip", "venv", folder=folder)
        pip = sys.executable, "-m", "pip", "--python", programs / "python"
        run(*pip, "install", "--no-compile", *requirements, folder=folder)
        for script in (USE, EVERY_INSTRUCTION_SET):
            run(programs / "python", "-W", "error", "-c", script, folder=folder)
        for arguments in ("info", "bench --device cpu --shapes shapes.csv --rounds 1"):
            run(programs / "anygemm", *arguments.split(), folder=folder)
        if with_torch:
            run(*pip, "install", "--no-compile", TORCH, folder=folder)
        for example in EXAMPLES:
            if with_torch or "import torch" not in example:
                run(programs / "python", "-c", example, folder=folder)
    print("works")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", metavar="PYTHON", help="such as python3.13")
    pythons = parser.parse_args().pythons
    with tempfile.TemporaryDirectory() as folder:
        wheel = built_wheel(Path(folder))
        if not pythons:
            # The lowest releases have no wheels for later Pythons.
            try_out(sys.executable, wheel, *(lowest_dependencies() if sys.version_info < (3, 13) else ()))
        for python in pythons:
            try_out(python, wheel, with_torch=True)
            try_out(python, f"git+{ROOT.as_uri()}", with_torch=True)


if __name__ == "__main__":
    main()
