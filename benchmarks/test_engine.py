"""The engine's targets. Files are in the page cache."""

import subprocess
import sys
import time

import pytest
import timm
from safetensors.torch import save_file

import tilestream as ts
from benchmarks.conftest import cohort, rate_after_first_slide
from benchmarks.peer_embed import PeerEmbedder
from tilestream.core.devices import CPU
from tilestream.demo.slides import write_large_slide
from tilestream.diagnostics.bench.bench import encoder_stages, fastest_peer
from tilestream.diagnostics.bench.workload import Workload, tiles_per_second
from tilestream.encoders.encoder import Encoder
from tilestream.encoders.settings import EncoderSettings
from tilestream.stream import plan
from tilestream.stream.plan import start_job

# test_real_tiles.py measures streaming, embedding and memory on a GPU.


@pytest.mark.parametrize("stain", [None, "vahadane"])
@pytest.mark.parametrize("scan", ["at_20x", "at_40x"])
def test_stream(benchmark, report, request, tmp_path, scan, stain):
    """A whole slide through the public interface on the CPU, mask and stain fit included."""
    path = request.getfixturevalue(scan)
    next(iter(ts.TileStream(path, stain=stain, device="cpu", cache=ts.CacheSettings(plan_cache=tmp_path / "warm"))))
    stream = ts.TileStream(path, stain=stain, device="cpu")
    ours = benchmark.pedantic(lambda: sum(map(len, stream))) / benchmark.stats["median"]
    report("tiles/s", ours)
    started = time.perf_counter()
    report("tiles/s with stored plans", sum(map(len, stream)) / (time.perf_counter() - started))
    if not stain:
        load = Workload(ts.TileStream(path, device="cpu"))
        for library, target in {"OpenSlide": "2.5x", "cuCIM": "1.3x"}.items():
            if peer := fastest_peer(library, load, seconds=4).tiles_per_second:
                report(f"{library} tiles/s", peer)
                report(f"times {library}", ours / peer, target)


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


def test_embed(benchmark, report, tmp_path):
    """The whole job on the CPU, from starting its worker to the last file written."""
    slide = write_large_slide(tmp_path / "small.svs", 3000, margin=0)
    paths, weights = cohort(slide, tmp_path, 6), tmp_path / "random.safetensors"
    save_file(timm.create_model("resnet50").state_dict(), weights)
    options = {"weights": weights, "device": "cpu", "quiet": True}
    run = benchmark.pedantic(ts.embed, (paths, tmp_path / "run"), options)
    ours = rate_after_first_slide(run)

    encoder, load = (
        Encoder(EncoderSettings(weights=weights), CPU),
        Workload(ts.TileStream(slide, device="cpu")),
    )
    alone = tiles_per_second(encoder_stages(load, encoder)["encoder alone"], seconds=2)
    peer_loop = PeerEmbedder(slide, run.coords("0"), "cpu")
    peer = tiles_per_second(lambda _: peer_loop(), seconds=0)
    report("seconds to start and end", benchmark.stats["median"] - run.slides.tiles.sum() / ours)
    report("tiles/s", ours)
    report("fraction of the encoder alone", ours / alone, "0.9")
    report("times OpenSlide + timm", ours / peer)


MEMORY = """
import sys, tilestream as ts
for batch in ts.TileStream(sys.argv[1], stain="vahadane", device="cpu"): pass
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024)
"""


def test_memory(benchmark, report, at_40x):
    peak = int(benchmark.pedantic(subprocess.check_output, ([sys.executable, "-c", MEMORY, at_40x],)))
    report("host GB", peak / 1e9, "under 4")
