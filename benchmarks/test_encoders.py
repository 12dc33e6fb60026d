"""The targets for foundation models, which are an H100's. Files are in the page cache."""

import time

import pytest
import timm
import torch
from safetensors.torch import save_file
from tests.support.command import tilestream

import tilestream as ts
from benchmarks.conftest import cohort, rate_after_first_slide
from tilestream.core.devices import resolve_device
from tilestream.demo.slides import write_large_slide
from tilestream.diagnostics.bench.workload import tiles_per_second
from tilestream.encoders.encoder import Encoder
from tilestream.encoders.settings import EncoderSettings

TARGETS = {"float16": "3,200", "fp8": "4,500"}


def write_random_uni(path, device):
    """The layer scales are 0.1, because at their initial 1e-5 the blocks would hardly change the features."""
    torch.manual_seed(0)
    with torch.device(device):
        model = timm.create_model("vit_large_patch16_224", init_values=0.1, num_classes=0)
    save_file(model.half().cpu().state_dict(), path)
    return path


def rate_alone(encoder, slide):
    """Use the slide's tiles, because a GPU's power limit makes its speed depend on the values."""
    size = encoder.batch_size(224)
    images = next(iter(ts.TileStream(slide, size=224, batch_size=size, device=encoder.device))).images.clone()

    def encode(tiles):
        pending = [encoder.submit(images, size) for _ in range(-(-tiles // size))]
        return len(torch.cat([features()[:, 0] for features in pending]).cpu())

    return tiles_per_second(encode, seconds=2, first=size)


def test_vit_large(benchmark, report, tmp_path, device):
    if device == "cpu":
        pytest.skip("the targets are for a GPU")
    slides = cohort(write_large_slide(tmp_path / "20x.svs", 20_000, 0.5), tmp_path, 6)
    weights = write_random_uni(tmp_path / "uni.safetensors", device)

    def embed_in_each_precision():
        for precision in TARGETS:
            flags = "--encoder", "uni", "--weights", weights, "--precision", precision, "--device", "cuda:0"
            started, result = time.perf_counter(), tilestream("embed", *slides, "--out", tmp_path / precision, *flags)
            assert result.status == 0, result.err
            report(f"{precision} seconds, whole job", time.perf_counter() - started)
            report(
                f"{precision} tiles/s", rate_after_first_slide(ts.open_run(tmp_path / precision)), TARGETS[precision]
            )

    benchmark.pedantic(embed_in_each_precision)
    runs = {precision: ts.open_run(tmp_path / precision) for precision in TARGETS}
    for precision, run in runs.items():
        alone = rate_alone(
            Encoder(EncoderSettings("uni", weights, precision=precision), resolve_device(device)), slides[0]
        )
        report(f"{precision} alone, tiles/s", alone)
        report(f"{precision} fraction of the rate alone", rate_after_first_slide(run) / alone, "0.9")
    half, fp8 = (torch.from_numpy(run.features("0")).float() for run in runs.values())
    report("fp8 cosine, per cent", 100 * torch.cosine_similarity(half, fp8).mean().item(), "99")
