"""JPEG 2000, DICOM and NDPI through TileStream, beside Aperio JPEG and the other readers. Targets are an H100's."""

import pytest
import timm
import torch
from safetensors.torch import save_file

import tilestream as ts
from benchmarks.conftest import cohort, rate_after_first_slide
from benchmarks.jpeg2000_slide import write_jpeg2000_slide
from benchmarks.test_pretraining import steady_rate
from tilestream.demo.dicom import write_large_dicom
from tilestream.demo.ndpi import write_large_ndpi
from tilestream.diagnostics.bench.bench import fastest_peer
from tilestream.diagnostics.bench.workload import Workload

ON_GPU = torch.cuda.is_available()
TARGETS = {"jpeg2000": "100,000", "dicom": "half of aperio", "ndpi": "half of aperio"}


@pytest.fixture(scope="module")
def aperio(at_20x):
    return at_20x


@pytest.fixture(scope="module")
def jpeg2000(tmp_path_factory):
    return write_jpeg2000_slide(tmp_path_factory.mktemp("slides") / "jpeg2000.svs", 160 if ON_GPU else 96)


@pytest.fixture(scope="module")
def dicom(tmp_path_factory):
    return write_large_dicom(tmp_path_factory.mktemp("series"), 46_000)


@pytest.fixture(scope="module")
def ndpi(tmp_path_factory):
    return write_large_ndpi(tmp_path_factory.mktemp("slides") / "slide.ndpi", 46_000)


def copies(slide, folder, count):
    """A DICOM series is the files of one folder, so each copy has its own."""
    if slide.suffix != ".dcm":
        return cohort(slide, folder, count)
    for number in range(count):
        (folder / str(number)).mkdir()
        for file in slide.parent.iterdir():
            (folder / str(number) / f"{number}-{file.name}").hardlink_to(file)
    return [folder / str(number) / f"{number}-{slide.name}" for number in range(count)]


@pytest.mark.parametrize("format", ["aperio", "jpeg2000", "dicom", "ndpi"])
def test_format(benchmark, report, request, tmp_path, device, format):
    """Whole slides, tissue masks included."""
    on_gpu = device == "cuda"
    paths = copies(request.getfixturevalue(format), tmp_path, 24 if on_gpu else 1)
    stream = ts.TileStream(paths, device=device)
    next(iter(stream))
    ours = benchmark.pedantic(lambda: sum(map(len, stream))) / benchmark.stats["median"]
    assert not any(each.declined_tiles or each.status != "done" for each in stream.reports.values())
    report("tiles/s", ours, TARGETS.get(format, "") * on_gpu)
    at_random = ts.TileStream(paths[:4], sampler=ts.UniformSampler(), batch_size=256, device=device)
    report("tiles/s at random", steady_rate(at_random, 1 if on_gpu else 5, 0.5))
    if format == "jpeg2000" or not on_gpu:
        library = "cuCIM" if format in ("aperio", "jpeg2000") else "OpenSlide"
        load = Workload(ts.TileStream(paths[0], device="cpu"))
        if peer := fastest_peer(library, load, seconds=1 if on_gpu else 4).tiles_per_second:
            report(f"{library} tiles/s", peer)
            report(f"times {library}", ours / peer, "25x" if on_gpu else "1x")


@pytest.mark.skipif(not ON_GPU, reason="no GPU")
def test_embed_jpeg2000(benchmark, report, tmp_path, jpeg2000):
    save_file(timm.create_model("resnet50").state_dict(), weights := tmp_path / "random.safetensors")
    options = {"weights": weights, "device": "cuda:0", "quiet": True}
    run = benchmark.pedantic(ts.embed, (cohort(jpeg2000, tmp_path, 5), tmp_path / "run"), options)
    report("tiles/s", rate_after_first_slide(run), "18,000")
