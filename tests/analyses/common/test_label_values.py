"""How the analyses read classes and events, when they ask, and what they say about it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta, chi2_contingency
from sklearn.metrics import recall_score, roc_auc_score

import tilestream as ts
from tests.support.classify import QUICK, cohort, refusal, succeeds
from tests.support.command import tilestream
from tests.support.outlines import feature, ring, write
from tests.support.runs import feature_run
from tests.support.survival import planted_cohort
from tilestream.analyses.classify.evaluation import evaluate
from tilestream.analyses.classify.result import ClassifyResult
from tilestream.analyses.common.label_values import positive_class, read_classes, reasons_for_missing
from tilestream.analyses.expression.result import ExpressionResult
from tilestream.analyses.survival.outcomes import read_outcomes
from tilestream.analyses.survival.result import SurvivalResult
from tilestream.analyses.survival.settings import OutcomeSettings
from tilestream.analyses.tile_filter.result import FilterResult
from tilestream.runs.results.reader import MANIFEST, Result

BRIEF = *QUICK, "--epochs", 2


def cohort_with(folder, column, values):
    frame = pd.DataFrame({"patient_id": [f"p{n}" for n in range(len(values))], "days": 100, column: values})
    frame.to_csv(folder / "t.csv", index=False)
    return ts.load_cohort(folder / "t.csv")


def assert_inputs_are_shown(folder, printed, result_class):
    """The id columns and the label's values, in the terminal and in the report."""
    facts = Result(folder).facts
    texts = [getattr(block, "text", "") for block in result_class(folder).section().all_blocks()]
    assert "patient_id" in " ".join(facts["table_notes"]) and facts["label_notes"]
    assert all(note in printed and note in texts for note in facts["table_notes"] + facts["label_notes"])


@pytest.mark.parametrize(
    "classes",
    [
        *("normal,cancer", "MSS,MSI", "MSS,MSI-H", "MSI-L,MSI-H", "pMMR,dMMR", "WT,mutant", "wild-type,altered"),
        *("non-tumor,tumor", "nonMSIH,MSIH", "Not detected,Detected", "normal,abnormal", "benign,adenocarcinoma"),
        *("control,case", "unmethylated,methylated", "HPV negative,HPV positive", "p16-,p16+", "0,1", "-1,1", "N,Y"),
        *("low,high", "tumor free,with tumor", "no recurrence,Recurrence", "IDHwt,IDHmut", "idhwt,idhmut", "HRP,HRD"),
        *("IDH_WT,IDH_MUT", "wtIDH,mutIDH", "ERneg,ERpos", "p53wt,p53abn", "MGMTunmeth,MGMTmeth", "PDL1low,PDL1high"),
        *("other,basal", "Others,LUAD", "the rest,CMS1", "other subtypes,MSI", "noncodel,codel", "TMB-L,TMB-H"),
        *("luminal,triple negative", "non-TNBC,TNBC", "nonmutated,mutated", "seronegative,seropositive"),
        # Version 0.3.0 documented that names which start like these come second.
        *("z,positive", "z,yes", "z,true", "z,present", "z,higher", "z,mutado", "z,tumour", "z,a+"),
    ],
)
def test_the_positive_class_comes_second(tmp_path, classes):
    names = classes.split(",")
    for values in (names, names[::-1]):
        assert read_classes(cohort_with(tmp_path, "y", [*values, "Unknown"]), "y", None)[1] == names
        assert positive_class(values) == names[1]


@pytest.mark.parametrize("classes", ["LUAD,LUSC", "ductal,lobular", "3,4", "7,8,9", "1,2,10"])
def test_classes_without_a_finding_go_by_number_or_alphabet(tmp_path, classes):
    names = classes.split(",")
    assert read_classes(cohort_with(tmp_path, "y", names[::-1]), "y", None)[1] == names
    assert positive_class(names) is None


