"""Shows whether two source trees plan the benchmark's cases alike. It needs NVRTC, but no GPU.

    python tools/compare_plans.py BEFORE AFTER [--shapes FILE] [--targets avx2,h100] [--more]

For each case and target it compares the algorithms on offer, the chosen one, and each step's kernel, launch
geometry and arguments. Kernels are compared without their names: as LLVM IR on a CPU, as machine code for
CUDA C++, and as text for Triton. Workspace may shrink, so where an array lies in it is not compared on a GPU.
The exit status is 1 if anything else differs.
"""

import argparse
import ast
import functools
import hashlib
import importlib
import json
import os
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

GPU = "h100"
TARGETS = f"amx,avx512-bf16,avx512,avx2-vnni,avx2,sse2,neon-dot,{GPU}"
THREAD_COUNTS = (1, 2, 16)
WORKSPACE_SLOT = -1
CODE_SECTIONS = (b".text.", b".nv.constant", b".nv.shared", b".nv.info")
SECTION_WITHOUT_BYTES = 8  # SHT_NOBITS


def private(name):
    """A module of the tree that this process describes."""
    return importlib.import_module(f"anygemm.{name}")


@functools.cache
def schedule_class():
    try:
        return private("_planner.schedule").Schedule
    except ModuleNotFoundError:  # its name in release 0.1.0
        return private("_planner.kernel").Kernel


def cases(target, options):
    device = "cuda" if target == GPU else "cpu"
    groups = private("_cli.bench.groups").GROUPS[device]
    found = [case for group in groups.values() for case in group.cases]
    for path in options.shapes:
        found += private("_cli.shapes").read(path, ["bfloat16" if target == GPU else "float32"])
    if options.more:
        dense = groups["dense"].cases[0]
        found += [
            dense._replace(m=m, n=n, k=k, fusion=fusion, engine=engine)
            for m, n, k in ((8192, 4096, 1024), (4, 1002, 4099), (32, 32, 100_000))
            for fusion in ("none", "bias+gelu", "gelu-gradient", "swiglu")
            for engine in (("hopper", "cuda", "cublaslt", "triton") if target == GPU else (None,))
        ]
    return dict.fromkeys(found)


class Planning(Exception):
    """Carries the problem and the choice out of `anygemm.plan`, before it compiles anything."""


def stop_planning(schedule, problem, choice, *others, **keywords):
    raise Planning(problem, choice)


def schedule_of(case, target):
    import numpy as np

    import anygemm

    operands = private("_cli.operands")
    a, b, *extras = operands.empty_operands(case, "cpu")
    offsets = np.zeros(case.groups, np.int32) if case.groups else None
    try:
        with mock.patch.object(schedule_class(), "__init__", stop_planning):
            anygemm.plan(a, b, offsets, engine=case.engine, **operands.call_keywords(case, extras))
    except Planning as planning:
        problem, choice = planning.args
    if target == GPU:
        device = private("_core.problem").Device("cuda", 0, "H100", (9, 0), 132, 232448, 3.35e12)
        problem = aligned(problem)._replace(device=device)
    return schedule_class()(problem, choice._replace(is_tuned=False))


def aligned(value):
    """The value with every view in it aligned as a GPU's arrays are."""
    if hasattr(value, "pointer_alignment"):
        return value._replace(pointer_alignment=16)
    if not isinstance(value, tuple):
        return value
    members = [aligned(member) for member in value]
    if all(new is old for new, old in zip(members, value, strict=True)):
        return value
    return value._make(members) if hasattr(value, "_make") else tuple(members)


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=None, typed=True)
def llvm_digest(spec):
    numbers = {}
    own_symbol = re.compile(r'@(?!"?llvm\.)("[^"]*"|[\w.]+)')
    text = own_symbol.sub(lambda name: f"@{numbers.setdefault(name[1], len(numbers))}", str(spec.write()))
    return digest(text)


