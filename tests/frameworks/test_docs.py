"""The code of the pages on frameworks and on Triton runs, where its framework and device are present."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
BLOCKS = [
    pytest.param(block, marks=[pytest.mark.gpu] * bool(re.search("cupy|cuda", block)), id=f"{page}:{index}")
    for page in ("frameworks.md", "triton.md")
    for index, block in enumerate(
        re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    )
]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_code_block(block):
    for package in re.findall(r"^import (\w+)", block, re.M) + re.findall(r'engine="(triton)"', block):
        pytest.importorskip(package)
    exec(block, {})
