"""The targets of random access and pretraining. Those for a GPU are an H100's."""

import copy
import json
import subprocess
import sys
import threading
import time

import pytest
import timm
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

import tilestream as ts
from benchmarks.conftest import cohort
from benchmarks.peer_random import openslide_rate
from tilestream.demo.slides import write_large_slide
from tilestream.storage import native_read


def steady_rate(stream, seconds, warm_up=1.0):
    """Tiles/s once the batches that were made ahead are used up."""
    batches = iter(stream)
    next(batches)
    for duration in (warm_up, seconds):
        started, tiles = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < duration:
            tiles += len(next(batches))
    batches.close()
    return tiles / elapsed


def test_random_tiles(benchmark, report, tmp_path, device):
    paths = cohort(write_large_slide(tmp_path / "slide.svs", 7_680, margin=0), tmp_path, 1000)
    stream = ts.TileStream(paths, 224, sampler=ts.UniformSampler(), batch_size=256, device=device)
    benchmark.pedantic(stream.plan)
    on_gpu, ours, peer = device == "cuda", steady_rate(stream, 4), openslide_rate(paths, 224, 3)
    report("slides planned/s", len(paths) / benchmark.stats["median"])
    report("tiles/s", ours, "40,000" if on_gpu else "")
    report("OpenSlide tiles/s", peer)
    report("times OpenSlide", ours / peer, "10x" if on_gpu else "")
    stream.views = ts.Views(ts.moco_views(224))
    report("tiles/s with two views", steady_rate(stream, 4), "15,000" if on_gpu else "")


def plain_step_rate():
    """The paper's step as PyTorch runs it unaided: float32, and no input."""
    query = timm.create_model("inception_v4", num_classes=128).cuda()
    key, optimiser = copy.deepcopy(query).requires_grad_(False), torch.optim.SGD(query.parameters(), 0.03, 0.9)
    first, second = torch.rand(2, 128, 3, 299, 299, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for steps in (2, 6):
            started = time.perf_counter()
            for _ in range(steps):
                get_ema_multi_avg_fn(0.999)(list(key.parameters()), list(query.parameters()), None)
                logits = normalize(query(first)) @ normalize(key(second)).T / 0.07
                optimiser.zero_grad()
                cross_entropy(logits, torch.arange(128).cuda()).backward()
                optimiser.step()
            torch.cuda.synchronize()
    return 128 * steps / (time.perf_counter() - started)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_inception(benchmark, report, tmp_path, at_40x, mode):
    """Train with the defaults, and read the job's own metrics after the first 20 steps."""
    settings = {"steps": 80, "compile": mode == "compiled"}
    metrics = benchmark.pedantic(ts.pretrain, (cohort(at_40x, tmp_path, 8), tmp_path / "out"), settings).metrics
    seconds, waiting = metrics[["seconds", "waiting"]][20:].sum()
    report("tiles/s", ours := 128 * 60 / seconds, {"eager": "1,100", "compiled": "1,650"}[mode])
    report("% of time waiting", 100 * waiting / seconds, "under 3")
    report("seconds for the first step", metrics["seconds"][0])
    if mode == "compiled":
        report("plain float32 step tiles/s", plain := plain_step_rate())
        report("times the plain step", ours / plain, "3.5x")


MANY_SLIDES = """
import json, resource, sys, time
started = time.perf_counter()
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import tilestream as ts
stream = ts.TileStream(sys.argv[1], 224, sampler=ts.UniformSampler(steps=1), batch_size=128, device="cpu")
list(stream)
start, sizes = time.perf_counter() - started, []
stream.sampler = ts.UniformSampler(steps=int(sys.argv[2]))
for _ in range(4):
    sum(map(len, stream))
    sizes.append(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e9)
print(json.dumps([start, sizes]))
"""


def test_five_thousand_slides(benchmark, report, tmp_path):
    (tmp_path / "slides").mkdir()
    cohort(write_large_slide(tmp_path / "slide.svs", 7_680, margin=0), tmp_path / "slides", 5000)
    command = [sys.executable, "-c", MANY_SLIDES, tmp_path / "slides"]
    report("cold start seconds", json.loads(subprocess.check_output([*command, "0"]))[0])
    start, sizes = json.loads(benchmark.pedantic(subprocess.check_output, ([*command, "100"],)))
    report("warm start seconds", start, "under 30")
    report("host GB after 100 steps", sizes[0], "under 8")
    report("host GB after 400 steps", sizes[-1], "the same")


@pytest.mark.parametrize("remedy", ["none", "cache", "cache and pool"])
def test_slow_storage(benchmark, report, tmp_path, monkeypatch, device, remedy):
    """Default tiles from 200 slides, over a link of 20 MB/s on the CPU and 200 MB/s on a GPU, with 2 GB of cache."""
    paths = cohort(write_large_slide(tmp_path / "slide.svs", 7_680, 1.0, margin=0), tmp_path, 200)
    sampler = ts.TwoLevelSampler(4, pool=4 if "pool" in remedy else None)
    cache = ts.CacheSettings(local_cache=tmp_path, local_cache_gb=0 if remedy == "none" else 2)
    stream = ts.TileStream(paths, 299, 3.425, None, sampler, 128, device, overlap=0.25, cache=cache)
    stream.plan()
    link, read_runs, bytes_per_second = threading.Lock(), native_read.read_runs, 200e6 if device == "cuda" else 20e6

    def throttled(*arguments):
        if fetched := read_runs(*arguments):
            with link:
                time.sleep(fetched / bytes_per_second)
        return fetched

    monkeypatch.setattr(native_read, "read_runs", throttled)
    report("tiles/s", benchmark.pedantic(steady_rate, (stream, 5 if device == "cuda" else 30, 2)))
