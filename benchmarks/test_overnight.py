"""Cohorts of many small slides, and jobs that are killed."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil

import tilestream as ts
from benchmarks.conftest import cohort, embed_with_resnet50, needs_gpu, rate_after_first_slide
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue, section

TINY = """
import torch

def make():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 8, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*layers)
"""


def piece_of_tissue(folder, side):
    return write_slide(folder / "piece.svs", generate_tissue(side, side, cover=section(side, side)), 0.5)


def tiny_job(folder, slides, side, out="run"):
    """The command for a tiny encoder, on a folder of `slides` slides."""
    if not (folder / "slides").exists():
        (folder / "slides").mkdir(parents=True)
        cohort(piece_of_tissue(folder, side), folder / "slides", slides)
        (folder / "tiny.py").write_text(TINY)
    flags = "--out", folder / out, "--encoder", f"{folder}/tiny.py:make", "--size", "64", "--device", "cpu"
    return [sys.executable, "-m", "tilestream", "embed", folder / "slides", *flags]


@needs_gpu
def test_small_slides(benchmark, report, real_slides, tmp_path):
    run = embed_with_resnet50(benchmark, paths := real_slides("small"), tmp_path)
    report("tiles a slide", tiles := run.slides.tiles.mean())
    report("slides/s, the whole job", len(paths) / benchmark.stats["median"], "20")
    report("slides/s after the first", rate_after_first_slide(run) / tiles)


def watched(command):
    """Seconds, and the most memory that the job's processes held together, in GB."""
    started, job, most = (
        time.perf_counter(),
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        0,
    )
    while job.poll() is None:
        try:
            most = max(most, sum(each.memory_info().rss for each in (job, *job.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    assert job.returncode == 0
    return time.perf_counter() - started, most / 1e9


def test_ten_thousand_slides(benchmark, report, tmp_path):
    for slides in (1000, 10_000):
        seconds, gigabytes = watched(command := tiny_job(tmp_path / str(slides), slides, 320))
        report(f"seconds for {slides:,}", seconds, "linear")
        report(f"GB for {slides:,}", gigabytes, "flat")
    report("seconds to resume them", benchmark.pedantic(watched, (command,))[0], "under 10")


def test_a_hundred_kills(benchmark, report, tmp_path):
    """SIGKILL to the whole job, the supervisor or the worker, or SIGTERM, each at a random moment of its work."""
    slides, rng, out = 600, random.Random(0), tmp_path / "run"
    subprocess.run(tiny_job(tmp_path, slides, 480, "whole"), check=True, capture_output=True)

    def kill_a_hundred_times():
        for _ in range(100):
            before = set(out.glob("slides/*"))
            job = psutil.Popen(
                tiny_job(tmp_path, slides, 480),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            while job.poll() is None and not set(out.glob("slides/*")) - before:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.08))
            assert job.poll() is None, "it finished too soon to be killed"
            workers = job.children()
            rng.choice([lambda job=job: os.killpg(job.pid, signal.SIGKILL), job.kill, workers[0].kill, job.terminate])()
            time.sleep(0.05)
            job.terminate(), job.wait(), psutil.wait_procs(workers, timeout=10)
        subprocess.run(tiny_job(tmp_path, slides, 480), check=True, capture_output=True)

    benchmark.pedantic(kill_a_hundred_times)
    run, whole = ts.open_run(out), ts.open_run(tmp_path / "whole")
    assert list(run.slides.slide_id) == list(whole.slides.slide_id) and len(whole.slides) == slides
    changed = [
        slide
        for slide in whole.slides.slide_id
        if not all(np.array_equal(read(run, slide), read(whole, slide)) for read in (ts.Run.coords, ts.Run.features))
    ]
    report("slides lost, repeated or changed", len(changed), "0")
    report("unfinished files left", len(list(out.rglob(".unfinished*"))), "0")
