"""All that programs and scripts may rely on. Entries can be added here, but never changed or removed."""

import inspect
import pickle
import re
from pathlib import Path

import pytest

import anygemm
from anygemm import ops
from anygemm._cli.bench.groups import GROUPS
from anygemm._cli.main import parser
from anygemm._engines import DEVICE_KINDS

TERMS = "c=None, alpha=None, beta=None, bias=None"
OUTPUT = "epilogue=None, args=(), out=None, out_dtype=None"
KEYWORDS = f"{TERMS}, {OUTPUT}, sum_batch=(), precision='ieee', invariant=False"
FUNCTIONS = {
    "matmul": f"(a, b, /, *, {KEYWORDS})",
    "grouped_matmul": f"(a, b, offsets, /, *, {KEYWORDS.replace('sum_batch=(), ', '')})",
    "linear": "(x, weight, bias=None, **keywords)",
    "linear_backward": "(dy, x, weight, *, needs=(True, True, True), out=None, accumulate=False, "
    "precision='ieee')",
    "linear_cross_entropy": "(x, weight, target, bias=None, *, reduction='mean', ignore_index=-100, "
    "label_smoothing=0.0, class_weight=None, temperature=1.0, softcap=None, z_loss=0.0)",
    "einsum": "(subscripts, /, *operands, out=None, out_dtype=None, precision='ieee')",
    "tensordot": "(a, b, axes=2)",
    "pack": "(b)",
    "quantize": "(b, format, /, *, block_size=None)",
    "plan": f"(a, b, offsets=None, /, *, engine=None, algorithm=None, tune=False, {KEYWORDS})",
    "epilogue": "(function)",
    "get_num_threads": "()",
    "set_num_threads": "(n)",
}
OPS = {
    **dict.fromkeys(["abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid"], "(x)"),
    **dict.fromkeys(["sin", "cos", "indices"], "(x)"),
    **dict.fromkeys(["relu", "gelu", "gelu_tanh", "silu"], "(x)"),
    **dict.fromkeys(["maximum", "minimum"], "(x, y)"),
    **dict.fromkeys(["sum", "max", "min", "logsumexp"], "(x, axis=None)"),
    **dict.fromkeys(["argmax", "argmin"], "(x, axis)"),
    "topk": "(x, k, *, largest=True)",
    "where": "(condition, x, y)",
    "clip": "(x, low, high)",
    "leaky_relu": "(x, slope=0.01)",
    "elu": "(x, alpha=1.0)",
    "split": "(x, *, interleaved=False)",
    "join": "(x, y, *, interleaved=False)",
}
TORCH = {
    "Linear": "(in_features, out_features, bias=True, device=None, dtype=None)",
    "accelerate": "(model, *, weights=None, invariant=False, loss=False)",
    "quantize": "(model, format, *, block_size=None, precision=None, skip=())",
    "report": "(model)",
    "restore": "(model)",
}

