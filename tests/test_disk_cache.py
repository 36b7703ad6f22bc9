"""Compiled kernels are reused across processes, and no state of the cache can break a call."""

import errno
import os
import pwd
import re
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from anygemm._engines.triton.no_cache import throwaway_cache
from anygemm._runtime import cache, llvm
from anygemm._runtime.ir import Module

PRODUCT = """
import numpy, anygemm
from anygemm._runtime.ir import Module
from anygemm._runtime import llvm, cache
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


def test_nothing_is_loaded_from_an_entry_that_others_can_write(kernels):
    fetch("a", b"first")
    next(kernels.iterdir()).chmod(0o666)
    assert [fetch("a", b"second"), fetch("a", b"third")] == [b"second", b"second"]


@pytest.mark.parametrize("kind", ["link", "pipe", "folder"])
def test_an_entry_that_is_no_ordinary_file_is_passed_over(kernels, kind):
    fetch("a", b"first")
    (entry,) = kernels.iterdir()
    moved = entry.rename(kernels.parent / entry.name)
    {"link": lambda path: path.symlink_to(moved), "pipe": os.mkfifo, "folder": os.mkdir}[kind](entry)
    assert fetch("a", b"second") == b"second"
    assert moved.read_bytes().endswith(b"first")


def assert_refused(culprit):
    cache.warn.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"not cached, as .*{re.escape(str(culprit))}[ ;]") as caught:
        assert [fetch("a", b"second"), fetch("a", b"third")] == [b"second", b"third"]
    assert len(caught) == 1


@pytest.mark.parametrize("level", range(3))
def test_no_folder_on_the_way_may_be_open_to_others(kernels, level):
    fetch("a", b"first")
    folder = [kernels, *kernels.parents][level]
    folder.chmod(0o777)
    assert_refused(folder)
    folder.chmod(0o1777)  # as /tmp is
    if level:
        assert fetch("a", b"second") == b"first"
    else:
        assert_refused(folder)


def test_a_link_is_followed_only_through_private_folders(tmp_path, monkeypatch):
    for name in ("real", "middle"):
        (tmp_path / name).mkdir(mode=0o700)
    (tmp_path / "middle" / "hop").symlink_to("../real")
    (tmp_path / "link").symlink_to(tmp_path / "middle" / "hop")
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "link"))
    assert [fetch("a", b"first"), fetch("a", b"second")] == [b"first", b"first"]
    (tmp_path / "middle").chmod(0o777)
    assert_refused(tmp_path / "middle")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_nothing_is_loaded_that_another_user_or_group_has(kernels):
    fetch("a", b"theirs")
    os.chown(next(kernels.iterdir()), 12345, -1)
    assert fetch("a", b"first") == b"first"
    for folder in (kernels, kernels.parent):
        os.chown(folder, 12345, 12345)
        assert_refused(folder)
        os.chown(folder, 0, -1)
        folder.chmod(0o770)
        assert_refused(folder)
        folder.chmod(0o700)


def test_new_folders_are_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "a" / "b"))
    usual = os.umask(0)
    try:
        fetch("a", b"first")
    finally:
        os.umask(usual)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0] * 4


def test_a_user_with_no_home_gets_no_folder_in_the_working_directory(monkeypatch):
    for name in ("HOME", "ANYGEMM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert str(cache.directory()) == f"/tmp/anygemm-{os.geteuid()}"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_nothing_is_made_in_another_users_home(tmp_path, monkeypatch):
    os.chown(tmp_path, 12345, 12345)
    for name in ("XDG_CACHE_HOME", "ANYGEMM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert str(cache.directory()) == "/tmp/anygemm-0"
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    assert_refused(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_home_that_cannot_be_written_is_passed_over(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "ANYGEMM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache" / "anygemm"
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # no mode would stop root
    assert str(cache.directory()) == f"/tmp/anygemm-{os.geteuid()}"


def test_triton_keeps_nothing_of_ours_in_its_own_cache(tmp_path, monkeypatch):
    caches = pytest.importorskip("triton.runtime.cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def put():
        return Path(caches.get_cache_manager("00").put(b"code", "kernel.cubin"))

    with throwaway_cache(), ThreadPoolExecutor(1) as other_thread:
        ours, theirs = put(), other_thread.submit(put).result()
    assert not ours.exists() and theirs == put() and list(tmp_path.glob("*/*")) == [theirs]


def test_a_write_that_runs_out_of_room_leaves_no_partial_entry(kernels):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        fetched = fetch("a", bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert fetched == bytes(5000) and not list(kernels.iterdir())


def test_a_read_only_cache_is_still_read(kernels, monkeypatch):
    def refuse(*given, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    fetch("a", b"first")
    for module, name in ((os, "mkdir"), (tempfile, "mkstemp")):
        monkeypatch.setattr(module, name, refuse)
    assert [fetch("a", b"second"), fetch("b", b"third")] == [b"first", b"third"]


def test_the_oldest_entries_go_when_the_cache_is_full(kernels, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    fetch("old", b"1" * 1000)
    os.utime(next(kernels.iterdir()), (0, 0))
    (kernels / "notes.txt").write_bytes(bytes(5000))
    os.utime(kernels / "notes.txt", (0, 0))
    fetch("a", b"2" * 1000), fetch("b", b"3" * 1000)
    assert cache.usage()[0] == 2 and (kernels / "notes.txt").exists()
    assert [fetch("a", b"fresh")[:1], fetch("old", b"fresh")] == [b"2", b"fresh"]


def test_another_llvm_compiles_its_own_kernels(monkeypatch):
    def compilations():
        before = cache.compiled["cpu"]
        llvm.load("an empty kernel", write, llvm.Machine(llvm.host_triple()), ["kernel"])
        return cache.compiled["cpu"] - before

    def write():
        module = Module()
        module.function("kernel", exported=True)
        return module

    compilations()
    assert compilations() == 0
    monkeypatch.setattr("llvmlite.binding.llvm_version_info", (1, 2, os.getpid()))
    assert compilations() == 1
