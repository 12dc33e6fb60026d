import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch

import tilestream as ts
from tests.support.command import tilestream
from tilestream.diagnostics.bench.bench import describe_limit, find_bottlenecks
from tilestream.diagnostics.bench.peers import Peer, PeerPool, peers, read_tiles
from tilestream.diagnostics.bench.workload import Workload, interleaved_rates


def test_help_loads_no_heavy_library():
    code = "import sys, tilestream.cli.main; print({'torch', 'pandas', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert "--max-background" in tilestream("embed", "--help").out


def test_inspect_describes_good_slides_and_names_bad_ones(tmp_path, slide_file):
    (tmp_path / "bad.svs").touch()
    result = tilestream("inspect", slide_file, tmp_path, "--json")
    good, bad = json.loads(result.out)
    assert (result.status, good["format"], good["mpp"], good["width"]) == (1, "aperio", 0.5, 1600)
    assert [level["downsample"] for level in good["levels"]] == [1, 4, 16]
    assert "empty" in bad["error"]
    assert "gpu-jpeg with a GPU" in tilestream("inspect", slide_file).out
    with pytest.warns(UserWarning, match="1 of 2 slides cannot be read"):
        assert ts.inspect([str(slide_file), tmp_path]).slides == [good, bad]


def test_doctor_decodes_a_slide():
    result = tilestream("doctor")
    assert result.status == 0
    assert "cpu-jpeg gives OpenSlide's pixels" in result.out


SLOW_ENCODER = """
import time, torch
class Slow(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.04 * len(x))
        return x.mean((2, 3))
"""


def test_bench_times_every_stage_and_peer(slide_file, tmp_path, monkeypatch):
    few = [replace(peer, blocks=(4,)) for peer in peers(on_gpu=False) if peer.mode == "processes"]
    monkeypatch.setattr("tilestream.diagnostics.bench.bench.peers", lambda _: few)
    (code := tmp_path / "slow.py").write_text(SLOW_ENCODER)
    flags = "--encoder", f"{code}:Slow", "--batch-size", 4, "--device", "cpu", "--seconds", 0.01
    results = json.loads(tilestream("bench", slide_file, *flags, "--repeats", 2, "--json").out)
    assert list(results["stages"]) == ["read", "decode", "tiles", "tiles + vahadane", "encoder alone", "embed"]
    assert min(*results["stages"].values(), results["peers"]["OpenSlide"]["tiles_per_second"]) > 0
    assert results["peers"]["cuCIM"]["how"]
    assert results["stages"]["encoder alone"] < 25
    assert results["bottleneck"] == "encoder"
    assert results["limit"].startswith("The job is limited by the encoder: ")
    for name, rate in (results["stages"] | {"OpenSlide": results["peers"]["OpenSlide"]["tiles_per_second"]}).items():
        lowest, highest = results["spread"][name]
        assert lowest < highest and rate == pytest.approx((lowest + highest) / 2)


def test_stages_take_turns(monkeypatch):
    calls = []

    def work(name, tiles):
        calls.append(name)
        return tiles

    # The nth call takes n seconds.
    monkeypatch.setattr("time.perf_counter", lambda: len(calls) * (len(calls) + 1) / 2)
    rates = interleaved_rates({"a": (partial(work, "a"), 30), "b": (partial(work, "b"), 12)}, repeats=3)
    assert (calls, rates) == (list("ababab"), {"a": [30, 10, 6], "b": [6, 3, 2]})


def test_fastslide_is_a_peer_only_where_it_is_installed(monkeypatch):
    for spec, expected in ((None, {"OpenSlide", "cuCIM"}), (object(), {"OpenSlide", "cuCIM", "fastslide"})):
        monkeypatch.setattr("tilestream.diagnostics.bench.peers.find_spec", {"fastslide": spec}.get)
        assert {peer.library for peer in peers(on_gpu=False)} == expected


@pytest.mark.parametrize("mpp", [0.5, 2.0])
@pytest.mark.parametrize(
    "peer", [Peer("OpenSlide"), Peer("cuCIM", "threads"), Peer("fastslide"), Peer("fastslide", "threads")]
)
def test_a_peer_reads_the_streams_tiles(slide_file, peer, mpp):
    pytest.importorskip(peer.library.lower())
    stream = ts.TileStream(slide_file, 96, mpp, max_background=1, device="cpu")
    ours = np.concatenate([batch.images for batch in stream])
    with PeerPool(peer, 96) as pool:
        regions = pool.split(Workload(stream).plans[0], block=2)
        theirs = [tile for each in regions for tile in read_tiles(peer, each)]
    ours, theirs = (torch.tensor(np.array(tiles)[:, ::5, ::5]).flatten(1).float() for tiles in (ours, theirs))
    # The order differs, and fastslide's JPEG decoder rounds differently.
    differences = torch.cdist(ours, theirs, p=1) / ours.shape[1]
    assert len(ours) == len(theirs) and max(differences.amin(0).max(), differences.amin(1).max()) < 1


@pytest.mark.parametrize(
    ("planning", "activity", "supply"), [(1e-6, "decoding", "2,000"), (0.002, "finding each slide's tissue", "500")]
)
def test_the_limit_is_one_sentence(planning, activity, supply):
    stages = {"read": 1e5, "decode": 2500, "tiles": 2000, "tiles + vahadane": 1500, "encoder alone": 9000}
    sentence = describe_limit(stages, planning, with_stain=False)
    assert sentence.startswith(f"The job is limited by {activity}")
    assert sentence.endswith(f": the slides can supply {supply} tiles/s, and the encoder can take 9,000.")


@pytest.mark.parametrize(
    ("milliseconds", "with_stain", "expected"),
    [
        # A tile's time in planning, reading, decoding, cutting, stain normalisation and the encoder.
        ((1, 1, 3, 1, 9, 20), False, ("encoder", "decode")),
        ((1, 1, 3, 1, 9, 4), False, ("decode", "decode")),
        ((1, 1, 3, 1, 9, 6), True, ("vahadane", "vahadane")),
        ((1, 5, 1, 1, 1, 2), True, ("read", "read")),
        ((1, 1, 1, 2, 1, 2), True, ("cut and filter", "cut and filter")),
        ((9, 1, 1, 1, 1, 8), True, ("tissue mask and stain fit", "tissue mask and stain fit")),
    ],
)
def test_the_bottleneck_is_the_part_that_takes_longest(milliseconds, with_stain, expected):
    planning, *parts, encoder = milliseconds
    names = "read", "decode", "tiles", "tiles + vahadane"
    stages = {name: 1000 / total for name, total in zip(names, accumulate(parts), strict=True)}
    assert find_bottlenecks(stages | {"encoder alone": 1000 / encoder}, planning / 1000, with_stain) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cuda:99"], "there is no cuda:99" if torch.cuda.is_available() else "no CUDA GPU"),
        (["--encoder", "resnet5O"], "unknown encoder 'resnet5O'; use resnet50"),
        (["--weights", __file__], "cannot load the weights"),
        (["--overlap", "32"], "--overlap must be"),
        (["--stain-target", "x.png"], "--stain must be vahadane"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(tmp_path, slide_file, arguments, message):
    result = tilestream("embed", slide_file, "--out", tmp_path / "run", *arguments)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err
    assert not (tmp_path / "run").exists()
