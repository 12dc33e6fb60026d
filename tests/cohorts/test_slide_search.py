"""A search lists every file that looks like a slide, and what is not read fails with its format named."""

import os
import threading
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

import tilestream as ts
from tests.cohorts.test_slide_list import touch
from tests.storage.test_remote import _server, s3  # noqa: F401
from tests.support.dicom import write_instance
from tests.support.files import reduced, write_tiff
from tests.support.formats import errors
from tests.support.ome_zarr import write_zarr
from tilestream.cohorts import slide_list
from tilestream.cohorts.slide_list import list_slides
from tilestream.runs.pixels import RunPixels
from tilestream.slides.fingerprint import Fingerprint

NAMED = {"c.KFB": "KFB"}
NAMED |= {f"e.{name.lower()}": name for name in ("IMS", "VMIC", "ZIF", "IBL", "CSP")}
NAMED |= {"e.jpx": "(JPX)", "e.svs.gz": "gzip"}


def write_unsupported(folder, tissue):
    touch(folder, "_a_/stack1/frame_t.ets", "features.zarr/0/0")
    touch(write_zarr(folder / "d.ome.zarr", tissue[:64, :64]), "preview.png")
    Image.fromarray(tissue).save(folder / "a.vsi", "TIFF")
    for name in (*NAMED, "counts.tsv.gz"):
        (folder / name).write_bytes(bytes(range(200)))


def test_formats_that_are_not_read_fail_by_name_and_leave_their_converted_copies_alone(tmp_path, tissue):
    write_unsupported(tmp_path, tissue)
    write_tiff(tmp_path / "a.ome.tif", tissue)
    found = errors(tmp_path)
    assert found.pop("a") is found.pop("d") is None and "is read instead" in found.pop("a.vsi")
    assert found.keys() == NAMED.keys()
    assert all(f"{name} format is not supported; " in found[file] for file, name in NAMED.items())
    assert all(Fingerprint.of(source.path).content for source in list_slides(tmp_path))


def test_a_prefix_is_searched_like_a_folder(tmp_path, tissue, s3):  # noqa: F811
    write_unsupported(tmp_path, tissue)
    write_instance(tmp_path / "DCM_0", tissue)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        s3.put(f"search/{file.relative_to(tmp_path)}", file)
    found = errors("s3://slides/search/")
    assert found.pop("d") is found.pop("search") is None and "download this slide" in found.pop("a")
    assert found.keys() == NAMED.keys()
    assert all(name in found[file] for file, name in NAMED.items())


def test_zarr_is_a_slide_only_if_it_is_ome_zarr(tmp_path):
    touch(tmp_path, "a.zarr/.zattrs", "b.zarr/.zattrs", "c.avs")
    (tmp_path / "a.zarr" / ".zattrs").write_text('{"multiscales": []}')
    assert list(errors(tmp_path)) == ["a", "c"]


def test_the_pictures_of_a_vms_slide_are_not_slides(tmp_path):
    touch(tmp_path, "a 1.vms", "a 1.jpg", "a 1(0,1).jpg", "a 1_macro.jpg", "a 1_map2.jpg", "a 10.jpg")
    assert [source.path.name for source in list_slides(tmp_path)] == ["a 1.vms", "a 10.jpg"]


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_the_preview_in_a_real_vsi_never_opens(tmp_path, real_data, reader):
    path = real_data / "awkward" / "vsi-ets-test-jpg2k.vsi"
    (tmp_path / "renamed.tif").write_bytes(path.read_bytes())
    for file in (path, tmp_path / "renamed.tif"):
        with pytest.raises(ts.SlideError, match="Olympus VSI"):
            ts.open_slide(file, reader=reader)


def test_every_real_awkward_file_is_accounted_for(real_data):
    found = errors(real_data / "awkward")
    failed = {name: error for name, error in found.items() if error}
    assert failed.keys() == {"orientation-6", "vsi-ets-test-jpg2k"}
    assert all("not supported" in error and "damaged" not in error for error in failed.values())
    assert found.keys() - failed.keys() == {
        *("bioformats-jpeg2000", "bioformats-planar-jpeg", "dicom-no-extension", "grey-alpha-jpeg", "jpeg-ls"),
        *("rgb-as-channels", "two-scenes", "two-scenes.scene-2"),
    }


@pytest.mark.parametrize("pattern", ["DCM_{}", "IM0000{}", "level-{}.dcm", "00000{}.dcm", "DICOM/I{}"])
def test_dicom_series_with_generic_names_take_their_folders_name(tmp_path, tissue, pattern):
    for number, case in enumerate(("case-A", "case-B")):
        touch(tmp_path, f"{case}/README", f"{case}/{pattern.format(0)}")
        for level in (0, 1):
            write_instance(
                tmp_path / case / pattern.format(level), reduced(tissue, 4 + 4 * level), series=f"1.{number}"
            )
    assert errors(tmp_path) == {"case-A": None, "case-B": None}
    assert ts.open_slide(tmp_path / "case-B" / pattern.format(1)).id == "case-B"


