"""Every command and public function, on a small input and on a large one that nothing was tuned to. No targets.

Commands are timed as from a shell, start-up included. `pretrain` and `translate` have benchmarks of their own.
"""

import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import simplejpeg
import tifffile
from tests.support.survival import planted_cohort

import tilestream as ts
from benchmarks.conftest import report_peer
from benchmarks.environment import SMALL
from tilestream.demo.cohort import write_cohort
from tilestream.demo.slides import Quilt
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.diagnostics.bench.workload import Workload

ENCODER = "tilestream.demo.encoder:small"
SLIDES = {
    "usual": {},
    "quality 30": {"quality": 30},
    "quality 95": {"quality": 95},
    "1024 px source tiles": {"tile": 1024},
    "sparse tissue": {"side": 65_000, "margin": 7},
}
STREAMS = [
    *((name, {}) for name in SLIDES),
    *(("usual", {"size": size}) for size in (64, 224, 1024)),
    *(("usual", {"mpp": mpp}) for mpp in (0.7, 1.5, 2.0)),
    ("usual", {"overlap": 0.5}),
    ("usual", {"stain": "vahadane-per-tile"}),
]


def write_jpeg_slide(path, side=4096 if SMALL else 24_000, tile=256, quality=80, margin=0):
    """YCbCr 4:2:0 at 0.5 µm/px, with levels at 4 and, where its tiles allow, 16."""

    def encode(pixels):
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420")

    quilt = Quilt(side, 0.5, margin, 4096)
    layout = {"dtype": "uint8", "photometric": "ycbcr", "compression": "jpeg", "subsampling": (2, 2), "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (1, 4, 16):
            width, own = quilt.side // downsample, min(tile, 4096 // downsample)
            tiles, description = quilt.tiles(downsample, own, own, encode), "Aperio Image Library\n|MPP = 0.5"
            tiff.write(tiles, shape=(width, width, 3), tile=(own, own), description=description, **layout)
    return path


@pytest.fixture(scope="module")
def slide_named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untuned")
    return lambda name: path if (path := folder / f"{name}.svs").exists() else write_jpeg_slide(path, **SLIDES[name])


@pytest.mark.parametrize(("slide", "options"), STREAMS, ids=str)
def test_stream(benchmark, report, warmed_up, slide_named, device, slide, options):
    stream = warmed_up(partial(ts.TileStream, slide_named(slide), device=device, batch_size=64, **options))
    ours = benchmark.pedantic(lambda: sum(map(len, stream))) / benchmark.stats["median"]
    report("tiles/s", ours)
    if "stain" not in options:
        report_peer(report, "OpenSlide", Workload(stream), ours, seconds=0.5)


def test_cold_file(benchmark, report, warmed_up, slide_named, device):
    stream = warmed_up(partial(ts.TileStream, slide_named("usual"), device=device))
    with slide_named("usual").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    report("tiles/s", benchmark.pedantic(lambda: sum(map(len, stream))) / benchmark.stats["median"])


@pytest.mark.parametrize("side", [200, 4000])
def test_functions(benchmark, report, slide_named, side):
    image, rows = generate_tissue(side, side, 0.4), np.random.default_rng(0).normal(size=(50 * side, 40))
    slide = benchmark.pedantic(ts.open_slide, (slide_named("usual"),), rounds=5)
    report("open_slide, ms", 1000 * benchmark.stats["median"])
    for name, call in {
        "Slide.read": lambda: slide.read(1001, 2003, side, side),
        "Vahadane.fit_transform": lambda: ts.Vahadane().fit_transform(image),
        "segment_nuclei": lambda: ts.segment_nuclei(image, 0.4),
        "GaussianMixture.fit": lambda: ts.GaussianMixture(12, max_iter=10, tol=1).fit(rows),
    }.items():
        call()
        started = time.perf_counter()
        call()
        report(f"{name}, ms", 1000 * (time.perf_counter() - started))


def time_commands(benchmark, report, folder, lines):
    def run_all():
        for line in lines:
            started = time.perf_counter()
            command = [sys.executable, "-m", "tilestream", *line.split()]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[-2000:]
            report(f"{line.split()[0]}, s", time.perf_counter() - started)

    benchmark.pedantic(run_all)


def test_start(benchmark, report, tmp_path):
    time_commands(benchmark, report, tmp_path, ["--version", "--help", "survival --help", "encoders", "doctor"])


@pytest.mark.parametrize("patients", [20, 600])
def test_commands_on_slides(benchmark, report, tmp_path, patients):
    write_cohort(tmp_path, patients, side=1300)
    lines = [
        "inspect slides",
        "tile slides --out tiles --size 100 --mpp 0.6 --images",
        f"embed slides --out run --encoder {ENCODER} --size 100 --mpp 0.6",
        "select run --out tumour --annotations annotations",
        "export run --format trident --out trident",
        "import trident --out imported",
        "filter run --annotations annotations",
        "classify run --table clinical.csv --label p16 --folds 3 --epochs 3 --hidden 64 --attention-hidden 32",
        "heatmap run",
        "morphometry run",
        "expression run --counts counts.csv",
        "report run",
    ]
    time_commands(benchmark, report, tmp_path, lines)


@pytest.mark.parametrize("patients", [70, 7000])
def test_commands_on_features(benchmark, report, tmp_path, patients):
    """150 tiles of 192 features for each patient."""
    planted_cohort(tmp_path, patients, tiles=150, width=192, kinds=30)
    (tmp_path / "study.toml").write_text('[report]\nrun = "run"')
    lines = [
        "split clinical.csv --slides run --label recurred --out splits.json",
        "cluster run --k 20 --pca 48",
        "search run p001-0 0 0",
        "survival run --table clinical.csv --time days --event recurred --k 20 --pca 48",
        "report run",
        "study study.toml --dry-run",
    ]
    time_commands(benchmark, report, tmp_path, lines)