def cubin_digest(image):
    """Of the sections that hold instructions, constants and the kernel's needs. None of them holds a name."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    entry_bytes, count, names_index = struct.unpack_from("<3H", image, 0x3A)
    sections = [struct.unpack_from("<2I4Q", image, table + index * entry_bytes) for index in range(count)]
    *_, names, _ = sections[names_index]
    kept = [
        size if kind == SECTION_WITHOUT_BYTES else image[start : start + size]
        for name, kind, _, _, start, size in sections
        if image.startswith(CODE_SECTIONS, names + name)
    ]
    assert kept, "the binary has no code"
    # NVRTC also stores each constexpr as a global variable, in an order that follows names and includes.
    variables = [
        image[start : start + size]
        for name, *_, start, size in sections
        if image.startswith(b".nv.global.init", names + name)
    ]
    return digest([kept, sorted(filter(None, b"".join(variables)))])


@functools.cache
def cuda_digest(source):
    return cubin_digest(private("_runtime.cuda.nvrtc").compile(source, (9, 0)))


@functools.cache
def triton_library():
    """The functions that precede every Triton kernel, without their comments and docstrings."""
    tree = ast.parse(Path(private("_engines.triton").__file__).with_name("library.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


def address(view):
    return ["workspace", view.alignment] if view.slot == WORKSPACE_SLOT else [view.slot, view.offset]


def plain(value):
    """As JSON, without the names of classes and fields."""
    if hasattr(value, "pointer_alignment"):
        return [*address(value), value.dtype.name, value.shape, value.strides]
    if hasattr(value, "name"):  # a type or a device
        return value.name
    if isinstance(value, tuple | list):
        return [plain(member) for member in value]
    return value if isinstance(value, int | str | None) else repr(value)


def arguments(fields):
    return [address(field.view) if field._fields == ("view",) else plain(field) for field in fields]


def described_step(step):
    if hasattr(step, "spec"):
        kernel = llvm_digest(step.spec)
        launch = [step.frame.slots, *(plain(step.divide(threads)) for threads in THREAD_COUNTS)]
    elif hasattr(step, "named_source"):
        kernel = cuda_digest(step.named_source)
        launch = [step.grid, step.block, step.cluster, step.shared_bytes, *arguments(step.fields)]
    elif hasattr(step, "programs"):
        name, text, *settings = step.source
        kernel = digest([triton_library(), text.replace(name, "kernel"), plain(settings)])
        launch = [step.programs, *arguments(step.fields)]
    elif hasattr(step, "loader"):  # a loop over groups, which are planned as it runs
        kernel, launch = step.description, plain(step.problem)
    else:  # a library's product
        kernel, launch = step.description, plain(step)
    return {"description": step.description, "kernel": kernel, "launch": launch}


def leaves(steps):
    for step in steps:
        yield from leaves(step.body) if hasattr(step, "body") else [step]


def described_plan(case, target):
    import anygemm

    try:
        schedule = schedule_of(case, target)
    except anygemm.UnsupportedError:
        return {"algorithm": None, "offered": [], "workspace": 0, "has_loop": False, "steps": []}
    return {
        "algorithm": schedule.selection.algorithm.name,
        "offered": [candidate.name for candidate in schedule.selection.candidates],
        "workspace": schedule.workspace_bytes,
        "has_loop": any(hasattr(step, "body") for step in schedule.steps),
        "steps": [described_step(step) for step in leaves(schedule.steps)],
    }


def describe(options):
    """Runs in a process that imports one tree."""
    isa = private("_engines.cpu.isa")
    # A product's kernel is given the address of its epilogue. The epilogue's digest stands in for that.
    private("_engines.cpu.kernel").address = llvm_digest
    if not Path(isa.__file__).is_relative_to(options.before.resolve()):
        sys.exit(f"{options.before} has no src/anygemm")
    rows, plans = {row.name: row for row in isa.TABLE}, {}
    for target in options.targets.split(","):
        if target != GPU and target not in rows:
            sys.exit(f"there is no target {target!r}; choose from {', '.join(rows)} and {GPU}")
        with mock.patch.object(isa, "host", lambda target=target: rows.get(target, isa.TABLE[-1])):
            for case in cases(target, options):
                flags = [name for name in ("packed", "invariant", "on_cupy") if getattr(case, name)]
                label = " ".join([f"{target}:", case.label, *flags, *filter(None, [case.engine])])
                plans[label] = described_plan(case, target)
    json.dump(plans, sys.stdout)


def plans_of(tree, options):
    command = [sys.executable, __file__, tree, tree, "--describe", "--targets", options.targets]
    command += [f"--shapes={path}" for path in options.shapes] + ["--more"] * options.more
    environment = os.environ | {"PYTHONPATH": str(tree.resolve() / "src")}
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(f"{tree} could not be planned")
    return json.loads(finished.stdout)


def first_change(old, new, place=""):
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        index = next(index for index in range(len(old)) if old[index] != new[index])
        return first_change(old[index], new[index], f"{place}[{index}]")
    return f"launch{place} was {old} and is {new}"


def differences(before, after):
    """Sentences on how two plans of one case differ."""
    for key in ("algorithm", "offered"):
        if before[key] != after[key]:
            yield f"{key}: {before[key]} became {after[key]}"
    if after["workspace"] > before["workspace"]:
        yield f"workspace grew from {before['workspace']:,} to {after['workspace']:,} bytes"
    old, new = before["steps"], after["steps"]
    descriptions = " became ".join(str([step["description"] for step in steps][:8]) for steps in (old, new))
    if before["has_loop"] or after["has_loop"]:  # the other tree may have unrolled it
        if {step["kernel"] for step in old} != {step["kernel"] for step in new}:
            yield f"the distinct kernels differ: {descriptions}"
    elif len(old) != len(new):
        yield f"the steps {descriptions}"
    else:
        for number, (first, second) in enumerate(zip(old, new, strict=True), 1):
            if first["kernel"] != second["kernel"]:
                yield f"step {number} ({second['description']}) has other code"
            if first["launch"] != second["launch"]:
                yield f"step {number} differs: {first_change(first['launch'], second['launch'])}"


def report(before, after):
    """Prints the differences and a summary, and returns how many plans differ."""
    changed = shrunk = 0
    for label in before | after:
        if label in before and label in after:
            found = list(differences(before[label], after[label]))
            shrunk += after[label]["workspace"] < before[label]["workspace"]
        else:
            found = ["only one tree has this case"]
        changed += bool(found)
        if found:
            print(label, *found, sep="\n  ")
    steps = [step for plan in after.values() for step in plan["steps"]]
    refused = sum(plan["algorithm"] is None for plan in after.values())
    kernels = len({step["kernel"] for step in steps})
    print(f"{len(after)} plans ({refused} refused), {len(steps)} steps, {kernels} distinct kernels")
    print(f"{changed} plans differ, and {shrunk} need less workspace")
    return changed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("before", type=Path, help="a folder that holds src/anygemm")
    parser.add_argument("after", type=Path)
    parser.add_argument("--shapes", action="append", default=[], help="a file of further cases")
    parser.add_argument("--targets", default=TARGETS, help=f"instruction sets, and {GPU}")
    parser.add_argument("--more", action="store_true", help="add epilogues and a long K on every engine")
    parser.add_argument("--describe", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.describe:
        return describe(options)
    with ThreadPoolExecutor() as threads:
        before, after = threads.map(lambda tree: plans_of(tree, options), [options.before, options.after])
    return int(report(before, after) > 0)


if __name__ == "__main__":
    sys.exit(main())
