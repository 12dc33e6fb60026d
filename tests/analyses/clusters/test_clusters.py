"""`cluster`, as users call it."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import cosine_similarity

import tilestream as ts
from tests.support.clusters import CENTRES, three_kinds, three_kinds_run, write_patients
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.clusters import pictures
from tilestream.analyses.common.clustering import matrix
from tilestream.analyses.common.clustering.model import ClusterModel
from tilestream.analyses.common.figures import palette
from tilestream.core.devices import CPU

QUICK = "--umap", 0, "--maps", 0


@pytest.fixture(autouse=True)
def _chunks_cut_across_slides(monkeypatch):
    monkeypatch.setattr(matrix, "working_bytes", lambda device: 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return three_kinds_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("table") / "patients.csv")


def cluster(run, out, *flags):
    done = tilestream("cluster", run.path, "--out", out, *flags)
    assert done.status == 0, done.err
    return ts.open_result(out)


def tiles_of(result, slide_id):
    with np.load(result.path / f"tiles/{slide_id}.npz") as stored:
        return dict(stored)


@pytest.mark.parametrize("flags", [(), ("--pca", 4), ("--pca", 0, "--covariance", "diag"), ("--method", "kmeans")])
def test_finds_the_kinds_and_each_slides_shares(run, tmp_path, torch_device, flags):
    result, kinds = cluster(run, tmp_path, "--k", 3, "--device", torch_device, *QUICK, *flags), three_kinds()[1]
    proportions = result.proportions.set_index("slide_id")
    # The kinds too are numbered by falling size.
    for slide_id, own in kinds.items():
        tiles = tiles_of(result, slide_id)
        assert np.array_equal(tiles["clusters"], own) and np.array_equal(tiles["coords"], run.coords(slide_id))
        expected = np.bincount(own, minlength=3) / len(own)
        assert proportions.filter(like="cluster_").loc[slide_id].tolist() == pytest.approx(expected, abs=1e-4)
    assert result.table("clusters.csv").tiles.tolist() == np.bincount(np.concatenate([*kinds.values()])).tolist()
    assert result.table("left_out.csv").values.tolist() == [["blank", "empty in the run"]]
    assert "not shown" in result.facts["notes"][-1]


def test_posteriors_and_best_tiles_follow_from_the_stored_model(run, tmp_path):
    result = cluster(run, tmp_path, "--k", 6, "--pca", 5, *QUICK)
    model, proportions = load_file(tmp_path / "model.safetensors"), result.proportions.set_index("slide_id")
    typical = []
    for slide_id in proportions.index:
        rows = (run.features(slide_id) - model["pca_mean"]) @ model["pca_axes"]
        densities = [
            multivariate_normal.logpdf(rows, *each) for each in zip(model["means"], model["covariances"], strict=True)
        ]
        joint = np.log(model["weights"]) + np.transpose(densities)
        np.testing.assert_allclose(tiles_of(result, slide_id)["posteriors"], softmax(joint, axis=1), atol=1e-3)
        assert proportions.filter(like="cluster_").loc[slide_id].tolist() == pytest.approx(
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
        tmp_path / "run", {name: rows + 9 * (name not in train) for name, rows in three_kinds()[0].items()}
    )
    flags = "--k", 3, "--pca", 4, "--splits", splits, "--split", 1, *QUICK
    if has_table:
        flags += "--table", table
    results = [cluster(each, tmp_path / name, *flags) for name, each in {"a": run, "b": changed}.items()]
    np.testing.assert_equal(*(load_file(each.path / "model.safetensors") for each in results))
    proportions = results[0].table("shares.csv")
    assert (
        len(proportions) == 10
        and proportions.slide_id[proportions.fitted_on == "yes"].tolist() == train
        and len(train) == 6
    )


def test_a_table_and_regions_narrow_the_tiles(run, table, tmp_path):
    (keep := tmp_path / "keep.csv").write_text(
        "slide_id,x,y\n" + "".join(f"{n:03},{x},0\n" for n in range(9) for x in (0, 256))
    )
    result = cluster(run, tmp_path / "out", "--k", 2, "--table", table, "--where", "age>=53", "--keep", keep, *QUICK)
    proportions = result.proportions
    assert proportions[["slide_id", "patient_id", "tiles"]].values.tolist() == [
        ["006", "p3", 2],
        ["007", "p3", 2],
        ["008", "p4", 2],
    ]
    assert tiles_of(result, "008")["coords"].tolist() == [[0, 0], [256, 0]]


@pytest.mark.parametrize("method", ["gmm", "kmeans"])
def test_a_stored_model_scores_another_run(run, tmp_path, method):
    first = cluster(run, tmp_path / "first", "--k", 3, "--pca", 4, "--method", method, *QUICK)
    features, kinds = three_kinds(seed=1)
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
    assert np.array_equal(
        ClusterModel.load(tmp_path / "model", CPU).assign(run, ["002"]).labels, three_kinds()[1]["002"]
    )


@pytest.mark.parametrize("method", ["gmm", "kmeans"])
def test_too_few_distinct_tiles_leave_named_empty_clusters(tmp_path, method):
    run = feature_run(tmp_path / "run", {"a": CENTRES[[0] * 30 + [1] * 10]})
    result = cluster(run, tmp_path / "out", "--k", 4, "--pca", 3, "--method", method, "--umap", 0)
    assert result.proportions.filter(like="cluster_").values.tolist() == [[0.75, 0.25, 0, 0]]
    assert "2 of the 4 clusters have no tile" in result.section().to_html()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cluster", "--k", 1000, "--table", "TABLE", "--where", "age=50"), "340 tiles are too few for 1000 clusters"),
        (("cluster", "--k", 1), "--k must be"),
        (("cluster", "--split", 1), "give --splits"),
        (("cluster", "--where", "age=50"), "give --table"),
        (("cluster", "--model", "x", "--k", 3), "leave out --k"),
        (("cluster", "--model", "x"), "x holds no model"),
    ],
)
def test_bad_input_is_one_line(run, table, tmp_path, arguments, message):
    command, *flags = (table if each == "TABLE" else each for each in arguments)
    done = tilestream(command, run.path, *flags, "--out", tmp_path / "out")
    assert done.status == 2 and message in done.err and done.err.count("\n") == 1 and not any(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_features_that_are_not_finite_are_located(tmp_path, value):
    features = three_kinds()[0]
    features["003"][2, 5] = value
    done = tilestream("cluster", feature_run(tmp_path, features).path)
    assert done.status == 2 and "003 has features that are not finite, first at x=512, y=0" in done.err


def test_pictures_of_synthetic_slides(synthetic, tmp_path, monkeypatch):
    # test_umap.py runs umap-learn, which is slow to compile. Here the points are the first two dimensions.
    monkeypatch.setattr(pictures, "umap_embedding", lambda rows, seed: rows[:, :2].cpu().numpy())
    result = cluster(synthetic.run, tmp_path, "--k", 4, "--maps", 2, "--umap", 300)
    assert result.facts["notes"] == [] and len(result.table("umap.csv")) == 300
    slide_id = result.facts["maps"][1]
    tiles, drawn = tiles_of(result, slide_id), np.array(Image.open(tmp_path / f"maps/{slide_id}.jpg"), float)
    x, y = ((tiles["coords"] + 64) * len(drawn) // 1536).T
    hues = [each - each.mean(axis=1, keepdims=True) for each in (drawn[y, x], palette(4))]
    assert np.array_equal(cosine_similarity(*hues).argmax(axis=1), tiles["clusters"])

    outline = json.loads((synthetic.annotations / f"{slide_id}.geojson").read_text())["features"][0]["geometry"]
    is_tumour = shapely.contains_xy(shapely.geometry.shape(outline), tiles["coords"] + 64)
    assert adjusted_rand_score(is_tumour, tiles["clusters"]) > 0.2

    best = result.table("best_tiles.csv").query("cluster == 2").iloc[0]
    with ts.open_slide(synthetic.slides / f"{best.slide_id}.svs") as slide:
        shown = np.array(Image.open(tmp_path / "atlas/2.jpg"), float)[:, :128]
        assert np.abs(slide.read(best.x, best.y, 128, 128).numpy() - shown).mean() < 6
    assert result.section().to_html().count("<img") == 4 * 8 + 2 + 2


def test_python_takes_runs_data_frames_and_strings(run, table, tmp_path):
    frame, quick = pd.read_csv(table, dtype=str), {"umap": 0, "maps": 0}
    result = ts.cluster(run, k=3, table=frame, where="age>=53", out=str(tmp_path / "first"), **quick)
    assert result.proportions.patient_id.tolist() == ["p3", "p3", "p4", "p4"]
    assert result.clusters.tiles.sum() == sum(len(run.coords(f"{n:03}")) for n in range(6, 10))
    assert set(result.best_tiles.cluster) == {0, 1, 2} and "3 clusters in 12 dimensions" in result.summary()
    applied = ts.cluster(str(run.path), model=result, out=tmp_path / "second", **quick)
    columns = ["cluster_0", "cluster_1", "cluster_2"]
    np.testing.assert_allclose(applied.proportions[columns][6:], result.proportions[columns], atol=1e-6)
    with pytest.raises(ts.InputError, match="give `splits` too"):
        ts.cluster(run, split=1)
