import json
import subprocess
import sys

import pytest
import torch

from tests.support.command import tilestream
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


def test_doctor_decodes_a_slide():
    result = tilestream("doctor")
    assert result.status == 0
    assert "cpu-jpeg gives OpenSlide's pixels" in result.out


def test_bench_times_every_stage_and_peer(slide_file, monkeypatch):
    # Each setting of a peer starts processes, so one of each way of reading stands for the rest.
    few = [peer for peer in peers(torch.cuda.is_available()) if peer.block == 4]
    monkeypatch.setattr("tilestream.diagnostics.bench.bench.peers", lambda _: few)
    results = json.loads(tilestream("bench", slide_file, "--encoder", "test_resnet", "--seconds", 0.01, "--json").out)
    assert list(results["stages"]) == ["read", "decode", "tiles", "tiles + vahadane", "encoder alone", "embed"]
    assert min(*results["stages"].values(), results["peers"]["OpenSlide"]["tiles_per_second"]) > 0
    assert results["peers"]["cuCIM"]["how"]
    assert results["bottleneck"] in ("encoder", results["stream_bottleneck"])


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
