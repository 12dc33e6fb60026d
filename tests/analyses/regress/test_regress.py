"""`regress`, as users run it."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.stats import pearsonr, spearmanr
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score

import tilestream as ts
from tests.support.classify import refusal
from tests.support.regress import QUICK, measured_cohort
from tests.support.runs import feature_run
from tilestream.analyses.common.fold_masks import FoldMasks
from tilestream.analyses.common.numeric_values import read_measurements
from tilestream.analyses.models import load_model
from tilestream.analyses.regress.evaluation import RegressionScores, _resampled_metrics
from tilestream.core.bootstrap import resampled_counts
from tilestream.core.devices import CPU


@pytest.fixture(scope="module")
def trained(tmp_path_factory, torch_device):
    run, table = measured_cohort(tmp_path_factory.mktemp("regress"), 60, name="<b>enc</b>")
    table["scanner"] = np.where(table.score > 50, "<b>new", "old")
    return SimpleNamespace(run=run, table=table, result=ts.regress(run, table=table, device=str(torch_device), **QUICK))


def test_a_planted_number_is_recovered_and_scored_as_scipy_would(trained):
    metrics, rows = trained.result.metrics, trained.result.predictions
    tested = trained.result.slide_predictions.query("part == 'test'").sort_values("slide_id")
    assert rows.target.tolist() == trained.table.score.tolist() and rows.predicted.tolist() == tested.predicted.tolist()
    for own, column in ((metrics, "predicted"), (metrics["linear"], "linear"), (metrics["baseline"], "baseline")):
        pair = rows.target, rows[column]
        expected = [pearsonr(*pair)[0], spearmanr(*pair)[0], r2_score(*pair), mean_absolute_error(*pair)]
        assert [own[name] for name in ("pearson", "spearman", "r2", "mae")] == pytest.approx(expected)
        assert all(low < own[name] < high for name, (low, high) in own["intervals"].items())
    assert metrics["intervals"]["pearson"][0] > 0.8 and metrics["r2"] > 0.7
    assert metrics["linear"]["model_gain"]["r2"] == pytest.approx(metrics["r2"] - metrics["linear"]["r2"])
    quartiles = tested.groupby(["fold", pd.qcut(tested.target, 4)], observed=False).size()
    assert set(quartiles) == {5}


def test_the_baselines_are_shown_and_confounding_is_named(trained):
    page = ts.open_result(trained.result).section().to_html()
    for text in (trained.result.summary(), page):
        assert "Linear model on mean slide vectors" in text and "Baseline on scanner, tile count" in text
        assert "The target may be confounded" in text and "differs by scanner" in text
    assert "&lt;b&gt;new" in page and "<b>new" not in page

    table, tested = trained.table, ts.load_splits(trained.result.path / "splits.json")[0].slides["test"]
    means = np.array([trained.run.features(each).astype(float).mean(axis=0) for each in table.slide_id])
    is_test = table.slide_id.isin(tested).to_numpy()
    scaled = (means - means[~is_test].mean(axis=0)) / means[~is_test].std(axis=0)
    expected = RidgeCV(np.logspace(-2, 6, 17)).fit(scaled[~is_test], table.score[~is_test]).predict(scaled[is_test])
    assert trained.result.predictions.linear[is_test].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_a_folds_models_do_not_see_its_test_patients(trained, tmp_path):
    run, table, file = trained.run, trained.table, trained.result.path / "splits.json"
    split = ts.load_splits(file)[0]
    is_test = table.slide_id.isin(split.slides["test"])
    # One test patient keeps their features, so that their predictions can be compared.
    changed = split.slides["test"][1:]
    other = feature_run(tmp_path / "run", {s: run.features(s) * (-9 if s in changed else 1) for s in table.slide_id})
    options = QUICK | {"folds": None, "splits": file, "epochs": 2, "device": "cpu"}
    first = ts.regress(run, table=table, out=tmp_path / "first", **options)
    second = ts.regress(other, table=table.assign(score=table.score.where(~is_test, 7 * table.score)), **options)
    for fold, is_same in ((0, True), (1, False)):
        before, after = (load_file(each.path / f"models/fold-{fold}.safetensors") for each in (first, second))
        assert all(np.array_equal(before[name], after[name]) for name in before) == is_same
    kept = [each.predictions.loc[is_test.idxmax(), ["predicted", "linear", "baseline"]] for each in (first, second)]
    assert kept[0].tolist() == pytest.approx(kept[1].tolist())
    stored, train = load_file(second.path / "models/fold-0.safetensors"), table.slide_id.isin(split.slides["train"])
    assert [*stored["target_mean"], *stored["target_std"]] == pytest.approx(
        [table.score[train].mean(), table.score[train].std(ddof=0)]
    )


def test_runs_are_compared_in_pairs_and_in_any_units(trained, tmp_path):
    noise, _ = measured_cohort(tmp_path, 60, seed=1, name="noise")
    table = trained.table.assign(score=1e9 + trained.table.score / 100)
    result = ts.regress([trained.run, noise], table=table, out=tmp_path / "out", **QUICK)
    assert result.metrics["pearson"] > 0.85
    rows = result.table("comparison.csv")
    second = ts.open_result(result.path / rows.result[1]).metrics
    assert rows.encoder.tolist() == ["<b>enc</b>", "noise"] and second["intervals"]["pearson"][0] < 0
    assert rows.pearson_difference[1] == pytest.approx(second["pearson"] - result.metrics["pearson"])
    assert rows.pearson_difference_high[1] < 0 and "Minus the first" in result.summary()
    assert "&lt;b&gt;enc" in result.section().to_html()


def test_the_saved_models_predict_new_slides_and_draw_maps(trained, tmp_path):
    model, (run, table) = load_model(trained.run.path, CPU), measured_cohort(tmp_path, 12, seed=2, prefix="new-")
    predicted = [model.predict(run, each) for each in table.slide_id]
    assert mean_absolute_error(table.score, [each.values["prediction"] for each in predicted]) < 3
    assert np.mean([each.tile_values[:4].sum() for each in predicted]) > 0.5
    stored = trained.result.slide_predictions.query("slide_id == 's007'").predicted.mean()
    assert model.predict(trained.run, "s007").values == {"prediction": pytest.approx(stored)}

    maps = ts.heatmap(trained.run, only="s007", out=tmp_path / "maps")
    assert maps.maps.predicted.tolist() == pytest.approx([trained.result.predictions.predicted[7]])
    assert "raises or lowers" in maps.section().to_html() and maps.top_tiles.correct.isna().all()
    assert "has no classes" in refusal("morphometry", trained.run.path, "--heatmaps", maps.path)


def test_intervals_cover_zero_when_a_model_fits_noise():
    """benchmarks/test_regress.py measures this with the attention model, and with more trials."""
    rng, test, covered = np.random.default_rng(0), np.arange(40) % 5 == np.arange(5)[:, None], 0
    for _ in range(100):
        targets, inputs, predicted = rng.normal(size=40), rng.normal(size=(40, 100)), np.empty(40)
        for rows in test:
            predicted[rows] = inputs[rows] @ inputs[~rows].T @ targets[~rows]
        scores = RegressionScores.of(targets, predicted, FoldMasks(~test, test & False, test))
        low, high = scores.summary()["intervals"]["pearson"]
        covered += low < 0 < high and high - low < 1.1
    assert 90 <= covered < 100


@pytest.mark.parametrize("patients", [4, 300])
def test_each_bootstrap_sample_is_scored_as_its_repeated_patients_would_be(patients):
    rng, counts = np.random.default_rng(0), resampled_counts(np.zeros(patients), 250)
    targets, predicted = 1e6 + rng.normal(size=(2, patients)).round(1)
    found = pd.DataFrame(_resampled_metrics(targets, predicted, counts))
    for sample in range(0, 250, 7):
        x, y = (each.repeat(counts[sample].astype(int)) for each in (targets, predicted))
        if np.ptp(x) and np.ptp(y):
            expected = pearsonr(x, y)[0], spearmanr(x, y)[0], r2_score(x, y), mean_absolute_error(x, y)
            assert found.iloc[sample].tolist() == pytest.approx(expected, abs=1e-7)
    is_constant = [not all(np.ptp(each[drawn > 0]) for each in (targets, predicted)) for drawn in counts]
    assert found.pearson.isna().tolist() == found.spearman.isna().tolist() == is_constant


def measurements(cells):
    frame = pd.DataFrame({"patient_id": [f"p{number}" for number in range(len(cells))], "ki67": cells})
    return list(read_measurements(ts.load_cohort(frame), "ki67").values())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["45%", "7 %", "0", "20", "0.5%"], [45, 7, 0, 20, 0.5]),
        (["1,5", "1,250", "\N{MINUS SIGN}2"], [1.5, 1.25, -2]),
        (["1 200", "1e-3", "+4", "1.250", "1,200.5", "999"], [1200, 0.001, 4, 1.25, 1200.5, 999]),
    ],
)
def test_numbers_are_read_as_people_type_them(cells, expected):
    assert measurements(cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "<1"], "'<1' is not an exact number"),
        (["5", "inf"], "'inf' is not an exact number"),
        (["low", "high"], "tilestream classify"),
        (["1,250", "3"], "may be a decimal or thousands"),
        (["45%", "0.3"], "may be a fraction or a percentage"),
        (["10", "60", "999"], "may be a code for a missing one"),
    ],
)
def test_a_number_that_could_be_misread_is_refused(cells, message):
    with pytest.raises(ts.InputError, match=message):
        measurements(cells)


def test_percentages_missing_values_and_several_slides(trained, tmp_path):
    table = trained.table[:24].assign(patient_id=[f"p{number // 2}" for number in range(24)])
    cells = [f"{number // 2 * 7},5 %" for number in range(20)] + ["not done", "not done", "", ""]
    result = ts.regress(trained.run, table=table.assign(score=cells), out=tmp_path / "out", **QUICK | {"epochs": 1})
    assert result.predictions.target.tolist() == [7 * number + 0.5 for number in range(10)]
    means = result.slide_predictions.query("part == 'test'").groupby("patient_id").predicted.mean()
    assert result.predictions.predicted.tolist() == pytest.approx(means.tolist()) and result.metrics["slides"] == 20
    assert {"score is not done", "no score"} <= set(result.excluded.reason)
    for wrong, message in (
        (table, "p0 has two different values"),
        (table.assign(score=3), "every patient's score is 3"),
    ):
        with pytest.raises(ts.InputError, match=message):
            ts.regress(trained.run, table=wrong, **QUICK)


def test_classify_points_to_regress(trained, tmp_path):
    trained.table.to_csv(file := tmp_path / "table.csv", index=False)
    assert "tilestream regress" in refusal("classify", trained.run.path, "--table", file, "--label", "score")
    assert "give --table and --target" in refusal("regress", trained.run.path, "--table", file)
    for command in ("classify", "survival"):
        assert "tilestream predict SLIDES" in refusal(command, trained.run.path, "--model", trained.result.path)
