"""The Python examples of these pages run, each page in one namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("components", "models", "runs")),
        *(
            pytest.param(f"docs/{name}.md", marks=pytest.mark.slow)
            for name in ("attention", "generation", "optimizers", "training")
        ),
    ],
)
def test_examples(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"^```python\n(.*?)^```", Path(page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
