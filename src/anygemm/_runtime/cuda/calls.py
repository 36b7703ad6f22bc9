"""Calls of C functions in a GPU's context, written down once so that a launch runs no Python."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

from ..._core.protocols import Launch
from ..._core.sizes import round_up
from ..._core.view import View
from .. import forking, native
from . import driver, launcher_code
from .launcher_code import LINE, MAX_ARGUMENTS, BlankSource


class Blank(NamedTuple):
    """A word that each launch fills in: the value of its source, plus an offset."""

    source: BlankSource
    position: int = 0  # among the launch's pointers or numbers
    offset: int = 0

    @staticmethod
    def in_frame(place: int) -> Blank:
        return Blank(BlankSource.FRAME, offset=place)

    @staticmethod
    def start_of(view: View) -> Blank:
        return Blank(BlankSource.POINTER, view.slot, view.offset)


STREAM = Blank(BlankSource.STREAM)


class NativeCalls:
    """A list of C calls, and the frame that holds their arguments. Each launch fills in a copy of it."""

    def __init__(self) -> None:
        self.frame = bytearray()
        self._blanks: list[tuple[int, int, int]] = []
        self._calls: list[int] = []

    def add_bytes(self, content: bytes) -> int:
        """Appends bytes to the frame, at the start of a cache line, and returns their offset."""
        place = len(self.frame)
        self.frame += content.ljust(round_up(len(content), LINE), b"\0")
        return place

    def add_words(self, *words: int | Blank) -> int:
        place = self.add_bytes(bytes(8 * len(words)))
        for index, word in enumerate(words):
            self.put(place + 8 * index, word)
        return place

    def put(self, place: int, word: int | Blank) -> None:
        if isinstance(word, Blank):
            self._blanks.append((place, word.source, word.position))
        struct.pack_into("=q", self.frame, place, word.offset if isinstance(word, Blank) else word)

    def add_call(self, library: ctypes.CDLL, name: str, *arguments: int | Blank) -> int:
        """Appends a call, and returns the offset of its first argument. A failed call ends the launch."""
        unused = [0] * (MAX_ARGUMENTS - len(arguments))
        self._calls.append(self.add_words(native.addresses(library, name)[name], *arguments, *unused))
        return self._calls[-1] + 8

    def job(self, ordinal: int) -> bytearray:
        """All that the native code reads, in the order of `launcher_code.LaunchField`."""
        functions = native.addresses(driver.library(), *launcher_code.DRIVER_CALLS).values()
        sizes = len(self.frame), len(self._blanks), len(self._calls)
        head = struct.pack("=7q", *functions, driver.primary_context(ordinal).value, *sizes)
        tail = [*(word for blank in self._blanks for word in blank), *self._calls]
        return bytearray(head + self.frame + struct.pack(f"={len(tail)}q", *tail))


def launch_of(job: bytearray, fail: Callable[[int], None]) -> Launch:
    """The launch that runs a job. `fail` raises for a status."""
    return _binder()((bytes(job), fail, _fail_to_enter))


def _fail_to_enter(status: int) -> None:
    driver.check(status, "cuCtxPushCurrent")


@forking.once
def _binder() -> native.Binder:
    imports = native.addresses(ctypes.pythonapi, *launcher_code.PYTHON_IMPORTS)
    return native.load("launcher", launcher_code.write, [launcher_code.ENTRY], imports)[launcher_code.ENTRY]
