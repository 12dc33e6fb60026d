"""`cluster` and `search`, as users call them."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import cosine_similarity

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.clusters import result as cluster_report
from tilestream.analyses.clusters.model import ClusterModel
from tilestream.analyses.clusters.models import rows as rows_module
from tilestream.analyses.common.figures import palette
from tilestream.analyses.search import result as search_report
from tilestream.core.devices import CPU
from tilestream.reporting.page import render_page
from tilestream.runs.results.reader import Result

QUICK = "--umap", 0, "--maps", 0
CENTRES = 4 * np.random.default_rng(0).normal(size=(3, 12))


def made_up(seed=0):
    """Ten slides that mix three kinds of tile: their features, and each tile's kind."""
    rng = np.random.default_rng(seed)
    kinds = {f"{n:03}": rng.choice(3, 150 + 40 * n, p=rng.dirichlet([8, 4, 2])) for n in range(10)}
    return {name: CENTRES[own] + rng.normal(size=(len(own), 12)) for name, own in kinds.items()}, kinds


@pytest.fixture(autouse=True)
def _chunks_cut_across_slides(monkeypatch):
    monkeypatch.setattr(rows_module, "working_bytes", lambda device: 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return feature_run(tmp_path_factory.mktemp("run"), made_up()[0] | {"blank": np.empty((0, 12))})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "patients.csv"
    path.write_text("\n".join(["slide_id,patient_id,age", *(f"{n:03},p{n // 2},{50 + n // 2}" for n in range(10))]))
    return path


def cluster(run, out, *flags):
    done = tilestream("cluster", run.path, "--out", out, *flags)
    assert done.status == 0, done.err
    return Result(out)


def tiles_of(result, slide_id):
    with np.load(result.path / f"tiles/{slide_id}.npz") as stored:
        return dict(stored)


@pytest.mark.parametrize("flags", [(), ("--pca", 4), ("--pca", 0, "--covariance", "diag"), ("--method", "kmeans")])
def test_finds_the_kinds_and_each_slides_shares(run, tmp_path, torch_device, flags):
    result, kinds = cluster(run, tmp_path, "--k", 3, "--device", torch_device, *QUICK, *flags), made_up()[1]
    shares = result.table("shares.csv").set_index("slide_id")
    # The kinds too are numbered by falling size.
    for slide_id, own in kinds.items():
        tiles = tiles_of(result, slide_id)
        assert np.array_equal(tiles["clusters"], own) and np.array_equal(tiles["coords"], run.coords(slide_id))
        expected = np.bincount(own, minlength=3) / len(own)
        assert shares.filter(like="cluster_").loc[slide_id].tolist() == pytest.approx(expected, abs=1e-4)
    assert result.table("clusters.csv").tiles.tolist() == np.bincount(np.concatenate([*kinds.values()])).tolist()
    assert result.table("left_out.csv").values.tolist() == [["blank", "empty in the run"]]
    assert "not shown" in result.facts["notes"][-1]


def test_posteriors_and_best_tiles_follow_from_the_stored_model(run, tmp_path):
    result = cluster(run, tmp_path, "--k", 6, "--pca", 5, *QUICK)
    model, shares = load_file(tmp_path / "model.safetensors"), result.table("shares.csv").set_index("slide_id")
    typical = []
    for slide_id in shares.index:
        rows = (run.features(slide_id) - model["pca_mean"]) @ model["pca_axes"]
        densities = [
            multivariate_normal.logpdf(rows, *each) for each in zip(model["means"], model["covariances"], strict=True)
        ]
        joint = np.log(model["weights"]) + np.transpose(densities)
        np.testing.assert_allclose(tiles_of(result, slide_id)["posteriors"], softmax(joint, axis=1), atol=1e-3)
        assert shares.filter(like="cluster_").loc[slide_id].tolist() == pytest.approx(
            softmax(joint, axis=1).mean(0), abs=1e-5
        )
        own = np.argsort(-joint[:, 0])
        typical += [
            (-joint[row, 0], slide_id, *run.coords(slide_id)[row]) for row in own[joint.argmax(1)[own] == 0][:2]
        ]
    best = result.table("best_tiles.csv").query("cluster == 0")
    assert best[["slide_id", "x", "y"]].values.tolist() == [list(each[1:]) for each in sorted(typical)[:10]]


@pytest.mark.parametrize("has_table", [True, False])
def test_held_out_patients_do_not_touch_the_model(run, table, tmp_path, has_table):
    splits = tmp_path / "splits.json"
    assert tilestream("split", table, "--out", splits, "--validation", 0.2).status == 0
    train = ts.load_splits(splits)[1].slides["train"]
    changed = feature_run(
        tmp_path / "run", {name: rows + 9 * (name not in train) for name, rows in made_up()[0].items()}
    )
    flags = "--k", 3, "--pca", 4, "--splits", splits, "--split", 1, *QUICK, *("--table", table) * has_table
    results = [cluster(each, tmp_path / name, *flags) for name, each in {"a": run, "b": changed}.items()]
    np.testing.assert_equal(*(load_file(each.path / "model.safetensors") for each in results))
    shares = results[0].table("shares.csv")
    assert len(shares) == 10 and shares.slide_id[shares.fitted_on == "yes"].tolist() == train and len(train) == 6


def test_a_table_and_regions_narrow_the_tiles(run, table, tmp_path):
    (keep := tmp_path / "keep.csv").write_text(
        "slide_id,x,y\n" + "".join(f"{n:03},{x},0\n" for n in range(9) for x in (0, 256))
    )
    result = cluster(run, tmp_path / "out", "--k", 2, "--table", table, "--where", "age>=53", "--keep", keep, *QUICK)
    shares = result.table("shares.csv")
    assert shares[["slide_id", "patient_id", "tiles"]].values.tolist() == [
        ["006", "p3", 2],
        ["007", "p3", 2],
        ["008", "p4", 2],
    ]
    assert tiles_of(result, "008")["coords"].tolist() == [[0, 0], [256, 0]]


@pytest.mark.parametrize("method", ["gmm", "kmeans"])
def test_a_stored_model_scores_another_run(run, tmp_path, method):
    first = cluster(run, tmp_path / "first", "--k", 3, "--pca", 4, "--method", method, *QUICK)
    features, kinds = made_up(seed=1)
    second = cluster(feature_run(tmp_path / "run", features), tmp_path / "second", "--model", first.path, *QUICK)
    assert np.array_equal(tiles_of(second, "004")["clusters"], kinds["004"])
    refused = tilestream("cluster", feature_run(tmp_path / "other", features, name="uni").path, "--model", first.path)
    assert refused.status == 2 and "another encoder uni" in refused.err


def test_a_model_of_format_1_opens(run, tmp_path):
    settings = {"k": 3, "method": "gmm", "pca": 2, "covariance": "diag", "prior": 1.0, "iterations": 100, "seed": 0}
    facts = {"settings": settings, "signature": {"encoder": "made-up"}, "fit": {}, "pca": {"explained": 0.9}}
    axes = np.linalg.qr((CENTRES[1:] - CENTRES[0]).T)[0].astype(np.float32).copy()
    tensors = {"weights": np.full(3, 1 / 3), "means": CENTRES @ axes, "covariances": np.ones((3, 2))}
    tensors |= {"pca_mean": np.zeros(12, np.float32), "pca_axes": axes}
    save_file(tensors, tmp_path / "model", {"tilestream": json.dumps({"format": 1, "clusters": facts})})
    assert np.array_equal(ClusterModel.load(tmp_path / "model", CPU).assign(run, ["002"]).labels, made_up()[1]["002"])


@pytest.mark.parametrize("method", ["gmm", "kmeans"])
def test_too_few_distinct_tiles_leave_named_empty_clusters(tmp_path, method):
    run = feature_run(tmp_path / "run", {"a": CENTRES[[0] * 30 + [1] * 10]})
    result = cluster(run, tmp_path / "out", "--k", 4, "--pca", 3, "--method", method)
    assert result.table("shares.csv").filter(like="cluster_").values.tolist() == [[0.75, 0.25, 0, 0]]
    assert b"2 of the 4 clusters have no tile" in render_page("", None, [cluster_report.section(result)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cluster", "--k", 1000, "--table", "TABLE", "--where", "age=50"), "340 tiles are too few for 1000 clusters"),
        (("cluster", "--k", 1), "--k must be"),
        (("cluster", "--split", 1), "give --splits"),
        (("cluster", "--where", "age=50"), "give --table"),
        (("cluster", "--model", "x", "--k", 3), "leave out --k"),
        (("cluster", "--model", "x"), "run `tilestream cluster` first"),
        (("search", "nobody", 0, 0), "has no slide 'nobody'"),
        (("search", "000", 10**30, 0), "has no tile at"),
        (("search", "blank", 0, 0), "has no tile at"),
    ],
)
def test_bad_input_is_one_line(run, table, tmp_path, arguments, message):
    command, *flags = (table if each == "TABLE" else each for each in arguments)
    done = tilestream(command, run.path, *flags, "--out", tmp_path / "out")
    assert done.status == 2 and message in done.err and done.err.count("\n") == 1 and not any(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_features_that_are_not_finite_are_located(tmp_path, value):
    features = made_up()[0]
    features["003"][2, 5] = value
    done = tilestream("cluster", feature_run(tmp_path, features).path)
    assert done.status == 2 and "003 has features that are not finite, first at x=512, y=0" in done.err


def test_pictures_of_painted_slides(painted, tmp_path):
    result = cluster(painted.run, tmp_path, "--k", 4, "--maps", 2, "--umap", 300)
    assert result.facts["notes"] == [] and len(result.table("umap.csv")) == 300
    slide_id = result.facts["maps"][1]
    tiles, drawn = tiles_of(result, slide_id), np.array(Image.open(tmp_path / f"maps/{slide_id}.jpg"), float)
    x, y = ((tiles["coords"] + 64) * len(drawn) // 1536).T
    hues = [each - each.mean(axis=1, keepdims=True) for each in (drawn[y, x], palette(4))]
    assert np.array_equal(cosine_similarity(*hues).argmax(axis=1), tiles["clusters"])

    outline = json.loads((painted.annotations / f"{slide_id}.geojson").read_text())["features"][0]["geometry"]
    is_tumour = shapely.contains_xy(shapely.geometry.shape(outline), tiles["coords"] + 64)
    assert adjusted_rand_score(is_tumour, tiles["clusters"]) > 0.2

    best = result.table("best_tiles.csv").query("cluster == 2").iloc[0]
    with ts.open_slide(painted.slides / f"{best.slide_id}.svs") as slide:
        shown = np.array(Image.open(tmp_path / "atlas/2.jpg"), float)[:, :128]
        assert np.abs(slide.read(best.x, best.y, 128, 128).numpy() - shown).mean() < 6
    assert render_page("", None, [cluster_report.section(result)]).count(b"<img") == 4 + 3 + 2


@pytest.mark.parametrize("other_patients", [False, True])
def test_search_is_exact(run, table, tmp_path, other_patients):
    flags = ("--other-patients", "--table", table) * other_patients
    done = tilestream("search", run.path, "004", 300, 10, "--count", 30, "--out", tmp_path, *flags)
    cosines = {
        (name, *corner): cosine
        for name in made_up()[0].keys() - ({"004", "005"} if other_patients else set())
        for corner, cosine in zip(
            run.coords(name).tolist(),
            cosine_similarity(run.features(name), run.features("004")[1:2])[:, 0],
            strict=True,
        )
    }
    cosines.pop(("004", 256, 0), None)
    found, expected = Result(tmp_path).table("nearest.csv"), sorted(cosines.values())[::-1][:30]
    assert found.cosine.tolist() == pytest.approx(expected, abs=2e-6)
    assert [cosines[tuple(each)] for each in found.values[:, :3]] == pytest.approx(expected, abs=2e-6)
    assert done.status == 0 and done.out.splitlines()[1].split()[:3] == list(map(str, found.values[0, :3]))


def test_search_shows_the_tiles(painted, tmp_path):
    x, y = painted.run.coords("demo-1")[30]
    assert tilestream("search", painted.run.path, "DEMO-1.svs", x, y, "--count", 7, "--out", tmp_path).status == 0
    with Image.open(tmp_path / "nearest.jpg") as sheet:
        assert sheet.size == (5 * 196 - 4, 2 * 196 - 4)
    assert render_page("", None, [search_report.section(Result(tmp_path))]).count(b"<img") == 2
