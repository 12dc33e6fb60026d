import json
import subprocess
import sys
from itertools import accumulate

import pytest
import torch

import tilestream as ts
from tests.support.command import tilestream
from tilestream.diagnostics.bench.bench import find_bottlenecks
from tilestream.diagnostics.bench.peers import peers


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
    # Each setting of a peer starts processes, so one of each way of reading stands for the rest.
    few = [peer for peer in peers(torch.cuda.is_available()) if peer.block == 4]
    monkeypatch.setattr("tilestream.diagnostics.bench.bench.peers", lambda _: few)
    (code := tmp_path / "slow.py").write_text(SLOW_ENCODER)
    flags = "--encoder", f"{code}:Slow", "--batch-size", 4, "--device", "cpu", "--seconds", 0.01
    results = json.loads(tilestream("bench", slide_file, *flags, "--json").out)
    assert list(results["stages"]) == ["read", "decode", "tiles", "tiles + vahadane", "encoder alone", "embed"]
    assert min(*results["stages"].values(), results["peers"]["OpenSlide"]["tiles_per_second"]) > 0
    assert results["peers"]["cuCIM"]["how"]
    assert results["stages"]["encoder alone"] < 25
    assert results["bottleneck"] == "encoder"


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