CALL = {"--device": None, "--dtype": None, "--epilogue": "none", "--precision": "ieee", "--pack": False}
COMMANDS = {  # each option, with its default
    "bench": {
        **dict.fromkeys(["--device", "--shapes", "--dtype", "--max-operations", "--rounds"]),
        **dict.fromkeys(["--json", "--plot", "--from-json", "--seed"]),
        **{"--group": [], "--model": [], "--threads": 1, "--against-tuned": False, "--torch-compile": False},
        "--targets": False,
    },
    "tune": {**CALL, "--shapes": None, "--budget": 300, "--again": False},
    "explain": {
        **CALL,
        **dict.fromkeys(["m", "n", "k", "--engine", "--algorithm"]),
        **{"--batch": 1, "--layout": "nt", "--invariant": False},
    },
    "info": {},
}
CHOICES = {
    "--device": "cpu cuda",
    "--epilogue": "none bias bias+gelu bias+c+tanh gelu-gradient swiglu scaled",
    "--precision": "ieee split tf32",
    "--layout": "nn nt tn tt",
    "--dtype": "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 "
    "float16 bfloat16 float32 float64 complex64 complex128",
}
BENCH_GROUPS = {
    "cpu": "dense fused quantised search low slow decode packed tiny contract call fresh autograd nearest "
    "sweep int4 int4-exact gram loss",
    "cuda": "dense hopper triton fused quantised search odd decode tiny batched contract int8 fp8 wide split "
    "grouped gram invariant call cupy fresh autograd nearest sweep int4 int4-prefill formats w4a8 fp8-blocks "
    "loss loss-long",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def signatures(module, names):
    return {name: signature(getattr(module, name)) for name in names}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_package():
    others = {"Packed", "Plan", "UnsupportedError", "formats", "ops"}
    assert set(anygemm.__all__) == {*FUNCTIONS, *others, "__version__"}
    assert public(anygemm) - {"torch", "huggingface"} == {*FUNCTIONS, *others}
    assert signatures(anygemm, FUNCTIONS) == FUNCTIONS
    assert anygemm.UnsupportedError.__bases__ == (RuntimeError,)
    assert b"_core" not in pickle.dumps(anygemm.UnsupportedError())


def test_ops():
    assert signatures(ops, ops.__all__) == OPS
    assert public(ops) == set(OPS)
    assert not public(ops.relu) and not public(anygemm.epilogue(abs))


@anygemm.epilogue
def decorated(z):
    return z + 1


def bare(z):
    return z + 1


def test_epilogues_can_be_pickled():
    for function in (ops.relu, decorated):
        assert pickle.loads(pickle.dumps(function)) is function
    assert anygemm.matmul([2], [3], epilogue=pickle.loads(pickle.dumps(anygemm.epilogue(bare)))) == 7


def test_the_formats():
    assert signatures(anygemm.formats, anygemm.formats.__all__) == {
        "from_arrays": "(arrays)",
        "from_awq": "(qweight, qzeros, scales)",
        "from_codes": "(codes, scales, *, bits, block_size, zeros=None, minimums=None, table=None)",
        "from_compressed_tensors": "(packed, scale, shape, zero_point=None, g_idx=None, *, bits=4)",
        "from_fp8_blocks": "(weight, scale_inv)",
        "from_gguf": "(data, type)",
        "from_gptq": "(qweight, qzeros, scales, g_idx=None, *, bits=4, version=1)",
        "from_mxfp4": "(blocks, scales)",
        "from_nvfp4": "(codes, scales, global_scale)",
    }


def test_the_torch_package():
    pytest.importorskip("torch")
    import anygemm.torch

    assert signatures(anygemm.torch, public(anygemm.torch)) == TORCH


def test_the_huggingface_package():
    pytest.importorskip("transformers")
    from anygemm import huggingface

    assert signatures(huggingface, public(huggingface)) == {
        "load": "(name_or_folder, format=None, **keywords)"
    }


def test_plans_and_packed_matrices():
    plan = anygemm.plan([[1.0]], [[1.0]])
    assert public(plan) == {"engine", "algorithm", "algorithms", "workspace_bytes", "explain"}
    assert signature(plan) == f"(a, b, offsets=None, /, *, {TERMS}, args=(), out=None)"
    assert signature(plan.explain) == "()"
    assert public(anygemm.pack([[1.0]])) == {
        "shape",
        "dtype",
        "format",
        "nbytes",
        "unpack",
        "to",
        "to_arrays",
    }
    assert set(DEVICE_KINDS) == {"reference", "cpu", "hopper", "cuda", "cublaslt", "triton"}


def test_the_command_line():
    _, version, commands = parser()._actions
    assert version.option_strings == ["--version"] and set(commands.choices) == set(COMMANDS)
    for name, command in commands.choices.items():
        options = {" ".join(each.option_strings) or each.dest: each for each in command._actions[1:]}
        assert {option: each.default for option, each in options.items()} == COMMANDS[name]
        for option, each in options.items():
            assert set(each.choices or ()) == set(CHOICES.get(option, "").split())
        assert not command.allow_abbrev
    assert {device: " ".join(groups) for device, groups in GROUPS.items()} == BENCH_GROUPS


def test_environment_variables():
    source = "".join(path.read_text() for path in Path(anygemm.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'"((?:ANYGEMM|OMP|XDG)_\w+)"', source))
    assert named == {"ANYGEMM_CACHE_DIR", "XDG_CACHE_HOME", "ANYGEMM_NUM_THREADS", "OMP_NUM_THREADS"}
