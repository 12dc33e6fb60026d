"""The slides of the benchmarks, and the closing table of targets."""

import gc
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import tilestream as ts
from benchmarks.environment import REAL_SLIDES, SMALL, WORK
from benchmarks.gpu_check.results import format_measure
from benchmarks.real_slides import Layout, SlideBuilder, find_source, write_synthetic_source
from tilestream.demo.slides import write_large_slide
from tilestream.diagnostics.bench import bench
from tilestream.diagnostics.bench.peers import Peer
from tilestream.diagnostics.bench.workload import calibrate

# With 240 px tiles, the sides are 46,080, 80,640, 3,840 and 7,680 px.
LAYOUTS = {
    "20x": Layout("jpeg", patches=12, margin=1, mpp=0.5, count=16),
    "40x": Layout("jpeg", patches=21, margin=1, mpp=0.25, count=4),
    "jpeg2000": Layout("jpeg2000", patches=12, margin=1, mpp=0.5, count=8),
    "small": Layout("jpeg", patches=1, margin=0, mpp=0.5, count=1000),
    "coarse": Layout("jpeg", patches=2, margin=0, mpp=1.0, count=200),
}

needs_gpu = pytest.mark.skipif(not (torch.cuda.is_available() or SMALL), reason="no GPU")
GPU = "cpu" if SMALL else "cuda"
"""The device of a benchmark with the mark `needs_gpu`. The CPU stands in during a rehearsal."""

_results = []


def cohort(slide, folder, slides):
    """Hard links: each is planned and opened as a slide of its own, and all share the page cache."""
    paths = [folder / f"{number}{slide.suffix}" for number in range(slides)]
    for path in paths:
        path.hardlink_to(slide)
    return paths


def report_peer(report, library, load, ours, seconds, target=""):
    """Time a library on the tiles of `load`, in its fastest setting, and compare our rate with it."""
    peer = bench.fastest_peer(library, load, seconds)
    report(f"{library} tiles/s", peer.tiles_per_second, peer.how)
    if peer.tiles_per_second:
        report(f"times {library}", ours / peer.tiles_per_second, target)


def embed_with_resnet50(benchmark, paths, folder, device=GPU):
    """Time the whole job, with random weights. A rehearsal has a tiny model, few tiles and no worker process."""
    options = {"encoder": "resnet50", "device": device.replace("cuda", "cuda:0"), "quiet": True}
    options |= {"encoder": "test_resnet", "workers": 0, "mpp": 2} if SMALL else {}
    save_file(timm.create_model(options["encoder"]).state_dict(), weights := folder / "random.safetensors")
    return benchmark.pedantic(ts.embed, (paths, folder / "run"), options | {"weights": weights})


def rate_after_first_slide(run):
    """Leaves out loading and compiling, which a night's cohort does not notice."""
    ends = sorted(run.record_path(slide).stat().st_mtime for slide in run.slides.slide_id)
    return run.slides.tiles.mean() * (len(ends) - 1) / (ends[-1] - ends[0])


@pytest.fixture(autouse=True)
def _no_plans_from_earlier(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def warmed_up(tmp_path_factory, monkeypatch):
    """A function that tries a stream out, and returns a new one for which no plan is stored."""

    def warm_up(make_stream):
        next(iter(make_stream()))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return make_stream()

    return warm_up


@pytest.fixture(autouse=True)
def _no_gpu_memory_from_earlier():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=SMALL)
def _peers_run_briefly(monkeypatch):
    monkeypatch.setattr(bench, "calibrate", lambda work, *_, **__: calibrate(work, seconds=0, first=16))
    monkeypatch.setattr(bench, "peers", lambda _: [Peer(library, blocks=(4,)) for library in ("OpenSlide", "cuCIM")])


@pytest.fixture(scope="session")
def at_20x(tmp_path_factory):
    """Synthetic tissue: 22,500 tiles in 0.7 GB."""
    path = tmp_path_factory.mktemp("slides") / "20x.svs"
    return write_large_slide(path, 3840, margin=0) if SMALL else write_large_slide(path, 46_000, 0.5)


@pytest.fixture(scope="session")
def at_40x(tmp_path_factory):
    """Synthetic tissue: a 100,000 px square with 35,000 tiles at 0.5 µm/px, in 2.7 GB."""
    return write_large_slide(tmp_path_factory.mktemp("slides") / "40x.svs", 100_000, 0.25)


@pytest.fixture(scope="session")
def _slide_builders(tmp_path_factory):
    """A function from a codec to its builder, the folder for its slides, and where the tiles come from."""
    work = Path(WORK or tmp_path_factory.mktemp("real"))

    @cache
    def builder_of(codec):
        real = find_source(REAL_SLIDES, codec)
        builder = SlideBuilder(
            real or write_synthetic_source(tmp_path_factory.mktemp("source"), codec), 12 - 10 * SMALL
        )
        folder = work / "slides" / (f"{real.stem}-{real.stat().st_size}" if real else "synthetic")
        folder.mkdir(parents=True, exist_ok=True)
        origin = f"from {real.name}" if real else f"SYNTHETIC tissue: {REAL_SLIDES} has no Aperio {codec} slide"
        return builder, folder, origin

    return builder_of


@pytest.fixture
def real_slides(_slide_builders, report):
    """A function that returns distinct slides with one of the `LAYOUTS`. It writes those that do not exist yet."""

    def slides(name, count=None):
        layout = replace(LAYOUTS[name], patches=1, margin=0, count=4) if SMALL else LAYOUTS[name]
        builder, folder, origin = _slide_builders(layout.codec)
        report(f"distinct source tiles, {name}", len(builder.tissue), origin)
        paths = [folder / f"{name}-{layout.patches}-{number}.svs" for number in range(layout.count)][:count]
        return [path if path.exists() else builder.write(path, layout, seed) for seed, path in enumerate(paths)]

    return slides


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def report(request, benchmark):
    """Record a value beside its target or a remark. A missed target fails nothing."""

    def record(name, value, target=""):
        measure = {"name": name, "value": None if value is None else float(value), "target": target}
        benchmark.extra_info[name] = measure["value"]
        request.node.user_properties.append(("measure", measure))
        _results.append(f"{request.node.name:48}{format_measure(**measure)}")

    return record


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("measured, and the target")
    for line in _results:
        terminalreporter.line(line)