def test_neither_of_two_diagnoses_is_shown_as_positive(tmp_path):
    run, table = cohort(tmp_path, ["LUSC", "LUAD"] * 5)
    printed = succeeds("classify", run, "--table", table, *BRIEF).out
    patients = ClassifyResult(run / "classify").predictions
    for name in ("LUAD", "LUSC"):
        recall = recall_score(patients.label, patients.predicted, pos_label=name)
        assert f"recall ({name})  {recall:.2f}" in printed
    assert "sensitivity" not in printed and "The positive class" not in printed


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    return cohort(tmp_path_factory.mktemp("small"), ["a"] * 4)[0]


@pytest.mark.parametrize(
    "classes",
    [
        *("dead,alive", "1,2", "sensitive,resistant", "MSS,MSI-L", "0,1,9", "0,1,-1", "neg,pos,Equivocal"),
        *("HER2-0,HER2-low", "HSIL,LSIL", "R,NR", "wild type,other", "EGFR,EGFRvIII", "lung cancer,melanoma"),
        *("neg,pos,indeterminate", "Yes,No/Unknown", "neg,pos,Negative (FISH not done)", "neg,pos,unknown primary"),
    ],
)
def test_uncertain_classes_are_asked_for(small_run, tmp_path, classes):
    names = classes.split(",")
    values = [*names, names[0]]
    ids = [f"s{number:02}" for number in range(len(values))]
    with pytest.raises(ts.InputError, match="`class_names`") as error:
        ts.classify(small_run, table=pd.DataFrame({"slide_id": ids, "patient_id": ids, "label": values}))
    assert f"'{names[0]}' (2 patients)" in str(error.value) and f"'{names[1]}' (1 patient)" in str(error.value)
    assert read_classes(cohort_with(tmp_path, "y", values), "y", names) == (values, names)


def test_values_that_mean_no_result_are_listed_and_are_no_class(tmp_path):
    missing = [
        *("Unknown/Not reported", "Unknown or not tested", "QNS", "not done", "[Not Evaluated]", "NotAvailable", "?"),
        *("Not done (no tissue)", "insufficient tissue", "test failed", "not tested yet", "N/A - not tested", "."),
        *(
            "p16 status unknown",
            "Indeterminate/Unknown",
            "Not tested due to necrosis",
            "insufficient tissue for testing",
        ),
    ]
    classes = ["Not detected", "not otherwise specified", "undifferentiated"]
    table = cohort_with(tmp_path, "y", classes + missing)
    assert read_classes(table, "y", None) == (classes + [""] * len(missing), classes)
    assert [bool(reason) for reason in reasons_for_missing(table, "y")] == [False] * 3 + [True] * len(missing)


def test_classify_lists_unknown_labels_and_measures_the_finding(tmp_path):
    run, table = cohort(tmp_path, ["cancer", "normal"] * 8 + ["Unknown"] * 4 + ["not tested"])
    printed = succeeds("classify", run, "--table", table, *BRIEF).out
    result = Result(run / "classify")
    assert "'normal' (8 patients), 'cancer' (8 patients). The positive class is 'cancer'." in printed
    assert result.table("excluded.csv").reason.tolist() == ["label is Unknown"] * 4 + ["label is not tested"]
    patients = result.table("patients.csv")
    expected = recall_score(patients.label, patients.predicted, pos_label="cancer")
    assert result.json("metrics.json")["sensitivity"] == pytest.approx(expected)
    assert_inputs_are_shown(result.path, printed, ClassifyResult)
    succeeds("classify", run, "--table", table, *BRIEF, "--class-names", "normal,cancer,unknown")
    assert Result(run / "classify").json("metrics.json")["patients"] == 20


