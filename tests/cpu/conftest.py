import pytest

import anygemm
from anygemm._engines.cpu import isa

from . import emulation, qemu


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = anygemm.get_num_threads()
    yield anygemm.set_num_threads
    anygemm.set_num_threads(before)


@pytest.fixture
def level(request, monkeypatch):
    """Makes plans use the named instruction set: natively, under QEMU, or with its instructions emulated."""
    (row,) = (row for row in isa.TABLE if row.name == request.param)
    if row not in isa.runnable():
        if row.architecture == "x86_64":
            row = emulation.emulated(monkeypatch, row)
        elif qemu.PROGRAM:
            qemu.Machine(monkeypatch, row)
        else:
            pytest.skip("needs qemu-user")
    monkeypatch.setattr(isa, "host", lambda: row)
    return row
