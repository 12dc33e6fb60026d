"""Slides by URL, from a loopback server that adds latency, limits the rate of its link and fails at random."""

import time

import numpy as np
import pytest
from tests.support.http_server import HttpServer

import tilestream as ts
from benchmarks.conftest import cohort
from benchmarks.environment import SMALL
from tilestream.demo.slides import write_large_slide
from tilestream.slides.reader import unpack_places

LATENCY_S = 0.03
# 100 Mbit/s. A faster link would measure the CPU decoder on a small machine.
LINK_BYTES_PER_S = 12.5e6


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """26,880 px wide, with a margin of background."""
    path = tmp_path_factory.mktemp("remote") / "slide.svs"
    return write_large_slide(path, 3840, margin=0) if SMALL else write_large_slide(path, 26_000)


def stream_all(slides):
    """The coordinates of each slide's tiles, and a checksum of every tile's pixels."""
    stream, slide_numbers, coords, sums = ts.TileStream(slides, 256, 0.5, device="cpu"), [], [], []
    for batch in stream:
        slide_numbers.append(batch.slide)
        coords.append(batch.coords)
        sums.append(batch.images.flatten(1).numpy().view(np.int64).sum(axis=1))
    assert {report.status for report in stream.reports.values()} == {"done"}
    return np.concatenate(slide_numbers), np.concatenate(coords), np.concatenate(sums)


def tissue_bytes(path, coords):
    """The compressed size of the source tiles that the delivered tiles overlap, each counted once."""
    with ts.open_slide(path) as opened:
        level, places = opened.levels[0], opened.reader.tile_index(0).places
    tiles = np.unique(np.concatenate([level.tiles_under(x, y, 256, 256).ravel() for x, y in coords.tolist()]))
    return unpack_places(places[tiles])[1].sum()


@pytest.fixture(scope="module")
def from_disk(slide):
    """The tiles' coordinates and checksums, the bytes that they need, and the seconds that they take."""
    started = time.perf_counter()
    _, coords, sums = stream_all([slide])
    return coords, sums, tissue_bytes(slide, coords), time.perf_counter() - started


@pytest.mark.parametrize("failure_rate", [0, 0.05])
def test_a_grid_by_url(benchmark, report, slide, from_disk, tmp_path, failure_rate):
    coords, sums, slide_bytes, local_seconds = from_disk
    paths = cohort(slide, tmp_path, 1 if failure_rate else 2)
    options = {"latency": LATENCY_S, "rate": LINK_BYTES_PER_S, "failure_rate": failure_rate, "signature": "signed"}
    with HttpServer(tmp_path, **options) as server:
        urls = [server.url(path.name) for path in paths]
        ts.open_slide(urls[0])  # This imports the client.
        with server.counted() as log:
            numbers, remote_coords, remote_sums = benchmark.pedantic(stream_all, (urls,))
    for number in range(len(paths)):
        assert np.array_equal(remote_coords[numbers == number], coords)
        assert np.array_equal(remote_sums[numbers == number], sums)
    needed = len(paths) * slide_bytes
    seconds, has_targets = benchmark.stats["mean"], not failure_rate
    report("MB/s from a disk", slide_bytes / local_seconds / 1e6, f"the link has {LINK_BYTES_PER_S / 1e6:g}")
    report(
        "tissue MB/s, as % of the link", 100 * needed / seconds / LINK_BYTES_PER_S, "at least 80" if has_targets else ""
    )
    report("fetched / tissue bytes", log.bytes / needed, "under 1.15" if has_targets else "")
    report("requests", len(log))
    report("failed requests", sum(request.status != 206 for request in log), "tiles identical, and no slide lost")
