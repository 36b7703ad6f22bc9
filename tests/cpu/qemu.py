"""Runs AArch64 kernels under qemu-user, with no cross toolchain.

Each launch becomes a static executable: the kernels' objects, a copy of the memory that the launch
touches, and a start routine that runs the tasks and writes that memory to standard output.
"""

import ctypes
import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from anygemm._core.blocks import SECTION_PADDING
from anygemm._core.sizes import round_up
from anygemm._engines.cpu import kernel
from anygemm._runtime import llvm
from anygemm._runtime.ir import I64, POINTER, VOID, Module

PROGRAM = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
CODE, DATA = 0x1000_0000, 0x2000_0000
PAGE = 1 << 16
SYSTEM_CALL = struct.pack("<3I", 0xAA0303E8, 0xD4000001, 0xD65F03C0)  # mov x8, x3; svc 0; ret
PROCESSORS = {"neon": "cortex-a53", "neon-dot": "neoverse-n1"}  # the first has no dot product


class Machine:
    def __init__(self, monkeypatch, row):
        self.row, self.code = row, bytearray(SYSTEM_CALL)
        self.address = functools.cache(lambda spec: self._link(spec.write()))
        self.start = self._link(_start())
        monkeypatch.setattr(kernel, "address", self.address)
        monkeypatch.setattr(kernel.CpuStep, "load", lambda step: functools.partial(self._launch, step))
        monkeypatch.setattr(kernel.CpuStep, "can_drop_rows", False)
        monkeypatch.setattr(kernel.Frame, "__init__", _recording_extents(kernel.Frame.__init__))

    def _launch(self, step, pointers, numbers, stream):
        entry, work = self.address(step.spec), step.divide(2)
        slots, number_codes = step.frame.slots, step.frame.number_codes
        data, places = bytearray(4096), []
        for slot in slots:
            low, high = step.frame.extents.get(slot, (0, 0))  # a symmetric product has no view of b's
            places.append((pointers[slot] + low, len(data), high - low, DATA + len(data) - low))
            data += ctypes.string_at(pointers[slot] + low, high - low) + bytes(-(high - low) % 64)
        frame = struct.pack(
            f"{len(slots)}Q{number_codes}", *(place[3] for place in places), *numbers[: len(number_codes)]
        )
        parameters = struct.pack(f"{len(work.parameters)}q", *work.parameters)
        data[:32] = struct.pack("4q", entry, work.tasks, DATA + len(data), len(data))
        data[64 : 64 + len(frame)], data[1024 : 1024 + len(parameters)] = frame, parameters
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "launch")
            path.write_bytes(_executable(self.start, self.code, data, work.workspace_bytes))
            path.chmod(0o700)
            after = subprocess.check_output([PROGRAM, "-cpu", PROCESSORS[self.row.name], path])
        assert len(after) == len(data)
        for address, start, size, _ in places:
            if after[start : start + size] != data[start : start + size]:
                ctypes.memmove(address, after[start : start + size], size)

    def _link(self, module):
        """Append the module's object to the code, relocated, and return the address of its entry."""
        code = llvm.compile_object(module, self.row.machine)
        assert not llvm.undefined_symbols(code)
        self.code += bytes(-len(self.code) % 64)
        base = len(self.code)
        self.code += code  # sections are aligned within the file
        start, entries = struct.unpack_from("<40xQ12xH", code)
        sections = [struct.unpack_from("<4xIQ8xQQII", code, start + 64 * index) for index in range(entries)]
        offset, size = next(section[2:4] for section in sections if section[0] == 2)
        symbols = list(struct.iter_unpack("<4xBxHQ8x", code[offset : offset + size]))

        def locate(symbol):
            return CODE + base + sections[symbol[1]][2] + symbol[2]

        for kind, _, offset, size, _, target in sections:
            if kind == 4 and sections[target][1] & 4:  # relocations of executable sections
                for where, how, symbol, addend in struct.iter_unpack("<QIIq", code[offset : offset + size]):
                    at = base + sections[target][2] + where
                    (word,) = struct.unpack_from("<I", self.code, at)
                    struct.pack_into(
                        "<I", self.code, at, word | _field(how, locate(symbols[symbol]) + addend, CODE + at)
                    )
        return next(locate(symbol) for symbol in symbols if symbol[0] == 0x12)  # the global function


def _recording_extents(initialise):
    """Makes a frame remember the bytes that its problem touches in each slot."""

    def record(frame, problem, *others):
        initialise(frame, problem, *others)
        product, frame.extents = problem.product, {}
        views = [*problem.elementwise_views, *((product.a, *product.b) if product else ())]
        if panels := problem.panels:
            elements = panels.padded_k(product.k) * round_up(problem.n, panels.width)
            views[-1] = views[-1].with_axes([(elements, views[-1].dtype.size)])
        elif problem.encoding:
            last = problem.encoding.sections(product.b[0].shape)[-1]
            views.append(product.b[0].with_axes([(last.end + SECTION_PADDING, 1)]))
        for view in (*views, *others):
            low, high = frame.extents.get(view.slot, view.extent)
            frame.extents[view.slot] = min(low, view.extent[0]), max(high, view.extent[1])

    return record


def _field(relocation, target, place):
    if relocation == 275:  # the page, for adrp
        pages = (target >> 12) - (place >> 12)
        return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if relocation in (282, 283):  # a jump or a call
        return target - place >> 2 & 0x3FFFFFF
    scale = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}[relocation]  # the rest, for an add or a load
    return (target & 0xFFF) >> scale << 10


def _start():
    module = Module()
    f = module.function("start", exported=True)
    data = f.constant(POINTER, DATA)
    entry, workspace = data.load(POINTER), (data + 16).load(POINTER)
    for task in f.range((data + 8).load(I64)):
        f.call(entry, VOID, data + 1024, data + 64, workspace, task)
    write, leave = 64, 93
    f.call(f.constant(POINTER, CODE), VOID, 1, DATA, (data + 24).load(I64), write)
    f.call(f.constant(POINTER, CODE), VOID, 0, 0, 0, leave)
    return module


def _executable(entry, code, data, spare_bytes):
    code = bytes(code) + bytes(-len(code) % PAGE)
    header = b"\x7fELF\2\1\1" + bytes(9) + struct.pack("<HHIQQQIHHH6x", 2, 183, 1, entry, 64, 0, 0, 64, 56, 2)
    header += struct.pack("<IIQQQQQQ", 1, 5, PAGE, CODE, CODE, len(code), len(code), PAGE)
    header += struct.pack(
        "<IIQQQQQQ", 1, 6, PAGE + len(code), DATA, DATA, len(data), len(data) + spare_bytes, PAGE
    )
    return header.ljust(PAGE, b"\0") + code + data
