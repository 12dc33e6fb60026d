import csv
from collections import Counter

import numpy as np
import openpyxl
import pytest
from hypothesis import given, strategies as st

import tilestream as ts
from tests.support.command import tilestream
from tilestream.demo.slides import write_slide


def write_cohort(path, patients=200, sites=0, seed=0, slides=(1, 4)):
    rng = np.random.default_rng(seed)
    rows = []
    for patient in range(patients):
        site, label = f"s{rng.integers(sites)}" if sites else "", "yes" if patient % 10 < 3 else "no"
        rows += [[f"{patient:03}-{n}", f"{patient:03}", site, label] for n in range(rng.integers(*slides))]
    path.write_text("\n".join(map(",".join, [["slide_id", "patient_id", "site", "label"], *rows])))
    return {row[1]: row[2:] for row in rows}


def split(table, *flags, name="splits.json"):
    result = tilestream("split", table, "--out", table.with_name(name), *flags)
    assert result.status == 0, result.err
    return ts.load_splits(table.with_name(name))


def test_five_folds_are_70_10_20_and_stratified(tmp_path):
    facts = write_cohort(tmp_path / "t.csv")
    for each in split(tmp_path / "t.csv"):
        counts = {part: Counter(facts[patient][1] for patient in patients) for part, patients in each.patients.items()}
        assert counts == {"train": {"yes": 42, "no": 98}, "val": {"yes": 6, "no": 14}, "test": {"yes": 12, "no": 28}}


@given(st.integers(12, 150), st.sampled_from([0, 1, 6, 25]), st.integers(2, 4), st.integers(0, 99))
def test_no_patient_or_site_is_ever_on_both_sides(tmp_path_factory, patients, sites, folds, seed):
    table = tmp_path_factory.getbasetemp() / "any.csv"
    facts = write_cohort(table, patients, sites, seed)
    splits = split(table, "--folds", folds, "--seed", seed)
    assert sorted(patient for each in splits for patient in each.patients["test"]) == sorted(facts)
    for each in splits:
        assert sorted(patient for members in each.patients.values() for patient in members) == sorted(facts)
        assert all(each.patients.values())
        assert all({slide[:3] for slide in each.slides[part]} == set(each.patients[part]) for part in each.slides)
        train, val, test = ({facts[patient][0] for patient in members} for members in each.patients.values())
        assert sites <= 1 or test.isdisjoint(train | val)


def test_whole_sites_still_give_even_folds(tmp_path):
    facts = write_cohort(tmp_path / "t.csv", 1000, sites=40)
    for each in split(tmp_path / "t.csv"):
        assert [len(members) for members in each.patients.values()] == pytest.approx([700, 100, 200], abs=15)
        assert sum(facts[patient][1] == "yes" for patient in each.patients["test"]) == pytest.approx(60, abs=6)


def test_a_patients_texture_and_a_sites_tint_score_at_chance(tmp_path):
    """A nearest-neighbour model that can recognise only the patient or the site."""
    facts, rng = write_cohort(tmp_path / "t.csv", 600, sites=60, slides=(3, 4)), np.random.default_rng(1)
    hits = []
    for group in (lambda slide: slide[:3], lambda slide: facts[slide[:3]][0]):
        looks = {group(patient): (rng.normal(size=8), rng.random() < 0.5) for patient in facts}
        for each in split(tmp_path / "t.csv"):
            (train, known), (test, truth) = (
                map(np.array, zip(*(looks[group(slide)] for slide in each.slides[part]), strict=True))
                for part in ("train", "test")
            )
            hits.append(np.mean(known[((test[:, None] - train) ** 2).sum(axis=2).argmin(axis=1)] == truth))
    assert np.mean(hits) == pytest.approx(0.5, abs=0.1)


def test_splits_depend_on_the_seed_and_not_on_row_order_or_file_type(tmp_path):
    write_cohort(table := tmp_path / "t.csv", sites=12)
    header, *rows = table.read_text().split("\n")
    (tmp_path / "reversed.csv").write_text("\n".join([header, *rows[::-1]]))
    assert (
        split(table) == split(tmp_path / "reversed.csv") == split(table, name="splits.csv") != split(table, "--seed", 1)
    )


def test_monte_carlo_test_sets_overlap(tmp_path):
    write_cohort(tmp_path / "t.csv")
    tests = [each.patients["test"] for each in split(tmp_path / "t.csv", "--monte-carlo", "--folds", 10)]
    assert {len(test) for test in tests} == {20}
    assert 100 < len({patient for test in tests for patient in test}) < 200


