"""Every Python block of the manual runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/interface.md", "docs/epilogues.md", "docs/pytorch.md"]


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), {})
