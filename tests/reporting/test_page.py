"""The page of a cohort with several results, as its reader sees it."""

import base64
import html
import io
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tilestream as ts
from tests.support.browser import chromium
from tests.support.classify import train_within_annotations
from tilestream.analyses.common.maps.legend import draw_legend
from tilestream.analyses.common.maps.scales import Classes
from tilestream.analyses.survival.ratio_chart import draw_ratios

TILE = re.compile(
    r'<figure class="tile">.*?base64,([^"]*)"><b style="width: ([\d.]+)%">(\d+) µm</b></div>'
    r"<figcaption><span>([^<]*)</span>x=(\d+), y=(\d+)(?:<br>([^<]*))?"
)


@pytest.fixture(scope="module")
def made(synthetic, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("page"), synthetic.run
    quick = {"pca": 4, "method": "kmeans", "device": "cpu"}
    first = ts.cluster(run, out=folder / "clusters", k=3, maps=1, umap=0, **quick)
    ts.cluster(run, out=folder / "finer", k=4, maps=0, umap=0, **quick)
    outcomes = pd.read_csv(synthetic.table).assign(recurred=1)
    outcome = {"table": outcomes, "time": "days", "event": "recurred", "folds": 2, "alpha": 0.1, "baselines": "none"}
    survival = ts.survival(run, out=folder / "survival", k=3, **outcome, **quick)
    ts.search(run, "demo-1", *run.coords("demo-1")[30], count=3, out=folder / "search")
    classifier = train_within_annotations(
        tmp_path_factory.getbasetemp(), run.path, synthetic.table, synthetic.annotations
    )
    ts.heatmap(run, classifier=classifier.path, only=["demo-1", "demo-2"], out=folder / "heatmaps")
    path = ts.report(run, out=folder / "page.html", include=[folder, classifier.path], masks=2).path
    page = path.read_text("utf-8")
    sections = dict(re.findall(r"<section[^>]*>\s*<h2>(.*?)</h2>(.*?)</section>", page, re.DOTALL))
    return SimpleNamespace(
        path=path, page=page, sections=sections, clusters=first, survival=survival, classifier=classifier
    )


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", " ", markup.rpartition("</style>")[2]))


def test_the_summary_comes_first_and_has_the_finding_of_every_section(made):
    summary = made.page.partition("<section")[0]
    for title, section in made.sections.items():
        assert f"{title}</a></td><td>{re.search('finding.>(.*?)</p>', section)[1]}" in summary
    auc, (low, high) = made.classifier.metrics["auc"], made.classifier.metrics["intervals"]["auc"]
    assert f"AUC of {auc:.2f} (95% CI {low:.2f} to {high:.2f})" in summary
    assert f"C-index of {made.survival.metrics['c_index']:.2f}" in summary


def test_each_fit_has_its_own_names_for_its_clusters(made):
    names = {title: set(re.findall(r"Cluster (\w+): ", text_of(each))) for title, each in made.sections.items()}
    assert {title: each for title, each in names.items() if each} == {
        "Clusters (clusters)": {"0", "1", "2"},
        "Clusters (finer)": {"B0", "B1", "B2", "B3"},
        "Survival: recurred": {"S0", "S1", "S2"},
    }


def test_a_cluster_of_another_fit_names_the_cluster_that_has_most_of_its_tiles(made, synthetic):
    mapped = {}
    for slide_id in synthetic.run.slides.slide_id:
        with np.load(made.clusters.path / f"tiles/{slide_id}.npz") as stored:
            mapped |= {(slide_id, *xy): each for xy, each in zip(stored["coords"], stored["clusters"], strict=True)}
    sample = made.survival.table("sampled_tiles.csv")
    sample["mapped"] = [mapped[row.slide_id, row.x, row.y] for row in sample.itertuples()]
    for cluster, own in sample.groupby("cluster").mapped:
        counts = own.value_counts().sort_index()
        expected = rf"Cluster S{cluster}: [^<]* with Cluster {counts.idxmax()} \({counts.max()} of {len(own)} sampled"
        assert re.search(expected, made.sections["Survival: recurred"])


def test_every_tile_is_what_its_slide_has_at_that_position_and_scale(made, synthetic):
    tiles = TILE.findall(made.page)
    assert len(tiles) == made.page.count('<figure class="tile">') > 100
    for content, percent, length_um, slide_id, x, y, note in tiles:
        assert float(percent) == pytest.approx(100 * int(length_um) / (128 * 0.5), abs=0.1)
        if note != "normalised":
            shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(content))), float)
            with ts.open_slide(synthetic.slides / f"{slide_id}.svs") as slide:
                assert np.abs(shown - slide.read(int(x), int(y), 128, 128).numpy()).mean() < 8


def test_heatmap_captions_give_the_label_from_the_table(made, synthetic):
    labels = pd.read_csv(synthetic.table).set_index("slide_id").p16
    captions = dict(re.findall(r"<figcaption>([\w-]+): predicted [^<]*; true label: (\w+)<", made.page))
    assert captions == labels[["demo-1", "demo-2"]].to_dict()


@pytest.mark.parametrize("width", [600, 2000, 4000])
def test_a_legend_has_capitals_of_nine_pixels_when_two_maps_share_a_row(width):
    legend = draw_legend(Classes(["a"]), ["HHH"], width)
    rows = np.flatnonzero(legend.min(axis=(1, 2)) < 128)
    last_line = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)[-1]
    assert len(last_line) * 520 / legend.shape[1] >= 9


def test_two_numbers_joined_by_to_are_always_a_confidence_interval(made):
    pairs = re.findall(r"(\S+ \S+) [-+]?[\d.]*\d to [-+]?\d", text_of(made.page))
    assert len(pairs) > 10 and set(pairs) == {"(95% CI"}


def test_survival_without_the_files_that_version_0_3_0_lacked_keeps_its_tiles_and_its_prefix(made, tmp_path):
    old = shutil.copytree(made.survival.path, tmp_path / "survival")
    facts = json.loads((old / "tilestream-result.json").read_text())
    for name in ("best_tiles.csv", "sampled_tiles.csv"):
        (old / name).unlink()
        del facts["files"][name]
    del facts["cluster_prefix"]
    with_prefix = (old / "hazard_ratios.png").read_bytes()
    draw_ratios(old / "hazard_ratios.png", made.survival.hazard_ratios, prefix="")
    (old / "tilestream-result.json").write_text(json.dumps(facts))
    page = ts.open_result(old).section().to_html()
    assert page.count("position unknown") == 3 * 8 and "Cluster S2: hazard ratio" in page
    assert base64.b64encode(with_prefix).decode() in page


def test_a_click_enlarges_a_picture_and_another_click_closes_it(made):
    with chromium() as browser:
        page, requests = browser.new_page(viewport={"width": 1280, "height": 800}, java_script_enabled=False), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(made.path.as_uri())
        for picture in (page.locator(".tile img:visible").first, page.locator("img[alt*='true label']:visible").first):
            small = picture.bounding_box()["width"]
            picture.click()
            assert picture.bounding_box()["width"] > max(600, 2 * small)
            page.mouse.click(640, 400)
            assert picture.bounding_box()["width"] == small
    assert {each for each in requests if not each.startswith("data:")} == {made.path.as_uri()}
