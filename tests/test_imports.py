"""Imports point down through the layers and form no cycle, and `import anygemm` is light."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anygemm

PACKAGE = Path(anygemm.__file__).parent
LAYERS = [
    "_core",
    "ops",
    "_runtime",
    "_engines",
    "_arrays",
    "_quantised",
    "_planner",
    "_api",
    "formats",
    "_gradients",
    "_loss",
    "_einsum",
    "_jax",
    "torch",
    "huggingface",
    "__init__",
    "_cli",
    "__main__",
]
FRAMEWORKS = {"torch", "jax", "cupy"}
# What each module that imports by name may load, as a pattern for the name within the package.
BY_NAME = {
    "_arrays": r"_arrays\.(numpy|torch|cupy|jax|dlpack)",
    "_engines": r"_engines\.\w+",
    "_runtime.gpus": r"_runtime\.(cuda\.launcher|hip)",
    "_runtime.forking": None,  # it loads what its callers name
    "_api.upper_layers": r"torch|_jax",
    "_cli.main": r"_cli\.(?!main$).+",
}
# The one exception: it loads a framework's layer on first sight, and the layer then registers itself with it.
LOADS_UPPER_LAYERS = "_api.upper_layers"


def sources(package):
    for path in package.rglob("*.py"):
        module = path.relative_to(package.parent).with_suffix("").parts
        yield module, ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(package=PACKAGE):
    """(the importing module, what it imports), each as the parts of its name."""
    for module, nodes in sources(package):
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from ((module, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
                yield from ((module, (*base, alias.name)) for alias in node.names)


def dotted(parts):
    return ".".join(part for part in parts[1:] if part != "__init__")


def imports_by_name(node):
    called = node.func if isinstance(node, ast.Call) else None
    return getattr(called, "attr", getattr(called, "id", None)) in ("imported", "import_module", "__import__")


def import_graph(package):
    """What each module imports: at the top, in a function, for type checking or by name."""
    graph = {dotted(module): set() for module, _ in sources(package)}
    for module, target in imports(package):
        if target[0] == "anygemm":
            graph[dotted(module)].add(dotted(target) if dotted(target) in graph else dotted(target[:-1]))
    by_name = {dotted(module) for module, nodes in sources(package) if any(map(imports_by_name, nodes))}
    assert by_name == BY_NAME.keys(), "say in BY_NAME what is imported by name"
    for module, pattern in BY_NAME.items():
        if pattern:
            named = {name for name in graph if re.fullmatch(pattern, name)}
            assert named, f"{pattern} names no module"
            graph[module] |= named
    graph[LOADS_UPPER_LAYERS] -= {name for name in graph if name.split(".")[0] in ("torch", "_jax")}
    return graph


def refuse_cycles(package):
    graphlib.TopologicalSorter(import_graph(package)).prepare()


def test_there_is_no_import_cycle():
    refuse_cycles(PACKAGE)


@pytest.mark.parametrize(
    ("path", "added", "error"),
    [
        ("_api/call.py", "from .dispatch import Dispatcher", graphlib.CycleError),
        ("_api/call.py", "def late():\n    from . import plan", graphlib.CycleError),
        ("_api/call.py", "def late():\n    import anygemm.torch", graphlib.CycleError),
        ("_arrays/numpy.py", "from . import to_array", graphlib.CycleError),  # which loads it by name
        ("_arrays/torch.py", "forking.imported('anygemm.torch')", AssertionError),
    ],
)
def test_a_planted_cycle_is_refused(tmp_path, path, added, error):
    copy = shutil.copytree(PACKAGE, tmp_path / "anygemm", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / path).write_text(f"{(copy / path).read_text(encoding='utf-8')}\n{added}\n", encoding="utf-8")
    with pytest.raises(error):
        refuse_cycles(copy)


def layer(name):
    return LAYERS.index(name[1] if name[1:] and name[1] in LAYERS else "__init__")


def internal_imports():
    found = [(module, target) for module, target in imports() if target[0] == "anygemm"]
    assert len(found) > 100
    return found


def test_imports_point_down():
    assert {path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"} == set(LAYERS)
    upward = [(module, target) for module, target in internal_imports() if layer(target) > layer(module)]
    assert {dotted(module) for module, _ in upward} == {LOADS_UPPER_LAYERS}


def test_engines_do_not_import_one_another():
    crossing = [
        (module, target)
        for module, target in internal_imports()
        if module[1] == target[1] == "_engines" and module[2] not in ("__init__", target[2])
    ]
    assert crossing == []


def test_only_adapters_and_the_command_line_import_a_framework():
    importers = {module[1] for module, target in imports() if target[0] in FRAMEWORKS}
    assert importers == {"_arrays", "_jax", "torch", "huggingface", "_cli"}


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
