"""Compiled kernels are reused across processes, and no state of the cache can break a call."""

import os
import subprocess
import sys

import pytest

from anygemm._runtime import cache

PRODUCT = """
import numpy, anygemm
from anygemm._runtime import cache
a = numpy.ones((40, 40), numpy.float32)
assert (anygemm.matmul(a, a) == 40).all()
print(cache.compiled.total())
"""


def start(folder):
    variables = os.environ | {"ANYGEMM_CACHE_DIR": str(folder)}
    return subprocess.Popen([sys.executable, "-c", PRODUCT], env=variables, stdout=subprocess.PIPE)


def compiles(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return int(output)


def test_eight_processes_share_a_cold_cache_and_the_next_compiles_nothing(tmp_path):
    assert sum(map(compiles, [start(tmp_path) for _ in range(8)])) > 0
    assert compiles(start(tmp_path)) == 0
    assert not list(tmp_path.glob("kernels/.*"))


def test_truncated_kernels_are_compiled_again(tmp_path):
    cold = compiles(start(tmp_path))
    for entry in tmp_path.glob("kernels/*"):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert compiles(start(tmp_path)) == cold > 0


def test_a_product_needs_no_cache(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(start(tmp_path / "file" / "cache")) > 0


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def fetch(key, fresh):
    return cache.binary("test", key, lambda: fresh)


def test_an_entry_is_stored_privately_under_its_key(kernels):
    assert [fetch("a", b"first"), fetch("a", b"second"), fetch("b", b"third")] == [
        b"first",
        b"first",
        b"third",
    ]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (kernels.parent, kernels, *kernels.iterdir()))
    assert cache.usage()[0] == 2


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-1] + b"?", lambda old: b"\x7fELF" * 20]
)
def test_a_damaged_entry_is_replaced(kernels, damage):
    fetch("a", b"first")
    (entry,) = kernels.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch("a", b"second"), fetch("a", b"third")] == [b"second", b"second"]


def test_a_sound_entry_under_another_name_is_refused(kernels):
    fetch("a", b"for a")
    (first,) = kernels.iterdir()
    fetch("b", b"for b")
    (second,) = set(kernels.iterdir()) - {first}
    first.replace(second)
    assert fetch("b", b"fresh") == b"fresh"


@pytest.mark.parametrize("shared", ["folder", "entry"])
def test_nothing_is_loaded_that_others_can_write(kernels, shared):
    fetch("a", b"first")
    (kernels if shared == "folder" else next(kernels.iterdir())).chmod(0o777)
    assert fetch("a", b"second") == b"second"


def test_a_full_or_read_only_disk_leaves_no_partial_entry(kernels, monkeypatch):
    def refuse(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    assert fetch("a", b"first") == b"first"
    assert not list(kernels.iterdir())


def test_the_oldest_entries_go_when_the_cache_is_full(kernels, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    fetch("old", b"1" * 1000)
    os.utime(next(kernels.iterdir()), (0, 0))
    fetch("a", b"2" * 1000), fetch("b", b"3" * 1000)
    assert cache.usage()[0] == 2
    assert [fetch("a", b"fresh")[:1], fetch("old", b"fresh")] == [b"2", b"fresh"]
