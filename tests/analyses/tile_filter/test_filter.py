"""The tumour filter, and selection by its scores."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given, strategies as st
from sklearn.metrics import roc_auc_score

import tilestream as ts
from tests.support.command import tilestream
from tests.support.outlines import feature, ring, write
from tests.support.runs import feature_run
from tilestream.analyses.common.cohort import pretraining_note
from tilestream.analyses.tile_filter.metrics import TilesByPatient
from tilestream.analyses.tile_filter.result import FilterResult
from tilestream.cohorts.columns import Member
from tilestream.core.devices import CPU
from tilestream.runs.feed import TileAppearance, TileFeed
from tilestream.runs.pixels import RunPixels
from tilestream.runs.results.reader import Result
from tilestream.tiling.regions.tile_lists import ROW, StoredTileScores, TileScores

SMALL = "tilestream.demo.encoder:small"


def succeeds(*arguments):
    result = tilestream(*arguments)
    assert result.status == 0, result.err
    return result


@pytest.fixture(scope="module")
def fitted(synthetic, tmp_path_factory):
    """On the annotations of all but two patients."""
    folder = tmp_path_factory.mktemp("filter")
    shutil.copytree(synthetic.annotations, folder / "outlines", ignore=shutil.ignore_patterns("demo-1.*", "demo-2.*"))
    flags = "--annotations", folder / "outlines", "--table", synthetic.table
    succeeds("filter", synthetic.run.path, *flags, "--out", folder / "filter")
    return FilterResult(folder / "filter")


def tcga_run(path, patients=20, seed=0, width=8):
    """The first 40 of a tumour slide's 100 tiles are tumour. Every other patient has a normal slide too."""
    rng, features = np.random.default_rng(seed), {}
    for number in range(patients):
        for sample in ("01", "11")[: 1 + number % 2]:
            rows = features[f"TCGA-{number:02}-000{seed}-{sample}A-01-TS1"] = rng.normal(0, 1, (100, width))
            rows[:40, 0] += 8 * (sample == "01")
    return feature_run(path, features)


def agreement(run, outlines, kept):
    """The fraction of the run's tiles that are kept exactly if they are annotated."""
    inside = run.select(annotations=outlines)
    sets = [[set(map(tuple, each.coords(s).tolist())) for each in (inside, kept)] for s in run.slides.slide_id]
    return 1 - sum(len(first ^ second) for first, second in sets) / run.slides.tiles.sum()


def test_a_head_learns_annotations_and_reports_on_other_patients(synthetic, fitted):
    metrics, slides = fitted.json("metrics.json"), fitted.table("slides.csv").set_index("slide_id")
    assert agreement(synthetic.run, synthetic.annotations, synthetic.run.select(keep=fitted.path)) > 0.9
    assert slides.loc[["demo-1", "demo-2"]].kept.min() > 10 and "no annotation file" in slides.reason["demo-1"]
    held_out = slides[slides.part == "held out"]
    assert len(held_out) == metrics["patients"] == 28 - metrics["fitted_patients"] >= 5
    assert not set(held_out.patient_id) & set(fitted.facts["fitted_on"]["patients"])

    scores, labels, weights = [], [], []
    for slide in held_out.index:
        rows = StoredTileScores(fitted.path).of(slide).rows
        outline = shapely.from_geojson((synthetic.annotations / f"{slide}.geojson").read_text())
        inside = shapely.intersects_xy(outline, rows["x"] + 64, rows["y"] + 64)
        scores += [*rows["score"]]
        labels += [*inside]
        weights += [*(1 / np.bincount(inside)[inside.astype(int)])]
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights), abs=1e-3)
    assert 0.9 < metrics["auc_interval"][0] < metrics["auc"] < metrics["auc_interval"][1]
    assert f"unseen patients, the AUC of tiles is {fitted.metrics['auc']:.3f} (95% CI" in fitted.section().finding


