import gc
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import tilestream as ts
from tests.support import host_kernels
from tilestream.core.devices import CPU, Device
from tilestream.demo.cohort import write_cohort
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue, section
from tilestream_kernels import runtime

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Tests import cuCIM to see whether it is there, which would leave a log in the checkout.
os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)

# Each of the many processes that the tests start would otherwise compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SHARED = Path(__file__).parents[2] / "shared" / "data"
# Parallel runs start with these files, so that no worker is left to finish one of them alone.
LONG_FILES = [
    "tests/test_docs.py",
    "tests/pretraining/test_pretrain.py",
    "tests/embedding/test_workers.py",
    "tests/kernels/test_tools.py",
    "tests/analyses/clusters/test_umap.py",
    "tests/core/test_read_only.py",
    "tests/stream/test_resuming.py",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # pytest-xdist would sort the files by their number of tests alone.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        priority = Counter(item.path for item in items)
        priority.update({config.rootpath / name: len(items) * rank for rank, name in enumerate(LONG_FILES[::-1], 1)})
        items.sort(key=lambda item: -priority[item.path])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the millions of objects that the test modules import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # As in the command.
        gc.enable()


def _device(name):
    if name == "cpu":
        return CPU
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        return Device(torch.device("cuda", 0), kernels=True)
    if not host_kernels.COMPILER:
        pytest.skip("no C++ compiler")
    return Device(torch.device("cpu"), kernels=True)


@pytest.fixture(scope="session", autouse=True)
def _kernels_run_on_the_host_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "run", host_kernels.run)
        yield


@pytest.fixture(scope="session", autouse=True)
def _plans_stay_out_of_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _writes_do_not_wait_for_the_disk():
    """Only a power cut would show the difference. A closed file is still an error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def torch_device(request):
    return _device(request.param).memory


@pytest.fixture(scope="session", params=["cpu", "hosted", "cuda"])
def device(request):
    """The CPU's own code, the kernels compiled for the host, and the kernels on a GPU."""
    return _device(request.param)


@pytest.fixture(scope="session", params=["hosted", "cuda"])
def kernel_device(request):
    return _device(request.param)


@pytest.fixture(scope="session")
def real_data():
    if not SHARED.is_dir():
        pytest.skip("no folder of real files at ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def tissue():
    """1000 x 700 px of tissue from edge to edge, at 0.5 µm/px."""
    return generate_tissue(1000, 700)


@pytest.fixture(scope="session")
def scene():
    """A piece of tissue on glass, 1600 x 1300 px at 0.5 µm/px."""
    return generate_tissue(1600, 1300, cover=section(1600, 1300))


@pytest.fixture(scope="session")
def slide_file(tmp_path_factory, scene):
    return write_slide(tmp_path_factory.mktemp("slide") / "scene.svs", scene, 0.5)


@pytest.fixture(scope="session")
def six_slides(tmp_path_factory):
    """Slides a to f, of 1100 x 900 px at 1 µm/px, each with its own piece of tissue."""
    folder = tmp_path_factory.mktemp("six")
    pictures = [generate_tissue(1100, 900, 1.0, seed, section(1100, 900, seed)) for seed in range(6)]
    return [write_slide(folder / f"{name}.svs", pixels, 1.0) for name, pixels in zip("abcdef", pictures, strict=True)]


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """The demo's cohort of 30 patients, with a run of about 70 tiles a slide. Results go elsewhere, by --out."""
    folder = tmp_path_factory.mktemp("synthetic")
    patients = write_cohort(folder, 30, side=1536)
    encoder = "tilestream.demo.encoder:small"
    run = ts.embed(folder / "slides", folder / "run", encoder, size=128, workers=0, device="cpu", quiet=True)
    files = {"table": "clinical.csv", "counts": "counts.csv", "slides": "slides", "annotations": "annotations"}
    return SimpleNamespace(patients=patients, run=run, **{name: folder / file for name, file in files.items()})


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """Seeded weights for timm's `test_resnet`, which takes 160 px."""
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), path)
    return path
