"""`pool --method mean` against the disk's read rate. TILESTREAM_POOL_ROWS sets another size than 10 million rows."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tests.support.runs import feature_run

from benchmarks.environment import SMALL
from tilestream.runs.store import chunk_path

ROWS = int(os.environ.get("TILESTREAM_POOL_ROWS", 20_000 if SMALL else 10_000_000))
WIDTH, ROWS_PER_SLIDE = 1024, 10_000

# VmHWM starts again in a new program, whereas getrusage's peak includes that of the parent process.
POOL = """
import json, re, sys, time
import tilestream as ts
ts.pool(sys.argv[2])
wall, cpu = time.perf_counter(), time.process_time()
ts.pool(sys.argv[1])
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(json.dumps([wall, cpu, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


def evict(files):
    """Remove the files from the page cache, so that they are read from the disk."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(path):
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def seconds_to_read(files, threads):
    evict(files)
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, files))
    return time.perf_counter() - started


def test_mean(benchmark, report, tmp_path):
    rows = np.random.default_rng(0).standard_normal((ROWS_PER_SLIDE, WIDTH), np.float32).astype(np.float16)
    slide_ids = [f"slide-{number}" for number in range(ROWS // ROWS_PER_SLIDE)]
    run = feature_run(tmp_path / "run", ((slide_id, rows) for slide_id in slide_ids))
    files, size = [chunk_path(run.store_path(each), "features") for each in slide_ids], rows.nbytes * len(slide_ids)
    # Pooling this one tile loads all the code, which takes the same time for any size of run.
    first = feature_run(tmp_path / "first", {"a": rows[:1]})
    disk = min(seconds_to_read(files, threads) for threads in (1, 4))
    evict(files)
    output = benchmark.pedantic(subprocess.check_output, ([sys.executable, "-c", POOL, run.path, first.path],))
    seconds, cpu_seconds, peak = json.loads(output)
    report("rows", ROWS)
    report("disk GB/s", size / disk / 1e9, "the faster of 1 and 4 threads")
    report("pool GB/s", size / seconds / 1e9, "without starting Python and loading the code")
    report("pool GB per CPU second", size / cpu_seconds / 1e9)
    report("fraction of the disk's rate", disk / seconds, "0.8")
    report("seconds, whole process", benchmark.stats["median"])
    report("peak GB", peak / 1e9, "under 2")