def test_a_model_is_fine_tuned_on_pixels_and_scores_a_run_without_features(synthetic, tmp_path, torch_device):
    chosen = [synthetic.slides / f"demo-{number}.svs" for number in range(1, 11)]
    succeeds("tile", *chosen, "--out", run := tmp_path / "run", "--size", 128)
    flags = "--arch", "test_resnet", "--from-scratch", "--size", 32, "--epochs", 5, "--batch", 32, "--tiles", 32
    result = succeeds("filter", run, "--annotations", synthetic.annotations, *flags, "--device", torch_device)
    assert "is unknown, so each counts as one" in result.out
    assert Result(run / "filter").json("metrics.json")["auc"] > 0.9
    assert agreement(ts.open_run(run), synthetic.annotations, ts.open_run(run).select(keep=run / "filter")) > 0.8

    succeeds("filter", run, "--model", run / "filter", "--out", tmp_path / "again", "--device", torch_device)
    assert np.array_equal(np.load(tmp_path / "again/tiles.npy"), np.load(run / "filter/tiles.npy"))
    succeeds("tile", chosen[0], "--out", tmp_path / "wide")
    assert (
        "tiles of 128 µm, and the filter's are 64"
        in tilestream("filter", tmp_path / "wide", "--model", run / "filter").err
    )


def test_a_feed_gives_the_runs_own_tiles(synthetic):
    run = synthetic.run.select(annotations=synthetic.annotations)
    pixels, slides = RunPixels(run), ["demo-3", "demo-1"]
    feed = TileFeed(pixels, {"demo-3": run.coords("demo-3")[:5], "demo-1": None}, TileAppearance.of(run, 128), CPU)
    expected = {(0, *at) for at in run.coords("demo-3")[:5].tolist()} | {
        (1, *at) for at in run.coords("demo-1").tolist()
    }
    for batches, is_whole in ((feed.every(), True), (feed.epochs(8, 8, 0), False), (feed.sample(4), False)):
        found = set()
        for batch in batches:
            assert np.array_equal(batch.images, pixels.tiles([slides[n] for n in batch.slide], batch.coords.numpy()))
            found |= set(map(tuple, np.column_stack([batch.slide, batch.coords]).tolist()))
        assert found == expected if is_whole else found < expected and {tile[0] for tile in found} == {0, 1}


def test_barcodes_label_slides_and_the_filter_finds_the_tumour_in_them(tmp_path):
    run = tcga_run(tmp_path / "run")
    assert "including its stroma" in succeeds("filter", run.path).out
    rows = StoredTileScores(run.path / "filter").of("TCGA-00-0000-01A-01-TS1").rows
    assert rows["keep"][:40].all() and rows["keep"][40:].mean() < 0.15
    assert Result(run.path / "filter").json("metrics.json")["auc_of_means"] == 1

    succeeds("filter", run.path, "--where", "site!=00", "--out", tmp_path / "some")
    slides = Result(tmp_path / "some").table("slides.csv")
    assert (slides.labels.isna() == slides.slide_id.str.startswith("TCGA-00")).all()

    other = tcga_run(tmp_path / "other", seed=1)
    succeeds("filter", other.path, "--model", run.path / "filter", "--threshold", 0.7)
    assert Result(other.path / "filter").json("metrics.json")["patients"] == 20
    kept = other.select(keep=other.path / "filter")
    assert 35 <= len(kept.coords("TCGA-01-0001-01A-01-TS1")) <= 45 and not len(kept.coords("TCGA-01-0001-11A-01-TS1"))
    narrow = tcga_run(tmp_path / "narrow", 2, width=4)
    assert "another encoder width 4" in tilestream("filter", narrow.path, "--model", run.path / "filter").err


def test_held_out_patients_have_no_say_in_the_filter(tmp_path):
    run = tcga_run(tmp_path / "run")
    tumours = [slide for slide in run.slides.slide_id if "-01A" in slide]
    (table := tmp_path / "tumours.csv").write_text("\n".join(["slide_id", *tumours]))
    succeeds("split", table, "--out", splits := tmp_path / "splits.json")
    split = ts.load_splits(splits)[2]
    changed = {s: run.features(s) * (1 if split.part_of(s) == "train" else -3) for s in run.slides.slide_id}
    runs = run, feature_run(tmp_path / "changed", changed)
    for each in runs:
        succeeds("filter", each.path, "--splits", splits, "--split", 2)
    first, second = ((each.path / "filter/model.safetensors") for each in runs)
    assert first.read_bytes()[-36:] == second.read_bytes()[-36:]
    assert Result(run.path / "filter").facts["fitted_on"]["patients"] == split.patients["train"]

    view = run.select(keep=run.path / "filter")
    tested = [[Member(slide, slide[:12]) for slide in each.slides["test"]] for each in ts.load_splits(splits)]
    assert not pretraining_note(view, tested[2]) and not pretraining_note(run, tested[0])
    assert "The tile filter was fitted on" in pretraining_note(view, tested[0])


