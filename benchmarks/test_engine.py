"""The engine's targets. Those for a GPU are an H100's. Files are in the page cache."""

import json
import subprocess
import sys
import time

import pytest
import timm
from safetensors.torch import save_file

import tilestream as ts
from benchmarks.conftest import cohort, rate_after_first_slide
from benchmarks.peer_embed import PeerEmbedder
from tilestream.core.devices import resolve_device
from tilestream.demo.slides import write_large_slide
from tilestream.diagnostics.bench.bench import encoder_stages, fastest_peer
from tilestream.diagnostics.bench.workload import Workload, tiles_per_second
from tilestream.encoders.encoder import Encoder
from tilestream.encoders.settings import EncoderSettings
from tilestream.stream import plan
from tilestream.stream.plan import start_job


@pytest.mark.parametrize("stain", [None, "vahadane"])
@pytest.mark.parametrize("scan", ["at_20x", "at_40x"])
def test_stream(benchmark, report, request, tmp_path, device, scan, stain):
    """Whole slides through the public interface, masks and stain fits included."""
    paths = cohort(
        request.getfixturevalue(scan), tmp_path, 1 if device == "cpu" else {"at_20x": 48, "at_40x": 12}[scan]
    )
    next(iter(ts.TileStream(paths, stain=stain, device=device, cache=ts.CacheSettings(plan_cache=tmp_path / "warm"))))
    stream = ts.TileStream(paths, stain=stain, device=device)
    ours = benchmark.pedantic(lambda: sum(map(len, stream))) / benchmark.stats["median"]
    report("tiles/s", ours, {"at_20x": "400,000", "at_40x": "100,000"}[scan] if device == "cuda" and stain else "")
    started = time.perf_counter()
    report("tiles/s with stored plans", sum(map(len, stream)) / (time.perf_counter() - started))
    if not stain and (device, scan) != ("cuda", "at_40x"):
        load = Workload(ts.TileStream(paths[0], device=device))
        targets = {"OpenSlide": "2.5x", "cuCIM": "1.3x"} if device == "cpu" else {"cuCIM": "10x"}
        for library in ("OpenSlide", "cuCIM"):
            if peer := fastest_peer(library, load, seconds=4 if device == "cpu" else 1).tiles_per_second:
                report(f"{library} tiles/s", peer)
                report(f"times {library}", ours / peer, targets.get(library, ""))


def test_cost_of_the_focus_score(benchmark, report, monkeypatch, tmp_path, at_20x, device):
    """The fastest of five passes with the score and without it. On the CPU the time is CPU time."""
    paths = cohort(at_20x, tmp_path, 48) if device == "cuda" else write_large_slide(tmp_path / "a.svs", 9000, margin=0)
    clock = time.perf_counter if device == "cuda" else time.process_time

    def seconds(focus_step):
        monkeypatch.setattr(plan, "focus_step", focus_step)
        started = clock()
        sum(map(len, ts.TileStream(paths, device=device)))
        return clock() - started

    steps = plan.focus_step, lambda _: 0
    passes = benchmark.pedantic(lambda: [[seconds(step) for step in steps] for _ in range(5)])
    with_score, without = map(min, zip(*passes, strict=True))
    report("extra time, %", 100 * (with_score / without - 1), "under 5")


def test_mask_and_stain_fit(benchmark, report, tmp_path, device):
    stream = ts.TileStream(write_large_slide(tmp_path / "1gb.svs", 65_000, 0.25), stain="vahadane", device=device)
    benchmark.pedantic(start_job, (0, stream.slides[0], stream.config), rounds=5, warmup_rounds=1)
    report("seconds", benchmark.stats["median"], "under 0.5")


def test_embed(benchmark, report, tmp_path, at_20x, device):
    """The whole job, from starting its worker to the last file written."""
    slide = at_20x if device == "cuda" else write_large_slide(tmp_path / "small.svs", 3000, margin=0)
    paths, weights = cohort(slide, tmp_path, 12 if device == "cuda" else 6), tmp_path / "random.safetensors"
    save_file(timm.create_model("resnet50").state_dict(), weights)
    options = {"weights": weights, "device": device.replace("cuda", "cuda:0"), "quiet": True}
    run = benchmark.pedantic(ts.embed, (paths, tmp_path / "run"), options)
    ours = rate_after_first_slide(run)

    encoder, load = (
        Encoder(EncoderSettings(weights=weights), resolve_device(device)),
        Workload(ts.TileStream(slide, device=device)),
    )
    alone = tiles_per_second(encoder_stages(load, encoder)["encoder alone"], seconds=2)
    peer_loop = PeerEmbedder(slide, run.coords("0"), device)
    peer = tiles_per_second(lambda _: peer_loop(), seconds=0)
    report("seconds to start and end", benchmark.stats["median"] - run.slides.tiles.sum() / ours)
    report("tiles/s", ours, "22,000" if device == "cuda" else "")
    report("fraction of the encoder alone", ours / alone, "0.9")
    report("times OpenSlide + timm", ours / peer, "2x" if device == "cuda" else "")


MEMORY = """
import json, sys, torch, tilestream as ts
for batch in ts.TileStream(sys.argv[1], stain="vahadane", device=sys.argv[2]): pass
host = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(json.dumps([host, torch.cuda.max_memory_reserved() if sys.argv[2] == "cuda" else 0]))
"""


def test_memory(benchmark, report, at_40x, device):
    output = benchmark.pedantic(subprocess.check_output, ([sys.executable, "-c", MEMORY, at_40x, device],))
    host, gpu = json.loads(output)
    report("host GB", host / 1e9, "under 4")
    if device == "cuda":
        report("GPU GB", gpu / 1e9, "under 12")
