"""The targets for foundation models, which are an H100's. Files are in the page cache."""

import subprocess
import sys
import time

import pytest
import timm
import torch
from safetensors.torch import save_file
from tests.support.command import tilestream

import tilestream as ts
from benchmarks.conftest import GPU, needs_gpu, rate_after_first_slide
from benchmarks.environment import SMALL
from benchmarks.peer_embed import PeerEmbedder
from tilestream.core.devices import resolve_device
from tilestream.diagnostics.bench.workload import tiles_per_second
from tilestream.encoders.encoder import Encoder
from tilestream.encoders.settings import EncoderSettings
from tilestream.encoders.sources import load_model

pytestmark = needs_gpu

NAME, ARCH = ("test_vit", "test_vit") if SMALL else ("uni", "vit_large_patch16_224")
TARGETS = {"float32": "", "auto": ""} if SMALL else {"float16": "4,600", "fp8": "6,000"}
DEVICE = GPU.replace("cuda", "cuda:0")
TILES = ("--mpp", "2") if SMALL else ()
# CTransPath shares its architecture with CHIEF's, and only the smallest model is rehearsed.
NEWER_MODELS = ["conch-v1.5", "conch", "virchow", "chief-ctranspath", "phikon", "gpfm", "keep", "gigapath-flash"]
CARD_BYTES = 15 << 30  # A T4 has this much of its 16 GB.


def write_random_weights(folder):
    """The layer scales are 0.1, because at their initial 1e-5 the blocks would hardly change the features."""
    torch.manual_seed(0)
    with torch.device(GPU):
        model = timm.create_model(ARCH, init_values=None if SMALL else 0.1, num_classes=0)
    save_file(model.half().cpu().state_dict(), path := folder / "random.safetensors")
    return path


def embed(slides, out, weights, precision):
    flags = "--encoder", NAME, "--weights", weights, "--precision", precision, "--device", DEVICE
    started, result = time.perf_counter(), tilestream("embed", *slides, "--out", out, *flags, *TILES)
    assert result.status == 0, result.err
    return time.perf_counter() - started


def rate_alone(encoder, slide):
    """Use the slide's tiles, because a GPU's power limit makes its speed depend on the values."""
    side = encoder.preprocessing.size
    size = encoder.batch_size(side)
    images = next(iter(ts.TileStream(slide, size=side, batch_size=size, device=encoder.device))).images.clone()

    def encode(tiles):
        pending = [encoder.submit(images, size) for _ in range(-(-tiles // size))]
        return len(torch.cat([features()[:, 0] for features in pending]).cpu())

    return tiles_per_second(encode, seconds=0 if SMALL else 1.5, first=size)


def test_compile(benchmark, report, real_slides, tmp_path):
    """This fills PyTorch's cache of compiled code, so that the next benchmark starts sooner."""
    slides, weights = real_slides("small", 1 if SMALL else 8), write_random_weights(tmp_path)
    benchmark.pedantic(lambda: [embed(slides, tmp_path / precision, weights, precision) for precision in TARGETS])
    report("seconds", benchmark.stats["median"])


def test_vit_large(benchmark, report, real_slides, tmp_path):
    slides, weights = real_slides("20x", 2), write_random_weights(tmp_path)
    seconds = benchmark.pedantic(lambda: [embed(slides, tmp_path / each, weights, each) for each in TARGETS])
    runs, first = [ts.open_run(tmp_path / precision) for precision in TARGETS], slides[0].stem
    peer_loop = PeerEmbedder(slides[0], runs[0].coords(first)[: 8 if SMALL else 4096], GPU, ARCH)
    report("OpenSlide + timm tiles/s", peer := tiles_per_second(lambda _: peer_loop(), seconds=0))
    for (precision, target), run, whole in zip(TARGETS.items(), runs, seconds, strict=True):
        encoder = Encoder(EncoderSettings(NAME, weights, precision=precision), resolve_device(DEVICE))
        report(f"{precision} tiles/s", ours := rate_after_first_slide(run), target)
        report(f"{precision} seconds, whole job", whole)
        report(f"{precision} fraction of the encoder alone", ours / rate_alone(encoder, slides[0]), "0.9")
        report(f"{precision} times OpenSlide + timm", ours / peer)
    half, fp8 = (torch.from_numpy(run.features(first)).float() for run in runs)
    report("cosine between them, %", 100 * torch.cosine_similarity(half, fp8).mean().item(), "99")


@pytest.mark.parametrize("name", NEWER_MODELS[-1:] if SMALL else NEWER_MODELS)
def test_from_slides_at_the_rate_of_the_encoder(benchmark, report, real_slides, tmp_path, monkeypatch, name):
    """The weights are random, so the job runs in this process, where they can be replaced."""
    monkeypatch.setattr("tilestream.encoders.encoder.load_model", random_model)
    # The faster a model is, the more slides it needs for a steady rate.
    slides = real_slides("20x", 2 if SMALL else 3 if name in ("virchow", "gpfm", "keep", "conch-v1.5") else 8)
    options = {"device": DEVICE, "workers": 0, "quiet": True} | ({"mpp": 4} if SMALL else {})
    run = benchmark.pedantic(ts.embed, (slides, tmp_path / "run", name), options)
    encoder = Encoder(EncoderSettings(name), resolve_device(DEVICE))
    report("tiles/s", ours := rate_after_first_slide(run))
    report("fraction of the encoder alone", ours / rate_alone(encoder, slides[0]), "0.9")


def random_model(settings, checkpoint, pretrained):
    torch.manual_seed(0)
    with torch.device(GPU):
        loaded = load_model(settings, checkpoint, pretrained=False)
    for key, weight in loaded.model.named_parameters():
        if key.endswith("gamma"):
            weight.data.fill_(0.1)
    return loaded


def test_16_gb_card(benchmark, report, real_slides, tmp_path):
    """This process takes the rest of the GPU's memory, and another one embeds a 40x slide with ViT-L/16."""
    slides, weights, device = real_slides("40x", 1), write_random_weights(tmp_path), resolve_device(DEVICE)
    device.release_cached_memory()
    free = torch.cuda.mem_get_info()[0] if device.is_cuda else 0
    taken = torch.empty(max(0, free - CARD_BYTES), dtype=torch.uint8, device=device.memory)
    flags = "--encoder", NAME, "--weights", weights, "--stain", "vahadane", "--no-compile", "--workers", "0"
    command = [sys.executable, "-m", "tilestream", "embed", *slides, "--out", tmp_path / "run", *flags]
    done = benchmark.pedantic(
        subprocess.run, ([*command, *TILES, "--device", DEVICE],), {"capture_output": True, "text": True}
    )
    report("GB left for the job", (free - len(taken)) / 1e9)
    del taken
    assert done.returncode == 0, done.stderr[-3000:]
    report("tiles embedded", ts.open_run(tmp_path / "run").slides.tiles.sum(), "the job must finish")
