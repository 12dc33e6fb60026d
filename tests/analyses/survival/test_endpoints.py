"""The manual's scripts for the paper's endpoint, run as they are written."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tilestream.analyses.survival.baselines import stage_group
from tilestream.analyses.survival.outcomes import PatientOutcome, read_outcomes
from tilestream.analyses.survival.patients import PatientSlides
from tilestream.analyses.survival.settings import OutcomeSettings
from tilestream.analyses.survival.statistics import concordance

PAGE = (Path(__file__).parents[3] / "docs" / "survival.md").read_text("utf-8")
TCGA, CPTAC = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)

CDR = """bcr_patient_barcode,type,age_at_initial_pathologic_diagnosis,gender,ajcc_pathologic_tumor_stage,\
new_tumor_event_type,OS,OS.time,PFI,PFI.time
TCGA-AA-0001,LUSC,67,MALE,Stage IA,Locoregional Recurrence,1,500,1,300
TCGA-AA-0002,LUSC,67,MALE,Stage IB,Distant Metastasis,0,900,1,400
TCGA-AA-0003,LUSC,67,MALE,Stage II,New Primary Tumor,0,900,1,200
TCGA-AA-0004,LUSC,67,MALE,Stage II,Distant Metastasis|New Primary Tumor,0,900,1,200
TCGA-AA-0005,LUSC,67,MALE,Stage IIIA,,1,600,1,600
TCGA-AA-0006,LUSC,67,MALE,Stage IIIA,,1,700,0,700
TCGA-AA-0007,LUSC,,FEMALE,[Discrepancy],#N/A,0,800,1,100
TCGA-AA-0008,LUSC,67,MALE,Stage I,,0,,0,
TCGA-AA-0009,LUAD,67,MALE,Stage I,,0,10,0,10
"""
SINCE = "number_of_days_from_date_of_initial_pathologic_diagnosis_to_date_of_"
CLINICAL = f"""case_id,age,sex,tumor_stage_pathological,type_of_new_tumor,"Recurrence status (1, yes; 0, no)",\
"Recurrence-free survival, days",{SINCE}last_contact,{SINCE}death
C3L-00001,>=90,Male,Stage I,Distant Metastasis,1,250,700,
C3L-00002,60,Female,Stage II,,0,,300,420
C3L-00003,61,Male,Stage II,New Primary Tumor,1,100,800,
C3L-00004,62,Male,Staging is not applicable or unknown,,0,,900,
C3L-00005,63,Male,Stage I,,,,900,
"""


def test_the_endpoint_on_generated_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tcga-cdr.csv").write_text(CDR)
    Path("cptac-clinical.csv").write_text(CLINICAL)
    exec(TCGA, {})
    exec(CPTAC, {})
    cohort = ts.load_cohort(["tcga-recurrence.csv", "cptac-recurrence.csv"])
    assert read_outcomes(cohort, OutcomeSettings(time="days", event="recurred", strata="cohort")) == {
        "TCGA-AA-0001": PatientOutcome(300, True, "TCGA"),
        "TCGA-AA-0002": PatientOutcome(400, True, "TCGA"),
        "TCGA-AA-0005": PatientOutcome(600, False, "TCGA"),
        "TCGA-AA-0006": PatientOutcome(700, False, "TCGA"),
        "TCGA-AA-0007": PatientOutcome(100, False, "TCGA"),
        "C3L-00001": PatientOutcome(250, True, "CPTAC"),
        "C3L-00002": PatientOutcome(420, False, "CPTAC"),
        "C3L-00004": PatientOutcome(900, False, "CPTAC"),
    }
    assert cohort.reasons() == {"no days": 1, "no recurred": 1}
    assert cohort.numbers("any_new_tumour") == [1, 1, 0, 0, 1, 1, 0, 0]
    assert cohort.numbers("age")[-3:] == [90, 60, 62]
    assert list(map(stage_group, cohort.text("stage"))) == ["I", "I", "III", "III", "", "I", "II", ""]


@pytest.mark.parametrize("event", ["recurred", "any_new_tumour", "PFI", "DFI"])
def test_the_manuals_numbers_are_the_real_tables(real_data, tmp_path, monkeypatch, event):
    monkeypatch.chdir(tmp_path)
    shutil.copy(real_data / "tables" / "tcga-cdr-lusc.csv", "tcga-cdr.csv")
    exec(TCGA, {})
    assert len(pd.read_csv("tcga-recurrence.csv")) == 504 - 14
    cohort = ts.load_cohort(["tcga-cdr.csv" if event.isupper() else "tcga-recurrence.csv"])
    known = read_outcomes(cohort, OutcomeSettings(time=f"{event}.time" if event.isupper() else "days", event=event))
    stages = map(stage_group, cohort.text("ajcc_pathologic_tumor_stage" if event.isupper() else "stage"))
    ranks = np.array([["", "I", "II", "III", "IV"].index(stage) for stage in stages], float)
    outcomes = PatientSlides([member.patient_id for member in cohort.members], []).outcomes(known).binned(180)
    c_index = concordance(ranks[ranks > 0], outcomes[ranks > 0])
    assert f"| `{event}` | {len(outcomes)} | {outcomes.events.sum()} | {c_index:.3f} |" in PAGE
