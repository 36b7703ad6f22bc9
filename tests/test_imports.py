"""Imports point down through the layers, and `import anygemm` is light."""

import ast
import subprocess
import sys
from pathlib import Path

import anygemm

PACKAGE = Path(anygemm.__file__).parent
LAYERS = [
    "_core",
    "ops",
    "_runtime",
    "_engines",
    "_arrays",
    "_planner",
    "_api",
    "_jax",
    "torch",
    "__init__",
    "_cli",
    "__main__",
]
FRAMEWORKS = {"torch", "jax", "cupy"}


def imports():
    """(the importing module, what it imports), each as the parts of its name."""
    for path in PACKAGE.rglob("*.py"):
        module = path.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((module, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
                yield from ((module, (*base, alias.name)) for alias in node.names)


def layer(name):
    return LAYERS.index(name[1] if name[1:] and name[1] in LAYERS else "__init__")


def internal_imports():
    found = [(module, target) for module, target in imports() if target[0] == "anygemm"]
    assert len(found) > 100
    return found


def test_imports_point_down():
    assert {path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"} == set(LAYERS)
    upward = [(module, target) for module, target in internal_imports() if layer(target) > layer(module)]
    # The one hand-off that cannot go by name, since torch.compile has to follow it.
    assert upward == [(("anygemm", "_api", "matmul"), ("anygemm", "torch", "_compiling"))]


def test_engines_do_not_import_one_another():
    crossing = [
        (module, target)
        for module, target in internal_imports()
        if module[1] == target[1] == "_engines" and module[2] not in ("__init__", target[2])
    ]
    assert crossing == []


def test_only_adapters_and_the_command_line_import_a_framework():
    importers = {module[1] for module, target in imports() if target[0] in FRAMEWORKS}
    assert importers == {"_arrays", "_jax", "torch", "_cli"}


def test_the_core_depends_on_numpy_alone():
    used = {target[0] for module, target in imports() if module[1] == "_core"}
    assert used - sys.stdlib_module_names <= {"anygemm", "numpy", "ml_dtypes"}


def loaded_after(code):
    script = f"import sys, numpy, anygemm; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_no_compiler_framework_or_gpu_library():
    assert not loaded_after("pass") & {"llvmlite", "cuda", "anygemm._runtime.cuda", "rich", *FRAMEWORKS}


def test_a_cpu_product_loads_no_framework_or_gpu_library():
    loaded = loaded_after("anygemm.matmul(numpy.eye(9), numpy.eye(9))")
    assert not loaded & {"cuda", "anygemm._runtime.cuda", *FRAMEWORKS}
