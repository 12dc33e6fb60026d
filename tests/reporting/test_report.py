import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue, section
from tilestream.runs.results.writer import write_result


@pytest.fixture(scope="module")
def run(tmp_path_factory, six_slides):
    """Six usual slides, and one each that is copied, dim, tiny, blank and broken."""
    folder = tmp_path_factory.mktemp("report")
    slides = shutil.copytree(six_slides[0].parent, folder / "slides")
    shutil.copy(slides / "a.svs", slides / "copy.svs")
    write_slide(
        slides / "dim.svs", generate_tissue(1100, 900, 1.0, 7, section(1100, 900, 7), background=(195, 195, 198)), 1.0
    )
    write_slide(slides / "tiny.svs", generate_tissue(330, 300, 1.0, 8, section(330, 300, 8)), 1.0)
    write_slide(slides / "blank.svs", np.full((600, 600, 3), 240, np.uint8), 1.0)
    (slides / "<img src=x onerror=alert(1)>.svs").write_bytes(b"no slide")
    flags = "--encoder", "tilestream.demo.encoder:small", "--mpp", 1, "--size", 96, "--stain", "vahadane"
    assert tilestream("embed", slides, "--out", folder / "run", *flags).status == 1
    return ts.open_run(folder / "run")


def page_of(run, out, *flags, status=0):
    result = tilestream("report", run.path, "--out", out / "page.html", *flags)
    assert result.status == status, result.err
    return (out / "page.html").read_text("utf-8")


def test_only_the_odd_slides_are_flagged(run):
    flagged = run.flags()
    assert set(flagged) == {"copy", "dim", "tiny"}
    assert flagged["copy"] == ["duplicate (of a)"]
    assert flagged["dim"][0].startswith("darker background") and flagged["tiny"][0].startswith("less tissue")


def test_a_slide_that_the_encoder_sees_differently_is_flagged(tmp_path):
    rng = np.random.default_rng(0)
    made = feature_run(tmp_path, {f"s{n}": rng.normal(1 + 2 * (n == 4), 1, (300, 16)) for n in range(40)})
    page = page_of(made, tmp_path)
    assert "unusual features" in page and "give its folder as --slides" in page


def test_the_page_stands_alone_and_keeps_text_as_text(run, tmp_path):
    page = page_of(run, tmp_path, "--title", "<script>{{ 1 + 1 }}", "--note", "a & b")
    assert "<script" not in page and "<img src=x" not in page
    assert "&lt;script&gt;{{ 1 + 1 }}" in page and "&lt;img src=x" in page and "a &amp; b" in page
    assert "no tile holds enough tissue" in page and "The encoder saw the lower row" in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith(("#", "data:image/")) for link in links)
    pictures = [Image.open(io.BytesIO(base64.b64decode(link.split(",")[1]))) for link in links if link[0] != "#"]
    assert len(pictures) == 10 + 6
    before, after = np.array_split(np.asarray(pictures[-1], float), 2)
    assert np.abs(before.mean(axis=(0, 1)) - after.mean(axis=(0, 1))).max() > 10


def test_a_damaged_result_costs_only_its_section(run, tmp_path):
    with write_result(tmp_path / "clusters", "cluster") as draft:
        draft.json("metrics.json", {})
    (tmp_path / "clusters/metrics.json").unlink()
    page = page_of(run, tmp_path, "--include", tmp_path, status=1)
    assert "metrics.json is gone" in page and "Tissue found" in page


def test_a_damaged_picture_costs_only_its_section(run, tmp_path):
    assert tilestream("search", run.path, "a", *run.coords("a")[0], "--out", tmp_path / "search").status == 0
    (tmp_path / "search/nearest.jpg").write_bytes(b"")
    page = page_of(run, tmp_path, "--include", tmp_path, status=1)
    assert "nearest.jpg" in page and "Tissue found" in page


def test_another_page_is_not_overwritten(run, tmp_path):
    assert page_of(run, tmp_path) == page_of(run, tmp_path)
    (tmp_path / "page.html").write_text("mine")
    assert page_of(run, tmp_path, status=2) == "mine"


def test_a_notebook_shows_a_result_as_its_section(run, tmp_path):
    x, y = run.coords("a")[0]
    html = ts.search(run, "a", x, y, out=tmp_path / "search")._repr_html_()
    assert 'src="data:image/jpeg' in html
    assert html.partition('<div class="tilestream">')[2].removesuffix("</div>") in page_of(
        run, tmp_path, "--include", tmp_path
    )
