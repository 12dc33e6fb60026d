"""Which slides are one patient's, and that no row or file of the user's is lost."""

import json
import os
import subprocess
import sys
import unicodedata
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.sparse.csgraph import connected_components

import tilestream as ts
from tests.support.command import tilestream
from tilestream.analyses.common.cohort import splits_of
from tilestream.cohorts.patients import patients_of_rows
from tilestream.cohorts.settings import SplitSettings
from tilestream.cohorts.tables import read_table


@pytest.fixture
def load(tmp_path):
    def run(*texts, slide_ids=None, encoding="utf-8", **options):
        paths = [tmp_path / f"t{n}.csv" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding)
        return ts.load_cohort(paths, slide_ids, **options)

    return run


def two_cases_each(column):
    return f"slide_id,case_id,{column}\n" + "".join(f"s{n},C{n:02},P{n // 2}\n" for n in range(20))


@pytest.mark.parametrize(
    "column",
    [
        *("PatientID", "MRN", "subject_id", "participant_id", "Patient #", "Medical Record Number", "anon_patient_id"),
        *("PatientUID", "PATIENTUID", "patient_hash", "patient_id_anon", "donor", "Donor", "hashed patient", "pt_id"),
        *("subject_id_2019", "biobankPatientNo", "mypatientid", "ID of patient", "Patientennummer", "hospital_mrn"),
        *("individual", "patient_name", "Accession No.", "USUBJID", "pat_pseudonym", "MRN (coded)", "patient_id_v2"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"patient_column": "case_id"}])
def test_cases_of_one_person_are_one_patient(load, column, options):
    cohort = load(two_cases_each(column), **options)
    assert cohort.text("patient_id") == [f"C{n - n % 2:02}" for n in range(20)]
    assert f"slides from 'slide_id', patients from 'case_id' and '{column}'" in cohort.notes[0]
    assert "20 ids were merged into 10 patients" in cohort.notes[-1]


@pytest.mark.parametrize("seed", range(8))
def test_patients_are_the_connected_components_of_shared_identifiers(load, seed):
    """The three columns draw from the same numbers, which must link nothing across columns."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 90, (40, 3)) * (rng.random((40, 3)) < 0.8)
    ids[:, 0] = 1 + rng.permutation(40)
    expected = connected_components(((ids[:, None] == ids) & (ids > 0)).any(axis=2))[1]
    rows = [f"s{n}," + ",".join(str(each or "unknown") for each in row) for n, row in enumerate(ids)]
    found, reversed_ = (load("\n".join(["slide_id,case_id,MRN,subject_id", *r])).patient_of for r in (rows, rows[::-1]))
    assert found == reversed_
    for a, b in combinations(range(40), 2):
        assert (found[f"s{a}"] == found[f"s{b}"]) == (expected[a] == expected[b])


def test_a_patient_table_links_cases_and_each_slide_keeps_its_own_row(load):
    cohort = load("slide_id,case_id\na,1\nb,2\nc,3\n", "case_id,MRN,grade\n1,3,low\n2,3,high\n3,1,low\n4,1,high\n")
    assert (cohort.text("patient_id"), cohort.text("grade")) == (["1", "1", "3"], ["low", "high", "low"])
    assert [(each.row, each.reason) for each in cohort.exclusions] == [(5, "the patient's slides have other rows")]


@pytest.mark.parametrize(
    ("slides", "patients"),
    [
        ("slide_id,case_id,PatientID\na,1,2\nb,2,1\n", "patient_id,age\n2,50\n1,60\n"),
        ("slide_id,patient_id,case_id\na,1,2\nb,2,1\n", "case_id,age\n2,50\n1,60\n"),
        ("slide_id,case_id,MRN\na,1,M2\nb,2,M1\n", "patient_id,age\nM2,50\nM1,60\n"),
        ("slide_id,case_id\na,2\nb,1\n", "patient_id,age\n2,50\n1,60\n"),
    ],
)
def test_tables_join_on_the_identifier_that_they_share(load, slides, patients):
    cohort = load(slides, patients)
    assert (cohort.numbers("age"), len(set(cohort.text("patient_id")))) == ([50, 60], 2)


def test_the_rows_of_a_slide_list_get_the_same_patients(tmp_path):
    (path := tmp_path / "t.csv").write_text("path,case_id,MRN\na.svs,C2,M1\nb.svs,C1,M1\nc.svs,,\nd.svs,,M2\n")
    assert patients_of_rows(read_table(path, ["path"]), "path") == ["C1", "C1", "", "M2"]


def test_placeholders_and_case_control_flags_link_nobody(load):
    cohort = load("slide_id,patient_id,MRN,case\na,p,Anonymous,1\nb,q,Anonymous,1\nc,r,?,0\nd,s,?,0\n")
    assert cohort.text("patient_id") == ["p", "q", "r", "s"]


@pytest.mark.parametrize(
    "column",
    [
        *("patient_age", "patient_notes", "patient_idh_status", "pT", "patient_zip_code", "patient_no_of_slides"),
        *("matched_patient_id", "number_of_patients", "donor_type", "path_no", "case_type", "IssuerOfPatientID"),
    ],
)
def test_a_column_that_describes_patients_links_nobody(load, column):
    assert len(set(load(two_cases_each(column)).text("patient_id"))) == 20


def table_of(rows=30, **columns):
    """A column is a function of the row's number."""
    lines = [[f"s{n}", *(str(value(n)) for value in columns.values())] for n in range(rows)]
    return "\n".join(map(",".join, [["slide_id", *columns], *lines]))


