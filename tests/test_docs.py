"""The Python snippets of these pages run as they stand."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("page", "result"),
    [("README.md", "y"), ("docs/bridge.md", "x"), ("docs/patch-embedding.md", "tokens")],
)
def test_snippets(page, result):
    text, names = (Path(__file__).parents[1] / page).read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names)
    assert names[result].isfinite().all()
