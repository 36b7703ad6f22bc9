"""Compiles IR with llvmlite and loads the result into this process."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from . import cache as disk
from . import forking
from .ir import Module

_lock = forking.postponed  # LLVM is not thread-safe either


class Machine(NamedTuple):
    """What code may be generated for: the architecture's baseline, and these features."""

    triple: str
    features: tuple[str, ...] = ()
    tuning: str = "generic"
    far: bool = False  # whether the code calls libraries, which may lie anywhere in the address space


@forking.once
def _binding() -> Any:
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


@forking.once
def host_triple() -> str:
    return str(_binding().get_process_triple())


@forking.once
def host_features() -> frozenset[str]:
    """What the processor has and the operating system saves. Empty where LLVM cannot tell."""
    try:
        return frozenset(name for name, present in _binding().get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


def host_name() -> str:
    return str(_binding().get_host_cpu_name())


def compile_object(module: Module, machine: Machine) -> bytes:
    with _lock:
        return bytes(_target_machine(machine).emit_object(_optimised(module, machine)))


def assembly(module: Module, machine: Machine) -> str:
    with _lock:
        return str(_target_machine(machine).emit_assembly(_optimised(module, machine)))


def load(
    key: str,
    write: Callable[[], Module],
    machine: Machine,
    names: Sequence[str],
    imports: Mapping[str, int] | None = None,
) -> list[int]:
    """The addresses of the functions `names` in the module that `write` returns.

    `key` must determine the module, which is only written if the disk cache lacks it. The code may call
    nothing outside itself but `imports`, and stays loaded until the process ends.
    """
    binding, imports = _binding(), imports or {}

    def compile_it() -> bytes:
        code = compile_object(write(), machine)
        # LLVM turns an operation that the target lacks into a library call, which would load and then crash.
        if missing := undefined_symbols(code) - set(imports):
            raise RuntimeError(f"generated code for {key} calls {', '.join(sorted(missing))}")
        return code

    versions = binding.llvm_version_info, source_digest(__file__)
    with _lock:
        code = disk.binary("cpu", repr((key, machine, versions)), compile_it)
        for name, address in imports.items():
            binding.add_symbol(name, address)
        # llvmlite's memory manager keeps code and constants close enough for 32-bit offsets.
        engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), _new_machine(machine), use_lmm=True
        )
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in names]
        engine.detach()  # never unload: other threads may still be inside the code when Python exits
    return addresses


@cache
def source_digest(file: str) -> str:
    """Changes when any module in or below the folder of `file` does, so it can stand for their output."""
    digest = hashlib.sha256()
    for path in sorted(Path(file).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def undefined_symbols(code: bytes) -> set[str]:
    """The names that an ELF object needs from elsewhere. Other formats are not examined."""
    if not code.startswith(b"\x7fELF"):
        return set()
    start, entry_size, entries = struct.unpack_from("<40xQ10xHH", code)
    sections = [
        struct.unpack_from("<4xI16xQQI", code, start + entry_size * index) for index in range(entries)
    ]
    names = set()
    for kind, offset, size, link in sections:
        if kind == 2:  # SHT_SYMTAB
            strings = sections[link][1]
            for name, section in struct.iter_unpack("<I2xH16x", code[offset : offset + size]):
                if name and not section:
                    names.add(code[strings + name : code.index(0, strings + name)].decode())
    return names - {"_GLOBAL_OFFSET_TABLE_"}


def _new_machine(machine: Machine) -> Any:
    target = _binding().Target.from_triple(machine.triple)
    features = ",".join(f"+{feature}" for feature in machine.features)
    reloc, model = ("static", "large") if machine.far else ("pic", "small")
    return target.create_target_machine(features=features, opt=2, reloc=reloc, codemodel=model)


_target_machine = cache(_new_machine)


def _optimised(module: Module, machine: Machine) -> Any:
    """The generators unroll and vectorise for themselves, so a few clean-up passes are enough."""
    binding = _binding()
    attributes = f'nounwind "tune-cpu"="{machine.tuning}" "prefer-vector-width"="512"'
    parsed = binding.parse_assembly(
        f'target triple = "{machine.triple}"\n'
        f'target datalayout = "{_target_machine(machine).target_data}"\n'
        f"{module}\nattributes #0 = {{ {attributes} }}"
    )
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(parsed, binding.create_pass_builder(_target_machine(machine), binding.PipelineTuningOptions()))
    return parsed