def test_a_model_with_the_finding_as_its_first_output_is_measured_on_the_finding(tmp_path):
    run, table = cohort(tmp_path, ["MSI", "MSS"] * 6)
    succeeds("classify", run, "--table", table, *BRIEF, "--class-names", "MSI,MSS")
    other, labels = cohort(tmp_path, ["MSI", "MSS"] * 4, prefix="new-", seed=1)
    frame = pd.read_csv(labels).assign(label=["MSI"] * 5 + ["MSS"] * 2 + ["Unknown"])
    frame.to_csv(labels, index=False)
    assert "The positive class is 'MSS'." in succeeds("classify", other, "--model", run, "--table", labels).out

    # Version 0.3.0 chose this order by itself.
    facts = json.loads((manifest := run / "classify" / MANIFEST).read_text())
    manifest.write_text(json.dumps(facts | {"settings": facts["settings"] | {"class_names": None}}))
    printed = succeeds("classify", other, "--model", run, "--table", labels).out
    assert "The positive class is 'MSI'." in printed and "1 patients have no known label" in printed
    result = Result(other / "classify")
    patients, metrics = result.table("patients.csv").dropna(subset="label"), result.json("metrics.json")
    assert metrics["sensitivity"] == pytest.approx(recall_score(patients.label, patients.predicted, pos_label="MSI"))
    assert np.sum(metrics["confusion"], axis=1).tolist() == [5, 2] and "baseline" in metrics
    assert_inputs_are_shown(result.path, printed, ClassifyResult)


@pytest.mark.parametrize("cause", ["scanner", "site", "pixel size", "tile count", "nothing"])
def test_the_baseline_finds_a_label_that_follows_how_slides_were_made(tmp_path, cause):
    labels = ["no", "yes"] * 16
    run, table = cohort(tmp_path, labels, sizes=[8, 30] * 16 if cause == "tile count" else ())
    frame = pd.read_csv(table).assign(scanner=["A", "A", "B", "B"] * 8)
    if cause in ("scanner", "site"):
        frame[cause] = ["<A>", "B"] * 16
    frame.to_csv(table, index=False)
    for slide in frame.slide_id[::2] if cause == "pixel size" else ():
        path = ts.open_run(run).record_path(slide)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"slide_mpp": 0.465}))
    printed = succeeds("classify", run, "--table", table, *BRIEF, "--ignore-site").out
    result = Result(run / "classify")
    metrics, rows, page = (
        result.json("metrics.json"),
        result.table("baseline.csv"),
        ClassifyResult(result.path).section().to_html(),
    )
    baseline = metrics["baseline"]
    aucs = [roc_auc_score(own.label == "yes", own.p_yes) for _, own in rows.groupby("fold")]
    assert baseline["auc"] == pytest.approx(np.mean(aucs))
    assert baseline["model_gain"] == pytest.approx(metrics["auc"] - baseline["auc"])
    assert baseline["model_gain_interval"][0] < baseline["model_gain_interval"][1]
    tested = result.table("predictions.csv").query("part == 'test'")
    assert set(zip(rows.patient_id, rows.fold, strict=True)) == set(zip(tested.patient_id, tested.fold, strict=True))
    assert baseline["auc"] < 0.6 if cause == "nothing" else baseline["auc"] == 1 and cause in baseline["inputs"]
    for text in (printed, page):
        assert "Baseline on " in text and ("may be confounded" in text) == (cause != "nothing")
    assert "<A>" not in page
    assert metrics["batch_p"]["scanner"] == pytest.approx(chi2_contingency(pd.crosstab(frame.scanner, frame.label))[1])


def test_a_label_that_follows_sites_is_noted_although_folds_hold_them_out(tmp_path):
    run, table = cohort(tmp_path, ["no", "yes"] * 24)
    pd.read_csv(table).assign(site=list("ABCDEFGH") * 6).to_csv(table, index=False)
    assert "The label differs by site" in succeeds("classify", run, "--table", table, *BRIEF, "--epochs", 1).out


def test_a_perfect_score_has_an_exact_interval():
    has = np.arange(20) < 6
    rows = {"slide_id": range(20), "patient_id": range(20), "fold": 0, "label": np.where(has, "b", "a")}
    intervals = evaluate(pd.DataFrame(rows | {"p_a": 1.0 - has, "p_b": 1.0 * has}), ["a", "b"], True)[0]["intervals"]
    for name, count in {"sensitivity": 6, "specificity": 14, "accuracy": 20, "auc": 6}.items():
        assert intervals[name] == pytest.approx((beta.ppf(0.025, count, 1), 1))


