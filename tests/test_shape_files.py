"""Shape files as people save them read the same as a clean one, or get a message with the line."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from anygemm._cli import shapes
from anygemm._cli.case import Case

CLEAN = "name,batch,m,n,k,trans_a,trans_b\nup,1,16,4096,1024,0,1\nscores,8,64,64,32,1,0\n"
CASES = [Case(16, 4096, 1024, "float32", "nt"), Case(64, 64, 32, "float32", "tn", batch=8)]

VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "BOM": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Latin-1": CLEAN.replace("scores", "clé").encode("latin-1"),
    "upper case": CLEAN.upper(),
    "other spellings": CLEAN.replace("trans_a", "Trans A").replace("batch", "Batch size"),
    "column order": "k,trans_b,n,trans_a,m,batch\n1024,T,4096,N,16,\n32,false,64,TRUE,64,8\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "title": "Shapes of our model, 2 layers\nsep=,\n\n" + CLEAN,
    "comments": CLEAN.replace("up,", "# the first layer\nup,"),
    "quotes": CLEAN.replace("up,", '"up, then down",').replace("4096", '"4,096"'),
    "line break in a cell": CLEAN.replace("up,", '"up\nprojection",'),
    "whole floats": CLEAN.replace("4096", "4096.0"),
    "exponents": CLEAN.replace("4096", "4.096E+03").replace(",0,1", ",0E+00,1.000e+00"),
    "commented header": "# " + CLEAN,
    "totals": CLEAN + "Total,9,80,4160,1056,1,1\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "joined files": CLEAN + CLEAN,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file(name):
    content = VARIANTS[name]
    assert shapes.parse(content if isinstance(content, bytes) else content.encode(), "float32") == CASES


def test_defaults_and_types():
    expected = [Case(1, 2, 3, "int8", "nn"), Case(1, 2, 3, "float16", "nn")]
    assert shapes.parse(b"m,n,k,dtype\n1,2,3,Int8\n1,2,3,\n", "float16") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is a header"),
        pytest.param("x\n" * 1001 + "m,n,k\n1,2,3", "near the top", id="long title"),
        ("m,n\n1,2\n", "is a header"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: the header names m twice"),
        ("m,n,k\n\n1,2\n", "line 3: k is empty"),
        ("m,n,k\n1,4,096,3\n", "line 2: there are 4 cells"),
        ("m;n;k\n1;4.096;3\n", "line 2: n is '4.096'"),
        ("m;n;k\n1;4.000;3\n", "line 2: n is '4.000'"),
        ("m,n,k\n1,-2,3\n", "line 2: n is '-2'"),
        ("m,n,k\n0,2,3\n", "line 2: m is 0"),
        ("m,n,k,trans_a\n1,2,3,maybe\n", "line 2: trans_a is 'maybe'"),
        ("m,n,k,dtype\n1,2,3,float24\n", "line 2: dtype is 'float24'.*bfloat16"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6\n', "line 2: a quotation mark"),
        ("m,n,k\n#REF!,2,3\n", "line 2: m is '#REF!'"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_a_fault_is_named(tmp_path, content, message):
    path = tmp_path / "shapes.csv"
    path.write_text(content)
    with pytest.raises(ValueError, match=f"shapes.csv: .*{message}"):
        shapes.read(path, ["float32"])


def test_an_oversized_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_FILE_BYTES", 20)
    (tmp_path / "shapes.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match="at most"):
        shapes.read(tmp_path / "shapes.csv", ["float32"])


SIZES = st.integers(1, shapes.MAX_SIZE)
DRAWN_CASES = st.tuples(
    SIZES, SIZES, SIZES, st.sampled_from(["float16", "int8"]), st.sampled_from(["nn", "nt", "tn"]), SIZES
).map(lambda values: Case(*values))


@given(
    st.lists(DRAWN_CASES, min_size=1, max_size=4, unique=True),
    st.permutations(["m", "n", "k", "batch", "dtype", "trans_a", "trans_b"]),
    st.sampled_from(",;\t| "),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_sound_file_is_read_as_it_was_written(cases, columns, delimiter, newline):
    rows = [case._asdict() | {"trans_a": case.layout[0], "trans_b": case.layout[1]} for case in cases]
    lines = [columns, *([str(row[column]) for column in columns] for row in rows)]
    assert shapes.parse(newline.join(map(delimiter.join, lines)).encode(), "float32") == cases


@example(CLEAN.index("scores"), 3, b"\xe9")
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 5),
    st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\0"]),
)
def test_a_damaged_file_gives_sound_cases_or_a_value_error(position, removed, inserted):
    clean = CLEAN.encode()
    damaged = clean[:position] + inserted + clean[position + removed :]
    # Damage to a row's name, which means nothing to the reader, must change nothing.
    is_harmless = damaged == clean or re.fullmatch(clean.replace(b"scores", rb"[\w\x80-\xff]*"), damaged)
    try:
        cases = shapes.parse(damaged, "float32")
    except ValueError as error:
        assert not is_harmless and re.match(
            r"line [1-9]: |no line near|there are no shapes|this is a", str(error)
        )
        return
    assert cases == CASES or not is_harmless
    assert cases and all(min(case.m, case.n, case.k, case.batch) >= 1 for case in cases)
    assert all(re.fullmatch("[nt]{2}", case.layout) for case in cases)
