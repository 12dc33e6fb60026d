import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.common.nuclei.compare import FEATURES, compare_classes, compare_outcomes
from tilestream.analyses.common.nuclei.measure import MEASURES
from tilestream.analyses.morphometry.ratings import read_ratings
from tilestream.analyses.morphometry.readers import compare_readers
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import TissueStyle, generate_tissue
from tilestream.runs.pixels import RunPixels
from tilestream.runs.results.reader import Result
from tilestream.runs.results.writer import write_result

CLASSES = ["negative", "positive"]
LOOKS = {"negative": TissueStyle(4.8, 1200), "positive": TissueStyle(2.8, 3600)}
PATIENTS = pd.DataFrame({"patient_id": [f"0{n}" for n in range(10)], "label": CLASSES * 5}).assign(
    slide_id=[f"s{n}" for n in range(10)], predicted=CLASSES * 3 + CLASSES[::-1] * 2
)


def fake_classifier(run, patients, classes=CLASSES):
    with write_result(run / "classify", "classify") as draft:
        draft.facts |= {"classes": classes, "label": "p16"}
        draft.json("metrics.json", {"positive_class": "positive"})
        for name in ("patients.csv", "predictions.csv"):
            draft.table(name, patients)


def fake_heatmap(run, corners, patients=PATIENTS, **facts):
    """The last corner is each slide's random tile, and the others its top tiles."""
    fake_classifier(run, patients)
    places = pd.DataFrame(corners, columns=["x", "y"]).assign(role=["held-out"] * (len(corners) - 1) + ["random"])
    tiles = patients.assign(correct=(patients.label == patients.predicted) * 1).merge(places, how="cross")
    with write_result(run / "heatmaps", "heatmap") as draft:
        draft.facts |= {"classes": CLASSES, "label": "p16", "random_from": "annotations"} | facts
        draft.made_from(Result(run / "classify"), "predictions.csv")
        draft.table("top_tiles.csv", pd.concat([tiles, tiles[:1], tiles[:1].assign(role="training", x=1)]))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Tiles of 64 px at 1 µm/px, from slides of 0.5."""
    folder = tmp_path_factory.mktemp("morphometry")
    (folder / "slides").mkdir()
    for seed, row in PATIENTS.iterrows():
        write_slide(
            folder / "slides" / f"{row.slide_id}.svs",
            generate_tissue(256, 256, 0.5, seed, styles=[LOOKS[row.label]]),
            0.5,
        )
    encoder = "tilestream.demo.encoder:small"
    ts.embed(folder / "slides", folder / "run", encoder, size=64, mpp=1.0, workers=0, device="cpu", quiet=True)
    fake_heatmap(folder / "run", [(0, 0), (128, 0), (0, 128)])
    return SimpleNamespace(run=folder / "run", result=measured(folder / "run"))


@pytest.fixture
def run(made, tmp_path):
    return shutil.copytree(made.run, tmp_path / "run")


def measured(run, *flags):
    done = tilestream("morphometry", run, *flags)
    assert done.status == 0, done.err
    result = ts.open_result(run / "morphometry")
    assert result.section().blocks
    return result


def refusal(run, *flags):
    done = tilestream("morphometry", run, *flags)
    assert done.status == 2 and done.err.count("\n") == 1
    return done.err


def row_of(result, table, measure, first=None):
    rows = result.table("comparisons.csv").query("table == @table and measure == @measure")
    return rows[rows["first"] == first].iloc[0] if first else rows.iloc[0]


def test_planted_differences_are_found_by_patient(made):
    tiles = made.result.table("tiles.csv")
    assert len(tiles) == 30 and set(tiles.side_um) == {64}
    means = tiles.query("role == 'top' and correct == 1").groupby(["label", "patient_id"]).area.mean()
    top, random = row_of(made.result, "top", "area"), row_of(made.result, "random", "count")
    assert (top.first_n, top.second_n, random.first_n) == (3, 3, 5)
    assert top.p == pytest.approx(stats.ttest_ind(means["negative"], means["positive"], equal_var=False).pvalue)
    assert top.difference < -30 and random.difference > 5 and random.p < random.p_holm < 0.05
    assert row_of(made.result, "top errors", "area")[["first_n", "second_n"]].tolist() == [3, 2]
    assert len(list((made.result.path / "overlays").iterdir())) == 30


def test_tiles_are_counted_on_request_with_a_caution(run):
    result = measured(run, "--by", "tile")
    assert row_of(result, "top", "count").first_n == 6 and "too small" in str(result.section())


def test_the_sheet_gives_nothing_away_and_shows_tiles_at_full_detail(made):
    folder, key = made.result.path / "rating", made.result.table("tiles.csv").set_index("picture")
    sheet = pd.read_csv(folder / "sheet.csv", index_col="picture")
    assert sheet.isna().all(axis=None) and set(sheet.index) == set(key.index)
    assert {path.name for path in folder.iterdir()} == {"sheet.csv", "pictures"}
    assert len({path.stat().st_mtime for path in (folder / "pictures").iterdir()}) == 1
    assert (key.slide_id[sheet.index[1:]].to_numpy() == key.slide_id[sheet.index[:-1]].to_numpy()).mean() < 0.3
    row = key.iloc[7]
    with ts.open_slide(made.run.parent / "slides" / f"{row.slide_id}.svs") as slide:
        wanted = slide.read(row.x, row.y, 128, 128).numpy().astype(int)
    assert np.abs(np.asarray(Image.open(folder / "pictures" / f"{row.name}.jpg")) - wanted).mean() < 5


def add_translation(run, seed=0, side=128):
    pairs = PATIENTS.assign(x=0, y=0, mpp=64 / side, target=CLASSES[::-1] * 5)
    pairs = pairs.assign(before=pairs.slide_id + ".png", after=pairs.slide_id + "-after.png")
    originals = RunPixels(ts.open_run(run)).tiles(pairs.slide_id.tolist(), pairs[["x", "y"]].to_numpy(), side)
    with write_result(run / "translate", "translate") as draft:
        draft.made_from(Result(run / "heatmaps"), "top_tiles.csv")
        draft.table("tiles.csv", pairs)
        for number, row in pairs.iterrows():
            Image.fromarray(originals[number]).save(draft.file(row.before))
            Image.fromarray(generate_tissue(side, side, 64 / side, seed + number, styles=[LOOKS[row.target]])).save(
                draft.file(row.after)
            )


def test_ratings_come_back_into_the_tables(run, tmp_path):
    add_translation(run)
    key = measured(run).table("tiles.csv").drop_duplicates("picture")
    assert len(key) == 40  # the originals are top tiles already
    has_bridges = key.target.where(key.role == "after", key.label) == "negative"
    sheet = pd.DataFrame({"picture": key.picture, "Intercellular bridges": np.where(has_bridges, "Y", "no")})
    sheet.to_csv(in_place := run / "morphometry/rating/sheet.csv", index=False, sep=";")
    sheet.assign(**{"Intercellular bridges": has_bridges})[::-1].to_excel(tmp_path / "second.xlsx", index=False)
    for _ in range(2):
        result = measured(run, "--ratings", in_place, "--ratings", tmp_path / "second.xlsx")
    random, change = (row_of(result, table, FEATURES[0], "negative") for table in ("random", "translated"))
    assert (random.test, random.difference, random.p) == ("Fisher", -1, pytest.approx(2 / 252))
    assert (change.test, change.difference, change.p) == ("McNemar", -1, pytest.approx(2 / 2**5))
    assert row_of(result, "translated", "area").test == "paired t"
    assert result.table("agreement.csv").kappa.tolist() == [1] and result.facts["raters"] == 2

    # Another generator's pictures are unrated, and the real tiles keep their ratings.
    add_translation(run, seed=50)
    result = measured(run, "--ratings", in_place)
    assert "left out (10, such as" in result.facts["notes"][0]
    assert result.table("tiles.csv").query("role == 'after'")[FEATURES[0]].isna().all()
    assert row_of(result, "random", FEATURES[0]).difference == -1

    assert in_place.read_text().count(";Y") == has_bridges.sum()
    assert {path.name for path in in_place.parent.glob("*.csv")} == {"sheet.csv", "blank-sheet.csv"}


def test_a_sheet_never_fits_the_same_corners_at_another_magnification(made, tmp_path):
    other, encoder = tmp_path / "20x", "tilestream.demo.encoder:small"
    ts.embed(made.run.parent / "slides", other, encoder, size=64, mpp=0.5, workers=0, device="cpu", quiet=True)
    fake_heatmap(other, [(0, 0), (128, 0), (0, 128)], magnification="20x")
    pd.read_csv(made.result.path / "rating/sheet.csv").assign(necrosis="no").to_csv(tmp_path / "10x.csv")
    assert "not among these tiles" in refusal(other, "--ratings", tmp_path / "10x.csv")
    assert "has tiles at 20x" in refusal(made.run, "--heatmaps", other / "heatmaps")


def test_coarse_translations_do_not_stand_out_on_the_sheet(run):
    add_translation(run, side=64)
    pictures = list((measured(run).path / "rating/pictures").iterdir())
    assert len(pictures) == 50 and {Image.open(path).size for path in pictures} == {(128, 128)}


def test_results_notice_what_was_redone_beneath_them(run):
    add_translation(run)
    result = measured(run)
    fake_heatmap(run, [(0, 0), (128, 0), (0, 128)])
    assert result.outdated() == ""

    fake_classifier(run, PATIENTS.assign(predicted="positive"))
    assert "`classify` was redone after `heatmap`" in result.outdated()
    assert result.outdated() in refusal(run) and result.outdated() in tilestream("translate", run).err

    fake_heatmap(run, [(128, 128), (0, 128)])
    assert "run `tilestream morphometry` again" in result.outdated()
    tilestream("report", run)
    assert "This section is out of date" in (run / "report.html").read_text()
    result = measured(run)
    assert "made from other top tiles" in result.facts["notes"][0]
    assert set(result.table("tiles.csv").role) == {"top", "random"} and result.outdated() == ""


def ratings(tmp_path, *texts, blanks="auto"):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text.replace(" ", "\n"), "utf-8")
    return read_ratings([tmp_path / f"{number}.csv" for number in range(len(texts))], blanks)


@pytest.mark.parametrize(
    ("cells", "blanks", "wanted"),
    [
        ("YES,n,1.0,0", "auto", [1, 0, 1, 0]),
        ("+,-,✓,FALSE", "auto", [1, 0, 1, 0]),
        ("x,no,?,", "auto", [1, 0, -1, -1]),
        (",X,x,", "auto", [0, 1, 1, -1]),
        (",1,1,", "no", [0, 1, 1, 0]),
        (",1,1,", "unrated", [-1, 1, 1, -1]),
    ],
)
def test_ratings_as_people_write_them(tmp_path, cells, blanks, wanted):
    rows = map(",".join, zip(["b", "C", "pictures/d.jpg", "f"], cells.split(","), strict=True))
    majority = ratings(tmp_path, " ".join(["picture,necrosis", *rows]), blanks=blanks).majority()
    assert majority.necrosis.fillna(-1).tolist() == wanted


def test_a_column_without_a_tick_is_not_rated(tmp_path):
    found = ratings(tmp_path, "picture,necrosis,keratin_pearls b,, c,x,")
    assert found.majority().to_dict("list") == {"necrosis": [0, 1]} and "taken as no" in found.notes[0]


def test_raters_vote(tmp_path):
    found = ratings(tmp_path, "rater,picture,necrosis A,b,y ,c,n ,d,y B,b,y ,c,n ,d,n", "picture,necrosis b,n c,n")
    assert found.majority().necrosis.fillna(-1).tolist() == [1, 0, -1]
    agreeing, prevalence = (1 / 3 + 1 + 0) / 3, (2 / 3 + 0 + 1 / 2) / 3
    chance = prevalence**2 + (1 - prevalence) ** 2
    assert found.agreement().iloc[0, 1:].tolist() == pytest.approx([3, 1, agreeing, (agreeing - chance) / (1 - chance)])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("picture,necrosis b,y c,lots", "row 3: 'lots' is unclear"),
        ("picture,necrosis b, c,", "has no ratings"),
        ("tile,necrosis b,y", "no 'picture' column"),
        ("picture,necrosis b,y b,n", "twice, differently"),
        ("picture,necrosis b,✓ c,x", "both x and yes"),
        ("picture,necrosis b,y ,n", "has no picture"),
        ("picture,necrosis,keratin_pearls b,y, c,,y d,n,", "--blanks"),
    ],
)
def test_unclear_ratings_are_named(tmp_path, text, cause):
    with pytest.raises(ts.InputError, match=cause):
        ratings(tmp_path, text)


def test_readers_are_set_against_the_model_on_their_own_patients(run, tmp_path):
    wide = PATIENTS[["patient_id"]].assign(p16=PATIENTS.label, age=60, Ann=["-", "+"] * 5, Bo=["POS"] * 4 + [""] * 6)
    wide.to_excel(tmp_path / "wide.xlsx", index=False)
    (tmp_path / "long.csv").write_text("slide,reader,call\nS0.svs,Cy,0\ns7,Cy,1\nother,Cy,1")
    result = measured(run, "--readers", tmp_path / "wide.xlsx", "--readers", tmp_path / "long.csv")
    table = result.table("readers.csv").set_index("reader")
    assert table[["patients", "reader_accuracy", "reader_specificity", "model_accuracy", "p"]].T.to_dict("list") == {
        "Ann": [10, 1, 1, 0.6, 2 / 2**4],
        "Bo": [4, 0.5, 0, 1, 0.5],
        "Cy": [2, 1, 1, 0.5, 1],
    }
    assert (
        "p16, age" in result.facts["notes"][0]
        and "long.csv that name no tested patient were left out (1)" in result.facts["notes"][1]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("patient,Ann 00,neg 01,pos 02,postive", "row 4: 'postive' is not a class"),
        ("patient,Ann 0,neg 1,pos", "no tested patient"),
        ("patient,age 00,50", "no column of predictions"),
        ("patient,Ann 00,neg 00,pos", "two classes for 00"),
    ],
)
def test_unclear_predictions_are_named(made, tmp_path, text, cause):
    (tmp_path / "calls.csv").write_text(text.replace(" ", "\n"))
    with pytest.raises(ts.InputError, match=cause):
        compare_readers([tmp_path / "calls.csv"], ts.open_result(made.run / "classify"))


def test_without_slides_only_readers_can_be_compared(tmp_path):
    run = feature_run(tmp_path / "run", dict.fromkeys(PATIENTS.slide_id, np.ones((4, 2)))).path
    assert "tilestream heatmap" in refusal(run)
    fake_heatmap(run, [(0, 0), (256, 0)])
    assert "--slides" in refusal(run) and not (run / "morphometry").exists()
    (tmp_path / "Ann.csv").write_text("patient_id,p16\n00,negative\n01,negative")
    result = measured(run, "--readers", tmp_path / "Ann.csv")
    assert result.table("readers.csv").reader_accuracy.tolist() == [0.5] and "left out (10)" in result.facts["notes"][0]


def test_one_unlabelled_patient_is_still_measured(run):
    fake_heatmap(run, [(0, 0), (128, 0)], PATIENTS[:1].assign(label=""))
    result = measured(run)
    assert result.table("comparisons.csv").empty and result.table("tiles.csv")["count"].min() > 0


def test_patients_whose_tiles_are_alike_are_not_significant_by_chance():
    rng, hits = np.random.default_rng(0), {"patient": 0, "tile": 0}
    tiles = pd.DataFrame({"patient_id": np.arange(20).repeat(8), "label": np.repeat(CLASSES, 80)})
    for _ in range(40):
        tiles["area"] = rng.normal(size=20).repeat(8) + rng.normal(0, 0.3, 160)
        for by in hits:
            hits[by] += compare_classes(tiles, CLASSES, by).p[0] < 0.05
    assert hits["patient"] <= 5 < 12 <= hits["tile"]


def test_three_classes_are_compared_in_pairs_and_mixed_patients_stay_out_of_errors():
    tiles = pd.DataFrame(np.random.default_rng(0).random((12, 6)), columns=MEASURES)
    tiles = tiles.assign(patient_id=[0, *range(11)], label=np.repeat(list("abc"), 4), correct=[0, 1] * 6)
    table = compare_classes(tiles, list("abc"))
    assert len(table) == 18 and table.p_holm.min() == pytest.approx(min(1, 18 * table.p.min()))
    assert compare_outcomes(tiles, ["a"])[["first_n", "second_n"]].max().tolist() == [1, 1]


def test_a_filled_sheet_stays_with_its_question_and_where_it_is_given(run):
    sheet = run / "morphometry/rating/sheet.csv"
    pd.read_csv(sheet).assign(necrosis="yes").to_csv(sheet, index=False)
    filled = sheet.read_bytes()
    fake_heatmap(run, [(0, 0), (128, 0), (0, 128)], label="egfr")
    measured(run, "--ratings", sheet)
    assert sheet.read_bytes() == (run / "morphometry.label-p16/rating/sheet.csv").read_bytes() == filled

    fake_heatmap(run, [(0, 0), (128, 0), (0, 128)], label="kras")
    measured(run)
    assert (run / "morphometry.label-egfr/rating/sheet.csv").read_bytes() == filled
    assert pd.read_csv(sheet).necrosis.isna().all()


def test_a_filled_sheet_that_is_not_given_is_kept_and_named(run):
    sheet = run / "morphometry/rating/sheet.csv"
    pd.read_csv(sheet).assign(necrosis="yes").to_csv(sheet, index=False)
    filled = sheet.read_bytes()
    assert measured(run).info["notes"][0].startswith("rating/sheet.csv has been filled in")
    assert sheet.read_bytes() == filled and not list(run.glob("morphometry.*"))
    assert measured(run, "--by", "tile").info["notes"][0].startswith("The earlier result's rating/sheet.csv")
    assert (run / "morphometry.by-patient/rating/sheet.csv").read_bytes() == filled


@pytest.mark.parametrize("option", ["ratings", "blanks", "readers", "by", "translation"])
def test_the_tables_of_another_question_are_kept(run, tmp_path, option):
    sheet = pd.read_csv(run / "morphometry/rating/sheet.csv")[["picture"]]
    sheet.assign(necrosis=["", "yes"] * (len(sheet) // 2)).to_csv(ann := tmp_path / "ann.csv", index=False)
    sheet.assign(necrosis="no").to_csv(bo := tmp_path / "bo.csv", index=False)
    first, second = {
        "ratings": ({"ratings": ann}, {"ratings": bo}),
        "blanks": ({"ratings": ann, "blanks": "no"}, {"ratings": ann, "blanks": "unrated"}),
        "readers": ({"readers": PATIENTS.assign(Ann=PATIENTS.label)}, {"readers": PATIENTS.assign(Ann="positive")}),
        "by": ({"by": "tile"}, {}),
        "translation": ({"translation": run / "elsewhere"}, {}),
    }[option]
    if option == "translation":
        add_translation(run)
        (run / "translate").rename(run / "elsewhere")

    def tables(folder):
        return {path.name: path.read_bytes() for path in folder.glob("*.csv")}

    out = tmp_path / "out"
    earlier = tables(ts.morphometry(run, out=out, **first).path)
    assert tables(ts.morphometry(run, out=out, **second).path) != earlier
    (kept,) = tmp_path.glob("out.*")
    assert kept.name.startswith(f"out.{option}-") and tables(kept) == earlier


def test_a_readers_sensitivity_refers_to_the_positive_class_whatever_the_models_order(run):
    fake_classifier(run, PATIENTS, classes=CLASSES[::-1])
    table, _ = compare_readers(PATIENTS.assign(Ann="positive"), ts.open_result(run / "classify"))
    assert (table.reader_sensitivity[0], table.reader_specificity[0]) == (1, 0)


def test_python_takes_data_frames_and_each_is_one_rater(run):
    tiles = ts.open_result(run / "morphometry").tiles
    sheets = [pd.DataFrame({"picture": tiles.picture, "necrosis": answer}) for answer in (True, True, False)]
    readers = PATIENTS[["patient_id"]].assign(Ann=PATIENTS.label)
    result = ts.morphometry(ts.open_run(run), heatmaps=str(run / "heatmaps"), ratings=sheets, readers=readers)
    assert result.path == run / "morphometry" and len(list(run.glob("morphometry.*"))) == 1
    assert (result.tiles.necrosis == 1).all() and result.agreement.agreement.tolist() == pytest.approx([1 / 3])
    assert result.readers.reader_accuracy.tolist() == [1] and "3 raters" in result.section().to_html()
    with pytest.raises(ts.InputError, match="`by` must be one of"):
        ts.morphometry(run, by="slide")