@pytest.mark.parametrize(
    "column", ["survived", "Survival", "5y_survivor", "no_recurrence", "cured", "NED", "outcome", "VitalStatus"]
)
@pytest.mark.parametrize("values", [("1", "0"), ("yes", "no")])
def test_a_column_that_may_not_name_the_event_is_asked_about(tmp_path, column, values):
    table = cohort_with(tmp_path, column, [*values, values[0]])
    with pytest.raises(ts.InputError, match=rf"'{values[0]}' \(2 patients\).*--event-value"):
        read_outcomes(table, OutcomeSettings(time="days", event=column))
    found = read_outcomes(table, OutcomeSettings(time="days", event=column, event_value=[values[1]]))
    assert [patient for patient, outcome in found.items() if outcome.event] == ["p1"]


@pytest.mark.parametrize(
    ("column", "event", "censored", "given"),
    [
        ("survived", "Dead", "Alive", None),
        ("Disease Free Status", "1:Recurred/Progressed", "0:DiseaseFree", None),
        ("OS", "1", "0", None),
        ("any_new_tumour", "1", "0", None),
        ("outcome", "relapse", "none", ["relapse"]),
    ],
)
def test_an_unknown_event_is_neither_an_event_nor_censored(tmp_path, column, event, censored, given):
    table = cohort_with(tmp_path, column, [event, censored, "Unknown"])
    found = read_outcomes(table, OutcomeSettings(time="days", event=column, event_value=given))
    assert {patient: outcome.event for patient, outcome in found.items()} == {"p0": True, "p1": False}
    assert table.reasons() == {f"{column} is Unknown": 1}


