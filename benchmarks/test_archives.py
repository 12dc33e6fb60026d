"""Slides in public archives, with 30 ms added to each request: opening one, and resuming a run of 10,000."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from uuid import UUID

import pytest
from tests.support.dicom import write_idc_series
from tests.support.files import write_tiff
from tests.support.http_server import HttpServer
from tests.support.sparse import aperio_images, halving_images, write_sparse_ndpi, write_sparse_tiff

import tilestream as ts
from benchmarks.environment import REAL_SLIDES, SMALL
from tilestream.cohorts.slide_list import list_slides
from tilestream.demo.slides import generate_tissue
from tilestream.storage import gdc

LATENCY = 0.03
SERVE = f"""
import sys
from tests.support.http_server import HttpServer
with HttpServer(sys.argv[1], latency={LATENCY}) as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""


@contextmanager
def server_process(root):
    """A server that does not compete with the job for Python's global interpreter lock. Yields its address."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVE, root], cwd=Path(__file__).parents[1], **pipes) as process:
        yield process.stdout.readline().strip()


def test_round_trips_to_open_a_slide(report, benchmark, tmp_path):
    slides = {
        f"SVS, {side:,} px, 7 images": [write_sparse_tiff(tmp_path / f"{side}.svs", aperio_images(side))]
        for side in (20_000, 50_000, 100_000, 150_000)
    }
    slides["TIFF, 100,000 px, 10 levels"] = [write_sparse_tiff(tmp_path / "a.tif", halving_images(100_000))]
    slides["NDPI, 131,072 px, 5 levels"] = [write_sparse_ndpi(tmp_path / "4.ndpi", 1 << 17, (1, 4, 16, 64, 256))]
    slides["NDPI, 131,072 px, 9 levels"] = [write_sparse_ndpi(tmp_path / "2.ndpi", 1 << 17, [2**n for n in range(9)])]
    slides["DICOM, 6 levels"] = write_idc_series(tmp_path, generate_tissue(1024, 1024), 1, [2**n for n in range(6)])
    slides |= {path.name: [path] for path in sorted(REAL_SLIDES.glob("slides/*.*"))}

    def open_each(server):
        for name, paths in slides.items():
            (source,) = list_slides([server.put(f"{path.parent.name}/{path.name}", path) for path in paths])
            with server.counted() as log:
                source.open()
            report(name, log.round_trips, f"at most 6 round trips ({log.bytes / 1e6:.1f} MB fetched)")

    with HttpServer(latency=LATENCY) as server:
        benchmark.pedantic(open_each, (server,))


@pytest.mark.parametrize("kind", ["gdc", "svs", "tif"])
def test_resuming_10000_remote_slides(report, benchmark, tmp_path, monkeypatch, kind):
    """One slide is embedded, and the others' results are copies of its own."""
    count, suffix = 20 if SMALL else 10_000, ".tif" if kind == "tif" else ".svs"
    (folder := tmp_path / "data").mkdir()
    slide = write_tiff(tmp_path / "slide", generate_tissue(1024, 1024), factors=(1, 4), compression="jpeg")
    files = [str(UUID(int=number)) if kind == "gdc" else f"{number}{suffix}" for number in range(count)]
    for name in files:
        (folder / name).hardlink_to(slide)
    table, options = (
        tmp_path / "slides.tsv",
        {"encoder": "tilestream.demo.encoder:small", "device": "cpu", "quiet": True},
    )

    with server_process(tmp_path) as address:
        monkeypatch.setenv(gdc.ENDPOINT_VARIABLE, address)
        rows = [f"{name}\t{n}.svs" if kind == "gdc" else f"{address}/data/{name}" for n, name in enumerate(files)]
        table.write_text("\n".join(["id\tfilename" if kind == "gdc" else "path", rows[0]]))
        run = ts.embed(table, tmp_path / "run", workers=0, **options)
        record = json.loads(run.record_path("0").read_text())
        for number in range(1, count):
            path = record["path"].replace(f"/{files[0]}", f"/{files[number]}").replace("=0.svs", f"={number}.svs")
            own = {"slide_id": str(number), "path": path, "pixel_fingerprint": f"{number:032x}"}
            own["source"] = record["source"] | {"content": f"{number:032x}"}
            run.record_path(str(number)).write_text(json.dumps(record | own))
            shutil.copytree(run.store_path("0"), run.store_path(str(number)), copy_function=os.link)
        table.write_text("\n".join([table.read_text(), *rows[1:]]))
        written = run.record_path(str(count - 1)).stat().st_mtime_ns
        started, started_cpu = time.perf_counter(), time.process_time()
        resumed = benchmark.pedantic(ts.embed, (table, tmp_path / "run"), options)
        report(f"seconds to resume {count:,} slides", time.perf_counter() - started, "under 60")
        report("CPU seconds of the main process", time.process_time() - started_cpu)
    assert (resumed.slides.status == "done").sum() == count
    assert run.record_path(str(count - 1)).stat().st_mtime_ns == written
