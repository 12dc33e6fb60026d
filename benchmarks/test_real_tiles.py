"""Streaming and embedding on distinct slides that are built from a scanner's own tiles. Targets are an H100's."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile

import tilestream as ts
from benchmarks.conftest import LAYOUTS, embed_with_resnet50, needs_gpu, rate_after_first_slide, report_peer
from benchmarks.environment import SMALL, sized
from benchmarks.peer_embed import PeerEmbedder
from tilestream.diagnostics.bench.peers import peers
from tilestream.diagnostics.bench.workload import Workload, tiles_per_second

TARGETS = {"20x": "400,000", "40x": "100,000", "jpeg2000": "150,000"}


@pytest.fixture
def timed_pass(tmp_path_factory, monkeypatch, device):
    """A function that streams slides that have no stored plan, and returns the number of tiles and the seconds."""

    def run(paths, stain):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("plans")))
        started, stream = time.perf_counter(), ts.TileStream(paths, stain=stain, device=device)
        tiles = sum(map(len, stream))
        stream.config.device.synchronize()
        seconds = time.perf_counter() - started
        assert all(each.status == "done" and not each.declined_tiles for each in stream.reports.values())
        return tiles, seconds

    return run


@needs_gpu
def test_write_slides(benchmark, report, real_slides):
    paths = benchmark.pedantic(lambda: [path for name in LAYOUTS for path in real_slides(name)])
    report("GB", sum(path.stat().st_size for path in paths) / 1e9)


@pytest.mark.parametrize("layout", TARGETS)
def test_stream(benchmark, report, real_slides, timed_pass, device, layout):
    """Planning is included, and files are in the page cache. JPEG slides are normalised with Vahadane."""
    paths, on_gpu = real_slides(layout, sized(device, gpu=None, cpu=1, small=1)), device == "cuda"
    stain, repeats = None if layout == "jpeg2000" else "vahadane", sized(device, gpu=3, cpu=1, small=1)
    passes = benchmark.pedantic(lambda: [timed_pass(paths, stain) for _ in range(1 + repeats)])
    rates = [tiles / seconds for tiles, seconds in passes[1:]]
    report("tiles/s", ours := np.median(rates), TARGETS[layout] * on_gpu)
    report(f"spread of {repeats} passes, %", 100 * np.ptp(rates) / ours)
    load = Workload(ts.TileStream(paths[0], device=device))
    for library in dict.fromkeys(peer.library for peer in peers(on_gpu)) if layout == "20x" else ["cuCIM"]:
        target = "over 10x" if on_gpu and (layout, library) == ("20x", "cuCIM") else ""
        report_peer(report, library, load, ours, 0.4 if on_gpu else 2, target)


def test_embed(benchmark, report, real_slides, tmp_path, device):
    """resnet50 from JPEG, in a worker process."""
    on_gpu = device == "cuda"
    paths = real_slides("20x", 5) if on_gpu else real_slides("small", 4)
    run = embed_with_resnet50(benchmark, paths, tmp_path, device)
    report("tiles/s", ours := rate_after_first_slide(run), "25,000" * on_gpu)
    report("seconds to start and end", benchmark.stats["median"] - run.slides.tiles.sum() / ours)
    peer_loop = PeerEmbedder(paths[0], run.coords(paths[0].stem)[: 2 if SMALL else 8192], device)
    report("OpenSlide + timm tiles/s", peer := tiles_per_second(lambda _: peer_loop(), seconds=0))
    report("times OpenSlide + timm", ours / peer, "2x" * on_gpu)


def drop_from_page_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def sequential_rate(paths, threads):
    """Bytes a second, with each thread reading whole files from start to end."""

    def read(path):
        buffer = bytearray(16 << 20)
        with path.open("rb", buffering=0) as file:
            return sum(iter(lambda: file.readinto(buffer), 0))

    drop_from_page_cache(paths)
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read, paths)) / (time.perf_counter() - started)


def tissue_bytes(path):
    """The compressed bytes of the tissue at level 0. The background is many copies of the shortest tile."""
    with tifffile.TiffFile(path) as tiff:
        lengths = np.array(tiff.pages.first.databytecounts)
    return lengths[lengths > lengths.min()].sum()


def test_cold_disk(benchmark, report, real_slides, timed_pass, device):
    """The stream is credited only with the bytes that it needs, so reading more than those counts against it."""
    paths = real_slides("20x", sized(device, gpu=6, cpu=1, small=1))
    timed_pass(paths[:1], "vahadane")
    sequential = max(sequential_rate(paths[:1], 1), sequential_rate(paths, len(paths)))
    needed = sum(map(tissue_bytes, paths))
    drop_from_page_cache(paths)
    before = bytes_from_disk()
    tiles, seconds = benchmark.pedantic(timed_pass, (paths, "vahadane"))
    report("tiles/s", tiles / seconds)
    report("MB/s", needed / seconds / 1e6)
    report("MB/s of a sequential read", sequential / 1e6)
    report("% of the sequential rate", 100 * needed / seconds / sequential, "90" * (device == "cuda"))
    report("bytes from disk over bytes needed", (bytes_from_disk() - before) / needed, "under 1 if files stayed cached")


MEMORY = """
import json, sys, torch, tilestream as ts
for batch in ts.TileStream(sys.argv[2:], stain="vahadane", device=sys.argv[1]): pass
host = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(json.dumps([host, torch.cuda.max_memory_reserved() if sys.argv[1] == "cuda" else 0]))
"""


def test_memory(benchmark, report, real_slides, device):
    """The peaks of a new process that streams 40x slides."""
    command = [sys.executable, "-c", MEMORY, device, *real_slides("40x", sized(device, gpu=None, cpu=1, small=1))]
    host, gpu = json.loads(benchmark.pedantic(subprocess.check_output, (command,)))
    report("host GB", host / 1e9, "under 4")
    if device == "cuda":
        report("GPU GB", gpu / 1e9, "under 12")
