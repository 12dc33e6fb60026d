"""Dirty tables of outcomes."""

import numpy as np
import pytest

import tilestream as ts
from tests.support.command import tilestream
from tests.support.survival import planted_cohort
from tilestream.analyses.survival.baselines import stage_group
from tilestream.analyses.survival.outcomes import PatientOutcome, read_outcomes
from tilestream.analyses.survival.settings import OutcomeSettings


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return planted_cohort(tmp_path_factory.mktemp("dirty"), 30, slides=2, tiles=4)


def changed(column, value, *rows):
    """Rows are numbered as a spreadsheet shows them."""

    def change(frame):
        frame.loc[np.array(rows) - 2, column] = value
        return frame

    return change


def recoded(**columns):
    return lambda frame: frame.assign(**columns)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (recoded(recurred=0), "", "column 'recurred', rows 2, 3, 4, 5, 6, 7, 8, 9, ...: there are no events in 30"),
        (recoded(recurred=[1] * 4 + [0] * 56), "", "only 2 events"),
        (changed("days", -3, 6, 7), "", "column 'days', rows 6, 7: -3 is a negative time"),
        (changed("days", "soon", 9), "", "column 'days', row 9: 'soon' is not a number"),
        (changed("days", "inf", 8, 9), "", "column 'days', rows 8, 9: inf days is longer than a life"),
        (changed("days", 7, 5), "", "column 'days', rows 4, 5: p001 has two different values"),
        (recoded(recurred=[0, 1] * 30), "", "column 'recurred', rows 2, 3: p000 has two different values"),
        (lambda frame: frame.iloc[[0, *range(60)]].assign(days=range(1, 62)), "", "rows 2, 3: p000-0 has '1' and '2'"),
        (changed("recurred", 2, 4, 5), "", "column 'recurred', rows 4, 5: among '0' ("),
        (changed("recurred", 9, 4, 5), "--event-value 1", "'9' (1 patient), '9' may or may not"),
        (recoded(), "--event-value yes", "no events of the kind 'yes'"),
        (recoded(), "--event-value 1 --censored-value 1", "give it once"),
        (recoded(censorship=1), "--event censorship", "does not show which value means censored"),
        (lambda frame: frame[:12], "", "column 'recurred', rows 2, 3, 4, 5, 6, 7, 8, 9, ...: 6 patients are too few"),
        (recoded(days=lambda frame: frame.days / 30 // 1 + 1), "", "check --time-unit"),
        (recoded(), "--time-unit years", "years is longer than a life"),
        (recoded(days=lambda frame: frame.days.where(frame.recurred == 1)), "", "last contact as --follow-up"),
        (recoded(seen=900), "--follow-up seen", "has a time to the event, but recurred says there was none"),
        (recoded(), "--time day", "there is no column 'day'"),
        (changed("stage", "IV", 3), "", "column 'stage', rows 2, 3: p000 has two different values"),
        (lambda frame: frame.drop(columns="stage"), "--baselines stage", "give --stage-column"),
        (recoded(), "--baselines forest", "--baselines must be quick, all, none or some of stage"),
        (recoded(), "--baselines all --baseline-arch resnet_typo", "resnet_typo"),
        (changed("age", "old", 2, 3), "", "column 'age', rows 2, 3: 'old' is not an age"),
        (recoded(), "--validation 0", "split 0 has no validation patients"),
        (recoded(), "--strata patient_id", "no split tests two patients of one stratum"),
        (recoded(), "--alpha 0", "--alpha must be"),
        (recoded(), "--k 4 --k 1", "--k must be"),
        (recoded(), "--k 500", "tiles are too few for 500 clusters"),
        (recoded(), "--splits s.json --folds 3", "leave out --folds"),
    ],
)
def test_bad_input_is_named(cohort, tmp_path, change, flags, message):
    change(cohort.frame.astype(object)).to_csv(tmp_path / "t.csv", index=False)
    arguments = ("--table", tmp_path / "t.csv", *cohort.arguments[2:], *flags.split(), "--out", tmp_path / "out")
    done = tilestream("survival", cohort.run.path, *arguments)
    assert done.status == 2 and message in done.err.splitlines()[-1] and not (tmp_path / "out").exists()


def read(tmp_path, text, time, event, **options):
    (tmp_path / "t.csv").write_text(text)
    cohort = ts.load_cohort(tmp_path / "t.csv")
    return read_outcomes(cohort, OutcomeSettings(time=time, event=event, **options)), cohort


