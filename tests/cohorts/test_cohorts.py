"""Tables, their joins, and --where."""

import openpyxl
import pytest

import tilestream as ts
from tilestream.cohorts.ids import Barcode, read_barcode

CLEAN = "slide_id,patient_id,grade,size\n007,01,high,1.5\n7,1,low,2.25\n1e5,1,low,3\nNA,p3,,4\nA.1,Zoë,high,\n"


@pytest.fixture
def load(tmp_path):
    def run(*texts, slide_ids=None, **options):
        paths = [tmp_path / f"table{n}.csv" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ts.load_cohort(paths, slide_ids, **options)

    return run


def contents(cohort):
    return list(zip(*map(cohort.text, ("slide_id", "patient_id", "grade")), cohort.numbers("size"), strict=True))


EXPECTED = [
    ("007", "01", "high", 1.5),
    ("7", "1", "low", 2.25),
    ("1e5", "1", "low", 3),
    ("NA", "p3", "", 4),
    ("A.1", "Zoë", "high", None),
]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("1.5", "1,5").replace("2.25", "2,25").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").replace(",", " , "),
        "Lung cohort; 2026\nPatient\n\n" + CLEAN.replace("slide_id,patient_id", "Slide ID,PATIENT") + ",,,\n\n",
        "#Slide,Case,Grade,Size\n#STRING,STRING,STRING,NUMBER\n" + CLEAN.replace("p3,,", "p3,[Not Available],"),
        CLEAN.replace("007,", '="007",').replace("A.1,", "C:\\slides\\A.1.svs,"),
        CLEAN.replace("1.5", "\uff11\uff0e\uff15").replace("1,low,3", "1,\uff4c\uff4f\uff57,3"),
        CLEAN.replace("high,1.5", "high\0,1.5"),
        CLEAN + CLEAN + "Total,,,10.75\n",
    ],
)
def test_every_spelling_of_a_table_gives_the_same_cohort(load, text):
    assert contents(load(text)) == EXPECTED


def test_a_workbook_gives_what_excel_shows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [
        ["Cohort"],
        [],
        ["slide_id", "patient_id", "grade", "size"],
        [7, "01", "high", 1.5],
        [7.0, 1, "low", 2.25],
        *EXPECTED[2:],
    ]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert contents(ts.load_cohort(tmp_path / "a.xlsx")) == EXPECTED
    book.active.append(["patient_id", "The study number"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ts.InputError, match="ids in the sheets Sheet, Sheet1; name one"):
        ts.load_cohort(tmp_path / "a.xlsx")
    assert contents(ts.load_cohort(tmp_path / "a.xlsx#Sheet1")) == EXPECTED


def test_formatting_in_a_workbooks_last_cell_adds_no_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["slide_id", "patient_id", "grade", "size"], *EXPECTED]:
        book.active.append(row)
    book.active["XFD1048576"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert contents(ts.load_cohort(tmp_path / "a.xlsx")) == EXPECTED


def test_values_and_ids_as_pathologists_write_them(load):
    text = "slide_id,case_id,ER,TPS,age\nH1/18,a,+,<1%,-\nH2/18,b,-,>=50%,60\n"
    assert (load(text).text("ER"), load(text).numbers("age")) == (["+", "-"], [None, 60])
    assert load(text, where=["ER=-", 'TPS!="<1%"']).text("slide_id") == ["H2/18"]
    gdc = "slide_id,slide_submitter_id\n1f-2e,TCGA-56-8308-01A-01-TS1\n3d-4c,TCGA-56-8308-11A-01-TS1\n"
    assert load(gdc).text("slide_id") == ["TCGA-56-8308-01A-01-TS1"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TCGA-83-5908-01Z-00-DX1.381c8f82-61a0", Barcode("TCGA-83-5908", "83", "tumour", "diagnostic")),
        ("tcga-cr-7395-01a-01-ts1", Barcode("TCGA-CR-7395", "CR", "tumour", "frozen")),
        ("TCGA-56-8308-11A-01-BS1", Barcode("TCGA-56-8308", "56", "normal", "frozen")),
        ("TCGA-A2-A04P", Barcode("TCGA-A2-A04P", "A2")),
        ("C3L-00081-21", Barcode("C3L-00081")),
        ("01BR001-4ffefc66-d0ba", Barcode("01BR001")),
        ("patient_004_node_4", Barcode()),
    ],
)
def test_barcodes(name, expected):
    assert read_barcode(name) == expected


def test_tables_merge_and_every_leftover_is_listed(load):
    cohort = load(
        "slide_id,case_id\na,P1\nb,p1\nc,P2\ngone,P3\n,P4\nd,\n",
        "patient_id,age\nP1,60\nP9,70\n",
        "patient_id,age,stage\np1,60.0,II\n",
        slide_ids=["a", "B", "c", "d", "extra"],
    )
    assert (cohort.text("slide_id"), cohort.numbers("age"), cohort.text("stage")) == (
        ["a", "B"],
        [60, 60],
        ["II", "II"],
    )
    assert set(cohort.excluded.drop(columns="file").fillna(0).itertuples(index=False, name=None)) == {
        (5, "gone", "P3", "no such slide"),
        (6, "", "P4", "no slide id"),
        (7, "d", "", "its patient is unknown"),
        (0, "extra", "", "the slide is in no slide table"),
        (4, "c", "P2", "the patient is in no patient table"),
        (3, "", "P9", "the patient has no slide"),
    }