def test_a_patients_texture_does_not_pass_for_tumour(tmp_path):
    rng = np.random.default_rng(0)
    textures = rng.normal(0, 3, (100, 128))
    features = {f"{n}{side}": textures[n] + rng.normal(0, 1, (20, 128)) for n in range(100) for side in "ab"}
    rows = [f"{slide},p{slide[:-1]},{'Tumor' if int(slide[:-1]) % 2 else 'benign'}" for slide in features]
    (table := tmp_path / "t.csv").write_text("\n".join(["slide_id,patient_id,tissue", *rows]))
    succeeds("filter", feature_run(tmp_path / "run", features).path, "--table", table, "--label", "tissue")
    low, high = Result(tmp_path / "run/filter").json("metrics.json")["auc_interval"]
    assert low < 0.5 < high and high - low > 0.3


def test_a_stored_filter_knows_its_patients_other_slides_without_a_table(tmp_path):
    kinds = {"t": "cancer", "n": "normal", "x": ""}
    run = feature_run(
        tmp_path / "run",
        {f"{n}{kind}": np.full((4, 2), (kind == "t") + n / 50 + ord(kind) / 900) for n in range(5) for kind in kinds},
    )
    rows = [f"{n}{kind},p{n},{label}" for n in range(5) for kind, label in kinds.items()]
    (table := tmp_path / "t.csv").write_text("\n".join(["slide_id,patient_id,sample_type", *rows]))
    succeeds("filter", run.path, "--table", table)
    succeeds("filter", run.path, "--model", run.path / "filter", "--threshold", 0.4)
    view = run.select(keep=run.path / "filter")
    assert sorted(sum(view.seen_by_filter(f"{n}{kind}") for kind in kinds) for n in range(5)) == [0, 3, 3, 3, 3]


