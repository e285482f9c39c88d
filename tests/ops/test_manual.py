"""The operators' examples in the manual run as they are written."""

import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "number", "shape"),
    [
        ("README.md", 0, (1, 4096, 2, 128)),
        ("docs/operators.md", 0, (1, 2000, 2, 128)),
        ("docs/operators.md", 2, (10, 8, 128)),
        ("docs/calibration.md", 0, (1, 1000, 2, 64)),
        ("docs/mla.md", 0, (2, 1, 16, 512)),
        ("docs/mla.md", 1, (2, 16, 512)),
        ("docs/paged-attention.md", 0, (6, 8, 128)),
        ("docs/paged-attention.md", 1, (1, 64, 64)),
        ("docs/paged-attention.md", 2, (4, 2, 128)),
        ("docs/paged-attention.md", 3, (1, 8, 128)),
        ("docs/varlen-attention.md", 0, (128, 8, 128)),
        ("docs/varlen-attention.md", 1, (100, 16, 128)),
        ("docs/kv-store.md", 0, (6, 2, 128)),
        ("docs/own-kernels.md", 0, (5,)),
    ],
)
def test_example(page, number, shape, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[number], scope)
    assert scope["out"].shape == shape
    assert scope["out"].isfinite().all()