@pytest.mark.parametrize("name", ["splits.json", "splits.csv"])
def test_slides_that_were_left_out_follow_their_patient(tmp_path, name):
    rows = [f"TCGA-{n:02}-0001-{sample}A-01-TS1,{'' if n == 9 else 'x'}" for n in range(10) for sample in ("01", "11")]
    (table := tmp_path / "t.csv").write_text("\n".join(["FILENAME,label", *rows]))
    first = split(table, name=name)[0]
    patient = first.patients["test"][0]
    assert first.slides["test"][0] == f"{patient}-01A-01-TS1"
    assert first.part_of(f"{patient}-11A-01-TS1.UUID") == first.part_of(f"{patient}-01Z-00-DX1") == "test"
    assert first.part_of("unheard-of") is None
    with (tmp_path / "splits.excluded.csv").open() as file:
        assert Counter(row["reason"][:8] for row in csv.DictReader(file)) == {"normal t": 10, "no label": 1}


def test_only_slides_that_a_run_holds_are_split(tmp_path, tissue):
    write_cohort(table := tmp_path / "t.csv", 8, slides=(1, 2))
    (tmp_path / "007-0.svs").touch()
    starts = [0, 1, 0, 3, 4, 5]  # The third slide is a copy of the first, and has the same label.
    slides = [write_slide(tmp_path / f"{n:03}-0.svs", tissue[start:], 0.5) for n, start in enumerate(starts)]
    tilestream("tile", *slides, tmp_path / "007-0.svs", "--out", tmp_path / "run", "--mpp", 2, "--size", 64)
    result = tilestream("split", table, "--slides", tmp_path / "run", "--folds", 2, "--out", tmp_path / "s.json")
    for words in (
        "5 patients",
        "left out 1: a copy of 000-0",
        "left out 1: no such slide",
        "left out 1: failed in the run",
    ):
        assert words in result.out


@pytest.mark.parametrize(
    ("cohort", "flags", "message"),
    [
        ({"sites": 3}, [], "3 separable sites cannot fill 5 test sets; give --folds 3 or --ignore-site"),
        ({"patients": 4}, [], "4 patients are too few"),
        ({}, ["--label", "grade"], "no column 'grade'"),
        ({}, ["--validation", 10], "--validation must be a fraction"),
    ],
)
def test_impossible_splits_are_refused(tmp_path, cohort, flags, message):
    write_cohort(tmp_path / "t.csv", **cohort)
    result = tilestream("split", tmp_path / "t.csv", "--out", tmp_path / "s.json", *flags)
    assert (result.status, (tmp_path / "s.json").exists()) == (2, False)
    assert message in result.err


def test_a_table_is_never_written_over(tmp_path):
    write_cohort(table := tmp_path / "t.csv")
    before = table.read_text()
    assert tilestream("split", table, "--out", table).status == 2
    assert table.read_text() == before


def test_clams_split_files_load(tmp_path):
    (tmp_path / "splits_0.csv").write_text(",train,val,test\n0,007,123.0,b.1\n1,8,,c\n")
    (tmp_path / "splits_10_bool.csv").write_text(",train,val,test\n007,False,False,True\n8,True,False,False\n")
    (tmp_path / "splits_2.csv").write_text(",train,val,test\n0,8,,007\n")
    (tmp_path / "splits_0_descriptor.csv").write_text(",train,val,test\ntumour,1,1,1\n")
    first, second, third = ts.load_splits(tmp_path)
    assert first.slides == {"train": ["007", "8"], "val": ["123"], "test": ["b.1", "c"]}
    assert second.slides == third.slides == {"train": ["8"], "val": [], "test": ["007"]}
    with pytest.raises(ts.InputError, match=r"splits_0.csv has 1 patients on two sides, such as p \(train and test\)"):
        ts.load_splits(tmp_path, patient_of={"8": "p", "c": "p", "007": "q", "123": "r", "b.1": "s"})
    with pytest.warns(UserWarning, match="1 slides that the cohort lacks: 8"):
        ts.load_splits(tmp_path / "splits_2.csv", patient_of={"007": "q", "008": "p"})


@pytest.mark.parametrize("layout", ["two names", "partly filled", "an organ", "merged cells"])
def test_a_site_stays_whole_however_it_is_written(tmp_path, layout):
    prefix = "TCGA" if layout in ("partly filled", "an organ") else "P"
    rows = [[f"{prefix}-{n // 10:02}-{n:04}", f"lab {n // 10}"] for n in range(60)]
    tables = {"a.csv": [["case_id", "site"], *rows]}
    if layout == "two names":
        tables = {"a.csv": [["case_id", "site"], *rows[::2]], "b.csv": [["case_id", "Hospital"], *rows[1::2]]}
    for n, row in enumerate(rows):
        row[1] = {"partly filled": row[1] * (n % 2), "an organ": "Lung"}.get(layout, row[1])
    for name, table in tables.items():
        (tmp_path / name).write_text("\n".join(map(",".join, table)))
    if layout == "merged cells":
        book = openpyxl.Workbook()
        for row in tables["a.csv"]:
            book.active.append(row)
        for top in range(2, 62, 10):
            book.active.merge_cells(f"B{top}:B{top + 9}")
        book.save(tmp_path / "a.xlsx")
        tables = ["a.xlsx"]
    for each in split(*(tmp_path / name for name in tables)):
        train, val, test = ({patient.split("-")[1] for patient in members} for members in each.patients.values())
        assert test.isdisjoint(train | val)
