"""The manual's code runs, its commands exist, its sample files are read, and its links lead somewhere."""

import doctest
import re
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import anygemm
from anygemm import _engines
from anygemm._api.matmul import forget_prepared_calls
from anygemm._cli import main, shapes
from anygemm._planner import wisdom

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(language):
    return [
        pytest.param(text, id=f"{page.name}:{index}", marks=[pytest.mark.gpu] * needs_gpu(found, text))
        for page in PAGES
        for index, (found, text) in enumerate(BLOCK.findall(page.read_text()))
        if found == language
    ]


def needs_gpu(language, text):
    return language == "python" and bool(re.search("cupy|cuda", text))


@pytest.fixture(autouse=True)
def own_tuning_file(tmp_path, monkeypatch):
    monkeypatch.setattr(wisdom, "path", lambda: tmp_path / "tuning.json")
    yield
    forget_prepared_calls()


def test_every_block_is_of_a_kind_that_is_tested():
    kinds = {kind for page in PAGES for kind, _ in BLOCK.findall(page.read_text())}
    assert kinds == {"python", "sh", "console", "csv", "json", "text"}  # text is signatures and diagrams


@pytest.mark.parametrize("block", blocks("python"))
def test_python_runs(block):
    for package in re.findall(r"^import (\w+)", block, re.M) + re.findall(r'engine="(triton)"', block):
        pytest.importorskip(package)
    exec(block, {"__name__": __name__})


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_exist(block):
    """They install, or time for minutes, so they are parsed here and run by other tests."""
    for line in block.splitlines():
        match shlex.split(line, comments=True):
            case ["anygemm", *arguments]:
                assert main.parser().parse_args(arguments).module
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case words:
                paths = [word.partition("::")[0] for word in words if word.startswith(("tests/", "tools/"))]
                assert all((ROOT / path).exists() for path in paths)


@pytest.mark.parametrize("block", blocks("console"))
def test_a_command_prints_what_is_shown(block, capsys):
    command, shown = block.split("\n", 1)
    assert main.main(shlex.split(command.removeprefix("$ anygemm "))) == 0
    printed = capsys.readouterr().out
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("block", blocks("csv"))
def test_a_shape_file_is_read(block):
    assert len(shapes.parse(block.encode(), "float32")) == len(block.splitlines()) - 1


@pytest.mark.parametrize("block", blocks("json"))
def test_a_tuning_file_is_read(block):
    assert any(wisdom.parse(block.encode()).values())


def test_the_recipe_for_an_engine_makes_one(monkeypatch):
    _, source = BLOCK.findall((ROOT / "docs/architecture.md").read_text())[-1]
    engine = types.ModuleType("anygemm._engines.blas")
    exec(source, vars(engine))
    monkeypatch.setitem(sys.modules, engine.__name__, engine)
    monkeypatch.setitem(_engines.DEVICE_KINDS, "blas", ("cpu",))
    a, b = np.arange(24.0).reshape(2, 3, 4) - 12, np.arange(20.0).reshape(4, 5)
    assert "blas:numpy" in anygemm.plan(a, b).algorithms
    plan = anygemm.plan(a, b, bias=b[0], epilogue=anygemm.ops.relu, engine="blas")
    np.testing.assert_array_equal(plan(a, b, bias=b[0]), np.maximum(a @ b + b[0], 0))


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link within the project."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_page_is_linked_to():
    assert {target for page in PAGES for target, _ in links(page) if target != page} >= set(PAGES[1:])