@pytest.mark.parametrize(
    ("event", "censored", "options"),
    [
        ("1.0", "0", {}),
        ("YES", "no", {}),
        ("TRUE", "False", {}),
        ("1:Recurred/Progressed", "0:DiseaseFree", {}),
        ("Dead", "Alive", {}),
        ("2", "1", {"event_value": ["2.0"]}),
        ("0", "1", {"event_value": ["0"]}),
        ("Distant  metastasis", "none", {"event_value": ["distant metastasis"], "censored_value": ["None"]}),
    ],
)
def test_codings_of_events(tmp_path, event, censored, options):
    found, _ = read(tmp_path, f"patient_id,t,event\na,10,{event}\nb,20,{censored}\n", "t", "event", **options)
    assert found == {"a": PatientOutcome(10, True, ""), "b": PatientOutcome(20, False, "")}


CERTAIN_NAMES = [
    "event",
    "recurred",
    "Death",
    "died_of_disease",
    "death_5yr",
    "recurrence_within_2_years",
    "new_tumor_event",
    "OS_event",
    "progression_free_survival_event",
    "DiseaseFreeSurvivalEvent",
    "event_free_survival_event",
    "relapse_status",
]
CONVENTIONAL_NAMES = ["status", "e", "OS", "PFI", "DFS_STATUS"]
UNCLEAR_NAMES = [
    "NED_status",
    "OS_5yr",
    "5yr_survival",
    "DFS_2y",
    "disease_free",
    "disease_free_status",
    "event_free",
    "survival_status",
    "recurrence_free_survival",
    "metastasis_absent",
    "recurrence_negative",
    "ER_status",
    "no_event",
    "censoring_event",
    "OS_censor",
]


@pytest.mark.parametrize("column", CERTAIN_NAMES + CONVENTIONAL_NAMES + UNCLEAR_NAMES)
@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("yes", "no")])
def test_a_code_is_the_event_only_where_the_name_makes_that_certain(tmp_path, column, yes, no):
    text = f"patient_id,t,{column}\na,10,{yes}\nb,20,{no}\n"
    if column in CERTAIN_NAMES or (column in CONVENTIONAL_NAMES and yes == "1"):
        found, _ = read(tmp_path, text, "t", column)
        assert (found["a"].event, found["b"].event) == (True, False)
    else:
        with pytest.raises(ts.InputError, match="--event-value"):
            read(tmp_path, text, "t", column)


@pytest.mark.parametrize("value", ["1:NED", "1:Alive", "1:DiseaseFree", "1:No recurrence"])
def test_a_labelled_code_must_name_an_event(tmp_path, value):
    with pytest.raises(ts.InputError, match="may mean censored"):
        read(tmp_path, f"patient_id,t,event\na,10,{value}\nb,20,0:Other\n", "t", "event")


def test_gaps_and_zeros_are_listed_and_units_converted(tmp_path):
    text = "patient_id;DFS_MONTHS;e\na;12,0;1\nb;[Not Available];0\nc;0;0\nd;3;'--\ne;6;0\ne;6;0\n"
    found, cohort = read(tmp_path, text, "DFS_MONTHS", "e")
    assert {name: each.days for name, each in found.items()} == {"a": 365.25, "e": 182.625}
    reasons = [(each.row, each.reason) for each in cohort.exclusions]
    assert reasons == [(3, "no DFS_MONTHS"), (4, "DFS_MONTHS is 0"), (5, "no e")]
    assert read(tmp_path, text, "DFS_MONTHS", "e", time_unit="weeks")[0]["a"].days == 84


def test_times_in_two_columns(tmp_path):
    text = "patient_id,status,days_to_death,last\na,Dead,300,250\nb,Alive,'--,900\nc,Dead,'--,40\n"
    found, cohort = read(tmp_path, text, "days_to_death", "status", follow_up="last")
    assert found == {"a": PatientOutcome(300, True, ""), "b": PatientOutcome(900, False, "")}
    assert cohort.reasons() == {"no days_to_death": 1}


def test_stages_are_grouped_however_they_are_written():
    cells = ["Stage IIIA", "stage iv", "IA2", "2b", "pIIB", "Stage 0", "Stage X", "early", "T2"]
    assert list(map(stage_group, cells)) == ["III", "IV", "I", "II", "II", "0", "", "early", "T2"]
