"""The Python examples in the manual run as written, on the demo's output, an annotation and a table."""

import re
from pathlib import Path

import pytest

from tests.support.command import tilestream
from tests.support.outlines import feature, ring, write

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
    write(folder / "annotations" / "demo-1.geojson", feature(ring(800, 600, 1800, 1400), name="Tumor"))
    rows = [f"slide-{n},patient-{n // 2},{'yes' if n % 8 < 4 else 'no'},{40 + n // 2}" for n in range(60)]
    (folder / "clinical.csv").write_text("\n".join(["slide_id,patient_id,recurred,age", *rows]))
    assert tilestream("split", folder / "clinical.csv", "--out", folder / "splits.json").status == 0
    return folder


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(after_demo, monkeypatch, code):
    monkeypatch.chdir(after_demo)
    exec(code, names := {})
    assert "ts" in names
