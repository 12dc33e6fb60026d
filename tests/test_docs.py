"""The Python examples in the manual run as written, on the demo's output."""

import re
from pathlib import Path

import pytest

from tests.support.command import tilestream

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.fixture(scope="module")
def after_demo(tmp_path_factory, tiny_weights):
    folder = tmp_path_factory.mktemp("docs")
    assert (
        tilestream("demo", folder / "tilestream-demo", "--encoder", "test_resnet", "--weights", tiny_weights).status
        == 0
    )
    return folder


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(after_demo, monkeypatch, code):
    monkeypatch.chdir(after_demo)
    exec(code, names := {})
    assert "ts" in names
