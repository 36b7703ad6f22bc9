"""The manual's code runs, its commands exist, its sample files are read, and its links lead somewhere."""

import argparse
import doctest
import importlib
import re
import runpy
import shlex
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import anygemm
from anygemm import _engines
from anygemm._api.matmul import forget_prepared_calls
from anygemm._cli import main, shapes
from anygemm._planner import wisdom

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(language):
    return [
        pytest.param(text, id=f"{page.name}:{index}", marks=[pytest.mark.gpu] * needs_gpu(found, text))
        for page in PAGES
        for index, (found, text) in enumerate(BLOCK.findall(page.read_text()))
        if found == language
    ]


def prose(page):
    return BLOCK.sub("", page.read_text())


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


def shell_lines():
    """The lines of `sh` blocks, and the commands that are quoted in the prose."""
    in_blocks = [line for block in blocks("sh") for line in block.values[0].splitlines()]
    quoted = [line for page in PAGES for line in re.findall(r"`((?:make|pip) [^`]+)`", prose(page))]
    return list(dict.fromkeys(in_blocks + quoted))


class Parsed(Exception):
    """Stops a script once its parser has accepted the arguments."""


def check_script(module, arguments):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, given=None):
        parse(parser, arguments)
        raise Parsed

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(Parsed):
        importlib.import_module(module).main()


def check_command(words):
    """Raises if the command would be refused, and for any kind of command that it does not know."""
    match words:
        case ["anygemm", *arguments]:
            assert main.parser().parse_args(arguments).module
        case ["make", target, *settings]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            assert all(setting.startswith("ARGS=") for setting in settings)
            arguments = shlex.split(" ".join(setting.removeprefix("ARGS=") for setting in settings))
            if target == "bench":
                check_command(["anygemm", "bench", *arguments])
            elif target == "stress":
                check_script("stress.command", arguments)
            else:
                assert target == "package" or not arguments
                assert all(re.fullmatch(r"python3\.\d+", argument) for argument in arguments)
        case ["PYTHONPATH=tests", ".venv/bin/python", "-m", module, *arguments]:
            check_script(module, arguments)
        case ["pip", "install", requirement]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = project["optional-dependencies"]
            if own := re.fullmatch(r"\.(?:\[(.+)\])?", requirement):
                assert not own[1] or set(own[1].split(",")) <= set(extras)
            else:
                known = {re.match(r"[\w-]+", each)[0] for group in extras.values() for each in group}
                assert re.match(r"[\w-]+", requirement)[0] in known
        case _:
            raise AssertionError(f"nothing checks the command {words}")


@pytest.mark.parametrize("line", shell_lines())
def test_a_command_is_accepted(line):
    """They install, or time for minutes, so they are parsed here and run by other tests."""
    check_command(shlex.split(line, comments=True))


@pytest.mark.parametrize(
    "line",
    [
        "anygemm bench --no-such-option",
        "make nothing",
        'make bench ARGS="--no-such-option"',
        'make stress ARGS="--no-such-option"',
        "PYTHONPATH=tests .venv/bin/python -m stress.nothing",
        "PYTHONPATH=tests .venv/bin/python -m stress.planted --no-such-option",
        'pip install ".[nothing]"',
        "nothing --help",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises((AssertionError, ImportError, SystemExit)):
        check_command(shlex.split(line))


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
    _, source = BLOCK.findall((ROOT / "docs/internals/architecture.md").read_text())[-1]
    engine = types.ModuleType("anygemm._engines.blas")
    exec(source, vars(engine))
    monkeypatch.setitem(sys.modules, engine.__name__, engine)
    monkeypatch.setitem(_engines.DEVICE_KINDS, "blas", ("cpu",))
    a, b = np.arange(24.0).reshape(2, 3, 4) - 12, np.arange(20.0).reshape(4, 5)
    assert "blas:numpy" in anygemm.plan(a, b).algorithms
    plan = anygemm.plan(a, b, bias=b[0], epilogue=anygemm.ops.relu, engine="blas")
    np.testing.assert_array_equal(plan(a, b, bias=b[0]), np.maximum(a @ b + b[0], 0))


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_tables_show_the_saved_results(page):
    with_tables, text = (
        runpy.run_path(str(ROOT / "tools/publish_results.py"))["with_tables"],
        (ROOT / page).read_text(),
    )
    assert with_tables(text) == text
    assert with_tables(text.replace("| 1.", "| 9.")) == text != text.replace("| 1.", "| 9.")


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
