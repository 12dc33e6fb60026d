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
from tilestream.analyses.common.blocks import cautions
from tilestream.analyses.common.confounders import association_note, confounding_note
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
    assert "no tile holds enough tissue" in page and "The encoder saw the normalised tiles" in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith(("#", "data:image/")) for link in links)
    pictures = [Image.open(io.BytesIO(base64.b64decode(link.split(",")[1]))) for link in links if link[0] != "#"]
    assert len(pictures) == 10 + page.count("<br>as scanned") + page.count("normalised</figcaption>")
    before, after = (np.asarray(each, float) for each in pictures[-2:])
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


def summary_of(page):
    return page.partition("</header>")[0].partition("<header")[2]


def masks_in(page):
    found = re.findall(r'<figure style[^>]*><div[^>]*><img alt="([^"]*)" src="[^,]*,([^"]*)"', page)
    return {caption: Image.open(io.BytesIO(base64.b64decode(content))) for caption, content in found}


def test_the_summary_warns_of_lost_flagged_and_rejected_slides(run, tmp_path):
    run = ts.open_run(shutil.copytree(run.path, tmp_path / "run"))
    assert "3 slides are flagged" in summary_of(page_of(run, tmp_path))
    run.decide("dim", "rejected", "<b>too dark")
    run.decide("tiny", "accepted")
    page = page_of(run, tmp_path)
    for warning in ("1 slide failed and 1 slide gave no tile", "1 slide is flagged (duplicate", "1 slide is rejected"):
        assert warning in summary_of(page)
    assert re.findall(r"Warning&nbsp;(\d)", summary_of(page)) == ["1", "2", "3"]
    assert "<td>dim</td><td>&lt;b&gt;too dark</td>" in page
    assert any(caption.startswith("dim: rejected; darker background") for caption in masks_in(page))


def test_a_result_of_another_run_is_marked_if_it_includes_a_slide_that_this_run_rejects(run, tmp_path):
    ts.search(run, "a", *run.coords("a")[0], out=tmp_path / "search")
    copy = ts.open_run(shutil.copytree(run.path, tmp_path / "run"))
    copy.decide("b", "rejected")
    page = page_of(copy, tmp_path, "--include", tmp_path / "search")
    assert "rejected only in this run (1, such as b)" in summary_of(page)


def test_leaks_and_confounders_are_serious_also_in_the_words_of_version_0_3_0():
    serious = [
        confounding_note("label", ["site"], "an AUC of 0.9", is_model_better=False),
        *association_note("outcome", {"site": 0.001}),
        "The outcome differs by site, which a slide's look can give away.",
        "The tile filter was fitted on 3 of the 9 test patients, so scores may be too high.",
    ]
    levels = [each.level for each in cautions([*serious, "The fit did not converge in 3 passes."])]
    assert levels == 4 * ["serious"] + ["note"]


def test_every_mask_is_shown_or_the_page_says_how_many_are_not(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    made = feature_run(tmp_path / "run", {f"s{n:03}": rng.normal(1, 1, (40, 4)) for n in range(130)})
    for slide_id in made.slides.slide_id:
        Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(made.path / f"masks/{slide_id}.jpg")
    made.decide([f"s{n}" for n in range(120, 130)], "rejected")
    whole = page_of(made, tmp_path)
    assert len(masks_in(whole)) == 130 and "--masks" not in whole and "Not shown" not in whole

    few = page_of(made, tmp_path, "--masks", 12)
    assert "leaves out 118 of the 130 masks" in few and "s129: rejected" in masks_in(few)
    assert "leaves out 130 of the 130 masks" in page_of(made, tmp_path, "--masks", 0)

    monkeypatch.setattr("tilestream.reporting.report.MOST_BYTES", limit := len(whole) // 2)
    full = page_of(made, tmp_path)
    assert 0.8 * limit < len(full.encode()) <= limit and "s129: rejected" in masks_in(full)
    assert f"small enough to mail: {130 - len(masks_in(full))} pictures" in summary_of(full)

    monkeypatch.setattr("tilestream.reporting.slides._PIXELS_OF_ALL_MASKS", 140 * 16**2)
    masks = masks_in(page_of(made, tmp_path))
    assert len(masks) == 130 and masks["s120: rejected"].width == 64
    assert 2 * masks["s000"].width == masks["s129: rejected"].width == 32


def test_a_report_that_cannot_be_written_asks_for_another_place(tmp_path):
    run = feature_run(tmp_path / "run", {"a": np.eye(2)})
    with pytest.raises(ts.InputError, match=r"cannot write .*report\.html .*choose another"):
        ts.report(run, out=run.path / "run.json/report.html")