def test_survival_says_which_value_is_the_event(tmp_path):
    fitted, other = planted_cohort(tmp_path / "a", 40), planted_cohort(tmp_path / "b", 20, seed=1, name="q")
    for own, flags in ((fitted, ("--k", 4, "--alpha", 1)), (other, ("--model", fitted.run.path))):
        printed = succeeds("survival", own.run.path, *own.arguments, *flags).out
        events, censored = own.frame.recurred.sum(), (1 - own.frame.recurred).sum()
        assert f"the event is '1' ({events} patients). Censored is '0' ({censored} patients)." in printed
        assert_inputs_are_shown(own.run.path / "survival", printed, SurvivalResult)
    other.frame.assign(time=other.frame.days // 30 + 1, survived=1).to_csv(table := tmp_path / "t.csv", index=False)
    command = "survival", other.run.path, "--model", fitted.run.path, "--table", table
    assert "--event-value" in refusal(*command, "--time", "days", "--event", "survived")
    assert "--time-unit" in refusal(*command, "--time", "time", "--event", "recurred")
    succeeds(*command, "--time", "time", "--event", "recurred", "--time-unit", "months")


def test_survival_leaves_out_slides_that_a_table_calls_normal(tmp_path):
    planted = planted_cohort(tmp_path, 30, slides=2, tiles=4)
    planted.frame.assign(sample_type=["tumor_tissue", "normal_tissue"] * 30).to_csv(planted.arguments[1], index=False)
    command = "survival", planted.run.path, *planted.arguments, "--k", 4, "--alpha", 1, "--baselines", "none"
    assert "left out 30: normal tissue (see --include-normal)" in succeeds(*command).out
    assert "30 patients, 60 slides" in succeeds(*command, "--include-normal").out


def test_expression_has_no_class_of_unknown_labels(tmp_path):
    run, table = cohort(tmp_path, ["pos", "neg", "Unknown"] * 3)
    counts = pd.DataFrame(np.random.default_rng(0).poisson(50, (40, 9)), columns=pd.read_csv(table).patient_id)
    counts.rename(index="g{}".format).to_csv(tmp_path / "counts.csv", index_label="gene")
    printed = succeeds("expression", run, "--counts", tmp_path / "counts.csv", "--table", table, "--label", "label").out
    assert "'neg' (3 patients), 'pos' (3 patients)." in printed
    assert len(Result(run / "expression").table("left_out.csv")) == 3
    assert_inputs_are_shown(run / "expression", printed, ExpressionResult)


def outlined_run(folder, first, second):
    """Six slides. The first outline holds the top row of tiles, which alone look like tumour."""
    run = feature_run(folder / "run", {f"s{n}": np.eye(2)[(np.arange(16) < 4) * 1] + n / 99 for n in range(6)})
    for slide in run.slides.slide_id:
        boxes = [
            ring(*tiles.min(0).tolist(), *(tiles.max(0) + 256).tolist()) for tiles in np.split(run.coords(slide), [4])
        ]
        write(folder / f"outlines/{slide}.geojson", [feature(boxes[0], name=first), feature(boxes[1], name=second)])
    return run


@pytest.mark.parametrize("names", [("Tumor", "Normal"), ("Normal", "Normal"), ("Stroma", "Stroma"), ("_0", "_2")])
def test_filter_asks_which_outlines_are_tumour(tmp_path, names):
    message = refusal("filter", outlined_run(tmp_path, *names).path, "--annotations", tmp_path / "outlines")
    assert "--classes" in message and all(f"'{name}' ({6 * names.count(name)} outlines)" in message for name in names)


@pytest.mark.parametrize("flags", [("--classes", "tumor"), ("--exclude-classes", "Normal")])
def test_filter_learns_only_the_tumour_outlines(tmp_path, flags):
    run = outlined_run(tmp_path, "Tumor", "Normal")
    printed = succeeds("filter", run.path, "--annotations", tmp_path / "outlines", *flags).out
    assert "inside outlines of 'Tumor' (6 outlines)." in printed
    assert np.array_equal(run.select(keep=run.path / "filter").coords("s0"), run.coords("s0")[:4])


def test_filter_does_not_learn_from_unknown_labels_or_from_the_preparation(tmp_path):
    # The features are tumour and FFPE. Only tumour slides are FFPE, as in TCGA.
    kinds = [("T", "frozen", (1, 0)), ("N", "frozen", (0, 0)), ("T", "FFPE", (1, 9)), ("Unknown", "frozen", (1, 0))] * 5
    rng = np.random.default_rng(0)
    features = {f"s{n}": rng.normal(kind[2], 0.1, (9, 2)) for n, kind in enumerate(kinds)}
    run = feature_run(tmp_path / "run", features | {"ffpe-stroma": rng.normal((0, 9), 0.1, (9, 2))})
    frame = pd.DataFrame([kind[:2] for kind in kinds], columns=["tissue", "preparation"])
    frame = frame.assign(slide_id=list(features), patient_id=range(20), is_normal=(frame.tissue == "N") * 1)
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    printed = succeeds("filter", run.path, "--table", table, "--label", "tissue", "--tumour-value", "T").out
    assert "labelled normal where tissue is 'N' (5 slides)." in printed and "5 tumour and 0 normal slides" in printed
    slides = Result(run.path / "filter").table("slides.csv").set_index("slide_id")
    assert slides.reason["s3"] == "tissue is Unknown" and slides.labels.notna().sum() == 10
    assert slides.kept[["s0", "s1", "s3"]].tolist() == [9, 0, 9]
    assert_inputs_are_shown(run.path / "filter", printed, FilterResult)
    assert "--tumour-value" in refusal("filter", run.path, "--table", table, "--label", "is_normal")


def test_a_briefly_tuned_filter_keeps_the_tumour(synthetic, tmp_path):
    succeeds("tile", *(synthetic.slides / f"demo-{n}.svs" for n in range(1, 7)), "--out", tmp_path, "--size", 128)
    flags = "--arch", "test_resnet", "--from-scratch", "--size", 32, "--epochs", 1, "--batch", 32, "--tiles", 32
    assert tilestream("filter", tmp_path, "--annotations", synthetic.annotations, *flags).status == 0
    metrics = Result(tmp_path / "filter").json("metrics.json")
    assert min(metrics["sensitivity"], metrics["specificity"]) > 0.5
