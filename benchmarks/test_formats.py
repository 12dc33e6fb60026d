"""Each format through TileStream, beside Aperio JPEG and the other readers. The targets on a GPU are an H100's."""

import time
from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

import tilestream as ts
from benchmarks import peer_formats
from benchmarks.conftest import cohort, embed_with_resnet50, needs_gpu, rate_after_first_slide, report_peer
from benchmarks.environment import SMALL
from benchmarks.jpeg2000_slide import write_jpeg2000_slide
from benchmarks.test_pretraining import steady_rate
from tilestream.demo.dicom import write_large_dicom
from tilestream.demo.ndpi import write_large_ndpi
from tilestream.diagnostics.bench.workload import Workload
from tilestream.slides.formats import czi

ON_GPU = torch.cuda.is_available()
TARGETS = {"jpeg2000": "150,000", "dicom": "half of aperio", "ndpi": "half of aperio"}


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
def test_format(benchmark, report, request, warmed_up, tmp_path, device, format):
    """Whole slides, tissue masks included."""
    on_gpu = device == "cuda"
    paths = copies(request.getfixturevalue(format), tmp_path, 24 if on_gpu else 1)
    stream = warmed_up(partial(ts.TileStream, paths, device=device))
    ours = benchmark.pedantic(lambda: sum(map(len, stream))) / benchmark.stats["median"]
    assert not any(each.declined_tiles or each.status != "done" for each in stream.reports.values())
    report("tiles/s", ours, TARGETS.get(format, "") * on_gpu)
    at_random = ts.TileStream(paths[:4], sampler=ts.UniformSampler(), batch_size=8 if SMALL else 256, device=device)
    report("tiles/s at random", steady_rate(at_random, 1 if on_gpu else 5, 0.5))
    if format == "jpeg2000" or not on_gpu:
        library = "cuCIM" if format in ("aperio", "jpeg2000") else "OpenSlide"
        load = Workload(ts.TileStream(paths[0], device="cpu"))
        report_peer(report, library, load, ours, 1 if on_gpu else 4, "25x" if on_gpu else "1x")


@pytest.mark.parametrize("layout", peer_formats.LAYOUTS)
def test_beside_the_formats_own_library(benchmark, report, warmed_up, tmp_path, layout):
    """On the CPU. Our time includes tissue detection, whereas the libraries are given the tiles' coordinates."""
    write, libraries = peer_formats.LAYOUTS[layout]
    path, seconds = write(tmp_path, 1 if SMALL else 6), defaultdict(list)
    coords = np.concatenate([batch.coords.numpy() for batch in ts.TileStream(path, device="cpu")])

    def timed(name, work):
        czi._document.cache_clear()  # The libraries too begin with no decoded subblocks.
        began = time.perf_counter()
        assert work() == len(coords)
        seconds[name].append(time.perf_counter() - began)

    def take_turns():
        stream = warmed_up(partial(ts.TileStream, path, device="cpu"))
        timed("ours", lambda: sum(map(len, stream)))
        for library, block in product(libraries, peer_formats.BLOCKS):
            timed((library, block), partial(peer_formats.read_tiles, library, path, coords, block))

    # A pass takes under two seconds, and single passes differ by half.
    benchmark.pedantic(take_turns, rounds=1 if SMALL else 7)
    rates = {name: len(coords) / np.median(each) for name, each in seconds.items()}
    report("tiles/s", rates["ours"])
    for library in libraries:
        best = max(peer_formats.BLOCKS, key=lambda block: rates[library, block])
        report(f"{library} tiles/s", rates[library, best], f"regions of {best} x {best} tiles")
        report(f"times {library}", rates["ours"] / rates[library, best], "1x")


@needs_gpu
def test_embed_jpeg2000(benchmark, report, real_slides, tmp_path):
    run = embed_with_resnet50(benchmark, real_slides("jpeg2000", 5), tmp_path)
    report("tiles/s", rate_after_first_slide(run), "18,000")
