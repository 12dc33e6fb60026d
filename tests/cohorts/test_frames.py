"""A DataFrame gives the same result as the CSV file that holds the same table."""

import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tilestream.cohorts.slide_list import list_slides
from tilestream.cohorts.tables import read_sheets, read_table
from tilestream.tiling.regions.tile_lists import KeepList

TEXT = 'slide_id,patient_id,grade,size,seen,note\n1,7,2,1.5,2020-01-31,"a;b|c\nd"\n2,,,2.125,,\n3,9,3,,2021-02-01,Zoë\n'


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("slide_id"),
        lambda frame: frame.set_index("slide_id", drop=False),
        lambda frame: frame.set_index(["slide_id", "patient_id"]),
        lambda frame: frame.set_axis([5, 5, 1]),
        lambda frame: frame.astype({"grade": "category", "note": "category", "patient_id": object}),
        lambda frame: frame.astype({"size": "float32"}),
        lambda frame: frame.convert_dtypes(),
    ],
)
def test_a_frame_has_the_cells_of_its_file(tmp_path, change):
    (path := tmp_path / "t.csv").write_text(TEXT, "utf-8")
    frame = change(pd.read_csv(path, parse_dates=["seen"]))
    before = frame.copy()
    assert read_table(frame, ["slide_id"]).columns == read_table(path, ["slide_id"]).columns
    assert ts.load_cohort(frame).patient_of == {"1": "7", "3": "9"}
    pd.testing.assert_frame_equal(frame, before)


def test_an_unnamed_index_of_names_is_the_first_column():
    counts = pd.DataFrame({"p1": [1.0, 2.0], "p2": [3, 4]}, ["TP53", "EGFR"])
    assert read_sheets(counts) == [b",p1,p2\r\nTP53,1,3\r\nEGFR,2,4\r\n"]


def test_frames_as_slide_lists_and_keep_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = list_slides(pd.DataFrame({"path": [tmp_path / "a.svs", "b.svs"], "mpp": [0.25, np.nan]}))
    assert [(str(each.path), each.mpp) for each in sources] == [(str(tmp_path / "a.svs"), 0.25), ("b.svs", None)]
    tiles = pd.DataFrame({"slide_id": "a", "x": [0.0, 256.0], "y": [5, 6], "keep": [False, True]})
    assert KeepList(tiles).coords("a").tolist() == [[256, 6]]


def test_split_takes_frames(tmp_path):
    slides = pd.DataFrame({"slide_id": [f"s{n}" for n in range(12)], "patient_id": np.arange(12) // 2})
    patients = pd.DataFrame({"label": [0, 1] * 3}, pd.Index(range(6), name="patient_id"))
    slides.to_csv(tmp_path / "slides.csv")
    patients.to_csv(tmp_path / "patients.csv")
    ts.split([slides, patients], out=tmp_path / "a.json", folds=3)
    ts.split([str(tmp_path / "slides.csv"), tmp_path / "patients.csv"], out=str(tmp_path / "b.json"), folds=3)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"age": [1]}), "DataFrame has no 'slide_id' or"),
        (pd.DataFrame(), "DataFrame has no 'slide_id' or"),
        (7, "a path or a pandas DataFrame, not int"),
    ],
)
def test_a_table_without_ids_is_refused(table, message):
    with pytest.raises(ts.InputError, match=message):
        ts.load_cohort(table)
