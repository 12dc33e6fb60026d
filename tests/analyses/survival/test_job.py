"""`survival` from a run and a table to its result."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import brier_score, concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tests.support.survival import outcomes_of, planted_cohort
from tilestream.analyses.survival import cluster_model
from tilestream.analyses.survival.baselines import batch_table
from tilestream.analyses.survival.patients import PatientSlides
from tilestream.analyses.survival.result import SurvivalResult
from tilestream.analyses.survival.statistics import log_rank
from tilestream.training.loop import DivergedError
from tilestream.training.stepper import Stepper

QUICK = ("--k", 4, "--method", "kmeans", "--alpha", 0.1, "--baselines", "none")


def survival(*arguments, out):
    done = tilestream("survival", *arguments, "--out", out)
    assert done.status == 0, done.err
    result = SurvivalResult(out, "survival")
    page = result.section().to_html()
    return SimpleNamespace(result=result, metrics=result.metrics, printed=done.out, page=page)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return planted_cohort(tmp_path_factory.mktemp("planted"), 120, slides=2)


@pytest.fixture(scope="module")
def fitted(cohort, torch_device, tmp_path_factory):
    choices = ("--k", 2, "--k", 4, "--method", "gmm", "--method", "kmeans", "--alpha", 0.1, "--alpha", 10)
    return survival(
        cohort.run.path, *cohort.arguments, *choices, "--device", torch_device, out=tmp_path_factory.mktemp("out")
    )


def test_a_planted_tissue_is_recovered(cohort, fitted):
    metrics, top = fitted.metrics, fitted.result.table("hazard_ratios.csv").iloc[0]
    assert (metrics["patients"], metrics["slides"], metrics["events"]) == (120, 240, cohort.frame.recurred.sum() / 2)
    assert metrics["c_index_interval"][0] > 0.55 and metrics["log_rank"]["p"] < 0.01
    assert metrics["models"]["clusters"]["minus_stage"]["c_index_interval"][0] > 0
    assert list(metrics["models"]) == ["clusters", "stage", "clinical", "batch"]
    assert np.corrcoef(fitted.result.table("scores.csv")[f"cluster_{top.cluster:.0f}"], cohort.mixes[:, 0])[0, 1] > 0.9
    assert 1 < top.low < np.exp(0.1 * 6 * 3 / 4) < top.high
    assert all("better than chance, and better than stage" in text for text in (fitted.printed, fitted.page))


def test_every_model_is_scored_on_the_same_patients_as_scikit_survival_would(fitted):
    rows, splits = fitted.result.table("predictions.csv"), ts.load_splits(fitted.result.path / "splits.json")
    patients = rows[rows.model == "clusters"].set_index("patient_id")
    assert patients.index.is_unique and (patients.bin == patients.days // 180 + 1).all()
    for (model, number), own in rows.groupby(["model", "split"]):
        assert list(own.patient_id) == splits[number].patients["test"]
        train, ours = patients.loc[splits[number].patients["train"]], fitted.metrics["models"][model]["splits"][number]
        assert ours["c_index"] == pytest.approx(concordance_index_censored(own.event == 1, own.bin, own.risk)[0])
        outcomes = (
            Surv.from_arrays(each.event == 1, each.bin.clip(upper=most)) for each, most in ((train, 99), (own, 5))
        )
        assert ours["brier"] == pytest.approx(brier_score(*outcomes, own[["survival"]], [4])[1][0])
    assert fitted.metrics["c_index"] == pytest.approx(np.mean([each["c_index"] for each in fitted.metrics["splits"]]))
    assert (patients.groupby("split").half.value_counts() == 12).all()


def test_stage_is_the_kaplan_meier_rate_of_its_training_patients(cohort, fitted):
    frame, split = cohort.frame.groupby("patient_id").first(), ts.load_splits(fitted.result.path / "splits.json")[0]
    train = frame.loc[split.patients["train"]].query("stage in ['Stage IA', 'Stage IB']")
    bins, free = kaplan_meier_estimator(train.recurred == 1, train.days // 180 + 1)
    rows = fitted.result.table("predictions.csv").query("model == 'stage' and split == 0").set_index("patient_id")
    assert rows.survival[frame.stage[rows.index] == "Stage IB"].mean() == pytest.approx(free[bins <= 4][-1])
    area = 1 - np.mean([free[bins <= each][-1] for each in (1, 2, 3, 4)])
    assert rows.risk[frame.stage[rows.index] == "Stage IA"].mean() == pytest.approx(area)


def test_the_final_model_is_scikit_survivals_on_the_proportions(cohort, fitted):
    frame, ratios = cohort.frame.groupby("patient_id").first(), fitted.result.table("hazard_ratios.csv")
    theirs = CoxPHSurvivalAnalysis(fitted.metrics["final"]["alpha"], ties="efron")
    theirs.fit(
        fitted.result.table("scores.csv").filter(like="cluster_"), Surv.from_arrays(frame.recurred, frame.days // 180)
    )
    assert ratios.sort_values("cluster").coefficient.to_numpy() == pytest.approx(theirs.coef_, abs=1e-4)
    assert ratios.coefficient.sum() == pytest.approx(0, abs=1e-6)
    assert ratios.hazard_ratio.to_numpy() == pytest.approx(np.exp(ratios.coefficient.to_numpy() / 10))


def test_validation_chooses_among_the_candidates(fitted):
    sweep, final = fitted.metrics["sweep"], fitted.metrics["final"]
    assert [(each["k"], each["method"]) for each in sweep] == [(2, "gmm"), (2, "kmeans"), (4, "gmm"), (4, "kmeans")]
    best = max(sweep, key=lambda each: each["val_c_index"])
    assert (final["k"], final["method"]) == (best["k"], best["method"])
    assert np.mean([each["val_c_index"] for each in fitted.metrics["splits"]]) >= best["val_c_index"] - 1e-12


def test_proportions_are_of_all_of_a_patients_tiles():
    pooled = PatientSlides(["a", "b"], [["1", "2"], ["3"]]).proportions(
        np.array([[1, 0], [0, 1], [0.5, 0.5]]), np.array([30, 10, 2])
    )
    assert pooled.tolist() == [[0.75, 0.25], [0.5, 0.5]]


def test_a_patients_texture_predicts_nothing_and_clusters_see_only_training(tmp_path, monkeypatch):
    noise, seen = planted_cohort(tmp_path, 150, effect=0, slides=3, tiles=6, texture=4), []
    fit = cluster_model.fit_cluster_model
    monkeypatch.setattr(
        cluster_model, "fit_cluster_model", lambda tiles, own: seen.append(tiles.slide_ids) or fit(tiles, own)
    )
    done = survival(noise.run.path, *noise.arguments, *QUICK[2:], "--k", 40, out=tmp_path / "out")
    low, high = done.metrics["c_index_interval"]
    assert low < 0.5 < high and done.metrics["log_rank"]["p"] > 0.05
    *of_splits, of_final_model = seen
    assert len(of_final_model) == 3 * 150
    assert of_splits == [split.slides["train"] for split in ts.load_splits(tmp_path / "out" / "splits.json")]


def test_an_outcome_that_follows_the_scanner_is_exposed(cohort, tmp_path):
    hot = np.repeat(cohort.mixes[:, 0] > 0.25, 2)
    cohort.frame.assign(scanner=np.where(hot, "<b>new</b>", "old")).to_csv(tmp_path / "t.csv", index=False)
    done = survival(
        cohort.run.path, "--table", tmp_path / "t.csv", *cohort.arguments[2:], *QUICK[:6], out=tmp_path / "out"
    )
    assert "alone predict the outcome" in done.printed and "differs by scanner" in done.page
    new = done.result.table("batches.csv").iloc[0]
    assert new.patients == hot.sum() / 2 and new.events > 1.5 * new.expected and "<b>new" not in done.page


def test_one_event_in_a_tiny_site_is_no_sign_of_confounding():
    outcomes = outcomes_of(np.random.default_rng(0), np.zeros(300))
    sites = np.array(["a", "b"] * 150)
    sites[np.argmin(np.where(outcomes.events, outcomes.times, np.inf))] = "c"
    sites[100:112] = np.repeat(["d", "e", "f", "g"], 3)
    assert log_rank(sites, outcomes).p() < 1e-6 and batch_table({"site": sites}, outcomes).p[0] > 0.01


def test_strata_take_a_cohorts_own_hazard_out(tmp_path):
    own = planted_cohort(tmp_path, 160, effect=8)
    frame = own.frame.assign(cohort=np.where(own.mixes[:, 0] > 0.2, "A", "B"))
    frame.to_csv(own.arguments[1], index=False)
    done = survival(
        own.run.path, *own.arguments, *QUICK, "--strata", "cohort", "--monte-carlo", "--folds", 3, out=tmp_path / "out"
    )
    rows = done.result.table("predictions.csv")
    counts = [
        concordance_index_censored(g.event == 1, g.bin, g.risk)[1:4]
        for _, g in rows[rows.split == 0].groupby("stratum")
    ]
    assert done.metrics["splits"][0]["c_index"] == pytest.approx(np.sum(counts, axis=0) @ (1, 0, 0.5) / np.sum(counts))
    assert done.metrics["log_rank"]["patients"] == rows.patient_id.nunique() < len(rows)
    assert set(done.result.json("model.json")["log_baseline_hazard"]["of_strata"]) == {"A", "B"}


def test_a_run_for_each_split_with_tileless_and_pretrained_patients(tmp_path):
    first = planted_cohort(tmp_path, 40)
    assert tilestream("split", first.arguments[1], "--folds", 2, "--out", tmp_path / "splits.json").status == 0
    tested = [split.patients["test"] for split in ts.load_splits(tmp_path / "splits.json")]
    features = {name: -first.run.features(name)[: 0 if name == "p007-0" else None] for name in first.frame.slide_id}
    runs = [
        feature_run(
            tmp_path / name,
            features if name == "b" else {n: first.run.features(n) for n in features},
            pretrained_on=seen,
        ).path
        for name, seen in (
            ("a", {"patients": tested[1]}),
            ("b", {"patients": [each for each in tested[1] if each != "p007"][:2] + tested[0]}),
        )
    ]
    arguments = (*first.arguments, *QUICK, "--splits", tmp_path / "splits.json")
    done = survival(*runs, *arguments, out=tmp_path / "out")
    assert [each["run"] for each in done.metrics["splits"]] == list(map(str, runs)) and done.metrics["patients"] == 39
    for text in (done.printed, done.page, " ".join(done.metrics["notes"])):
        assert "1 patient has no tile to use (p007)" in text and text.count("was pretrained on") == 1
        assert f"{runs[1]}: The encoder was pretrained on 2 of" in text
    assert done.result.table("excluded.csv")[["patient_id", "reason"]].to_numpy().tolist() == [
        ["p007", "empty in the run"]
    ]
    wrong = tilestream("survival", runs[1], runs[0], *arguments, "--out", tmp_path / "wrong")
    assert wrong.status == 2 and f"{runs[0]} is given for split 1" in wrong.err and "none of split 0's" in wrong.err
    assert "3 runs for 2 splits" in tilestream("survival", *runs, runs[0], *arguments).err
    assert "give the --splits" in tilestream("survival", *runs, *first.arguments).err


def test_results_on_the_same_splits_are_compared_in_pairs(cohort, fitted, tmp_path):
    arguments = (cohort.run.path, *cohort.arguments, *QUICK, "--against", fitted.result.path)
    done = survival(*arguments, out=tmp_path / "out")
    earlier = done.metrics["models"]["against-1"]
    assert earlier["title"] == f"Cluster proportions of {fitted.result.path} ({cohort.run.encoder['name']}), Cox"
    assert f"{earlier['title']}: C-index minus clusters (" in done.printed
    assert earlier["c_index_interval"] == pytest.approx(fitted.metrics["c_index_interval"])
    assert earlier["minus_clusters"]["c_index"] == pytest.approx(fitted.metrics["c_index"] - done.metrics["c_index"])
    for other in (("--seed", 1), ("--strata", "sex")):
        assert "tested other patients" in tilestream("survival", *arguments, *other).err


def test_the_final_model_scores_a_new_run(cohort, fitted, tmp_path):
    new, model = planted_cohort(tmp_path, 80, seed=1, name="new"), ("--model", fitted.result.path)
    judged = survival(new.run.path, *model, *new.arguments, out=tmp_path / "judged")
    scores = judged.result.table("scores.csv")
    expected = concordance_index_censored(new.frame.recurred == 1, new.frame.days // 180, scores.risk)[0]
    assert judged.metrics["c_index"] == pytest.approx(expected) and expected > 0.65 and not scores.in_training.any()
    bare = survival(new.run.path, *model, out=tmp_path / "bare")
    assert list(bare.result.table("scores.csv").risk) == list(scores.risk) and "c_index" not in bare.metrics

    again = survival(cohort.run.path, *model, *cohort.arguments, out=tmp_path / "again")
    pd.testing.assert_frame_equal(
        again.result.table("scores.csv").drop(columns="in_training"), fitted.result.table("scores.csv"), atol=1e-5
    )
    assert "c_index" not in again.metrics and "fitted on 120 of these patients" in again.printed

    other = feature_run(tmp_path / "other", {"s": np.ones((3, 9))}).path
    assert "another encoder width" in tilestream("survival", other, *model).err
    assert "would replace the model" in tilestream("survival", new.run.path, *model, "--out", fitted.result.path).err
    assert "leave out --k" in tilestream("survival", new.run.path, *model, "--k", 3).err
    assert "holds predictions and no model" in tilestream("survival", new.run.path, "--model", tmp_path / "bare").err


def test_every_row_of_the_papers_table_on_slides(synthetic, tmp_path):
    arguments = (
        "--table",
        synthetic.table,
        "--time",
        "days",
        "--event",
        "recurred",
        "--annotations",
        synthetic.annotations,
    )
    arguments += ("--k", 4, "--alpha", 0.1, "--folds", 2, "--baselines", "all", "--baseline-arch", "test_resnet")
    arguments += ("--baseline-size", 32, "--baseline-tiles", 2, "--baseline-epochs", 1, "--device", "cpu")
    done = survival(synthetic.run.path, *arguments, out=tmp_path / "out")
    assert len(done.metrics["models"]) == 9 and done.metrics["c_index"] > 0.65
    assert (
        done.result.table("predictions.csv").dropna(subset=["risk", "survival"]).groupby("model").size() == 30
    ).all()
    assert done.page.count(": hazard ratio ") == 4
    assert (
        "tiles chosen by --annotations" in tilestream("survival", synthetic.run.path, "--model", tmp_path / "out").err
    )


def test_without_slides_the_numbers_still_come(tmp_path):
    own = planted_cohort(tmp_path, 30)
    arguments = (*QUICK[:6], "--folds", 2, "--baselines", "nnsurv-tiles")
    done = survival(own.run.path, *own.arguments, *arguments, out=tmp_path / "out")
    assert list(done.metrics["models"]) == ["clusters"]
    assert "nnsurv-tiles is left out" in done.printed and "are not shown" in done.printed


@pytest.mark.parametrize("fault", [DivergedError("nan"), torch.OutOfMemoryError()])
def test_a_failed_baseline_is_left_out_with_a_note(tmp_path, monkeypatch, fault):
    own = planted_cohort(tmp_path, 30)
    monkeypatch.setattr(Stepper, "__call__", mock.Mock(side_effect=fault))
    arguments = (*QUICK[:6], "--folds", 2, "--baselines", "stage,deepsurv-mil")
    done = survival(own.run.path, *own.arguments, *arguments, out=tmp_path / "out")
    assert list(done.metrics["models"]) == ["clusters", "stage", "batch", "linear"]
    assert "deepsurv-mil is left out" in done.page and "lower --baseline-" in done.printed


def test_a_small_cohort_with_the_default_k(tmp_path):
    own = planted_cohort(tmp_path, 14)
    arguments = ("--folds", 2, "--method", "kmeans", "--alpha", 100)
    done = survival(own.run.path, *own.arguments, *arguments, out=tmp_path / "out")
    ratios = done.result.table("hazard_ratios.csv")
    assert "6 events are too few to estimate the effects of 50 clusters" in done.printed and len(ratios) == 50
    assert all(ratios[name].between(ratios.low, ratios.high).all() for name in ("hazard_ratio", "light_ratio"))
    assert (ratios.low < 1).all() and (ratios.high > 1).all()


def test_capped_ages_and_spellings_of_sex_change_nothing(tmp_path):
    own, found = planted_cohort(tmp_path, 30), []
    plain = own.frame.assign(age=[90, 90, *own.frame.age[2:]])
    sexes = plain.sex.where(plain.index > 9, plain.sex.str[0].str.upper())
    for frame in (plain, plain.assign(age=[">=90", "90+", *plain.age[2:]], sex=sexes)):
        frame.to_csv(own.arguments[1], index=False)
        arguments = (*QUICK[:6], "--folds", 2, "--baselines", "clinical")
        found.append(survival(own.run.path, *own.arguments, *arguments, out=tmp_path / "out").metrics["models"])
    assert found[0]["clinical"] == found[1]["clinical"]


def test_one_new_patient_without_an_event_is_scored_without_metrics(fitted, tmp_path):
    new = planted_cohort(tmp_path, 1, name="new")
    new.frame.assign(recurred=0, days=50).to_csv(new.arguments[1], index=False)
    done = survival(new.run.path, "--model", fitted.result.path, *new.arguments, out=tmp_path / "out")
    assert (done.metrics["scored"], done.metrics["c_index"], done.metrics["brier"]) == (1, None, None)
    assert "There is no C-index" in done.printed


def test_gaps_in_the_clinical_columns_cost_no_patient(tmp_path):
    own = planted_cohort(tmp_path, 40)
    own.frame.assign(age=own.frame.age.where(own.frame.index > 9)).drop(columns="stage").to_csv(
        own.arguments[1], index=False
    )
    done = survival(own.run.path, *own.arguments, *QUICK[:6], "--folds", 2, out=tmp_path / "out")
    assert done.metrics["models"]["clinical"]["title"] == "Age and sex, Cox" and "hold no stages" in done.printed
    assert done.result.table("predictions.csv").query("model == 'clinical'").survival.between(0, 1).sum() == 40


QUICK_KEYWORDS = {"time": "days", "event": "recurred", "k": 4, "method": "kmeans", "alpha": 0.1, "folds": 2}


def test_python_takes_runs_frames_and_results(fitted, tmp_path):
    own = planted_cohort(tmp_path, 30, name="new")
    result = ts.survival(own.run, table=own.frame, **QUICK_KEYWORDS)
    from_file = ts.survival(str(own.run.path), table=str(own.arguments[1]), out=str(tmp_path / "b"), **QUICK_KEYWORDS)
    assert result.metrics == from_file.metrics and result.path == own.run.path / "survival"
    assert len(result.predictions) == 4 * 30 and len(result.hazard_ratios) == 4
    scored = ts.survival(own.run, model=fitted.result, out=tmp_path / "scored")
    assert len(scored.scores) == 30 and scored.trained_in == str(fitted.result.path)
    with pytest.raises(ts.InputError, match="`event_value`"):
        ts.survival(own.run, table=own.frame.assign(OS_5yr=own.frame.recurred), time="days", event="OS_5yr")


def test_normal_slides_are_never_pooled_with_the_tumour_unasked(fitted, tmp_path):
    planted = planted_cohort(tmp_path, 30, slides=2, tiles=4)
    ids = [f"C3L-{number:05}-{suffix}" for number in range(30) for suffix in (21, 26)]
    run = feature_run(tmp_path / "cptac", zip(ids, map(planted.run.features, planted.frame.slide_id), strict=True))
    slides = planted.frame.assign(slide_id=ids, patient_id=[name[:9] for name in ids])
    patients = slides.drop(columns="slide_id").drop_duplicates()
    options = QUICK_KEYWORDS | {"baselines": "none"}
    for arguments in ({"table": patients, **options}, {"model": fitted.result}):
        with pytest.raises(ts.InputError, match="60 CPTAC slides, such as C3L-00000-21, may be of normal tissue"):
            ts.survival(run, **arguments)
    typed = ts.survival(run, table=slides.assign(Specimen_Type=["tumor_tissue", "normal_tissue"] * 30), **options)
    assert typed.metrics["slides"] == 30 and list(typed.excluded.slide_id) == ids[1::2]
    assert ts.survival(run, table=patients, include_normal=True, **options).metrics["slides"] == 60

    names = ["TCGA-AA-0001-01A-01-TS1", "TCGA-AA-0001-11A-01-TS1"]
    tcga = feature_run(tmp_path / "tcga", {name: np.full((5 + n, 8), n) for n, name in enumerate(names)})
    scored = ts.survival(tcga, model=fitted.result)
    assert list(scored.scores.tiles) == [5] and list(scored.excluded.slide_id) == names[1:]


def test_a_training_patient_is_known_however_accents_are_stored(tmp_path):
    trained, other = planted_cohort(tmp_path / "a", 30, name="\u00e9"), planted_cohort(tmp_path / "b", 2, 1, name="q")
    model = ts.survival(trained.run, table=trained.frame, baselines="none", **QUICK_KEYWORDS)
    scored = ts.survival(other.run, model=model, table=other.frame.assign(patient_id=["E\u0301001", "new"]))
    assert scored.scores.patient_id[~scored.scores.in_training].tolist() == ["new"] and len(scored.scores) == 2