def test_other_grids_select_and_embed_follow_the_filter_and_remember_its_patients(synthetic, fitted, tmp_path):
    slides = fitted.table("slides.csv").groupby("part").slide_id.first()
    files = [synthetic.slides / f"{slide}.svs" for slide in slides]
    embed = "embed", *files, "--encoder", SMALL, "--size", 48, "--mpp", 1, "--overlap", 0.25, "--out"
    succeeds(*embed, tmp_path / "all")
    succeeds(*embed, tmp_path / "kept", "--keep", fitted.path)
    succeeds("select", tmp_path / "all", "--keep", fitted.path, "--out", tmp_path / "selected")
    succeeds("select", tmp_path / "selected", "--annotations", synthetic.annotations, "--out", tmp_path / "twice")
    whole, kept, selected, twice = (ts.open_run(tmp_path / name) for name in ("all", "kept", "selected", "twice"))
    assert agreement(whole, synthetic.annotations, kept) > 0.88
    for part, slide in slides.items():
        assert np.array_equal(kept.coords(slide), selected.coords(slide))
        notes = [pretraining_note(run, [Member(slide, "p")]) for run in (whole, kept, selected, twice)]
        assert ["filter was fitted on 1 of" in note for note in notes] == [False, *[part == "fitted"] * 3]

    assert "2 already in the run" in succeeds(*embed, tmp_path / "kept", "--keep", fitted.path).out
    succeeds("filter", synthetic.run.path, "--model", fitted.path, "--threshold", 0.99, "--out", tmp_path / "strict")
    before = kept.slides.tiles.sum()
    assert "already" not in succeeds(*embed, tmp_path / "kept", "--keep", tmp_path / "strict").out
    assert kept.slides.tiles.sum() < before

    # As an earlier version wrote it.
    for path in (tmp_path / "all/slides").glob("*.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "seen_by_filter"}))
    assert "2 already in the run" in succeeds(*embed, tmp_path / "all").out
    assert not whole.seen_by_filter(slides["fitted"])


def test_a_sampler_draws_only_kept_tiles_and_its_plans_follow_the_filter(synthetic, fitted, tmp_path):
    slide = synthetic.slides / "demo-1.svs"
    succeeds("filter", synthetic.run.path, "--model", fitted.path, "--out", tmp_path / "filter")

    def drawn():
        sampler = ts.UniformSampler(steps=40)
        stream = ts.TileStream(slide, 16, 4, None, sampler, 8, "cpu", keep=tmp_path / "filter")
        return np.concatenate([batch.coords for batch in stream]), stream.reports[0].tiles

    coords, count = drawn()
    outline = shapely.from_geojson((synthetic.annotations / "demo-1.geojson").read_text())
    assert shapely.intersects_xy(outline, *(coords + 64).T).mean() > 0.85
    succeeds("filter", synthetic.run.path, "--model", fitted.path, "--threshold", 0.001, "--out", tmp_path / "filter")
    assert drawn()[1] > count


def test_a_slide_that_was_never_scored_fails(synthetic, fitted, tmp_path):
    run = feature_run(tmp_path / "run", {"new": np.zeros((4, 8)), "demo-1": np.zeros((4, 8))})
    result = tilestream("select", run.path, "--keep", fitted.path, "--out", tmp_path / "selected")
    assert result.status == 1 and "never scored new" in result.err and "1536 x 1536 px scan of demo-1" in result.err
    shutil.copy(synthetic.slides / "demo-1.svs", tmp_path / "new.svs")
    result = tilestream("tile", tmp_path / "new.svs", "--keep", fitted.path, "--out", tmp_path / "tiled")
    assert result.status == 1 and "never scored new" in result.err
    with pytest.raises(ts.InputError, match="not a result of `tilestream filter`"):
        run.select(keep=run.path)


def test_a_slide_with_broken_features_is_named_and_the_rest_are_scored(tmp_path):
    run = tcga_run(tmp_path / "run")
    succeeds("filter", run.path)
    other = feature_run(tmp_path / "other", {"a": np.ones((4, 8)), "b": np.full((4, 8), np.nan), "c": np.ones((0, 8))})
    result = tilestream("filter", other.path, "--model", run.path / "filter")
    assert result.status == 1 and "b: its features are not finite" in result.out
    view = other.select(keep=other.path / "filter")
    assert not len(view.coords("c"))
    with pytest.raises(ts.SlideError, match="never scored b"):
        view.coords("b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no tile is labelled tumour"),
        ("--label p16", "give --table too"),
        ("--table TABLE --label stage", "neither tumour nor normal"),
        ("--table TABLE --label stage --tumour-value IV", "stage is never 'IV'"),
        ("--table TABLE --label stage --tumour-value I --where stage=I", "no tile is labelled normal"),
        ("--annotations OUTLINES --classes Tumuor", "unknown class Tumuor"),
        ("--annotations OUTLINES --table TABLE --where slide_id=demo-1|demo-2", "2 labelled patients are too few"),
        ("--annotations OUTLINES --split 1", "give --splits too"),
        ("--annotations OUTLINES --epochs 1", "give --arch too"),
        ("--annotations OUTLINES --arch inceptoin_v4", "use inception_v4"),
        ("--annotations OUTLINES --arch test_resnet --weights TABLE", "cannot load the weights"),
        ("--model OUTLINES", "holds no model"),
        ("--threshold 1", "between 0 and 1"),
    ],
)
def test_bad_input_is_named(synthetic, tmp_path, flags, message):
    files = {"TABLE": synthetic.table, "OUTLINES": synthetic.annotations}
    result = tilestream(
        "filter", synthetic.run.path, *(files.get(f, f) for f in flags.split()), "--out", tmp_path / "out"
    )
    assert result.status == 2 and message in result.err and not list(tmp_path.iterdir())


