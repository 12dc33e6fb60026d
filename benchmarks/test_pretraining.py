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
from benchmarks.conftest import GPU, cohort, needs_gpu
from benchmarks.environment import SMALL, sized
from benchmarks.peer_random import openslide_rate
from tilestream.core.devices import resolve_device
from tilestream.demo.slides import write_large_slide
from tilestream.storage import native_read

TINY_MODEL = {"arch": "test_resnet", "size": 32, "mpp": 0.5, "batch": 8, "compile": False}


def steady_rate(stream, seconds, warm_up=1.0):
    """Tiles/s once the batches that were made ahead are used up."""
    batches = iter(stream)
    next(batches)
    for duration in (0.05,) if SMALL else (warm_up, seconds):
        started, tiles = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < duration:
            tiles += len(next(batches))
    batches.close()
    return tiles / elapsed


def test_random_tiles(benchmark, report, real_slides, device):
    paths, seconds = real_slides("small"), sized(device, gpu=2, cpu=4, small=0.05)
    stream = ts.TileStream(paths, 256, sampler=ts.UniformSampler(), batch_size=8 if SMALL else 256, device=device)
    benchmark.pedantic(stream.plan)
    on_gpu, ours, peer = device == "cuda", steady_rate(stream, seconds), openslide_rate(paths, 256, seconds)
    report("slides planned/s", len(paths) / benchmark.stats["median"])
    report("tiles/s", ours, "120,000" if on_gpu else "")
    report("OpenSlide tiles/s", peer)
    report("times OpenSlide", ours / peer, "10x" if on_gpu else "")
    stream.views = ts.Views(ts.moco_views(224))
    report("tiles/s with two views", steady_rate(stream, seconds), "30,000" if on_gpu else "")


def plain_step_rate():
    """The paper's step as PyTorch runs it unaided: float32, and no input."""
    arch, batch, size = ("test_resnet", 8, 32) if SMALL else ("inception_v4", 128, 299)
    query = timm.create_model(arch, num_classes=128).to(GPU)
    key, optimiser = copy.deepcopy(query).requires_grad_(False), torch.optim.SGD(query.parameters(), 0.03, 0.9)
    first, second = torch.rand(2, batch, 3, size, size, device=GPU)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for steps in (2, 6):
            started = time.perf_counter()
            for _ in range(steps):
                get_ema_multi_avg_fn(0.999)(list(key.parameters()), list(query.parameters()), None)
                logits = normalize(query(first)) @ normalize(key(second)).T / 0.07
                optimiser.zero_grad()
                cross_entropy(logits, torch.arange(batch, device=GPU)).backward()
                optimiser.step()
            resolve_device(GPU).synchronize()
    return batch * steps / (time.perf_counter() - started)


@needs_gpu
def test_compile(benchmark, report, real_slides, tmp_path):
    """This fills PyTorch's cache of compiled code, so that the next benchmark starts sooner."""
    settings = {"steps": 2, "mpp": 0.5, "compile": True, "device": GPU} | (TINY_MODEL if SMALL else {})
    benchmark.pedantic(ts.pretrain, (real_slides("small", 4), tmp_path / "out"), settings)
    report("seconds", benchmark.stats["median"])


@needs_gpu
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_inception(benchmark, report, real_slides, tmp_path, mode):
    """Train with the defaults, and read the job's own metrics after the first quarter of the steps."""
    settings = {"steps": 80, "batch": 128, "compile": mode == "compiled", "device": GPU}
    settings |= TINY_MODEL | {"steps": 4} if SMALL else {}
    metrics = benchmark.pedantic(ts.pretrain, (real_slides("40x"), tmp_path / "out"), settings).metrics
    timed = metrics[["seconds", "waiting"]][settings["steps"] // 4 :]
    seconds, waiting = timed.sum()
    ours = settings["batch"] * len(timed) / seconds
    report("tiles/s", ours, {"eager": "1,100", "compiled": "1,800"}[mode])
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
def test_slow_storage(benchmark, report, real_slides, tmp_path, monkeypatch, device, remedy):
    """Default tiles from 200 slides, over a link of 20 MB/s on the CPU and 200 MB/s on a GPU, with 2 GB of cache."""
    paths = real_slides("coarse")
    sampler = ts.TwoLevelSampler(4, pool=4 if "pool" in remedy else None)
    cache = ts.CacheSettings(local_cache=tmp_path, local_cache_gb=0 if remedy == "none" else 2)
    stream = ts.TileStream(paths, 299, 3.425, None, sampler, 8 if SMALL else 128, device, overlap=0.25, cache=cache)
    stream.plan()
    link, read_runs, bytes_per_second = threading.Lock(), native_read.read_runs, 200e6 if device == "cuda" else 20e6

    def throttled(*arguments):
        if fetched := read_runs(*arguments):
            with link:
                time.sleep(fetched / bytes_per_second)
        return fetched

    monkeypatch.setattr(native_read, "read_runs", throttled)
    report("tiles/s", benchmark.pedantic(steady_rate, (stream, 5 if device == "cuda" else 30, 2)))