def unique(n):
    return f"U{n:02}"


@pytest.mark.parametrize("main", ["patient_id", "case_id"])
@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("accession", lambda n: "A2024"),
        ("PatientID", lambda n: "TEST"),
        ("MRN", lambda n: 0 if n < 2 else 5000 + n),
        ("MRN", lambda n: 0 if n % 2 == 0 else n),
        ("MRN", lambda n: ["000000", "-1", "9999"][n % 3] if n < 9 else 5000 + n),
        ("MRN", lambda n: "ANON" if n < 4 else f"ANON{n}"),
        ("PatientName", lambda n: "Anonymous^Patient" if n % 2 else f"N{n}"),
    ],
)
def test_a_constant_or_placeholder_links_nobody(load, main, column, value):
    assert load(table_of(**{main: unique, column: value})).text("patient_id") == list(map(unique, range(30)))


@pytest.mark.parametrize("placeholder", ["ANON", "0"])
def test_a_placeholder_in_the_patient_column_leaves_the_cases_apart(load, placeholder):
    text = table_of(patient_id=lambda n: placeholder if n < 10 else f"P{n}", case_id=unique)
    assert len(set(load(text).text("patient_id"))) == 30
    patients_only = "\n".join(line.partition(",")[2] for line in text.split("\n"))
    assert len(load(patients_only).members) == 30


