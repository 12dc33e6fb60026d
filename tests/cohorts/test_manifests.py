"""GDC manifests as lists of slides. Every request goes to a server of the test's own."""

import json
from uuid import UUID

import pandas as pd
import pytest

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import collect, difference
from tests.support.http_server import HttpServer
from tilestream.cohorts.ids import slide_name
from tilestream.cohorts.slide_list import list_slides
from tilestream.storage import gdc

pytestmark = pytest.mark.filterwarnings("ignore:.* slides? failed")

IDS = [str(UUID(int=0xABC << 100 | number)) for number in range(4)]
NAMES = [f"TCGA-A{number}-000{number}-01Z-00-DX1.{IDS[-1].upper()}" for number in range(4)]
SMALL = {"size": 128, "mpp": 1, "device": "cpu", "workers": 0, "quiet": True}


@pytest.fixture(autouse=True)
def server(monkeypatch, six_slides):
    with HttpServer(has_etag=False) as server:
        monkeypatch.setenv(gdc.ENDPOINT_VARIABLE, server.address)
        monkeypatch.delenv(gdc.TOKEN_VARIABLE, raising=False)
        for file_id, path in zip(IDS, six_slides, strict=False):
            server.put(f"data/{file_id}", path)
        yield server


def write_manifest(path, count=4, more="", separator="\t", encoding="utf-8"):
    rows = [f"{file_id}\t{name}.svs\t{'0' * 32}\t1000\treleased" for file_id, name in zip(IDS, NAMES, strict=True)]
    text = "\r\n".join(["id\tfilename\tmd5\tsize\tstate", *rows[:count], more])
    path.write_text(text.replace("\t", separator), encoding)
    return path


def test_the_default_address(monkeypatch):
    monkeypatch.delenv(gdc.ENDPOINT_VARIABLE)
    assert gdc.file_address(IDS[0]) == f"https://api.gdc.cancer.gov/data/{IDS[0]}"


@pytest.mark.parametrize(("separator", "encoding"), [("\t", "utf-8"), ("\t", "utf-16"), (";", "utf-8-sig")])
def test_ids_come_from_file_names_without_a_request(server, tmp_path, separator, encoding):
    manifest = write_manifest(tmp_path / "m.txt", separator=separator, encoding=encoding)
    sources = list_slides(manifest)
    assert [(each.id, each.path.key.rpartition("/")[2]) for each in sources] == [*zip(NAMES, IDS, strict=True)]
    assert list_slides(pd.read_csv(manifest, sep=separator, encoding=encoding)) == sources
    assert not server.log


@pytest.mark.parametrize(
    ("row", "cause"),
    [("1.2E+10\ta.svs", "'id', row 4: '1.2E.10' is not a GDC"), (IDS[3], "'filename', row 4 is empty")],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(ts.InputError, match=cause):
        list_slides(write_manifest(tmp_path / "m.txt", 2, row))


def test_another_table_of_file_names_is_not_taken_for_a_manifest(tmp_path):
    (tmp_path / "m.csv").write_text("id,filename\n1,a.svs")
    with pytest.raises(ts.InputError, match="no 'path' column"):
        list_slides(tmp_path / "m.csv")


def test_barcodes_join_the_patient_table(tmp_path):
    pd.DataFrame({"case_submitter_id": [name[:12] for name in NAMES]}).to_csv(tmp_path / "clinical.csv", index=False)
    flags = ["--slides", write_manifest(tmp_path / "m.txt"), "--folds", 3, "--out", tmp_path / "splits.json"]
    assert tilestream("split", tmp_path / "clinical.csv", *flags).status == 0
    cohort = ts.load_cohort(tmp_path / "clinical.csv", [each.id for each in list_slides(tmp_path / "m.txt")])
    assert cohort.patient_of == {name: name[:12] for name in NAMES}


def test_a_table_names_a_slide_by_the_id_that_its_url_gives():
    cells = {
        "https://example.org/get?id=7&token=hunter2#name=a.svs": "a",
        "https://example.org/b%20c.ndpi?Signature=hunter2": "b c",
        f"s3://bucket/{IDS[0]}/*": IDS[0],
        f"s3://bucket/{IDS[1]}/{IDS[2]}.dcm": IDS[1],
        "https://example.org/case-A/DCM_1?Signature=hunter2": "case-A",
        "https://example.org/slides/7": "7",
        "slides/d.ome.zarr/": "d",
        f"downloads/{IDS[0]}/": IDS[0],
    }
    assert {cell: slide_name(cell) for cell in cells} == cells


def test_a_run_lists_other_files_keeps_no_token_and_resumes_with_a_request_a_slide(
    server, tmp_path, six_slides, monkeypatch
):
    manifest, server.token = write_manifest(tmp_path / "m.txt", 2, f"{IDS[3]}\treport.PDF"), "hunter2"
    assert gdc.TOKEN_VARIABLE in json.loads(tilestream("inspect", manifest, "--json").out)[0]["error"]
    (tmp_path / "token.txt").write_text("hunter2\r\n", "utf-8-sig")
    monkeypatch.setenv(gdc.TOKEN_VARIABLE, str(tmp_path / "token.txt"))
    run = ts.tile(manifest, tmp_path / "run", **SMALL)
    assert difference(run.coords(NAMES[1]), collect(six_slides[1], size=128, mpp=1)[1]) == 0
    assert "not a slide" in run.record("report.PDF")["reason"]
    assert not [request for request in server.log if IDS[3] in request.path]
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert ts.open_slide(run.record(NAMES[0])["path"]).id == NAMES[0]
    records = run.records()[:2]
    with server.counted() as log:
        assert ts.tile(manifest, tmp_path / "run", **SMALL).records()[:2] == records
    assert len(log) == 2


def test_the_token_goes_to_no_other_server(server, tmp_path, six_slides, monkeypatch):
    (tmp_path / "token.txt").write_text(token := "hunter2")
    monkeypatch.setenv(gdc.TOKEN_VARIABLE, str(tmp_path / "token.txt"))
    with HttpServer() as other:
        url = other.put(f"data/{IDS[0]}", six_slides[0])
        server.token, server.redirect = token, lambda _: url
        for source in [*list_slides(write_manifest(tmp_path / "m.txt", 1)), *list_slides(url)]:
            assert source.open().mpp
        assert other.log and token not in str(other.log)


def test_a_token_given_in_place_of_its_file_is_not_shown(tmp_path, monkeypatch):
    monkeypatch.setenv(gdc.TOKEN_VARIABLE, "hunter2")
    result = tilestream("inspect", write_manifest(tmp_path / "m.txt"))
    assert result.status and gdc.TOKEN_VARIABLE in result.err and "hunter2" not in str(result)
