"""The Dockerfile's steps for each version of CUDA. They download several gigabytes."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tilestream as ts
from tests.cluster.conftest import require
from tests.cluster.dockerfile import Image, bootstrap
from tests.cluster.results import EMBED, ENCODER, PRETRAIN, saved_step

_GIGABYTES = 25  # Without metadata files, a package mirror makes pip download several versions of PyTorch.


@pytest.fixture(scope="module")
def base():
    require("debootstrap", "unshare", "ip")
    with tempfile.TemporaryDirectory() as folder:
        bootstrap(root := Path(folder, "root"))
        yield root


@pytest.fixture(params=["12", "13"])
def image(request, base):
    with tempfile.TemporaryDirectory() as folder:
        assert shutil.disk_usage(folder).free > _GIGABYTES * 1e9, f"the image needs {_GIGABYTES} GB in $TMPDIR"
        subprocess.run(["cp", "--archive", base, root := Path(folder, "root")], check=True)
        built = Image(root)
        built.build(Path(__file__).parents[2], CUDA=request.param)
        yield built, request.param


def succeed(image, *arguments, **options):
    result = image.run(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_image_passes_doctor_and_embeds_as_this_machine_does(image, slides, local_run):
    image, cuda = image
    assert "embed" in succeed(image)
    succeed(image, "check", entrypoint="pip")
    extras = "import fastslide, gcsfs, nicegui, ray, s3fs, torch; print(torch.version.cuda)"
    assert succeed(image, "-c", extras, entrypoint="python").startswith(f"{cuda}.")
    verdicts = {check["name"]: check["verdict"] for check in json.loads(succeed(image, "doctor", "--json"))}
    print(verdicts)
    assert [verdicts[name] for name in ("cpu tiles", "cupy", "nvidia.dali")] == ["ok"] * 3

    data = image.root / "data"
    for file in (slides / "a.svs", ENCODER.partition(":")[0]):
        shutil.copy(file, data)
    succeed(image, "embed", "a.svs", "--out", "run", "--encoder", Path(ENCODER).name, *EMBED[2:])
    run = ts.open_run(data / "run")
    np.testing.assert_array_equal(run.coords("a"), local_run.coords("a"))
    # The image may have another version of PyTorch, which may round differently.
    np.testing.assert_allclose(run.features("a"), local_run.features("a"), rtol=2e-3, atol=1e-4)

    launcher = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tilestream"]
    job = ["pretrain", "a.svs", "--out", "encoder", *PRETRAIN, "--slides-per-batch", 1, "--steps", 3]
    succeed(image, *launcher, *job, entrypoint="torchrun")
    assert saved_step(data / "encoder") == 3