def test_patient_zero_is_a_patient_where_people_are_numbered_from_zero(load):
    cohort = load(table_of(case_id=unique, subject_id=lambda n: n // 3))
    assert cohort.text("patient_id") == [unique(n - n % 3) for n in range(30)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"patient_id": unique, "case_no": lambda n: 1 + n % 28},
            "'1' belongs to both 'U..' and 'U..' in 'patient_id'",
        ),
        ({"patient_id": unique, "case_no": lambda n: 1 + n % 10}, "would merge 3 values of 'patient_id'"),
        ({"case_id": unique, "case_no": lambda n: 1 + n % 10}, "'1' belongs to both 'U..' and 'U..' in 'case_id'"),
        ({"PatientID": unique, "case_id": lambda n: 1 + n % 10}, "'1' belongs to both 'U..' and 'U..' in 'PatientID'"),
        ({"patient_id": unique, "accession": lambda n: f"A{n % 29}"}, "'A0' belongs to both"),
        ({"patient_id": unique, "subject_no": lambda n: 1 + n % 10}, "9 more of its values are shared"),
        ({"case_id": unique, "site": lambda n: n // 10, "patient_no": lambda n: 1 + n % 10}, "its own numbers"),
        ({"case_id": unique, "donor": lambda n: ["living", "deceased"][n % 2]}, "'living' would merge 15 values"),
    ],
)
def test_a_column_that_would_merge_different_people_is_named_and_can_be_ignored(load, columns, message):
    culprit = list(columns)[-1]
    with pytest.raises(ts.InputError, match=f"column '{culprit}', rows .*{message}.*`ignore_column` '{culprit}'"):
        load(table_of(**columns))
    assert load(table_of(**columns), ignore_column=culprit).text("patient_id") == list(map(unique, range(30)))


def test_a_contradiction_is_found_across_tables(load):
    with pytest.raises(ts.InputError, match=r"t0.csv, column 'accession', rows 2, 3: 'A' belongs to both .* in 'MRN'"):
        load("slide_id,case_id,accession\na,C1,A\nb,C2,A\n", "case_id,MRN\nC1,M1\nC2,M2\n")


def test_a_person_who_is_enrolled_twice_is_one_patient(load):
    cohort = load(table_of(patient_id=unique, MRN=lambda n: f"M{n % 29}", accession=lambda n: f"A{n % 29}"))
    assert cohort.text("patient_id") == [unique(n % 29) for n in range(30)]


def test_a_slide_list_skips_a_column_that_would_merge_different_people():
    frame = pd.DataFrame({"path": ["a.svs", "b.svs"], "patient_id": ["p", "q"], "case_no": 1})
    with pytest.warns(UserWarning, match="'case_no'.*is not used"):
        assert patients_of_rows(read_table(frame, ["path"]), "path") == ["p", "q"]


@pytest.fixture
def slides_with_a_copy(tmp_path):
    """Eight patients with two slides each. s0 of U00 and s15 of U07 are the same file."""
    (folder := tmp_path / "slides").mkdir()
    for n in range(16):
        (folder / f"s{n}.svs").write_text(f"slide {n % 15}")
    return folder


@pytest.mark.parametrize("where", [None, "slide_id!=s0", "slide_id!=s15"])
def test_patients_who_have_the_same_slide_stay_in_one_fold(tmp_path, slides_with_a_copy, where):
    (table := tmp_path / "t.csv").write_text(table_of(16, patient_id=lambda n: unique(n // 2), label=lambda n: "x"))
    result = ts.split(table, slides=slides_with_a_copy, out=tmp_path / "s.json", folds=7, where=where)
    assert "7 patients, 15 slides" in result.summary()
    assert "s15 of U07 is a copy of s0 of U00" in result.summary()
    assert result.splits == ts.load_splits(result)
    assert all(len({split.part_of(f"s{n}") for n in (0, 1, 14, 15)}) == 1 for split in result.splits)
    unaware = ts.split(table, out=tmp_path / "unaware.json", folds=8)
    with pytest.raises(ts.InputError, match="U00 = U07 on two sides"):
        splits_of(result.cohort, unaware.path, SplitSettings())


def test_copies_with_different_labels_are_refused(tmp_path, slides_with_a_copy):
    (table := tmp_path / "t.csv").write_text(table_of(16, patient_id=unique, label=lambda n: "ab"[n % 2]))
    with pytest.raises(ts.InputError, match=r"rows 2, 17: the slides s0 and s15 are copies .* label is 'a' and 'b'"):
        ts.split(table, slides=slides_with_a_copy, out=tmp_path / "s.json")


@pytest.mark.parametrize("name", ["old.json", "old.csv", "splits_0.csv"])
def test_a_split_file_that_separates_a_persons_cases_is_refused(load, tmp_path, name):
    if name == "splits_0.csv":
        (tmp_path / name).write_text(",train,val,test\n0,s0,s2,s1\n")
    else:
        load(two_cases_each("note"))
        assert tilestream("split", tmp_path / "t0.csv", "--out", tmp_path / name).status == 0
    with pytest.raises(ts.InputError, match="on two sides"):
        splits_of(load(two_cases_each("MRN")), tmp_path / name, SplitSettings())


def test_split_keeps_a_persons_cases_together_and_prints_why(load, tmp_path):
    load(two_cases_each("PatientID"))
    result = tilestream("split", tmp_path / "t0.csv", "--out", tmp_path / "s.json")
    assert all(words in result.out for words in ("10 patients, 20 slides", "'PatientID'", "C00 = C01"))
    for split in ts.load_splits(tmp_path / "s.json"):
        assert all(split.part_of(f"s{n}") == split.part_of(f"s{n + 1}.scene-2") for n in range(0, 20, 2))


def test_scenes_take_their_files_row_unless_a_table_names_them(load):
    cohort = load(
        "slide_id,patient_id\na.ome.tif,p\nb,q\nb.scene-2,r\nc,s\n",
        "slide_id,grade\na,low\na.scene-3,high\nb,low\nc,high\n",
        slide_ids=["a", "a.scene-2", "a.scene-3", "b", "b.scene-2", "c.scene-2"],
    )
    assert cohort.text("patient_id") == ["p", "p", "p", "q", "r", "s"]
    assert (cohort.text("grade"), cohort.exclusions) == (["low", "low", "high", "low", "", "high"], [])
    scenes = ["a", "a.scene-2"]
    assert load("patient_id,age\na,5\n", slide_ids=scenes).text("patient_id") == ["a", "a"]
    assert load("slide_id\na\na.scene-2\n", patient_column="slide_id").text("patient_id") == ["a", "a"]
    scenes = ["TCGA-56-8308-01Z-00-DX1.AB", "TCGA-56-8308-01Z-00-DX1.AB.scene-2"]
    assert load("slide_id,age\nTCGA-56-8308-01Z-00-DX1,5\n", slide_ids=scenes).numbers("age") == [5, 5]


def test_an_organ_in_the_site_column_does_not_hide_the_hospital(load):
    cohort = load("patient_id,site,hospital\np,Lung,A\nq,Lung,B\n")
    assert cohort.sites() == [{"A"}, {"B"}]
    assert "sites from 'hospital'" in cohort.notes[0]


def test_no_row_disappears_unlisted(load):
    assert load("gastrectomy,patient_id\ndistal,p\ntotal,q\n").text("gastrectomy") == ["distal", "total"]
    cohort = load("patient_id,age\np,50\n# second batch\npatient_id,age\nq,60\nTotal,110\n")
    assert cohort.text("patient_id") == ["p", "q"]
    reasons = {each.row: each.reason for each in cohort.exclusions}
    assert reasons == {3: "a comment", 4: "a repeated header", 6: "a row of totals"}


@pytest.mark.parametrize("rows", [4, 200])
@pytest.mark.parametrize(
    ("encoding", "values"),
    [
        ("gbk", ["北京协和医院", "中山大学肿瘤防治中心"]),
        ("gbk", ["高分化", "中分化", "低分化"]),
        ("cp1251", ["аденокарцинома", "плоскоклеточный рак"]),
        ("cp1251", ["да", "нет"]),
        ("cp1252", ["négatif", "positif"]),
        ("cp1252", ["José", *["none"] * 199]),
        ("cp1252", ["5 µm", *["none"] * 199]),
        *((encoding, ["✓", "5 µm"]) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    ],
)
def test_encodings(load, encoding, values, rows):
    expected = (values * rows)[:rows]
    text = "slide_id,patient_id,note\n" + "".join(f"S{n},P{n},{value}\n" for n, value in enumerate(expected))
    cohort = load(text, encoding=encoding)
    assert cohort.text("note") == expected
    assert any("was read as" in note for note in cohort.notes) != encoding.startswith("utf")


@pytest.mark.parametrize(("in_table", "on_disk"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_match_in_either_unicode_form(load, in_table, on_disk):
    slide = unicodedata.normalize(on_disk, "Zoë-1")
    slides = unicodedata.normalize(in_table, "slide_id,patient_id\nZoë-1.svs,Zoë\n")
    cohort = load(slides, unicodedata.normalize(on_disk, "patient_id,âge\nZOË,50\n"), slide_ids=[slide])
    assert (cohort.text("slide_id"), cohort.numbers("âge")) == ([slide], [50])


def test_split_works_in_an_ascii_locale(load, tmp_path):
    load("slide_id,patient_id,label\n" + "".join(f"Zoë{n},p{n},négatif\n" for n in range(6)))
    (slides := tmp_path / "slides").mkdir()
    for n in range(6):
        (slides / f"Zoë{n}.svs").touch()
    command = [
        "split",
        tmp_path / "t0.csv",
        "--slides",
        slides,
        "--where",
        "label=négatif",
        "--out",
        tmp_path / "s.csv",
    ]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(
        [sys.executable, "-m", "tilestream", *command], env=os.environ | locale, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert ts.load_splits(tmp_path / "s.csv")[0].patient_of == {f"Zoë{n}": f"p{n}" for n in range(6)}


@pytest.mark.parametrize(("name", "text"), [("s.excluded.csv", "slide_id,why\na,blurred\n"), ("s.csv", "train\na\n")])
def test_split_never_overwrites_a_users_own_file(load, tmp_path, name, text):
    load(two_cases_each("note"))
    (tmp_path / name).write_text(text)
    result = tilestream("split", tmp_path / "t0.csv", "--out", tmp_path / "s.csv")
    assert (result.status, name in result.err, (tmp_path / name).read_text()) == (2, True, text)


def test_split_keeps_an_edited_list_of_exclusions(load, tmp_path):
    load(two_cases_each("note"))
    tilestream("split", tmp_path / "t0.csv", "--out", tmp_path / "s.json")
    listing = tmp_path / "s.excluded.csv"
    listing.write_bytes(edited := listing.read_bytes() + b",,s3,,blurred\r\n")
    result = tilestream("split", tmp_path / "t0.csv", "--out", tmp_path / "s.json")
    assert "s.excluded.1.csv" in result.out
    assert (tmp_path / "s.excluded.1.csv").read_bytes() == edited
    assert len(json.loads((tmp_path / "s.json").read_text())["splits"]) == 5