@pytest.mark.parametrize(("names", "expected"), [(["y.dcm", "x.dcm"], "x"), (["DCM_1", "DCM_0"], "case")])
def test_the_files_of_a_series_that_are_given_one_by_one_are_one_slide(tmp_path, tissue, names, expected):
    (folder := tmp_path / "case").mkdir()
    files = [write_instance(folder / n, reduced(tissue, 4 + 4 * at), series="1.1") for at, n in enumerate(names)]
    other = write_instance(folder / "other.dcm", tissue[:256, :256], series="1.2")
    for given in ([*files, other], [files[0], folder]):
        assert [(each.id, each.refusal) for each in slide_list.list_slides(given)] == [(expected, ""), ("other", "")]


def test_dicom_files_keep_names_of_their_own_and_where_series_share_a_folder(tmp_path, tissue):
    names = ["shared/1.dcm", "shared/2.dcm", "own/S21-1044.dcm", "uid/1.2.840.77"]
    touch(tmp_path, *names)
    for number, name in enumerate(names):
        write_instance(tmp_path / name, tissue[:256, :256], series=f"1.{number}")
    assert errors(tmp_path) == dict.fromkeys(["1", "2", "S21-1044", "1.2.840.77"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["7.dcm"], "7"), (["wsi-7.dcm"], "wsi-7"), (["1.dcm", "2.dcm"], "case"), (["DCM_0"], "case")],
)
def test_the_id_of_a_dicom_series_does_not_depend_on_its_neighbours(tmp_path, tissue, names, expected):
    (folder := tmp_path / "case").mkdir()
    for level, name in enumerate(names):
        write_instance(folder / name, reduced(tissue, 4 + 4 * level), series="1.1")
    assert list(errors(folder)) == [expected]
    write_instance(folder / "9.dcm", tissue[:256, :256], series="1.2")
    assert errors(folder) == {expected: None, "9": None}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"syntax": uid.RLELossless}, "RLE"),
        ({"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}, "MONOCHROME2"),
        ({"SOPClassUID": uid.CTImageStorage}, "CT Image"),
    ],
)
def test_whole_dicom_files_that_are_not_read_are_not_called_damaged(tmp_path, tissue, options, cause):
    with pytest.raises(ts.SlideError, match=f"{cause}.* not supported; "):
        ts.open_slide(write_instance(tmp_path / "a.dcm", tissue[:256, :256], **options))


def test_a_coarse_dicom_level_in_an_unsupported_codec_is_left_out(tmp_path, tissue):
    write_instance(tmp_path / "b.dcm", reduced(tissue, 4), syntax=uid.JPEGLSLossless)
    assert len(ts.open_slide(write_instance(tmp_path / "a.dcm", tissue)).levels) == 1


def test_a_second_region_of_a_dicom_series_is_not_taken_for_a_level(tmp_path, tissue):
    write_instance(tmp_path / "a.dcm", np.tile(tissue[:256], (1, 4, 1)))
    write_instance(tmp_path / "b.dcm", np.tile(tissue[:, :256], (3, 1, 1)))
    with pytest.raises(ts.SlideError, match="several scanned regions"):
        ts.open_slide(tmp_path / "a.dcm")


def test_ids_are_composed_unicode(tmp_path):
    touch(tmp_path, unicodedata.normalize("NFD", "Müller.svs"))
    assert list_slides(tmp_path)[0].id == unicodedata.normalize("NFC", "Müller")


def test_unreadable_files_neither_break_nor_hang_the_listing(tmp_path, monkeypatch):
    for name in ("pipe.ome.tif", "pipe"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "cut.ome.tif").write_bytes(b"II*\0\x08\0\0\0\xff")
    (tmp_path / "gone.ome.tif").symlink_to(tmp_path / "nothing")
    assert [source.id for source in list_slides(tmp_path)] == ["cut", "gone", "pipe"]

    answer = threading.Event()
    monkeypatch.setattr(slide_list, "_HEADER_TIMEOUT_S", 0.5)
    monkeypatch.setattr(
        slide_list, "scene_names", lambda path: answer.wait() and None if path.name == "cut.ome.tif" else None
    )
    assert ["hung" in source.refusal for source in list_slides(tmp_path)] == [True, False, False]
    answer.set()


def test_a_run_finds_a_dicom_series_whose_folder_was_renamed(tmp_path, tissue):
    touch(tmp_path, "old/DCM_0")
    path = write_instance(tmp_path / "old" / "DCM_0", tissue)
    run = ts.embed(path, tmp_path / "run", "tilestream.demo.encoder:small", size=128, workers=0, device="cpu")
    folder = path.parent.rename(tmp_path / "new")
    assert RunPixels(run, folder).source("old").path == folder / "DCM_0"