def test_barcodes_join_patients_and_keep_normal_tissue_out(load):
    slides = ["TCGA-56-8308-01A-01-TS1.AB-12", "TCGA-56-8308-11A-01-TS1.CD-34", "C3N-00001-22"]
    patients = "case_id,case_submitter_id\n74dc-a6,TCGA-56-8308\n11aa-b2,C3N-00001\n"
    cohort = load(patients, slide_ids=slides)
    assert cohort.slides.to_numpy().tolist() == [
        [slides[0], "TCGA-56-8308", "56", "tumour", "frozen"],
        [slides[2], "C3N-00001", "", "", ""],
    ]
    assert len(load(patients, slide_ids=slides, include_normal=True).members) == 3
    assert load("FILENAME,scanner\nTCGA-56-8308-01A-01-TS1,x\n", slide_ids=slides).text("slide_id") == slides[:1]


@pytest.mark.parametrize(
    ("where", "slides"),
    [
        (["grade=HIGH"], ["007", "A.1"]),
        (["Grade == 'low|high'", "size < 2,5"], ["007", "7"]),
        (["grade!=high"], ["7", "1e5"]),
        (["size>=3 and grade=low"], ["1e5"]),
        (["size=3.0"], ["1e5"]),
        (["grade="], ["NA"]),
        (["patient_id=01"], ["007"]),
    ],
)
def test_where(load, where, slides):
    cohort = load(CLEAN, where=where)
    assert cohort.text("slide_id") == slides
    assert cohort.excluded.reason.str.startswith("fails --where").sum() == 5 - len(slides)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"where": ["grde=high"]}, r"no column 'grde' in .*table0.csv; try grade"),
        (CLEAN, {"where": ["grade!=hgih"]}, "no row has 'hgih'; the column holds 'high', 'low'"),
        (CLEAN, {"where": ["__import__('os')"]}, "cannot read `where`"),
        (CLEAN, {"where": ["grade>1"]}, r"table0.csv, column 'grade', rows 2, 3, 4, 6: 'high' is not a number"),
        ('case_id,days\na,"1,234"\n', {"where": ["days>1"]}, "column 'days', row 2: '1,234' may be a decimal or"),
        ("case_id,sex\na,f\nb,m\na,m\n", {"where": ["sex=m"]}, "column 'sex', rows 2, 4: a has 'f' and 'm'"),
        ("slide_id,case_id\na,p\na,q\n", {}, "column 'case_id', rows 2, 3: slide a belongs to p and q"),
        ("slide_id,case_id\nTCGA-56-8308-01A,TCGA-56-0001\n", {}, "belongs to TCGA-56-0001 and TCGA-56-8308"),
        ("slide_id,age\na,1\n", {}, "says which patient.*`patient_column`"),
        ("name,age\na,1\n", {}, "no 'slide_id' or 'patient_id'"),
        (CLEAN, {"patient_column": "mrn"}, "no column 'mrn'"),
        ('case_id,note\na,"open\nb,x\nc,y\n', {}, "row 2 has a quote"),
        ("case_id,x,X\na,1,2\n", {}, "two different columns named 'x'"),
        (CLEAN, {"slide_ids": ["other"]}, "no row of .* is left .*no such slide: 5, such as '007'"),
    ],
)
def test_bad_input_names_the_file_column_and_rows(load, text, options, message):
    with pytest.raises(ts.InputError, match=message):
        load(text, **options)


@pytest.mark.parametrize(
    "cells", [("1,250.5", "2.125"), ("1.250,5", "2,125"), ("1 250,5", "2,125"), ("1250.5", "2.125")]
)
def test_numbers_with_thousands_marks(load, cells):
    assert load("case_id;x\na;{}\nb;{}\n".format(*cells)).numbers("x") == [1250.5, 2.125]


@pytest.mark.parametrize("cells", [("1,250.5", "2,125"), ("0,5", "2.125")])
def test_a_number_that_the_column_does_not_settle_is_refused(load, cells):
    with pytest.raises(ts.InputError, match=r"row 3.*decimal or thousands"):
        load("case_id;x\na;{}\nb;{}\n".format(*cells)).numbers("x")


def test_flags_name_other_columns(load):
    cohort = load("scan,MRN,lab\na,1,x\n", slide_column="scan", patient_column="mrn", site_column="Lab")
    assert cohort.slides.to_numpy()[0, :3].tolist() == ["a", "1", "x"]
    assert load("slide_id\na\n", patient_column="slide_id").patient_of == {"a": "a"}


def test_real_tables(real_data):
    tables = real_data / "tables"
    lusc = ts.load_cohort(
        [tables / name for name in ("TCGA-LUSC-DX_SLIDE.csv", "TCGA-LUSC-DX_CLINI.xlsx", "tcga-cdr-lusc.csv")]
    )
    assert lusc.reasons()["normal tissue (see --include-normal)"] == 326
    assert lusc.slides.preparation.value_counts().to_dict() == {"frozen": 733, "diagnostic": 512}
    assert len(set(lusc.text("gender")) - {""}) == 2
    gdc = ts.load_cohort(tables / "gdc-TCGA-OV-clinical.tsv")
    assert (len(gdc.members), gdc.members[0].patient_id, gdc.numbers("days_to_death")[0]) == (50, "TCGA-13-1495", 2749)
    assert ts.load_cohort(tables / "cbioportal-data_clinical_patients.txt").numbers("OS_MONTHS")[:2] == [None, 31.77]
    assert ts.load_cohort(tables / "slideflow-lung_labels.csv").text("site")[0] == "Site-28"
