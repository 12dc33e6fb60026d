"""The tumour filter: how well it tells carcinoma from benign lung, and what millions of tiles cost."""

import time

import numpy as np
import pytest
from tests.support.command import tilestream
from tests.support.outlines import feature, ring, write
from tests.support.runs import feature_run

import tilestream as ts
from benchmarks.environment import SMALL
from benchmarks.lung import MPP, SIDE, needs_images, shuffled_images, write_mosaic
from tilestream.runs.results.reader import Result
from tilestream.tiling.regions.regions import RegionSelector, SlideTiles
from tilestream.tiling.regions.tile_lists import ROW, TileScores, write_tile_scores
from tilestream.tiling.settings import RegionSettings

MODEL = "resnet18.a1_in1k"


@pytest.fixture(scope="module")
def lung(tmp_path_factory):
    """25 slides, each with its own tint and blur: 8 images of carcinoma, which are outlined, over 4 benign ones."""
    folder, rng = tmp_path_factory.mktemp("lung"), np.random.default_rng(0)
    adeno, benign, squamous = shuffled_images(rng).reshape(3, 25, 4)[:, : 6 if SMALL else None]
    for number, rows in enumerate(zip(adeno, squamous, benign, strict=True)):
        write_mosaic(folder / f"{number}.svs", rows, rng)
        write(folder / "outlines" / f"{number}.geojson", feature(ring(0, 0, 4 * SIDE, 2 * SIDE), name="Tumor"))
    try:
        ts.embed(folder, folder / "run", MODEL, size=SIDE, mpp=MPP, max_background=1, workers=0, quiet=True)
    except ts.InputError as error:  # The weights are not on this machine.
        pytest.skip(str(error))
    return folder


@needs_images
@pytest.mark.parametrize(
    "flags", ["", f"--arch {MODEL} --size 112 --tiles 12 --batch 16 --epochs 3"], ids=["head", "tuned"]
)
def test_lung(lung, flags, device, report, benchmark):
    command = "filter", lung / "run", "--annotations", lung / "outlines", "--folds", 2, "--device", device
    assert benchmark.pedantic(tilestream, (*command, *flags.split()), rounds=1).status == 0
    metrics = Result(lung / "run/filter").json("metrics.json")
    report("AUC on held-out slides, x 1000", 1000 * metrics["auc"])
    report("its interval's lower end, x 1000", 1000 * metrics["auc_interval"][0])


def test_head_on_half_a_million_tiles(tmp_path, report, benchmark):
    noise = np.random.default_rng(0).standard_normal((100_000, 1024), np.float32).astype(np.float16)

    def slides():
        for number in range(100):
            rows = noise[950 * number :][:5000].copy()
            rows[:2500, :16] += number % 2
            yield f"TCGA-{number:02}-0000-{('11', '01')[number % 2]}A-01-TS1", rows

    run, started = feature_run(tmp_path / "run", slides()), time.perf_counter()
    assert benchmark.pedantic(tilestream, ("filter", run.path), rounds=1).status == 0
    report("seconds to fit and score", time.perf_counter() - started)
    started = time.perf_counter()
    assert tilestream("filter", run.path, "--model", run.path / "filter").status == 0
    report("seconds to apply", time.perf_counter() - started)


def test_keep_on_ten_million_tiles(tmp_path, report, benchmark):
    def grid(step):
        return np.argwhere(np.ones((25_600 // step,) * 2)) * step

    rows, size = np.zeros(10_000, ROW), (25_600, 25_600)
    (rows["x"], rows["y"]), rows["keep"] = grid(256).T, np.random.default_rng(0).random(10_000) < 0.5
    write_tile_scores(tmp_path, (TileScores(str(number), rows, 256.0, size, False) for number in range(1000)))
    report("MB on disk", sum(file.stat().st_size for file in tmp_path.iterdir()) / 1e6)
    started = time.perf_counter()
    regions = benchmark.pedantic(RegionSelector, (RegionSettings(keep=tmp_path),), rounds=1)
    report("ms to open", 1000 * (time.perf_counter() - started))
    for name, side, step in (("the same grid", 256.0, 256), ("the paper's grid", 2048.0, 1536)):
        coords, started = grid(step), time.perf_counter()
        assert all(regions.restrict(SlideTiles(str(number), coords, side, size, None)).any() for number in range(1000))
        report(f"seconds to select on {name}", time.perf_counter() - started)
