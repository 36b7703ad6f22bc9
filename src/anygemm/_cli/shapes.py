"""Reads lists of shapes, as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .._core import dtypes
from .case import Case, type_name

MAX_FILE_BYTES = 2 << 20  # some 50,000 shapes
MAX_SIZE = 1 << 40
MAX_TITLE_LINES = 1000

_COLUMNS = ("m", "n", "k", "batch", "trans_a", "trans_b", "dtype")
_SPELLINGS = {name.replace("_", ""): name for name in _COLUMNS} | {
    "batchsize": "batch",
    "batchcount": "batch",
    "transposea": "trans_a",
    "transposeb": "trans_b",
}
_DELIMITERS = (",", ";", "\t", "|", " ")
_COMMENT = re.compile(r"\s*(```|#(?!N/A|[A-Z/0]+[!?]))")  # but #REF! is a spreadsheet's broken cell
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_FLAGS = {word: "t" for word in ("1", "t", "true", "y", "yes")} | {
    word: "n" for word in ("", "0", "n", "f", "false", "no")
}


def read(path: str | Path, default_dtypes: Sequence[str]) -> list[Case]:
    """The file's distinct cases, in order, for each default type. A ValueError names the line and cause."""
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"a shape file may hold at most {MAX_FILE_BYTES >> 20} MiB")
        return list(dict.fromkeys(case for dtype in default_dtypes for case in parse(content, dtype)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse(content: bytes, default_dtype: str) -> list[Case]:
    lines = _lines(content)
    header, delimiter = _find_header(lines)
    cases = []
    for number, line in lines:
        if _COMMENT.match(line):
            continue
        try:
            cells = _cells(line, delimiter, lines)
            is_total = bool(_TOTAL.fullmatch(cells[0]))
            if any(cells) and not is_total and _names(cells) != header:  # joined files repeat their header
                cases.append(_case(header, cells, default_dtype))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not cases:
        raise ValueError("there are no shapes below the header")
    return list(dict.fromkeys(cases))


def _lines(content: bytes) -> Iterator[tuple[int, str]]:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("this is a workbook; save it as CSV")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Every cell that matters is ASCII, so text in an older encoding does no harm.
    text = content.decode("utf-16" if wide else "utf-8", errors="replace").replace("\ufeff", "")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.rstrip("\x1a")), 1):
        if line.strip():
            yield number, line


def _cells(line: str, delimiter: str, later: Iterable[tuple[int, str]] = ()) -> list[str]:
    """The row that starts on `line`. A quoted cell may run on into the `later` ones."""

    def row_lines() -> Iterator[str]:
        yield line.strip(" ")
        for _, text in later:
            yield f" {text}"
        raise ValueError("a quotation mark is never closed")

    try:
        cells = next(csv.reader(row_lines(), delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(str(error)) from None
    return [cell.strip() for cell in cells]


def _names(cells: list[str]) -> list[str | None]:
    """The column that each cell of a header names; None for those that mean nothing here."""
    return [_SPELLINGS.get(re.sub(r"[\s_-]", "", cell.lower())) for cell in cells]


def _find_header(lines: Iterator[tuple[int, str]]) -> tuple[list[str | None], str]:
    for number, line in itertools.islice(lines, MAX_TITLE_LINES + 1):
        for delimiter in _DELIMITERS:
            try:
                names = _names(_cells(re.sub(r"^# *(?=\w)", "", line), delimiter))  # numpy.savetxt's header
            except ValueError:
                continue
            if {"m", "n", "k"} <= set(names):
                if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise ValueError(f"line {number}: the header names {repeated[0]} twice")
                return names, delimiter
    raise ValueError("no line near the top is a header that names the columns, such as: m,n,k")


def _case(header: list[str | None], cells: list[str], default_dtype: str) -> Case:
    if any(cells[len(header) :]):
        raise ValueError(f"there are {len(cells)} cells, and the header has {len(header)}")
    row = dict(zip(header, cells, strict=False))
    m, n, k = (_size(name, row.get(name, "")) for name in "mnk")
    layout = "".join(_flag(name, row.get(name, "")) for name in ("trans_a", "trans_b"))
    dtype = type_name(row.get("dtype", "").lower()) or default_dtype
    if dtype not in dtypes.BY_NAME:
        raise ValueError(f"dtype is {dtype[:40]!r}; the supported types are {', '.join(dtypes.BY_NAME)}")
    return Case(m, n, k, dtype, layout, _size("batch", row.get("batch") or "1"))


def _size(column: str, cell: str) -> int:
    # "4.096" and "4.000" are refused: they are thousands in some countries and fractions in others.
    if re.fullmatch(r"\+?[0-9]{1,15}([.,]00?)?", cell):
        size = int(re.split("[.,]", cell)[0])
    elif re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?[0-9]{1,2}", cell) and float(cell).is_integer():
        size = int(float(cell))
    elif re.fullmatch(r"[0-9]{1,3}([,'_\s][0-9]{3}){1,4}", cell):
        size = int(re.sub("[^0-9]", "", cell))
    else:
        raise ValueError(
            f"{column} is {repr(cell[:40]) if cell else 'empty'}; write a whole number, such as 4096"
        )
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"{column} is {size}; it must be from 1 to {MAX_SIZE}")
    return size


def _flag(column: str, cell: str) -> str:
    cell = re.sub(r"^([01])([.,]0*)?([eE]\+?0+)?$", r"\1", cell)
    if cell.lower() not in _FLAGS:
        raise ValueError(f"{column} is {cell[:40]!r}; write 0 or 1")
    return _FLAGS[cell.lower()]
