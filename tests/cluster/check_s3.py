"""Slides on SeaweedFS's S3 server, which runs on one node while the other reads from it."""

import json
import shutil
from pathlib import Path

import pytest

import tilestream as ts
from tests.cluster.conftest import require
from tests.cluster.nodes import wait_until
from tests.cluster.results import EMBED, PRETRAIN, assert_same_run, assert_same_training, processed
from tests.support.dicom import write_series
from tests.support.ndpi import write_ndpi
from tests.support.ome_zarr import write_zarr

KEY, SECRET, PORT = "dummy-key", "dummy-secret", 8333


class Bucket:
    def __init__(self, nodes, folder):
        self.server, self.client = nodes
        self.client.environment |= {
            "AWS_ENDPOINT_URL": f"http://{self.server.address}:{PORT}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        (folder / "volumes").mkdir()
        options = ["-master.telemetry=false", "-master.volumeSizeLimitMB=100", "-volume.max=20", "-dir=volumes"]
        options += [f"-ip={self.server.address}", "-s3", f"-s3.port={PORT}", "-s3.config=s3.json"]
        weed = self.server.start("weed", "server", *options)
        wait_until(lambda: self.server.run("ss", "-Hltn", f"sport = :{PORT}"), "the server listens", weed)

    def upload(self, folder):
        """Return the signed URLs of the SVS files."""
        return self.client.run("python", Path(__file__).with_name("s3_client.py"), folder).split()

    def embed(self, *slides, out="run", **options):
        return self.client.run("tilestream", "embed", *slides, "--out", out, *EMBED, **options)


@pytest.fixture
def bucket(nodes, folder):
    require("weed", "ss")
    yield (bucket := Bucket(nodes, folder))
    assert bucket.client.count_unroutable() == bucket.server.count_unroutable() == 0


def test_each_format_gives_the_features_of_its_local_file_and_is_not_embedded_twice(bucket, folder, slides, tissue):
    (cohort := folder / "upload/cohort 1").mkdir(parents=True)
    shutil.copy(slides / "a.svs", cohort / "é + 50%.svs")
    write_ndpi(cohort / "hamamatsu.ndpi", tissue[:640, :768])
    write_series(cohort / "case-A", tissue, name="DCM_")
    write_zarr(cohort / "ngff4.ome.zarr", tissue[::-1])
    write_zarr(cohort / "ngff5.ome.zarr", tissue[:, ::-1], version=3)
    (signed,) = bucket.upload(cohort.parent)
    bucket.embed(cohort, out="local")
    expected = ts.open_run(folder / "local")

    assert len(processed(bucket.embed("s3://slides/cohort 1/"))) == 5
    assert_same_run(folder / "run", expected)
    assert not processed(bucket.embed("s3://slides/cohort 1/"))

    output = bucket.embed(signed, out="signed")
    assert_same_run(folder / "signed", expected, ["é + 50%"])
    stored = b"".join(file.read_bytes() for file in (folder / "signed").rglob("*") if file.is_file())
    assert signed.rpartition("X-Amz-Signature=")[2].encode() not in stored + output.encode()

    output = bucket.embed("s3://slides/cohort 1/", status=2, AWS_SECRET_ACCESS_KEY="mistyped")
    assert "no access to s3://slides/cohort 1" in output and "mistyped" not in output
    assert "there is no s3://slides/absent.svs" in bucket.embed("s3://slides/absent.svs", out="absent", status=1)


def test_pretraining_gives_the_weights_of_local_files(bucket, folder, slides, local_training):
    bucket.upload(slides)
    launcher = ["torchrun", "--standalone", "--nproc-per-node", 2]
    bucket.client.run(*launcher, "-m", "tilestream", "pretrain", "s3://slides/", "--out", "encoder", *PRETRAIN)
    assert_same_training(folder / "encoder", local_training)
