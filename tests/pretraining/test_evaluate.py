import json
import shutil
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import tilestream as ts
from tests.support import outlines
from tests.support.command import tilestream
from tilestream.core.devices import CPU
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import TissueStyle, generate_tissue
from tilestream.encoders.checkpoint import EncoderCheckpoint
from tilestream.encoders.settings import EncoderSettings
from tilestream.pretraining.evaluation import images, metrics
from tilestream.pretraining.evaluation.api import evaluate
from tilestream.pretraining.evaluation.evaluator import CheckpointEvaluator
from tilestream.pretraining.evaluation.folds import Folds
from tilestream.pretraining.evaluation.sources import Tile
from tilestream.pretraining.evaluation.tile_set import TileSet, load_encoder, open_source
from tilestream.stain.vahadane import StainTarget
from tilestream.training.backbones import create_backbone

SMALL = "tilestream.demo.encoder:small"


class Channel(nn.Module):
    """Sees one colour channel, in four quarters."""

    def __init__(self, channel):
        super().__init__()
        self.channel = channel

    def forward(self, x):
        return nn.functional.adaptive_avg_pool2d(x[:, self.channel : self.channel + 1], 2).flatten(1)


def reference_probe(**options):
    return make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=5000, **options))


def picture(rng, is_top_red, size=(32, 32)):
    """Noise whose red channel is brighter in the top half or in the bottom half."""
    pixels = rng.integers(60, 160, (*size, 3), np.uint8)
    pixels[slice(size[0] // 2) if is_top_red else slice(size[0] // 2, None), :, 0] += 80
    return Image.fromarray(pixels)


def write_classes(folder, count=12, seed=0):
    rng = np.random.default_rng(seed)
    for name in ("=top", "bottom"):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            picture(rng, name == "=top").save(folder / name / f"{number}.png")
    return folder


def patients(labels, tiles_each, sites=None, seed=0):
    """The folds of a cohort in which each patient has one class."""
    tiles = [
        Tile(f"{p}-{n}", str(label), f"p{p}", site=str(sites[p]) if sites else "", digest=f"{p}-{n}")
        for p, label in enumerate(labels)
        for n in range(tiles_each)
    ]
    return Folds(tiles, 5, seed)


def features_of(tiles, **options):
    """The tiles that `evaluate` uses, and their features from each encoder."""
    config = evaluate.job.configure(tiles, out="unused", **options)
    encoders = [load_encoder(each, each.encoder, config, CPU) for each in config.encoders()]
    tile_set = TileSet(open_source(config, CPU), encoders[0].tile_settings, config, CPU)
    return tile_set.folds.tiles, [each.float() for each in tile_set.features(encoders)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A checkpoint that takes 48 px, and normalises the stain to a target of its own."""
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("checkpoint") / "model.safetensors"
    tiles = {"size": 48, "mpp": 1.0, "overlap": 0.0, "stain": "vahadane"}
    target, seen = asdict(StainTarget(peaks=(2.0, 1.0))), {"slides": ["s1"], "patients": []}
    saved = EncoderCheckpoint("test_resnet", 1, "float32", tiles, target, seen, file, (0.5,) * 3, (0.25,) * 3)
    saved.save(create_backbone("test_resnet", 48)[0].state_dict())
    return saved


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """Four slides of 512 px, each with tumour in its left half and an outline of stroma in its top right quarter."""
    folder = tmp_path_factory.mktemp("annotated")
    (folder / "slides").mkdir()
    styles, halves = (TissueStyle(4.5, 6000, 0.7), TissueStyle(2.2, 700, 0.9)), np.zeros((512, 512), np.uint8)
    halves[:, 256:] = 1
    for number in range(4):
        pixels = generate_tissue(512, 512, 1.0, number, styles=styles, style_map=halves)
        write_slide(folder / "slides" / f"s{number}.svs", pixels, 1.0)
        areas = {"Tumor": (0, 0, 256, 512), "Stroma, loose": (192, 0, 512, 256), "Ignore*": (448, 448, 512, 512)}
        features = [outlines.feature(outlines.ring(*box), name=name) for name, box in areas.items()]
        outlines.write(folder / "annotations" / f"s{number}.geojson", features)
    return folder


@pytest.mark.parametrize(("classes", "rows", "width"), [(2, 150, 20), (4, 200, 12), (3, 40, 90)])
def test_the_linear_probe_is_scikit_learns(classes, rows, width, torch_device):
    rng = np.random.default_rng(classes)
    labels = np.minimum(rng.integers(0, classes + 2, rows + 50), classes - 1)
    x = (rng.normal(size=(rows + 50, width)) + 0.5 * rng.normal(size=(classes, width))[labels]) @ rng.random(
        (width,) * 2
    )
    x[:, 0] = 3
    train, test = torch.from_numpy(x).to(torch_device).split([rows, 50])
    expected = reference_probe(tol=1e-9).fit(x[:rows], labels[:rows]).predict_proba(x[rows:])
    np.testing.assert_allclose(metrics.linear_logits(train, labels[:rows], test).softmax(1).cpu(), expected, atol=2e-3)


def test_predictions_and_balanced_accuracy_are_scikit_learns(monkeypatch, torch_device):
    monkeypatch.setattr(metrics, "_SIMILARITIES_AT_ONCE", 5000)
    folds, rng = patients([0] * 23 + [1] * 11 + [2] * 17, 5), np.random.default_rng(0)
    labels = folds.labels
    x = (rng.normal(size=(len(labels), 8)) + np.eye(8)[labels]).astype(np.float32)
    found = metrics.predict(torch.from_numpy(x).to(torch_device), folds, 9)

    split = PredefinedSplit(folds.folds)
    assert (found.classes["linear"] == cross_val_predict(reference_probe(tol=1e-7), x, labels, cv=split)).all()
    for train, test in split.split():
        votes = KNeighborsClassifier(9, metric="cosine").fit(x[train], labels[train]).predict_proba(x[test])
        votes /= np.bincount(labels[train])
        np.testing.assert_allclose(votes[np.arange(len(test)), found.classes["knn"][test]], votes.max(axis=1))
    (measured,), _ = metrics.measure([found], folds, 0)
    for probe, predicted in found.classes.items():
        assert measured[probe] == pytest.approx(balanced_accuracy_score(labels, predicted))
        assert 0.4 < measured[f"{probe}_interval"][0] < measured[probe] < measured[f"{probe}_interval"][1]


def test_features_that_only_identify_the_patient_score_at_chance():
    rng = np.random.default_rng(0)
    labels = rng.permutation([0, 1] * 30)
    x = torch.from_numpy(rng.normal(size=(60, 64)).repeat(10, axis=0) + 0.1 * rng.normal(size=(600, 64)))
    by_patient = patients(labels, 10)
    by_image = Folds([Tile(tile.name, tile.label, digest=tile.digest) for tile in by_patient.tiles], 5, 0)
    ((honest,), _), ((leaky,), _) = (metrics.measure([metrics.predict(x, f, 5)], f, 0) for f in (by_patient, by_image))
    for probe in ("linear", "knn"):
        assert honest[f"{probe}_interval"][0] < 0.5 < honest[f"{probe}_interval"][1]
        assert leaky[probe] > 0.95


def test_intervals_cover_chance_for_shuffled_labels():
    folds, rng, covered = patients([0, 1] * 10, 4), np.random.default_rng(0), []
    for _ in range(60):
        x = torch.from_numpy(rng.normal(size=(20, 8)).repeat(4, axis=0) + rng.normal(size=(80, 8)))
        found = metrics.Predictions({"knn": metrics.knn_predictions(x, folds.labels, folds.folds, 15)}, None)
        low, high = metrics.measure([found], folds, 0)[0][0]["knn_interval"]
        covered.append(low < 0.5 < high)
    assert np.mean(covered) >= 0.9


def test_intervals_count_patients_and_differences_are_paired(monkeypatch):
    monkeypatch.setattr(metrics, "_WEIGHTS_AT_ONCE", 30_000)
    folds = patients([0, 1] * 50, 20)

    def wrong_for(count):
        predicted = np.where(folds.groups < count, 1 - folds.labels, folds.labels)
        return metrics.Predictions({"linear": predicted}, None)

    (first, _, perfect), (paired, *_) = metrics.measure([wrong_for(40), wrong_for(32), wrong_for(0)], folds, 0)
    t_98 = np.array([-1.984, 1.984])
    assert first["linear"] == pytest.approx(0.6)
    assert first["linear_interval"] == pytest.approx(0.6 + t_98 * np.sqrt(2 * 0.6 * 0.4 / 98), abs=0.015)
    assert (paired["encoder"], paired["baseline"], paired["linear"]) == (1, 0, pytest.approx(0.08))
    assert paired["linear_interval"] == pytest.approx(0.08 + t_98 * np.sqrt(2 * 0.08 * 0.92 / 98), abs=0.015)
    assert perfect["linear_interval"] == pytest.approx([0.025 ** (1 / 100), 1])


def test_the_robustness_index_counts_neighbours_from_other_slides():
    folds, rng = patients([0, 1] * 12, 6, sites=["a", "a", "b", "b", "c", "c", "", ""] * 3), np.random.default_rng(0)
    labels, sites, found = folds.labels, folds.sites, []
    noise = rng.normal(size=(len(labels), 6)) + rng.normal(size=(24, 6))[folds.groups]
    for of_class, of_site in (8, 1), (1, 8):
        x = noise + of_class * np.eye(6)[labels] + of_site * np.eye(6)[2 + sites]
        same_class = same_site = 0
        for row in np.flatnonzero(sites >= 0):
            others = np.flatnonzero((folds.groups != folds.groups[row]) & (sites >= 0))
            near = others[NearestNeighbors(n_neighbors=15, metric="cosine").fit(x[others]).kneighbors(x[[row]])[1][0]]
            same_class += ((labels[near] == labels[row]) & (sites[near] != sites[row])).sum()
            same_site += ((labels[near] != labels[row]) & (sites[near] == sites[row])).sum()
        (measured,), _ = metrics.measure([metrics.predict(torch.from_numpy(x), folds, 15)], folds, 0)
        assert measured["robustness"] == pytest.approx(same_class / (same_class + same_site))
        found.append(measured["robustness"])
    assert found[0] > 0.95 and found[1] < 0.05
    assert not metrics.has_robustness(patients([0, 1] * 4, 2, sites=["a", "b"] * 4))


def test_the_command_compares_encoders_on_a_folder_and_lists_what_it_cannot_use(tmp_path):
    tiles, out = write_classes(tmp_path / "tiles"), tmp_path / "out"
    (tmp_path / "models.py").write_text(
        f"from {__name__} import Channel\n\ndef red():\n    return Channel(0)\n\ndef blue():\n    return Channel(2)\n"
    )
    whole = (tiles / "bottom/0.png").read_bytes()
    (tiles / "bottom/cut.png").write_bytes(whole[: len(whole) // 2])
    (tiles / "bottom/empty.jpg").touch()
    (tiles / "bottom/notes.txt").touch()
    (tiles / "bottom/._0.png").touch()
    Image.fromarray(np.full((32, 32), 4000, np.uint16)).save(tiles / "bottom/deep.png")
    Image.open(tiles / "bottom/1.png").transpose(Image.Transpose.TRANSVERSE).save(tiles / "bottom/turned.bmp")
    shutil.copy(tiles / "bottom/2.png", tiles / "=top/mislabelled.png")

    names = [f"{tmp_path}/models.py:{name}" for name in ("red", "blue")]
    done = tilestream("evaluate", tiles, "--encoder", names[0], "--encoder", names[1], "--out", out)
    assert done.status == 1 and "3 left out (cannot be read)" in done.out and "1.000 (" in done.out
    found = json.loads((out / "metrics.json").read_text())
    red, blue = found["encoders"]
    assert [red["name"], blue["name"]] == names and red["linear"] == red["knn"] == 1 and blue["linear"] < 0.75
    assert found["differences"][0]["linear"] == pytest.approx(blue["linear"] - 1)
    assert found["differences"][0]["linear_interval"][1] < 0
    assert found["classes"] == {"=top": 12, "bottom": 11} and "robustness" not in red

    result = ts.open_result(out)
    assert dict(zip(result.left_out.name, result.left_out.reason, strict=True)) == {
        **dict.fromkeys(["bottom/cut.png", "bottom/deep.png", "bottom/empty.jpg"], "cannot be read"),
        **dict.fromkeys(["bottom/2.png", "=top/mislabelled.png"], "the same image is in two classes"),
        "bottom/notes.txt": "not an image file",
        "bottom/turned.bmp": "a copy of another image",
    }
    table = result.predictions
    assert balanced_accuracy_score(table.label, table.knn_1) == pytest.approx(blue["knn"])
    assert ",=top" not in (out / "predictions.csv").read_text()


def test_only_a_result_of_the_same_encoders_and_images_is_replaced(tmp_path):
    tiles, out = write_classes(tmp_path / "tiles", 4), tmp_path / "results" / "out"
    model = nn.Sequential(Channel(0), nn.Linear(4, 4))
    for _ in range(2):
        first = ts.evaluate(tiles, out, model).metrics
    assert [each.name for each in out.parent.iterdir()] == ["out"]
    nn.init.eye_(model[1].weight)
    ts.evaluate(tiles, out, model)
    assert ts.open_result(next(out.parent.glob("out.weights-*"))).metrics == first
    picture(np.random.default_rng(1), False).save(tiles / "bottom/0.png")
    ts.evaluate(tiles, out, model)
    assert len(list(out.parent.glob("out.tiles-*"))) == 1
    with pytest.raises(ts.InputError, match="exists and is not a result"):
        ts.evaluate(tiles, tiles, model)


def test_a_table_is_split_by_patient_and_a_shared_image_joins_two_patients(tmp_path):
    tiles = write_classes(tmp_path / "tiles", 16)
    rows = [
        {"path": f"{name}/{n}.png", "Tissue": name, "patient_id": f"p{n // 2}", "centre": "AB"[n // 8]}
        for name in ("=top", "bottom")
        for n in range(16)
    ]
    rows[1]["Tissue"], rows[2]["Tissue"], rows[4]["patient_id"] = "=TOP", "NA", ""
    Image.new("RGB", (32, 32), "white").save(tiles / "white.png")
    rows += [rows[0] | {"patient_id": "p7"}, *(rows[0] | {"path": "white.png", "patient_id": p} for p in ("p3", "p4"))]
    pd.DataFrame(rows).to_csv(tiles / "tiles.csv", index=False)

    result = ts.evaluate(tiles / "tiles.csv", tmp_path / "out", Channel(0), label="tissue", folds=7)
    found, table = result.metrics, result.predictions
    assert (found["split_by"], found["groups"], found["sites"], found["tiles"]) == ("patient", 7, 2, 31)
    assert (table.groupby("patient_id").fold.nunique() == 1).all() and table.fold.nunique() == 7
    assert table[table.patient_id.isin(["p0", "p7"])].fold.nunique() == 1
    assert sorted(result.left_out.reason) == [*["a copy of another image"] * 2, "its patient is unknown", "no label"]
    assert result.encoders[0]["robustness"] > 0.9 and "robustness index" in result.summary()

    frame = pd.DataFrame(rows[5:32]).rename(columns={"patient_id": "slide", "Tissue": "label"})
    by_slide = ts.evaluate(frame.assign(path=f"{tiles}/" + frame.path), tmp_path / "slides", Channel(0))
    assert by_slide.metrics["split_by"] == "slide"
    assert (by_slide.predictions.groupby("slide_id").fold.nunique() == 1).all()


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_images_of_any_size_get_each_encoders_preprocessing(tmp_path, tissue, checkpoint, monkeypatch, kept_bytes):
    for number, (mode, height, width) in enumerate([("RGB", 48, 48), ("RGBA", 64, 90), ("P", 70, 70), ("L", 48, 48)]):
        (folder := tmp_path / "ab"[number % 2] / f"TCGA-0{number}-ABCD").mkdir(parents=True)
        Image.fromarray(tissue[100 * number :][:height, :width]).convert(mode).save(folder / "tile.png")
    decoded, decode = [], images._decode
    monkeypatch.setattr(images, "_KEPT_BYTES", kept_bytes)
    monkeypatch.setattr(images, "_decode", lambda path: decoded.append(path) or decode(path))

    names = [SMALL, str(checkpoint.file.parent)]
    tiles, features = features_of(tmp_path, encoder=names)
    assert len(decoded) == (4 if kept_bytes else 8)
    assert [tile.patient_id for tile in tiles] == [f"TCGA-0{number}-ABCD" for number in (0, 2, 1, 3)]
    for name, found in zip(names, features, strict=True):
        model = ts.load_encoder(name, device="cpu")
        for tile, row in zip(tiles, found, strict=True):
            pixels = model.transform(Image.open(tmp_path / tile.name))
            if model.checkpoint:
                normaliser = ts.Vahadane()
                normaliser.target = checkpoint.target
                pixels = normaliser.fit_transform(pixels)
            torch.testing.assert_close(row, model(pixels[None])[0], atol=2e-3, rtol=2e-3)


def test_slides_are_labelled_by_their_annotations_and_shown_in_the_report(slides, checkpoint, tmp_path):
    names, options = [SMALL, str(checkpoint.file)], {"size": 64, "mpp": 1.0, "device": "cpu"}
    run = ts.embed(slides / "slides", tmp_path / "run", names[1], workers=0, quiet=True, **options)
    options["annotations"] = slides / "annotations"
    tiles, (_, features) = features_of(slides / "slides", encoder=names, tiles_per_class=5, **options)
    assert len(tiles) == 4 * 2 * 5
    for tile, row in zip(tiles, features, strict=True):
        (expected,) = run.features(tile.name)[(run.coords(tile.name) == tile.position).all(axis=1)]
        np.testing.assert_allclose(row, expected, atol=2e-3, rtol=2e-3)

    (tmp_path / "broken.svs").write_bytes(b"no slide")
    clinical = pd.DataFrame({"slide_id": ["s0", "s1", "s2", "s3", "broken"], "patient_id": list("aabcd")})
    with pytest.warns(UserWarning, match="1 of the images or slides could not be read"):
        given = [slides / "slides", tmp_path / "broken.svs"]
        result = ts.evaluate(given, run.path / "evaluate", names, table=clinical, outside="<other>", **options)
    table = result.predictions
    expected = np.select([table.x < 256, table.y < 256], ["Tumor", "Stroma, loose"], "<other>")
    assert (table.label == expected).all()
    assert result.metrics["classes"] == {"<other>": 4 * 15, "Stroma, loose": 4 * 16, "Tumor": 4 * 28}
    assert result.metrics["groups"] == 3 and table[table.patient_id == "a"].fold.nunique() == 1
    assert result.left_out.name.tolist() == ["broken"] and result.encoders[0]["linear_recall"]["Tumor"] > 0.9
    assert "was pretrained on 1 of these patients" in result.summary()
    page = ts.report(run).path.read_text()
    assert "Comparison of encoders" in page and "&lt;other&gt;" in page and "Left out</h2>" not in page


def test_one_annotated_class_is_compared_with_the_tissue_outside(slides):
    options = {"annotations": slides / "annotations", "size": 64, "mpp": 1.0, "encoder": SMALL}
    tiles, _ = features_of(slides / "slides", classes="tumor", **options)
    assert {(tile.label, tile.position[0] < 256) for tile in tiles} == {("tumor", True), ("unannotated", False)}
    with pytest.raises(ts.InputError, match="no annotation has the class 'Tumour'"):
        features_of(slides / "slides", classes="Tumour", **options)


def test_a_training_job_logs_the_same_scores_and_keeps_its_random_state(tmp_path, checkpoint):
    tiles = write_classes(tmp_path / "tiles", 6)
    evaluator, state = CheckpointEvaluator(tiles, CPU), torch.get_rng_state()
    logged = evaluator.score(checkpoint.file.parent)
    assert torch.equal(state, torch.get_rng_state()) and "12 tiles of 2 classes" in evaluator.summary()
    (expected,) = ts.evaluate(tiles, tmp_path / "out", checkpoint.file.parent, device="cpu").encoders
    assert list(logged) == [probe + end for probe in ("linear", "knn") for end in ("", "_low", "_high")]
    assert list(logged.values()) == [v for p in ("linear", "knn") for v in (expected[p], *expected[f"{p}_interval"])]
    module = Channel(0).train()
    assert evaluator.score(EncoderSettings(module=module))["linear"] == 1 and module.training


def test_bad_input_names_its_cause(tmp_path):
    tiles = write_classes(tmp_path / "tiles", 2)
    for part in ("train", "test"):
        write_classes(tmp_path / "split" / part, 1)
    table = pd.DataFrame({"path": sorted(tiles.glob("*/*")), "label": list("aabb")})
    broken = nn.Sequential(Channel(0), nn.Threshold(9, float("nan")))
    for given, options, message in [
        (tmp_path / "absent", {}, "there is no"),
        (tiles / "bottom", {}, "at least two classes, but has 0"),
        (tmp_path / "split", {}, "is a part of a split"),
        ([tiles, tiles], {}, "give one folder"),
        (tiles, {"mpp": 1}, "leave out `mpp`"),
        (tiles, {"patient_column": "id"}, "has no columns"),
        (tiles, {"folds": 1}, "from 2 to 100"),
        (tiles, {"encoder": []}, "at least one encoder"),
        (tiles, {"encoder": broken}, "not finite"),
        (tiles, {"annotations": tiles}, "is named after one of the slides"),
        (table.drop(columns="label"), {}, "no 'label' column"),
        (table, {"site_column": "lab"}, "no column 'lab'"),
        (table.assign(label="a"), {}, "all have the class 'a'"),
        (table.assign(path=list("wxyz")), {}, "there are none; 4 left out .cannot be read., such as w"),
        (table.assign(patient_id=["p1", "p2", "p3", "p3"]), {}, "'b' has only one patient"),
    ]:
        with pytest.raises(ts.InputError, match=message):
            ts.evaluate(given, tmp_path / "out", **{"encoder": Channel(0)} | options)
    assert not (tmp_path / "out").exists()
