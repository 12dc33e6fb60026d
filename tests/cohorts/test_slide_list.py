import pytest

import tilestream as ts
from tilestream.cohorts.slide_list import list_slides


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_ids_lose_only_a_known_extension(tmp_path):
    touch(tmp_path, "007.svs", "7.SVS", "1e5.ndpi", "NA.ome.tiff", "A.1.tif", "A.2.tif", "TCGA-01.AB-CD.svs")
    assert {source.id for source in list_slides(tmp_path)} == {"007", "7", "1e5", "NA", "A.1", "A.2", "TCGA-01.AB-CD"}


def test_folders_are_searched_for_slides_alone(tmp_path):
    touch(
        tmp_path,
        "gdc/uuid/a.svs",
        "gdc/result.json",
        "._b.svs",
        "notes.pdf",
        "run/run.json",
        "run/masks/a.jpg",
        "m.mrxs",
    )
    touch(
        tmp_path,
        "m/Slidedat.ini",
        "m/preview.jpg",
        "clusters/tilestream-result.json",
        "clusters/map.png",
        "lost+found/1.svs",
    )
    (tmp_path / "gdc" / "loop").symlink_to(tmp_path)
    assert [source.id for source in list_slides([tmp_path, tmp_path / "m.mrxs"])] == ["a", "m"]


def test_the_files_of_a_dicom_series_are_one_slide(tmp_path, real_data):
    for name in ("level-0.dcm", "level-1.dcm"):
        (tmp_path / name).write_bytes((real_data / "slides" / "camelyon-jpeg.dcm").read_bytes())
    assert len(list_slides(tmp_path)) == 1


@pytest.mark.parametrize("names", [("a.svs", "a.ndpi"), ("site1/1.svs", "site2/1.svs"), ("a.svs", "x/A.svs")])
def test_two_files_with_one_id_both_fail(tmp_path, names):
    touch(tmp_path, *names, "z.svs")
    first, second, other = sorted(list_slides(tmp_path), key=lambda source: source.id == "z")
    assert first.refusal == second.refusal
    assert all(name in first.refusal for name in names)
    assert not other.refusal


@pytest.mark.parametrize(
    "text",
    [
        "path,mpp\n007.svs,0.25\nb c.svs,\n",
        "\ufeffPath ; MPP\r\n007.svs ; 0,25\r\n\r\nb c.svs;NA\r\n;\r\n",
        "My cohort, 2026\n\nsite\tpath\tmpp\nx\t007.svs\t0.25\ny\tb c.svs\n",
        '"path","mpp"\n"007.svs","0,25"\n"b c.svs",""',
        "```csv\npath,mpp\n007.svs,0.25\nb c.svs,\n```\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "slides.csv").write_bytes(text.encode())
    found = [(source.path, source.mpp) for source in list_slides(tmp_path / "slides.csv")]
    assert found == [(tmp_path / "007.svs", 0.25), (tmp_path / "b c.svs", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file\na.svs\n", "no 'path' column"),
        ("path,mpp\na.svs,40x\n", "'mpp', row 2.*'40x' is not a number"),
        ("path,mpp\na.svs,0,25\n", "row 2.*more cells"),
        ("path,mpp\na.svs,\n,0.5\n", "'path', row 3 is empty"),
        ("path\n", "no slides"),
    ],
)
def test_bad_tables_name_the_place(tmp_path, text, message):
    (tmp_path / "slides.csv").write_text(text)
    with pytest.raises(ts.InputError, match=message):
        list_slides(tmp_path / "slides.csv")


@pytest.mark.parametrize(("typed", "message"), [("sildes", "no file or folder"), ("*.svs", "patterns")])
def test_a_mistyped_folder_is_refused_before_a_run_is_made(tmp_path, typed, message):
    with pytest.raises(ts.InputError, match=message):
        ts.tile(tmp_path / typed, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())