@given(st.integers(0, 999), st.sampled_from([8, 16, 24, 50]), st.sampled_from([16, 12, 8]), st.integers(3, 40))
def test_scores_carry_over_by_area(seed, side, stride, other_stride):
    rng = np.random.default_rng(seed)
    own, others = (np.argwhere(np.ones((1 + 100 // step,) * 2)) * step for step in (stride, other_stride))
    rows = np.zeros(len(own), ROW)
    (rows["x"], rows["y"]), rows["keep"] = own.T, rng.random(len(own)) < 0.5
    verdicts = TileScores("a", rows := rng.permutation(rows)[: len(own) // 2], 16.0, (200, 200), False)
    assert np.array_equal(verdicts.apply_to(verdicts.coords, 16.0, None)[0], rows["keep"])

    covered = np.zeros((2, 200, 200))
    for x, y, _, keep in rows.tolist():
        covered[int(keep), x : x + 16, y : y + 16] += 1
    dropped, kept = np.array([covered[:, x : x + side, y : y + side].sum((1, 2)) for x, y in others]).T
    expected = (kept >= dropped) & (kept + dropped >= 0.1 * side**2)
    scored = {(x, y): keep for x, y, _, keep in rows.tolist()} if side == 16 else {}
    expected = [scored.get((x, y), by_area) for (x, y), by_area in zip(others.tolist(), expected, strict=True)]
    is_clear = kept + dropped != 0.1 * side**2
    assert np.array_equal(verdicts.apply_to(others, side, (200, 200))[0][is_clear], np.array(expected)[is_clear])


def test_the_auc_counts_patients_and_its_interval_covers_the_truth():
    def cohort(rng, patients):
        owners = np.arange(patients).repeat(rng.integers(20, 200, patients))
        labels = rng.random(len(owners)) < rng.uniform(0.2, 0.8, patients)[owners]
        return rng.normal(labels + rng.normal(0, 1, (patients, 2))[owners, labels.astype(int)]), labels, owners

    scores, labels, owners = cohort(np.random.default_rng(0), 30)
    tiles, frame = TilesByPatient(scores, labels, owners), pd.DataFrame({"s": scores, "l": labels, "p": owners})
    weights = 1 / frame.groupby(["p", "l"]).s.transform("size")
    assert tiles.auc().value == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights), abs=1e-4)
    assert tiles.patient_aucs()[3] == pytest.approx(roc_auc_score(labels[owners == 3], scores[owners == 3]), abs=2e-3)
    means = frame.assign(s=1 / (1 + np.exp(-scores))).groupby(["p", "l"], as_index=False).s.mean()
    assert tiles.auc_of_means().value == pytest.approx(roc_auc_score(means.l, means.s))
    kept = (frame.s > 0)[labels].groupby(frame.p).mean().mean()
    assert tiles.fraction(scores > 0, of_tumour=True).value == pytest.approx(kept)

    assert np.trapezoid(*tiles.roc()[::-1]) == pytest.approx(tiles.auc().value)

    assert np.isnan(TilesByPatient(*cohort(np.random.default_rng(0), 1)).auc().interval).all()

    # A tumour tile's score less a normal one's is normal, with a mean of 1 and a deviation of 2.
    intervals = [TilesByPatient(*cohort(np.random.default_rng(seed), 30)).auc().interval for seed in range(12)]
    assert sum(low < 0.6915 < high for low, high in intervals) >= 10


def outlined_run(folder, name, slide_ids="abcd"):
    """One outline of the given class holds the top row of each slide's tiles, which differ from the others."""
    rows = np.eye(2)[(np.arange(16) < 4).astype(int)]
    run = feature_run(folder / "run", {slide: rows + number / 99 for number, slide in enumerate(slide_ids)})
    for slide in slide_ids:
        write(folder / f"outlines/{slide}.geojson", feature(ring(0, 0, 1024, 256), name=name))
    return run


@pytest.mark.parametrize("name", ["Stroma", "Fold", "Region 1", "Tissue", "Tumor bed", "non-tumor", "Tumor: Stroma"])
def test_a_single_class_of_unknown_meaning_is_asked_about(tmp_path, name):
    with pytest.raises(ts.InputError, match=rf"'{name}' \(4 outlines\); say which classes are tumour with `classes`"):
        ts.filter(outlined_run(tmp_path, name), annotations=tmp_path / "outlines")


@pytest.mark.parametrize("name", [None, "Invasive carcinoma", "Tumor: Negative"])
def test_tumour_outlines_and_outlines_without_a_class_are_learnt(tmp_path, name):
    run = outlined_run(tmp_path, name)
    result = ts.filter(run, annotations=str(tmp_path / "outlines"))
    assert np.array_equal(run.select(keep=result).coords("a"), run.coords("a")[:4])


def test_python_takes_frames_and_results_and_ids_that_end_in_an_extension_need_no_table(tmp_path):
    names = ["\u00e9", "b", "b.jpeg", "c.svs", "d", "e"]
    run = feature_run(tmp_path / "run", {name: np.full((2, 4), n % 2 + n / 50) for n, name in enumerate(names)})
    table = pd.DataFrame({"slide_id": [f"{name}.svs" for name in names], "patient_id": names, "tumour": [0, 1] * 3})
    result = ts.filter(run, table=table, label="tumour", folds=3)
    assert result.slides.set_index("slide_id").kept[names].tolist() == [0, 2] * 3 and result.metrics["patients"] == 2
    applied = ts.filter(str(run.path), model=result, out=tmp_path / "applied")
    assert list(applied.slides.slide_id) == list(applied.slides.patient_id) == sorted(names)
    assert list(applied.slides.part == "fitted") == list(result.slides.part == "fitted")
