"""Memory that shows a stray access: guard pages on the CPU, and poisoned workspace on any device."""

import ctypes
import mmap
from functools import partial

import numpy as np
from conformance.backends import GUARD_BYTES, POISON, NumpyBackend

from anygemm._api import pack
from anygemm._api.call import Call
from anygemm._core import dtypes
from anygemm._core.sizes import round_up
from anygemm._core.view import WORKSPACE_ALIGNMENT

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def between_guard_pages(size, at_end):
    """Bytes that begin, or end, where any access kills the process."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, round_up(size, page) + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    for guard in (pages[:page], pages[-page:]):
        if _mprotect(guard.ctypes.data, page, 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    start = len(pages) - page - size if at_end else page
    return pages[start : start + size]


class GuardedBackend(NumpyBackend):
    """One end of each array touches a guard page, and a band lies at the other."""

    def __init__(self, name, margins, at_end):
        super().__init__(name)
        self.margins, self.at_end = margins, at_end

    def block(self, initial):
        block = between_guard_pages(initial.size, self.at_end)
        block[:] = initial
        return block


class OddBackend(NumpyBackend):
    """No element is aligned."""

    def block(self, initial):
        return np.append(np.uint8(0), initial)[1:]


GUARD_AFTER = GuardedBackend("guard_after", (GUARD_BYTES, 0), at_end=True)
GUARD_BEFORE = GuardedBackend("guard_before", (0, GUARD_BYTES), at_end=False)
ODD = OddBackend("odd")


def guard_packed_matrices(monkeypatch):
    """On the CPU, each then ends within a cache line of a guard page, with poison between."""

    def upload(content, place, usual=pack._upload):
        if place.device.kind != "cpu":
            return usual(content, place)
        block = between_guard_pages(round_up(content.size, pack._LINE), at_end=True)
        block[:], block[: content.size] = POISON, content
        return block[: content.size], block.ctypes.data

    monkeypatch.setattr(pack, "_upload", upload)


class Workspaces:
    """Gives each call exactly the workspace that it asked for, full of poison and guarded."""

    def __init__(self, monkeypatch):
        self._bands = []

        def load_and_watch(call, stage_outputs, load=Call._load):
            program, resize = load(call, stage_outputs)
            if size := round_up(program.schedule.workspace_bytes, WORKSPACE_ALIGNMENT):
                allocate = partial(self._allocate, size, call.adapter, call.translation.problem.device)
                program = program._replace(allocate_workspace=allocate)
            return program, resize

        monkeypatch.setattr(Call, "_load", load_and_watch)

    def _allocate(self, size, adapter, device):
        if device.kind == "cpu":
            block = between_guard_pages(size, at_end=True)
            block[:] = POISON
            return block
        block = adapter.allocator((size + 2 * GUARD_BYTES,), dtypes.UINT8, device)()
        block[:] = POISON
        self._bands += block[:GUARD_BYTES], block[-GUARD_BYTES:]
        return block[GUARD_BYTES:-GUARD_BYTES]

    def fault(self):
        """What went wrong since the last time that this was asked, or None."""
        bands, self._bands = self._bands, []
        return (
            "a band round the workspace was written to"
            if any(band.min() != POISON for band in bands)
            else None
        )
